"""The one module that knows how TensorRT's editions differ. It imports TensorRT only in `load`."""

import hashlib
import importlib
import importlib.util
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from packaging.version import Version

from conformance.errors import BadInput, NotRun
from conformance.runtime import driver, install
from conformance.system import paths

VARIABLE = "CONFORMANCE_TENSORRT"
TF32_VARIABLE = "NVIDIA_TF32_OVERRIDE"
_MODULES = {"tensorrt": "tensorrt", "tensorrt-rtx": "tensorrt_rtx"}  # in order of preference


@dataclass(frozen=True)
class Edition:
    name: str
    version: str
    module: Any

    @property
    def is_rtx(self) -> bool:
        return self.name == "tensorrt-rtx"

    @property
    def takes_plugins(self) -> bool:
        return not self.is_rtx or Version(self.version) >= Version("1.7")

    @property
    def times_tactics(self) -> bool:
        return not self.is_rtx

    def network(self, builder: Any) -> Any:
        """Create a strongly typed network. TensorRT 11 has no other kind, and may drop the flag."""
        flag = getattr(self.module.NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        return builder.create_network(0 if flag is None else 1 << int(flag))

    def context(self, engine: Any, kernels: bytes | None = None) -> tuple[Any, Any]:
        """Create an execution context. Return it and its kernel cache, which must outlive it.

        Only RTX compiles kernels as it loads. It gets a cache unless `kernels` is None: a saved one, or an empty one.
        """
        if not self.is_rtx:
            return engine.create_execution_context(), None
        # By default RTX swaps in shape-specific kernels in the background, and the bits then depend on timing.
        config = engine.create_runtime_config()
        config.dynamic_shapes_kernel_specialization_strategy = (
            self.module.DynamicShapesKernelSpecializationStrategy.EAGER
        )
        if kernels is None:
            return engine.create_execution_context(config), None
        compiled = config.create_runtime_cache()
        if (kernels and not compiled.deserialize(kernels)) or not config.set_runtime_cache(compiled):
            return None, None
        return engine.create_execution_context(config), compiled

    def advice(self, capability: tuple[int, int]) -> str:
        """Return what to install instead, for a GPU that this edition refused, with a current driver."""
        return install.unsupported(capability, (13, 0)) or install.advice(capability, (13, 0))

    def target_gpu(self, config: Any) -> None:
        """Make a builder config build for this machine's GPU. By default, RTX builds for every GPU but Turing."""
        with suppress(NotRun):
            if self.is_rtx and driver.gpus()[0].capability == (7, 5):
                config.num_compute_capabilities = 1
                config.set_compute_capability(self.module.ComputeCapability.SM75, 0)


def installed() -> str | None:
    """Return the name of the edition in use, or None if none is installed."""
    wanted = os.environ.get(VARIABLE)
    if wanted and wanted not in _MODULES:
        raise BadInput(f"{VARIABLE} is {wanted!r}; choose from {', '.join(_MODULES)}")
    return next((name for name in ([wanted] if wanted else _MODULES) if importlib.util.find_spec(_MODULES[name])), None)


@cache
def load() -> Edition:
    name = installed()
    if name is None:
        raise NotRun(f"TensorRT is not installed: install {os.environ.get(VARIABLE) or ' or '.join(_MODULES)}")
    try:
        module = importlib.import_module(_MODULES[name])
    except (ImportError, OSError) as error:
        raise NotRun(f"{name} does not import ({error}); {VARIABLE} selects the edition") from error
    edition = Edition(name, module.__version__, module)
    if not edition.is_rtx and Version(edition.version).major < 10:
        raise NotRun(f"tensorrt {edition.version} is too old: install tensorrt 10 or 11, or tensorrt-rtx")
    return edition


def fp32_needs_variable() -> bool:
    """RTX ignores the builder's TF32 flag. Only `TF32_VARIABLE`, read once in each process, turns TF32 off there."""
    return installed() == "tensorrt-rtx"


def tf32_override(precision: str, is_deployed: bool) -> str | None:
    """Return the value of `TF32_VARIABLE` for a case, or None to leave it as it is in the user's own processes.

    An engine starts only where the variable is as it was for its build. So one that `is_deployed` gets none, unless
    that is the only way to true fp32.
    """
    if is_deployed:
        return "0" if precision == "fp32" and fp32_needs_variable() else None
    if precision == "tf32":
        return "1" if fp32_needs_variable() else None  # on full TensorRT only 0 is documented, and the flag is enough
    return "0"


def worker_environment(override: str | None) -> dict[str, str]:
    """Return the environment variables that a process needs before it imports TensorRT."""
    environment = {} if override is None else {TF32_VARIABLE: override}
    libraries = importlib.util.find_spec("tensorrt_rtx_libs")
    if installed() == "tensorrt-rtx" and libraries and libraries.origin:
        # To import a plugin, RTX's parser opens a library by a name that the wheel lacks, and aborts without it.
        library = Path(libraries.origin).with_name("libtensorrt_rtx.so.1")
        folder = paths.cache(f"links/{hashlib.sha256(bytes(library)).hexdigest()[:16]}")
        with suppress(FileExistsError):
            (folder / library.stem).symlink_to(library)
        environment["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))
    return environment
