"""Finds out, by trying, which checks can run on this machine."""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from packaging.version import Version

from conformance.errors import CheckError, Finding, NotRun
from conformance.precision import Precision
from conformance.runtime import driver, edition, install
from conformance.system.workers import Worker

_FIRST_GPU_WITH = {"bf16": (8, 0), "tf32": (8, 0), "fp8": (8, 9)}


@dataclass
class Machine:
    edition: str | None = None
    tensorrt: str | None = None
    takes_plugins: bool = False
    gpu: str | None = None
    driver: str | None = None
    devices: list[str] = field(default_factory=list)
    """The UUIDs of the visible GPUs of that model."""
    no_build: str | None = None
    """Why no engine can be built here."""
    no_gpu: str | None = None
    """Why no engine can run here."""
    capability: tuple[int, int] | None = None
    driver_cuda: tuple[int, int] | None = None
    """The newest version of CUDA that the driver supports."""

    @property
    def description(self) -> str:
        return f"{self.edition} {self.tensorrt} on {self.gpu}"

    @property
    def times_tactics(self) -> bool:
        """Return whether building an engine runs and times kernels on the GPU, as full TensorRT does."""
        return self.edition == "tensorrt"

    def device(self, slot: int) -> str:
        """Return the GPU for the parallel session with this number. Sessions take the GPUs in turn."""
        return self.devices[slot % len(self.devices)]

    def lacks(self, precision: Precision) -> str | None:
        """Return why a usable GPU cannot compute in `precision`, or None. Before Ampere, TF32 would run as fp32."""
        return self.lacks_format(precision.name)

    @property
    def lacks_int8_convolution(self) -> str | None:
        if self.edition == "tensorrt-rtx" and Version(self.tensorrt or "0") < Version("1.7"):
            return f"TensorRT-RTX {self.tensorrt} does not build this INT8 convolution; that came in 1.7"
        return None

    def lacks_format(self, name: str) -> str | None:
        needed = _FIRST_GPU_WITH.get(name, (0, 0))
        if self.no_gpu or self.capability is None or self.capability >= needed:
            return None
        has = install.dotted(self.capability)
        return f"{name} needs compute capability {install.dotted(needed)}, and the {self.gpu} has {has}"


def probe(worker: Worker) -> Machine:
    """Build and run a tiny engine. Each step is a separate call, because TensorRT may refuse by aborting."""
    machine, advice = worker.call(_inventory)
    name = f"{machine.edition} {machine.tensorrt}"
    if machine.no_gpu:
        if machine.edition == "tensorrt":
            machine.no_build = f"{name} builds only with a GPU; {edition.VARIABLE}=tensorrt-rtx builds without one"
        return machine
    for step in (_try_build, _try_run):
        try:
            worker.call(step)
        except CheckError as error:
            message = " ".join(str(error).split())[:400]
            machine.no_gpu = f"{name} refuses this GPU ({machine.gpu}). {advice}. It said: {message}"
            machine.no_build = machine.no_gpu if step is _try_build else None
            break
    return machine


def _inventory() -> tuple[Machine, str]:
    """In a worker, describe the GPU and TensorRT. Also return what to install if TensorRT then refuses the GPU."""
    machine = Machine()
    advice = ""
    try:
        gpus = driver.gpus()
        machine.gpu = gpus[0].name
        machine.devices = [gpu.uuid for gpu in gpus if gpu.name == machine.gpu]
        machine.capability = gpus[0].capability
        machine.driver_cuda = driver.cuda_version()
        machine.driver = _driver_version() or f"CUDA {install.dotted(machine.driver_cuda)}"
        advice = install.advice(machine.capability, machine.driver_cuda)
        _require_matching_packages(machine.gpu, machine.capability, machine.driver_cuda)
    except NotRun as error:
        machine.no_gpu = str(error)
    try:
        loaded = edition.load()
        machine.edition = loaded.name
        machine.tensorrt = loaded.version
        machine.takes_plugins = loaded.takes_plugins
    except NotRun as error:
        machine.no_build = str(error)
        machine.no_gpu = machine.no_gpu or str(error)
    return machine, advice


def _require_matching_packages(gpu: str, capability: install.Version, driver_cuda: install.Version) -> None:
    if reason := install.unsupported(capability, driver_cuda):
        raise NotRun(f"the {gpu} cannot be used: {reason}")
    try:
        from cuda import bindings
    except ImportError as error:
        raise NotRun(f"cuda-bindings does not import ({error})") from None
    if reason := install.mismatch(int(bindings.__version__.partition(".")[0]), capability, driver_cuda):
        raise NotRun(f"the {gpu} cannot be used: {reason}. {install.advice(capability, driver_cuda)}")


def _driver_version() -> str | None:
    with contextlib.suppress(OSError):
        if version := re.search(r"\b\d{3}\.\d+(\.\d+)?\b", Path("/proc/driver/nvidia/version").read_text()):
            return version[0]
    return None


def _try_build() -> bytes:
    import onnx.parser

    from conformance.runtime.build import build
    from conformance.runtime.host import Span

    text = '<ir_version: 9, opset_import: ["": 17]> negate (float[2] x) => (float[2] y) { y = Neg(x) }'
    return build(onnx.parser.parse_model(text), {"x": Span("float32", ((2,),) * 3)}, False, False)[0].pack()


def _try_run() -> None:
    from conformance.runtime.plan import Plan
    from conformance.runtime.runner import Runner

    [output] = Runner(Plan.unpack(_try_build())).run({"x": np.array([1, -2], np.float32)})
    if output.tolist() != [-1, 2]:
        raise Finding("mismatch", f"negating [1, -2] gave {output.tolist()}")
