"""What the checks ask of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from conformance.errors import NotRun
from conformance.folders import Folder
from conformance.matrix.record import Op
from conformance.precision import Array, Precision, Shape
from conformance.reference import pir
from conformance.reference.budget import default_accumulator
from conformance.runtime.machine import Machine

CHECKS = ("convert", "build", "accuracy", "serialization", "latency")
OLD_PLAN = "old_plan"
"""A further check, which `--old-plans` adds wherever `serialization` applies."""
CONTRACT, CONTRACT_GPU = "contract", "contract_gpu"
"""The contract kit, for cases on the `plugin` route."""
ENGINE_CHECKS = ("engine_cache", "engine_isolation", "engine_memory")
"""For the cases of `-m engine_op`. The last is only for those that are timed."""
FUZZ = "fuzz"
ALL_CHECKS = (*CHECKS, CONTRACT, CONTRACT_GPU, *ENGINE_CHECKS, OLD_PLAN, FUZZ)
GPU_CHECKS = (*CHECKS[2:], CONTRACT_GPU, *ENGINE_CHECKS[1:])
ALONE_CHECKS = ("latency", "engine_memory")
"""While one of these measures, nothing else of the suite uses the GPU."""

Feeds = Mapping[str, Array]
Kernels = Mapping[int, bytes]
"""What TensorRT compiled to run a plan, for each of its engines."""


@dataclass(frozen=True)
class Source:
    """A Paddle program, and the engine that is wanted of it."""

    program: bytes
    weights: Mapping[str, Array]
    dtypes: Mapping[str, str]
    """Of each input of the engine."""
    shapes: Mapping[str, tuple[Shape, ...]]
    """The smallest, optimal and largest of each input."""
    precision: Precision
    route: str | None
    marks: Sequence[str] = ()
    """Those of the record. A user's model has `model`."""
    legacy: bytes | None = None
    """The program as Paddle 2.x saves it. Only `convert` gets it, and only where the target `wants_legacy`."""

    def saved_model(self) -> dict[str, bytes]:
        """The files in which Paddle would have saved it."""
        weights = {name: self.weights[name].astype(kind[0]) for name, kind in pir.parameters(self.program).items()}
        return {"model.json": self.program, "model.pdiparams": pir.pack_parameters(weights)}


@dataclass(frozen=True)
class Built:
    saved: bytes
    """All that another process needs to run it."""
    size: int
    output_dtypes: Sequence[str]
    execution: str | None = None
    """How its plugins run: `in-engine` or `hosted`."""
    payloads: Sequence[Any] = ()
    engines: Sequence[str] = ()
    """A hash of each."""
    cache_hits: int = 0
    engine_ops: int | None = None
    fallbacks: Sequence[str] = ()
    """The ops that run outside TensorRT."""


class Loaded(Protocol):
    device_bytes: int
    kernel_dtypes: set[str]
    """Those in which its plugins have run so far, as far as they tell."""

    def run(self, feeds: Feeds) -> list[Array]: ...

    def timer(self, feeds: Feeds) -> Callable[[], float]:
        """A function that measures the GPU time of one run, in microseconds."""

    def save(self) -> bytes: ...


@dataclass(frozen=True)
class Target(ABC):
    """A way from a Paddle program to TensorRT.

    The methods from `convert` on run in worker processes, so import heavy libraries inside them. They may raise
    `Unsupported` or `InvalidProgram`, or crash.
    """

    name: ClassVar[str]
    checks: ClassVar[Sequence[str]] = CHECKS
    converts_with_paddle: ClassVar[bool] = False
    """If so, a bundle carries its conversions to a host that has no Paddle."""
    wants_legacy: ClassVar[bool] = False

    folders: tuple[Folder, ...] = ()
    hosted: bool = False
    """Host plugins even where TensorRT would take them."""
    paddle_python: Path | None = None
    engine_cache: Path | None = None

    def version(self) -> str | None:
        """Of the converter under test, if that is a package of its own."""
        return None

    def obstacles(self, machine: Machine) -> tuple[str | None, str | None]:
        """Why it cannot build here, and why it cannot run. `machine` tells of the suite's own TensorRT."""
        return machine.no_build, machine.no_gpu

    def routes(self, op: Op) -> Sequence[str | None]:
        return [None]

    def accumulator(self, precision: Precision, route: str | None) -> Precision:
        """The narrowest type in which sums may be kept."""
        return default_accumulator(precision)

    @abstractmethod
    def convert(self, source: Source) -> bytes:
        """The converted graph, in whatever form `evaluate` and `build` read."""

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        """The graph's outputs for each run, computed on the CPU, and the dtypes that the graph gives them."""
        raise NotRun(f"{self.name} has no graph that runs on a CPU")

    def convert_command(self, source: Source) -> str | None:
        """For a reproduction: a shell command that converts the files of `source.saved_model()`."""
        return None

    def as_onnx(self, converted: bytes, on_cpu: bool) -> Any:
        """For a reproduction: the graph as a model that Polygraphy can run, in ONNX Runtime or else in TensorRT."""
        raise NotRun(f"{self.name} makes no ONNX")

    def transposes(self, converted: bytes) -> int | None:
        """How many the graph holds, if they can be counted."""
        return None

    @abstractmethod
    def build(self, converted: bytes, source: Source) -> Built: ...

    def check_payloads(self, payloads: Sequence[Any]) -> None:  # noqa: B027  (most targets have none)
        """The part of `serialization` that needs no GPU."""

    def broken_rules(self, converted: bytes, source: Source, bad_shapes: Mapping[str, Shape]) -> list[str]:
        """Of the contract's rules that need no GPU. With `bad_shapes` of inputs, only that those are refused."""
        raise NotRun(f"the plugins of {self.name} cannot be called from Python")

    def broken_rules_on_gpu(self, converted: bytes, source: Source, runs: Sequence[Feeds]) -> list[str]:
        raise NotRun(f"the plugins of {self.name} cannot be called from Python")

    @abstractmethod
    def load(self, saved: bytes) -> Loaded: ...

    def load_with(self, saved: bytes, kernels: Kernels) -> Loaded:
        """As `load`, for `compiled` to be asked later. Kernels that it gave for this plan need no compiling."""
        return self.load(saved)

    def compiled(self, loaded: Any) -> Kernels:
        return {}
