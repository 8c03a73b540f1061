"""CUDA kernels, compiled at run time by NVRTC and cached on disk."""

import ctypes
import hashlib
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from cuda.bindings import driver, nvrtc

from conformance import paths
from conformance.errors import Finding
from conformance.runtime import cuda

Defines = tuple[tuple[str, int | str], ...]


def compile_cubin(source: Path, architecture: str, defines: Defines = ()) -> bytes:
    """Needs no GPU. `source` may include the `.cuh` files beside it."""
    text = "".join(f"#define {name} {value}\n" for name, value in defines) + "#line 1\n" + source.read_text()
    headers = [header.read_text() for header in sorted(source.parent.glob("*.cuh"))]
    key = hashlib.sha256(repr((text, headers, architecture, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest()[:32]
    path = paths.cache("kernels") / f"{key}.cubin"
    if not path.is_file():
        from cuda.core import Program, ProgramOptions

        options = ProgramOptions(name=source.name, arch=architecture, std="c++17", include_path=str(source.parent))
        try:
            cubin = Program(text, "c++", options).compile("cubin").code
        except Exception as error:
            raise Finding("error", f"{source.name} does not compile for {architecture}: {error}") from error
        with paths.replacing(path) as file:
            file.write(cubin)
    return path.read_bytes()


def capability() -> tuple[int, int]:
    """Of the GPU whose context is current."""
    device = int(cuda.call("cuCtxGetDevice"))
    return cuda.attribute("COMPUTE_CAPABILITY_MAJOR", device), cuda.attribute("COMPUTE_CAPABILITY_MINOR", device)


class Kernel:
    """An `extern "C"` kernel, compiled for the current GPU when it is first launched."""

    def __init__(self, source: Path, name: str, **defines: int | str) -> None:
        self.source, self.name, self.defines = source, name, tuple(defines.items())

    def launch(self, grid: Sequence[int], threads: int, stream: int, *arguments: Any) -> None:
        """`arguments` are ctypes values, in the kernel's order."""
        function = _function(self.source, self.name, self.defines, int(cuda.call("cuCtxGetCurrent")))
        pointers = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))
        blocks = (*grid, 1, 1)[:3]
        on = driver.CUstream(stream)
        cuda.call("cuLaunchKernel", function, *blocks, threads, 1, 1, 0, on, ctypes.addressof(pointers), 0)


@cache
def _function(source: Path, name: str, defines: Defines, context: int) -> Any:
    cubin = compile_cubin(source, "sm_{}{}".format(*capability()), defines)
    return cuda.call("cuModuleGetFunction", cuda.call("cuModuleLoadData", cubin), name.encode())
