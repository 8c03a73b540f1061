"""What the checks ask of a target."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from conformance.errors import NotRun
from conformance.folders import Folder
from conformance.matrix.record import Op
from conformance.precision import PRECISIONS, Array, Precision, Shape

CHECKS = ("convert", "build", "accuracy", "serialization", "latency")
OLD_PLAN = "old_plan"
"""A further check, which `--old-plans` adds wherever `serialization` applies."""
CONTRACT, CONTRACT_GPU = "contract", "contract_gpu"
"""The contract kit, for cases on the `plugin` route."""
ALL_CHECKS = (*CHECKS, CONTRACT, CONTRACT_GPU, OLD_PLAN)
GPU_CHECKS = (*CHECKS[2:], CONTRACT_GPU)

Feeds = Mapping[str, Array]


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


@dataclass(frozen=True)
class Built:
    saved: bytes
    """All that another process needs to run it."""
    size: int
    output_dtypes: Sequence[str]
    execution: str | None = None
    """How its plugins run: `in-engine` or `hosted`."""
    payloads: Sequence[Any] = ()


class Loaded(Protocol):
    device_bytes: int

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

    folders: tuple[Folder, ...] = ()
    hosted: bool = False
    """Host plugins even where TensorRT would take them."""

    def routes(self, op: Op) -> Sequence[str | None]:
        return [None]

    def accumulator(self, precision: Precision, route: str | None) -> Precision:
        """The narrowest type in which sums may be kept. TensorRT may keep those of an fp16 layer in fp16."""
        return precision if precision.name == "fp16" else PRECISIONS["fp32"]

    @abstractmethod
    def convert(self, source: Source) -> bytes:
        """The converted graph, in whatever form `evaluate` and `build` read."""

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        """The graph's outputs for each run, computed on the CPU, and the dtypes that the graph gives them."""
        raise NotRun(f"{self.name} has no graph that runs on a CPU")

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
