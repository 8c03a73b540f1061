"""Converts a whole program: first the passes, and then its ops."""

from collections.abc import Mapping, Sequence

import onnx

from conformance.convert import assumptions, counting, registry
from conformance.convert.blocks import convert_block
from conformance.convert.fold import fold_constants
from conformance.convert.frozen import thaw
from conformance.convert.graph import Graph
from conformance.convert.misdeclared import forget_wrong_extents
from conformance.convert.sizes import Axis, Size
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import INTEGERS, MOST_AXES, Precision, Shape
from conformance.program.model import Program, Value


def to_onnx(
    program: Program,
    precision: Precision,
    route: str = "lowered",
    shapes: Mapping[str, Sequence[Shape]] | None = None,
    graph: Graph | None = None,
) -> onnx.ModelProto:
    """Convert the program. If any op cannot be converted, one `Unsupported` names them all.

    `shapes` has the smallest, optimal and largest shape of each input. Without it, assumptions about them go unchecked.
    `graph` is an empty one to write into, for a caller that sets its options.
    """
    forget_wrong_extents(program, set())
    fold_constants(program)
    thaw(program)
    for apply in registry.passes(route):
        apply(program)
    graph = graph or Graph(precision)
    graph.inputs, graph.round_counts = program.inputs, counting.round_counts(program)
    for value in program.inputs:
        _declare(graph, value, (shapes or {}).get(value.name, ()))
    convert_block(graph, program, route, is_outermost=True)
    graph.caveats += [f"{count} of the places keep their own ops, for {what}" for what, count in graph.declined.items()]
    if graph.refusals:
        counted = (f"{what} ({count} ops)" if count > 1 else what for what, count in graph.refusals.items())
        raise Unsupported("; ".join(counted))
    if any(graph.about(value).items is not None for value in program.outputs):
        raise Unsupported("an output is a list of tensors: stack or concatenate it before you save the model")
    if any(value.complex_shape is not None for value in (*program.inputs, *program.outputs)):
        raise Unsupported("an input or an output is complex: use paddle.as_real and paddle.as_complex at the ends")
    model = graph.model(program.inputs, program.outputs, program.output_names)
    assumptions.check(model, graph.assumptions, shapes or {})
    return model


def _declare(graph: Graph, value: Value, shapes: Sequence[Shape]) -> None:
    """TensorRT can take a shape from an input of a few integers. Any other input is data."""
    graph.terms[value] = Term(graph, value.name, graph.dtype(value))
    facts = graph.about(value)
    extents = [set(seen) for seen in zip(*shapes, strict=True)] or [{extent} - {-1} for extent in value.shape]
    for number, seen in enumerate(extents):
        if len(seen) == 1:
            facts.axes[number] = Axis(Size(*seen), Size(*seen))
    is_short = value.rank <= 1 and all(len(seen) == 1 and max(seen) <= MOST_AXES for seen in extents)
    facts.varies = not (is_short and value.dtype in INTEGERS)
