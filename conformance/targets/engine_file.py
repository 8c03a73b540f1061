"""The target that checks an engine which the user has built."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NoReturn

from conformance.errors import BadInput, Finding, NotRun
from conformance.precision import Array
from conformance.runtime.inspector import FusedLayer
from conformance.runtime.machine import Machine
from conformance.runtime.plan import EngineStep, Plan
from conformance.system import archive
from conformance.targets import plugin_loading
from conformance.targets.base import Built, Feeds, Loaded, Source
from conformance.targets.exported import ExportedFile, Port, Ports, wanted_dtype

_KIND, _FORMAT = "exported-engine", 1


@dataclass(frozen=True)
class EngineFile(ExportedFile):
    name = "engine-file"
    checks = ("accuracy", "latency")

    def obstacles(self, machine: Machine) -> tuple[str | None, str | None]:
        return machine.no_gpu, machine.no_gpu

    def ports(self) -> Ports:
        from conformance.runtime import driver, runner

        plugin_loading.register(self)
        try:
            inputs, outputs = runner.describe(self.path.read_bytes())
        except Finding as finding:
            raise BadInput(f"{self.path} is damaged, or a plan of another TensorRT or GPU: {finding.gist}") from None
        ports = [Port(*each) for each in inputs]
        half = {"float16": "fp16", "bfloat16": "bf16"}
        full = "tf32" if driver.gpus()[0].capability >= (8, 0) else "fp32"  # as TensorRT builds by default
        dtype = next((half[end[1]] for end in (*inputs, *outputs) if end[1] in half), full)
        return Ports(ports, [Port(*each) for each in outputs], dtype)

    def convert(self, source: Source) -> bytes:
        return b""

    def build(self, converted: bytes, source: Source) -> Built:
        ports = self.ports()
        inputs, outputs = self.matched(ports, source)
        engine = self.path.read_bytes()
        every = [port.name for port in ports.outputs]
        results = [port.name for port, _ in outputs]
        plan = Plan([EngineStep(engine, every)], [*results, *(name for name in every if name not in results)])
        dtypes = [wanted_dtype(value, source) for _, value in outputs]
        feeds = [[port.name, port.dtype, inputs[port.name].name] for port in ports.inputs]
        saved = archive.pack(_KIND, _FORMAT, {"plan": plan.pack(), "feeds": feeds, "dtypes": dtypes})
        return Built(saved, len(engine), dtypes)

    def load(self, saved: bytes) -> Loaded:
        plugin_loading.register(self)
        return _RenamingRunner(saved)


class _RenamingRunner:
    """Runs an engine whose inputs and outputs have other names and dtypes than Paddle's."""

    def __init__(self, saved: bytes) -> None:
        from conformance.runtime.runner import Runner

        self._saved = saved
        self._fields = archive.unpack(_KIND, _FORMAT, saved, "the engine")
        self._runner = Runner(Plan.unpack(self._fields["plan"]))
        self.device_bytes = self._runner.device_bytes
        self.kernel_dtypes: set[str] = set()

    def run(self, feeds: Feeds) -> list[Array]:
        outputs = self._runner.run(self._renamed(feeds))
        return [output.astype(dtype) for output, dtype in zip(outputs, self._fields["dtypes"], strict=True)]

    def timer(self, feeds: Feeds) -> Callable[[], float]:
        return self._runner.timer(self._renamed(feeds))

    def layers(self, feeds: Feeds) -> list[FusedLayer]:
        return self._runner.layers(self._renamed(feeds))

    def watched(self, feeds: Feeds) -> NoReturn:
        raise NotRun("an engine that is handed in keeps its inner tensors to itself")

    def save(self) -> bytes:
        return self._saved

    def _renamed(self, feeds: Feeds) -> Mapping[str, Array]:
        return {name: feeds[paddles].astype(dtype) for name, dtype, paddles in self._fields["feeds"]}
