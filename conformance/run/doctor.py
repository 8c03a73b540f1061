"""Says what is installed, which checks can run on this machine, and what would enable the rest."""

import contextlib
import importlib.metadata
import importlib.util
from collections.abc import Iterator

from conformance.checks import registry
from conformance.precision import PRECISIONS
from conformance.reference.store import PaddleStore
from conformance.runtime import install
from conformance.runtime.compiled import toolchain
from conformance.stages.workers import Workers
from conformance.system import paths

_PACKAGES = {
    "pytest": "pytest",
    "pytest-benchmark": "pytest_benchmark",
    "pytest-xdist": "xdist",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "polygraphy": "polygraphy",
    "paddle2onnx": "paddle2onnx",
    "cuda-bindings": "cuda.bindings",
    "cuda-pathfinder": "cuda.pathfinder",
}


def examine() -> Iterator[str]:
    """Yield the lines that `conformance doctor` prints."""
    with contextlib.closing(Workers(PaddleStore((), 0, 120), 120)) as workers:
        machine, environment = workers.machine, workers.environment
    versions = {name: _version(name, module) for name, module in _PACKAGES.items()}

    def lacking(*names: str) -> str | None:
        return next((f"install {name}" for name in names if not versions[name]), None)

    no_gpu = machine.no_gpu
    if no_gpu and not machine.gpu:
        no_gpu += "; run on a host with an NVIDIA GPU, from a bundle if it has no Paddle"
    by_need = {"cpu": lacking("onnx", "onnxruntime"), "builder": machine.no_build or lacking("onnx"), "gpu": no_gpu}
    obstacles = {"references": None if environment["paddle"] else "install paddlepaddle, or pass --bundle"}
    for check in registry.CHECKS.values():
        obstacles[check.name] = by_need[check.needs] or (lacking("pytest-benchmark") if check.timed else None)
    obstacles["paddle2onnx"] = lacking("paddle2onnx")
    obstacles["plugin kernels"] = lacking("cuda-bindings", "cuda-pathfinder")
    obstacles["C++ plugin host"] = toolchain.obstacle()

    yield "Installed"
    for name, version in {**environment, **versions, "cache": paths.cache("")}.items():
        yield f"  {name:<18}{version or 'none'}"
    if _version("paddlepaddle", "paddle") and (gpu_build := _version("paddlepaddle-gpu", "paddle")):
        yield "paddlepaddle and paddlepaddle-gpu are both installed, and one has overwritten the other. To repair that:"
        yield "  pip uninstall -y paddlepaddle paddlepaddle-gpu"
        yield f"  pip install paddlepaddle-gpu=={gpu_build}  # with the index that you first used"
        yield "  and from now on, put CONFORMANCE_PADDLE=gpu in front of pip when you install this suite"
    yield "Checks"
    first_blocked: dict[str, str] = {}
    for name, obstacle in obstacles.items():
        if obstacle is None:
            yield f"  {name:<18}can run"
        elif first_blocked.setdefault(obstacle, name) == name:
            yield f"  {name:<18}cannot run: {obstacle}"
        else:
            yield f"  {name:<18}cannot run, for the same reason as {first_blocked[obstacle]}"
    if machine.capability and machine.driver_cuda:
        yield from _fitting_installation(machine.capability, machine.driver_cuda)
    for precision in PRECISIONS.values():
        if lack := machine.lacks(precision):
            yield f"Not run: {lack}."
    if machine.no_build:
        return
    if machine.takes_plugins:
        yield "Plugins are built in-engine."
    else:
        yield "Plugins are built hosted; tensorrt 10 or 11 would run them in-engine."


def _fitting_installation(capability: install.Version, driver_cuda: install.Version) -> Iterator[str]:
    has = f"compute capability {install.dotted(capability)}, and its driver supports CUDA {install.dotted(driver_cuda)}"
    yield f"The GPU has {has}."
    if not install.unsupported(capability, driver_cuda):
        yield f"The line that fits it: {install.command(capability, driver_cuda)}"


def _version(distribution: str, module: str) -> str | None:
    try:
        return importlib.metadata.version(distribution) if importlib.util.find_spec(module) else None
    except ImportError:
        return None
