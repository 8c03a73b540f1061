"""Converts the ops of one block, each with its registered converter."""

import contextlib

from conformance.convert import kinds, layout, padding, registry
from conformance.convert.branches import join_branches
from conformance.convert.graph import Graph
from conformance.convert.registry import Converter, converters
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program import keeping
from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Program

_MOVES = ("assign", "reshape", "transpose", "unsqueeze")
"""The layout pass adds these. Between two ops that are kept in fp32, they must not round."""


def convert_block(graph: Graph, program: Program, route: str = "lowered") -> None:
    """Convert the ops of a program, or of a block in it. Those that cannot be are added to `graph.refusals`."""
    by_kind = converters(route)
    join_branches(program)
    layout.to_channels_first(program)
    program.prune()
    for node in program.nodes:
        try:
            if node.kind not in by_kind:
                raise Unsupported(registry.why_no_converter(node.kind, route))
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
        results = zip(node.outputs, registry.checked(convert(graph, node), convert), strict=False)
        terms = {value: term.to(graph.dtype(value)) for value, term in results}
    graph.measures.update(terms if is_shape_arithmetic or node.kind in SHAPE_READERS else {})
    graph.unrounded.update(terms if is_kept else {})
    graph.terms.update({value: term.to(graph.dtype(value)) for value, term in terms.items()})
    if node.kind in kinds.ON_THE_HOST and not graph.from_floats.isdisjoint(node.operands):
        graph.from_floats.update(terms)
    if count:
        graph.counts.update(dict.fromkeys(terms, count))
    for value in terms.keys() & graph.counts.keys():  # Paddle may have declared a number of rows that it cannot know
        value.shape = (-1, *value.shape[1:])
