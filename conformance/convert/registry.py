"""Converts a program with the registered converters and passes. It also exports all that registers those."""

import contextlib
from collections.abc import Mapping, Sequence

import onnx

from conformance.convert import assumptions, layout, padding, table
from conformance.convert.branches import join_branches
from conformance.convert.fold import fold_constants
from conformance.convert.graph import Graph
from conformance.convert.table import Converter, Pass, converter, converters, load, replacements, rewrite
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import Precision, Shape, is_float
from conformance.program import keeping
from conformance.program.model import Node, Program

__all__ = [
    "Converter",
    "Pass",
    "convert_block",
    "converter",
    "converters",
    "load",
    "replacements",
    "rewrite",
    "to_onnx",
]

_PLAIN = {
    *layout.POINTWISE,
    *layout.BROADCASTING,
    *("concat", "flatten", "gather", "max", "min", "reshape", "slice", "split", "squeeze", "stack", "sum", "unsqueeze"),
}
"""The ops that TensorRT can also run on the host, to work out a shape."""
_MOVES = ("assign", "reshape", "transpose", "unsqueeze")
"""The layout pass adds these. Between two ops that are kept in fp32, they must not round."""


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
    from conformance.convert.frozen import thaw  # it imports converters, which import this module

    fold_constants(program)
    thaw(program)
    for apply in table.passes(route):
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


def convert_block(graph: Graph, program: Program, route: str = "lowered") -> None:
    """Convert the ops of a program, or of a block in it. Those that cannot be are added to `graph.refusals`."""
    by_kind = converters(route)
    join_branches(program)
    layout.to_channels_first(program)
    program.prune()
    for node in program.nodes:
        try:
            if node.kind not in by_kind:
                raise Unsupported(table.why_no_converter(node.kind, route))
            _convert(graph, node, by_kind[node.kind])
        except Unsupported as refusal:
            graph.refusals[f"{node.kind}: {refusal}"] += 1
            graph.terms.update({value: Term(graph, value.name, graph.dtype(value) or "bool") for value in node.outputs})


def _convert(graph: Graph, node: Node, convert: Converter) -> None:
    """Convert one node. Arithmetic on shapes stays in fp32, because fp16 cannot count past 2,048."""
    computed = [value for value in node.operands if value.constant is None]
    is_shape_arithmetic = bool(computed) and all(value in graph.measures for value in computed) and not node.blocks
    is_shape_arithmetic &= all(value.rank <= 1 and -1 not in value.shape for value in node.outputs)
    count = padding.count_of_results(graph, node)
    is_added_move = not node.saved and node.kind in _MOVES and node.inputs[0] in graph.unrounded
    is_kept = keeping.is_kept(node) or is_added_move
    with graph.in_fp32(node.operands) if is_shape_arithmetic or is_kept else contextlib.nullcontext():
        results = zip(node.outputs, table.checked(convert(graph, node), convert), strict=False)
        terms = {value: term.to(graph.dtype(value)) for value, term in results}
    graph.measures.update(terms if is_shape_arithmetic or node.kind in ("shape", "shape64", "numel") else {})
    graph.unrounded.update(terms if is_kept else {})
    graph.terms.update({value: term.to(graph.dtype(value)) for value, term in terms.items()})
    if node.kind in _PLAIN and not graph.from_floats.isdisjoint(node.operands):
        graph.from_floats.update(terms)
    if count:
        graph.counts.update(dict.fromkeys(terms, count))
    for value in terms.keys() & graph.counts.keys():  # Paddle may have declared a number of rows that it cannot know
        value.shape = (-1, *value.shape[1:])
