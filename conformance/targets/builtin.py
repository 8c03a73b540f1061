"""Our own converters, passes and plugins."""

from collections.abc import Sequence

from conformance.matrix.record import Op
from conformance.precision import PRECISIONS, Precision
from conformance.program import model
from conformance.targets.base import Source
from conformance.targets.via_onnx import OnnxTarget


class Builtin(OnnxTarget):
    name = "builtin"

    def routes(self, op: Op) -> Sequence[str | None]:
        return op.routes or [None]

    def accumulator(self, precision: Precision, route: str | None) -> Precision:
        """Require fp32 sums of a plugin."""
        return PRECISIONS["fp32"] if route == "plugin" else super().accumulator(precision, route)

    def convert(self, source: Source) -> bytes:
        from conformance.convert import registry

        registry.load(self.folders)
        program = model.read(source.program, source.weights)
        return registry.to_onnx(program, source.precision, source.route or "lowered", source.shapes).SerializeToString()

    def notes(self) -> list[str]:
        from conformance.convert import registry

        registry.load(self.folders)
        return registry.replacements()
