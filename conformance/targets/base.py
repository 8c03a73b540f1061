"""The interface of a target. `protocols.py` has what only some targets can do."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

from conformance.cases.record import Op
from conformance.oracle.budget import default_accumulator
from conformance.precision import Array, Precision, Shape
from conformance.program import parameters, pir
from conformance.program.traces import Traces
from conformance.runtime.machine import Machine
from conformance.system.folders import Folder

CHECKS = ("convert", "build", "accuracy", "serialization", "latency")
"""The basic checks. A target that cannot take part in one leaves it out of its `checks`."""

Feeds = Mapping[str, Array]
Kernels = Mapping[int, bytes]
"""The kernels that TensorRT-RTX compiled while it loaded a plan, for each of the plan's engines."""


@dataclass(frozen=True)
class Source:
    """A Paddle program, and the engine that is wanted of it."""

    program: bytes
    weights: Mapping[str, Array]
    dtypes: Mapping[str, str]
    """The dtype of each input of the engine."""
    shapes: Mapping[str, tuple[Shape, ...]]
    """The smallest, optimal and largest shape of each input."""
    precision: Precision
    route: str | None
    marks: Sequence[str] = ()
    """The record's marks. A user's model has `model`."""
    legacy: bytes | None = None
    """The program as Paddle 2.x saves it. Only `convert` gets it, and only where the target `wants_legacy`."""
    samples: Sequence[Feeds] = ()
    """The case's own inputs at each of its shapes. `convert` gets them, and so does `build` if it `wants_samples`."""
    values: Mapping[str, tuple[Shape, ...]] = field(default_factory=dict)
    """The smallest, optimal and largest elements of each short vector of integers, which may give a shape."""
    inspect: bool = False
    """Whether the engine inspector should be asked about the engine's layers. That needs a GPU."""
    debug_tensors: bool = False
    """Whether such an engine should also hand over the tensors between its layers."""
    patterns: Sequence[Traces] = ()
    """Those of the target's `patterns` that a plugin should take the place of."""

    def saved_model(self) -> dict[str, bytes]:
        """Return the files in which Paddle would have saved the model, by name."""
        weights = {name: self.weights[name].astype(kind[0]) for name, kind in pir.parameters(self.program).items()}
        return {"model.json": self.program, "model.pdiparams": parameters.pack(weights)}


@dataclass(frozen=True)
class Built:
    saved: bytes
    """The serialized plan: all that another process needs to run it."""
    size: int
    output_dtypes: Sequence[str]
    execution: str | None = None
    """How its plugins run: `in-engine` or `hosted`."""
    payloads: Sequence[Any] = ()
    engines: Sequence[str] = ()
    """A hash of each engine."""
    cache_hits: int = 0
    engine_ops: int | None = None
    fallbacks: Sequence[str] = ()
    """The ops that run outside TensorRT."""
    tactics: Sequence[str] = ()
    """The kernel that the builder chose for each layer, where it chooses by timing."""
    in_eight_bits: Sequence[bool] = ()
    """For each layer that multiplies or pools, whether the engine inspector shows it to read an 8-bit tensor."""
    output_shapes: Sequence[Shape] = ()
    """At the optimal shape, as TensorRT infers them, with -1 for an extent that it cannot. Empty if they are padded."""


class Offer(NamedTuple):
    """Something that a target would take from a plugin folder."""

    op: str | None = None
    """The op that it is for, or None if it is for any program."""
    route: str | None = None
    """The only route on which it is used, if there is one."""

    def serves(self, ops: Collection[str], route: str) -> bool:
        return (self.op is None or self.op in ops) and self.route in (None, route)


class Loaded(Protocol):
    device_bytes: int
    kernel_dtypes: set[str]
    """The dtypes that the plugin kernels launched so far were compiled for, where they declare one."""

    def run(self, feeds: Feeds) -> list[Array]: ...

    def timer(self, feeds: Feeds) -> Callable[[], float]:
        """Return a function that measures the GPU time of one run, in microseconds."""

    def save(self) -> bytes: ...


@dataclass(frozen=True)
class Target(ABC):
    """A way from a Paddle program to TensorRT. A subclass needs a `name`, `convert`, `build` and `load`.

    Those three methods run in worker processes, so import heavy libraries inside them. They may raise `Unsupported`
    or `InvalidProgram`, or crash.
    """

    name: ClassVar[str]
    checks: ClassVar[Sequence[str]] = CHECKS
    converts_with_paddle: ClassVar[bool] = False
    """Whether `convert` needs Paddle. If so, a bundle carries the conversions to a host that has none."""
    wants_legacy: ClassVar[bool] = False
    """Whether `convert` needs `Source.legacy`."""
    wants_samples: ClassVar[bool] = False
    """Whether it runs the program on `Source.samples` in order to convert or build it."""
    always_times_tactics: ClassVar[bool] = False
    """Whether it builds with a full TensorRT of its own, whichever edition the suite has."""

    folders: tuple[Folder, ...] = ()
    hosted: bool = False
    """Whether to host plugins even where TensorRT could run them inside an engine."""
    paddle_python: Path | None = None
    engine_cache: Path | None = None
    timing_cache: Path | None = None
    """The folder of timing caches. By default, they are in the suite's own cache."""
    max_workspace: int = 2048
    """In MiB."""
    max_length: int | None = None
    """The bound on a loop's rounds, or on a size that depends on the data, where the program has none."""
    io_dtype: str | None = None
    """`fp32` if an engine in half precision should have fp32 inputs and outputs."""
    barriers: tuple[str, ...] = ()
    """The tensors of the converted graph that TensorRT should not fuse across."""
    opset: int | None = None
    """The ONNX opset that the user wants of an exporter."""
    plugin_libraries: tuple[Path, ...] = ()
    for_export: bool = False

    @abstractmethod
    def convert(self, source: Source) -> bytes:
        """Convert the program, into whatever form `build` reads."""

    @abstractmethod
    def build(self, converted: bytes, source: Source) -> Built:
        """Build and serialize the engine."""

    @abstractmethod
    def load(self, saved: bytes) -> Loaded:
        """Load `Built.saved` onto the GPU."""

    # The methods below describe the target, and have defaults.

    def version(self) -> str | None:
        """Return the version of the converter under test, if that is a separate package."""
        return None

    def obstacles(self, machine: Machine) -> tuple[str | None, str | None]:
        """Return why the target cannot build here, and why it cannot run. Each is None if it can."""
        return machine.no_build, machine.no_gpu

    def routes(self, op: Op) -> Sequence[str | None]:
        """Return the routes on which the target converts the op. Each makes a case of its own."""
        return [None]

    def patterns(self) -> Sequence[Op]:
        """Return the records of the patterns that the target has plugins for."""
        return []

    def offers(self, folders: Sequence[Folder]) -> list[Offer]:
        """In a worker, return what the target would take from these plugin folders."""
        return [Offer()]

    def accumulator(self, precision: Precision, route: str | None) -> Precision:
        """Return the narrowest type in which the target may accumulate sums."""
        return default_accumulator(precision)
