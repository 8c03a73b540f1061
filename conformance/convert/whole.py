"""Converts a whole program: first the passes, and then its ops."""

from collections.abc import Mapping, Sequence

import onnx

from conformance.convert import assumptions, registry
from conformance.convert.blocks import convert_block
from conformance.convert.fold import fold_constants
from conformance.convert.frozen import thaw
from conformance.convert.graph import Graph
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import Precision, Shape, is_float
from conformance.program.model import Program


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
    fold_constants(program)
    thaw(program)
    for apply in registry.passes(route):
        apply(program)
    graph = graph or Graph(precision)
    graph.terms.update({value: Term(graph, value.name, graph.dtype(value)) for value in program.inputs})
    graph.from_floats.update(value for value in program.inputs if is_float(value.dtype))
    convert_block(graph, program, route)
    if graph.refusals:
        counted = (f"{what} ({count} ops)" if count > 1 else what for what, count in graph.refusals.items())
        raise Unsupported("; ".join(counted))
    model = graph.model(program.inputs, program.outputs, program.output_names)
    assumptions.check(model, graph.assumptions, shapes or {})
    return model
