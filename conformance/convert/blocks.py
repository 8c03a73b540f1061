"""Converts the ops of one block, each with its registered converter."""

import contextlib
import copy
import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from conformance.convert import complex_numbers, counting, kinds, layout, padded_ops, padding, registry
from conformance.convert.branches import join_branches
from conformance.convert.fusing import Fused
from conformance.convert.graph import Graph
from conformance.convert.registry import Converter, converters
from conformance.convert.sizes import Axis, Size
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program import keeping
from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Program, Value

_MOVES = ("assign", "reshape", "transpose", "unsqueeze")
"""The layout pass adds these. Between two ops that are kept in fp32, they must not round."""
_READ_NO_ELEMENTS = (*SHAPE_READERS, "array_length")


def convert_block(graph: Graph, program: Program, route: str = "lowered", is_outermost: bool = False) -> None:
    """Convert the ops of a program, or of a block in it. Those that cannot be are added to `graph.refusals`."""
    by_kind = converters(route)
    join_branches(program)
    layout.to_channels_first(program)
    program.prune()
    lost: set[Value] = set()  # the lists and complex tensors that refused ops would have given
    for node in program.nodes:
        values = (value for op in (node.body.nodes if isinstance(node, Fused) else [node]) for value in op.outputs)
        if is_outermost:
            graph.origin = " ".join(dict.fromkeys(filter(None, (graph.op_names.get(each.name) for each in values))))
        try:
            if node.kind not in by_kind:
                raise Unsupported(registry.why_no_converter(node.kind, route))
            if lost.isdisjoint(node.operands):
                _convert_or_leave(graph, node, by_kind[node.kind])
                continue
        except Unsupported as refusal:
            graph.refusals[f"{node.kind}: {refusal}"] += 1
        graph.terms.update({value: Term(graph, value.name, graph.dtype(value) or "bool") for value in node.outputs})
        lost.update(value for value in node.outputs if not value.dtype)


def results_of(graph: Graph, block: Program, arguments: Sequence[Value] = ()) -> list[Value]:
    """Convert a copy of the block, so that it can be converted again. Raise if any of its ops is refused."""
    shared = [*block.captured(), *(node.saved for node in block.walk())]
    block = copy.deepcopy(block, {id(each): each for each in shared})
    for argument, value in zip(block.inputs, arguments, strict=True):
        bind(graph, argument, value)
    earlier, graph.refusals = graph.refusals, Counter()
    try:
        convert_block(graph, block)
        if graph.refusals:
            raise Unsupported("; ".join(graph.refusals))
    finally:
        graph.refusals = earlier
    return block.outputs


def lowered_form(node: Node, given: Sequence[Value | None]) -> Converter | None:
    """Return what converts a plugin's node to plain ONNX, if it needs nothing but constants and the `given` values."""
    operands = node.body.captured() if isinstance(node, Fused) else node.operands
    if not all(value.constant is not None or value in given for value in operands):
        return None
    if isinstance(node, Fused):
        return lambda graph, _: list(map(graph.term, results_of(graph, node.body)))
    return converters().get(node.kind)


def bind(graph: Graph, value: Value, source: Value) -> Term:
    """Make `value` another name for `source`, and return its tensor."""
    facts = graph.facts[value] = dataclasses.replace(graph.about(source))
    if facts.items is None:
        facts.sizes = counting.sizes_of(graph, source) if "int" in source.dtype else None
        is_like = value.rank == source.rank and not facts.is_unset
        declared = [-1 if number in facts.padded else extent for number, extent in enumerate(value.shape)]
        value.shape = tuple(map(_known, source.shape, declared)) if is_like else source.shape
        value.dtype = source.dtype
    graph.terms[value] = graph.term(source if facts.items is None else 0)
    return graph.terms[value]


def _known(extent: int, otherwise: int) -> int:
    return extent if extent >= 0 else otherwise


def emit(graph: Graph, kind: str, inputs: Sequence[Any], like: Value, rank: int, **attributes: Any) -> Value:
    """Convert an op that is not in the program, and return its result. That has the dtype of `like`."""
    result = Value(kind, like.dtype, (-1,) * rank)
    _convert(graph, Node(kind, list(inputs), [result], attributes), converters()[kind])
    return result


