"""CUDA kernels, compiled at run time by NVRTC and cached on disk."""

import contextlib
import ctypes
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cuda.bindings import driver, nvrtc
from cuda.pathfinder import find_nvidia_header_directory

from conformance.errors import Finding
from conformance.runtime import cuda
from conformance.runtime.plugin_interface import InterfaceError
from conformance.system import outputs, paths

_MOST_THREADS = 1024

Defines = tuple[tuple[str, int | str], ...]

LAUNCHED: set["Kernel"] = set()
"""The kernels that this process has launched or recorded."""

_SUBSTITUTES: dict[Path, str] = {}


def substitute(texts: Mapping[Path, str]) -> None:
    """From now on, compile each of `texts` in place of its file, which is given by its resolved path."""
    if texts != _SUBSTITUTES:
        _SUBSTITUTES.clear()
        _SUBSTITUTES.update(texts)
        _function.cache_clear()
        _check_arguments.cache_clear()


def compile_cubin(source: Path, architecture: str, defines: Defines = ()) -> bytes:
    """Compile `source`, which needs no GPU. It may include CUDA's headers, and the `.cuh` files beside it."""
    return _compiled(source, architecture, defines).read_bytes()


def _compiled(source: Path, architecture: str, defines: Defines, optimize: bool = True) -> Path:
    """Return the cached cubin. The `.ptx` file beside it has the declarations of its kernels."""
    code = _SUBSTITUTES.get(source.resolve()) or source.read_text("utf-8")
    text = "".join(f"#define {name} {value}\n" for name, value in defines) + "#line 1\n" + code
    included = {os.path.relpath(file, source.resolve().parent): each for file, each in _SUBSTITUTES.items()}
    headers = [header.read_text("utf-8") for header in sorted(source.parent.glob("*.cuh"))]
    headers += map(repr, included.items())
    flags = [f"-arch={architecture}", "-std=c++17", *([] if optimize else ["-Ofc=max"])]
    key = hashlib.sha256(repr((text, headers, flags, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()[:32]
    path = paths.cache("kernels") / f"{key}.cubin"
    if not (path.is_file() and path.with_suffix(".ptx").is_file()):
        folders = [str(source.parent), *filter(None, [find_nvidia_header_directory("cudart")])]
        cubin, ptx = _compile(text, source.name, architecture, [*flags, *(f"-I{each}" for each in folders)], included)
        outputs.write_to_cache(path.with_suffix(".ptx"), b"\n".join(re.findall(rb"\.entry \w+\([^)]*\)", ptx)))
        outputs.write_to_cache(path, cubin)
    return path


def _compile(
    text: str, name: str, architecture: str, flags: Sequence[str], headers: dict[str, str]
) -> tuple[bytes, bytes]:
    """Return the cubin and the PTX. `headers` holds texts by their names, and goes before the files in the folders."""
    header_texts = [header.encode() for header in headers.values()]
    header_names = [header.encode() for header in headers]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(headers), header_texts, header_names)
    try:
        [status] = nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            reason = log.rstrip(b"\0").decode(errors="replace").strip() or status.name
            raise Finding("error", f"{name} does not compile for {architecture}: {reason}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        ptx = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, ptx)
        return bytes(cubin), bytes(ptx)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@dataclass(frozen=True)
class Device:
    capability: tuple[int, int]
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may ask for."""

    @classmethod
    def current(cls) -> "Device":
        """Return the GPU in use. Under `recording_launches`, return the one that kernels are compiled for."""
        if _recorded is not None:
            return _recorded_device
        names = (
            "COMPUTE_CAPABILITY_MAJOR COMPUTE_CAPABILITY_MINOR MULTIPROCESSOR_COUNT MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"
        )
        index = int(cuda.call("cuCtxGetDevice"))
        major, minor, multiprocessors, shared = (cuda.attribute(name, index) for name in names.split())
        return cls((major, minor), multiprocessors, shared)

    @property
    def architecture(self) -> str:
        """Return the name that NVRTC takes. Instructions that only Hopper has need the suffix `a`."""
        return "sm_90a" if self.capability == (9, 0) else "sm_{}{}".format(*self.capability)


COMPILE_ONLY_DEVICE = Device((8, 0), 108, 163 << 10)
"""An A100, which has every dtype and no instructions of its own. With no GPU, kernels are compiled for it."""

_recorded: list["Launch"] | None = None
_recorded_device = COMPILE_ONLY_DEVICE


@contextlib.contextmanager
def recording_launches(device: Device = COMPILE_ONLY_DEVICE) -> Iterator[list["Launch"]]:
    """Make `Kernel.launch` add itself to the yielded list, and do nothing else. Plugins see `device` as the GPU."""
    global _recorded, _recorded_device
    _recorded = []
    _recorded_device = device
    try:
        yield _recorded
    finally:
        _recorded = None


@dataclass(frozen=True)
class Kernel:
    """An `extern "C"` kernel, compiled for the current GPU when it is first launched."""

    source: Path
    name: str
    defines: Defines = ()
    dtype: str | None = None
    """The float type that the kernel is compiled for. If it is given, a launch in a case of another type fails."""

    def compile(self, architecture: str) -> bytes:
        return compile_cubin(self.source, architecture, self.defines)

    def launch(
        self,
        grid: Sequence[int],
        threads: int,
        stream: int,
        *arguments: Any,
        shared_bytes: int = 0,
        overlap: bool = False,
    ) -> None:
        """Launch the kernel on `stream`. `arguments` are ctypes values, in the kernel's order.

        With `overlap`, from sm_90 on, it may start before the kernel ahead of it ends, and must `griddepcontrol.wait`.
        """
        if min(grid) < 1 or not 1 <= threads <= _MOST_THREADS:
            raise InterfaceError(f"no GPU can launch {self.name} with a grid of {list(grid)} and {threads} threads")
        LAUNCHED.add(self)
        launch = Launch(self, tuple(map(type, arguments)))
        if _recorded is not None:
            _recorded.append(launch)
            return
        if self.dtype:
            cuda.LAUNCHED_DTYPES.add(self.dtype)
        function = _function(self, int(cuda.call("cuCtxGetCurrent")))
        _check_arguments(launch)
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
        if overlap and Device.current().capability >= (9, 0):
            early = driver.CUlaunchAttribute()
            early.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            early.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [early], 1
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        cuda.call("cuLaunchKernelEx", config, function, ctypes.addressof(pointers), 0)


class Launch(NamedTuple):
    kernel: Kernel
    arguments: tuple[Any, ...]
    """The ctypes type of each."""

    def check(self, architecture: str, optimize: bool = True) -> None:
        """Raise unless the arguments are those that the kernel declares. CUDA would read whatever lies in memory."""
        kernel = self.kernel
        declarations = _compiled(kernel.source, architecture, kernel.defines, optimize).with_suffix(".ptx").read_text()
        if not (entry := re.search(rf"\.entry {re.escape(kernel.name)}\(([^)]*)\)", declarations)):
            raise Finding("error", f'{kernel.source.name} defines no extern "C" __global__ {kernel.name}')
        parameters = re.findall(r"\.([usfb])(\d+)\b[^,]*?(?:\[(\d+)\])?\s*(?:,|$)", entry[1])
        name = f"{kernel.name} in {kernel.source.name}"
        if len(parameters) != len(self.arguments):
            raise Finding("error", f"{name} takes {len(parameters)} arguments, and is given {len(self.arguments)}")
        for number, ((kind, bits, count), given) in enumerate(zip(parameters, self.arguments, strict=True), 1):
            size, is_float = int(bits) // 8 * int(count or 1), given in (ctypes.c_float, ctypes.c_double)
            if size != ctypes.sizeof(given) or (kind != "b" and is_float != (kind == "f")):
                wanted = f"{size} bytes" + {"f": " of a float", "b": ""}.get(kind, " of an integer or a pointer")
                raise Finding("error", f"argument {number} of {name} takes {wanted}, and is given a {given.__name__}")


@cache
def _check_arguments(launch: Launch) -> None:
    launch.check(Device.current().architecture)


@cache
def _function(kernel: Kernel, context: int) -> Any:
    device, attributes = Device.current(), driver.CUfunction_attribute
    module = cuda.call("cuModuleLoadData", kernel.compile(device.architecture))
    function = cuda.call("cuModuleGetFunction", module, kernel.name.encode())
    spare = device.shared_bytes - cuda.call(
        "cuFuncGetAttribute", attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function
    )
    cuda.call("cuFuncSetAttribute", function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, spare)
    return function
