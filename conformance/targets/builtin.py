"""Our own converters, passes and plugins."""

from collections.abc import Sequence

from conformance.matrix.record import Op
from conformance.precision import PRECISIONS, Precision
from conformance.targets.base import Source
from conformance.targets.via_onnx import OnnxTarget


class Builtin(OnnxTarget):
    name = "builtin"

    def routes(self, op: Op) -> Sequence[str | None]:
        return op.routes or [None]

    def accumulator(self, precision: Precision, route: str | None) -> Precision:
        """A plugin is held to fp32 sums."""
        return PRECISIONS["fp32"] if route == "plugin" else super().accumulator(precision, route)

    def convert(self, source: Source) -> bytes:
        from conformance.convert import program, registry

        for folder in self.folders:
            folder.load("convert")
        parsed = program.read(source.program, source.weights)
        return registry.to_onnx(parsed, source.precision, source.route or "lowered").SerializeToString()