@contextlib.contextmanager
def trial(graph: Graph, nested: bool = False) -> Iterator[None]:
    """Convert something only to learn about it. Unless its tensors are used, they are left out of the engine."""
    exceeded = list(graph.exceeded)
    graph.depth += nested
    try:
        yield
    finally:
        graph.depth -= nested
        graph.exceeded = exceeded


def _convert_or_leave(graph: Graph, node: Node, convert: Converter) -> None:
    """A place in a model that a pattern's plugin refuses keeps its own ops."""
    try:
        _convert(graph, node, convert)
    except Unsupported as refusal:
        if not (graph.is_model and isinstance(node, Fused) and (plain := lowered_form(node, node.inputs))):
            raise
        graph.declined[f"{node.kind}: {refusal}"] += 1
        _convert(graph, node, plain)


def _convert(graph: Graph, node: Node, convert: Converter) -> None:
    """Convert one node. Arithmetic on shapes stays in fp32, because fp16 cannot count past 2,048."""
    computed = [value for value in node.operands if value.constant is None]
    is_shape_arithmetic = bool(computed) and all(value in graph.measures for value in computed) and not node.blocks
    is_shape_arithmetic &= all(value.rank <= 1 and -1 not in value.shape for value in node.outputs)
    is_added_move = not node.saved and node.kind in _MOVES and node.inputs[0] in graph.unrounded
    is_kept = keeping.is_kept(node) or is_added_move
    varies = node.kind not in _READ_NO_ELEMENTS and any(graph.about(value).varies for value in computed)
    for value in node.outputs:
        graph.about(value).varies = varies
    if len(computed) == 1 and not node.blocks and "dtype" not in node.attributes:
        _pass_on_correction(computed[0], node)
    _pass_on_rank(computed, node)

    def plainly(node: Node) -> Sequence[Term]:
        return registry.checked(convert(graph, node), convert)

    ends = Node("", [*node.inputs, node.outputs], []).operands
    way = complex_numbers if any(value.complex_shape is not None for value in ends) else padded_ops
    with graph.in_fp32(node.operands) if is_shape_arithmetic or is_kept else contextlib.nullcontext():
        graph.clamping = node.kind if graph.is_model and node.kind in kinds.MASKING else None
        results = zip(node.outputs, way.converted(graph, node, plainly), strict=False)
        graph.clamping = None
        terms = {value: term.to(graph.dtype(value) or term.dtype) for value, term in results}
    graph.measures.update(terms if is_shape_arithmetic or node.kind in SHAPE_READERS else {})
    graph.unrounded.update(terms if is_kept else {})
    graph.terms.update({value: term.to(graph.dtype(value) or term.dtype) for value, term in terms.items()})
    _note_counts(graph, [value for value in node.outputs if value in terms and value in graph.counts])
    if not node.blocks:
        counting.follow(graph, node)


def _pass_on_correction(operand: Value, node: Node) -> None:
    """Where Paddle has declared a wrong type for an op's result, it repeats that for the ops that read it."""
    for value in node.outputs if operand.saved_dtype != operand.dtype else ():
        if value.dtype == operand.saved_dtype:
            value.dtype = operand.dtype
            value.shape = operand.shape if node.kind == "assign" else value.shape


def _pass_on_rank(operands: Sequence[Value], node: Node) -> None:
    """Where Paddle has declared a wrong rank, as for an item of a list, it repeats that in elementwise results."""
    is_elementwise = node.kind in kinds.POINTWISE or node.kind in kinds.BROADCASTING
    if is_elementwise and any(value.rank != value.saved_rank for value in operands):
        rank = max(value.rank for value in (node.inputs[:1] if node.kind in kinds.POINTWISE else node.operands))
        if node.outputs[0].rank != rank:
            node.outputs[0].shape = (-1,) * rank


def _note_counts(graph: Graph, values: Sequence[Value]) -> None:
    """Mark the results whose converter has put their number of rows into `graph.counts`."""
    axes: dict[Term, Axis] = {}
    for value in values:
        value.shape = (-1, *value.shape[1:])
        if (count := graph.counts[value]) not in axes:
            room = counting.axis_of(graph, value, 0).room
            axes[count] = Axis(Size.unknown(count.to("int64").reshape(), True, 0, room), room)
        padding.mark(graph, value, [axes[count], *[None] * (value.rank - 1)])
