"""What only some targets can do. A target implements a protocol by defining its methods, which run in workers."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeGuard, TypeVar

from conformance.precision import Array, Shape
from conformance.targets.base import Feeds, Kernels, Loaded, Source, Target

P = TypeVar("P")


class RunsOnCpu(Protocol):
    """Without this, the `convert` check does not run."""

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        """Return the graph's outputs for each run, computed on the CPU, and the dtypes that the graph gives them."""


class OpensOnCpu(Protocol):
    """Without this, `evaluate` is called for each of a user's input files."""

    def opened(self, converted: bytes) -> Callable[[Feeds], list[Array]]:
        """Return a function that gives the graph's outputs for one run, on the CPU."""


class ReportsPrecision(Protocol):
    """Without this, nothing shows that an fp16 or bf16 case did not run in fp32."""

    def computes_in(self, converted: bytes, dtype: str) -> bool:
        """Return whether the graph computes in `dtype`, and not just in fp32 between casts."""


class HasCaveats(Protocol):
    def caveats(self, converted: bytes) -> list[str]:
        """Return what the owner of a model should know about its conversion, even if it passes."""


class CountsTransposes(Protocol):
    def transposes(self, converted: bytes) -> int | None:
        """Return how many transposes the graph holds."""


class ExportsOnnx(Protocol):
    def as_onnx(self, converted: bytes, on_cpu: bool) -> Any:
        """Return the graph as an ONNX model that Polygraphy can run, in ONNX Runtime or else in TensorRT."""


class HasConvertCommand(Protocol):
    def convert_command(self, source: Source) -> str | None:
        """Return a shell command that converts the files of `source.saved_model()`, for a reproduction."""


class HasPythonPlugins(Protocol):
    """Without this, the contract kit does not run."""

    def check_payloads(self, payloads: Sequence[Any]) -> None:
        """Load and save each of `Built.payloads`, and raise if one does not come back the same."""

    def broken_rules(self, converted: bytes, source: Source, bad_shapes: Mapping[str, Shape]) -> list[str]:
        """Try the rules that need no GPU. With `bad_shapes` of inputs, try only that those are refused."""

    def broken_rules_on_gpu(self, converted: bytes, source: Source, runs: Sequence[Feeds]) -> list[str]:
        """Try the rules that need a GPU."""


class StartsPlugins(Protocol):
    def start_plugins(self, converted: bytes, source: Source) -> None:
        """Load and start the graph's compiled plugins, and raise if one refuses."""


class CompilesKernels(Protocol):
    def compile_kernels(self, converted: bytes, source: Source) -> list[str]:
        """Compile the plugins' kernels without a GPU, and return the dtypes that they are compiled for."""


class CachesKernels(Protocol):
    def load_with(self, saved: bytes, kernels: Kernels) -> Loaded:
        """Load with a kernel cache. Pass an earlier result of `compiled()` to skip JIT compilation."""

    def compiled(self, loaded: Any) -> Kernels:
        """Return the kernel cache of what `load_with` returned."""


class KeepsTimings(Protocol):
    """Without this, every build on full TensorRT has the GPU to itself."""

    def has_timings(self, converted: bytes, source: Source) -> bool:
        """Return whether a timing cache covers the graph, so that building it will time nothing."""


class HasNotes(Protocol):
    def notes(self) -> list[str]:
        """Return what the run's summary should say about how the target is set up."""


def supports(target: Target, protocol: Callable[..., P]) -> TypeGuard[P]:
    """Return whether the target has all the methods of `protocol`."""
    return all(hasattr(target, name) for name in vars(protocol) if not name.startswith("_"))
