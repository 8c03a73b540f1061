"""The converter for branches."""

import dataclasses

import onnx

from conformance.convert import padding
from conformance.convert.blocks import bind, results_of
from conformance.convert.counting import axes_of, sizes_of
from conformance.convert.graph import Graph
from conformance.convert.ops.lists import stacked
from conformance.convert.registry import converter
from conformance.convert.sizes import Axis, Facts, Size, chosen, larger, smaller
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Program, Value


@converter("if")
def branch(graph: Graph, node: Node) -> list[Term]:
    """Compute both sides and select, or else write an `If`.

    On dynamic shapes, TensorRT-RTX cannot build a nested `If`, and version 1.6 gives wrong rows after any other. Nor
    can its sides differ in shape. But a side may be invalid, or a loop in it endless, unless its condition holds.
    """
    facts = graph.about(node.inputs[0])
    if facts.truth is not None and node.inputs[0].constant is None:
        results = results_of(graph, node.blocks[not facts.truth])
        return [bind(graph, value, result) for value, result in zip(node.outputs, results, strict=True)]
    condition = graph.cast(node.inputs[0], "bool").reshape()
    earlier = len(graph.exceeded)
    pairs = list(
        zip(*(_side(graph, *each) for each in zip(node.blocks, (condition, ~condition), strict=True)), strict=True)
    )
    has_loop = any(inner.kind == "while" for block in node.blocks for inner in block.walk())
    is_dynamic = any(-1 in value.shape for value in node.outputs)
    if any(_differ(graph, *pair) for pair in pairs) or graph.exceeded[earlier:]:
        if has_loop:
            raise Unsupported("its branches hold a loop, and give results whose shapes may differ")
    elif has_loop or not is_dynamic or (node.inputs[0] in graph.measures and not facts.varies):
        then_branch, else_branch = (_body(graph, block) for block in node.blocks)
        terms = graph.multi("If", len(pairs), condition, then_branch=then_branch, else_branch=else_branch)
        for value, pair in zip(node.outputs, pairs, strict=True):
            _note_choice(graph, graph.about(value), facts, condition, *pair)
            # A converter may have corrected what the saved program declares.
            if not graph.about(pair[0]).is_unset:
                value.dtype, value.shape = pair[0].dtype, value.shape if value.rank == pair[0].rank else pair[0].shape
        return [Term(graph, each.name, graph.dtype(value)) for each, value in zip(terms, node.outputs, strict=True)]
    selected = [_selected(graph, facts, condition, *pair) for pair in pairs]
    return [bind(graph, value, result) for value, result in zip(node.outputs, selected, strict=True)]


def _side(graph: Graph, block: Program, is_taken: Term) -> list[Value]:
    earlier = len(graph.exceeded)
    results = results_of(graph, block)
    graph.exceeded[earlier:] = [(is_past & is_taken, room) for is_past, room in graph.exceeded[earlier:]]
    return results


def _body(graph: Graph, block: Program) -> onnx.GraphProto:
    """Each result comes from a layer of its own. TensorRT-RTX cannot build some branches that end in a transpose."""

    def write() -> list[Term]:
        terms = map(graph.term, results_of(graph, block))
        return [x if x.dtype == "bool" else x.at_least(x) for x in terms]

    return graph.subgraph([], write)


def _differ(graph: Graph, first: Value, second: Value) -> bool:
    """Return whether two values may have different shapes, as far as the saved program shows."""
    if any(each.padded or each.items is not None for each in map(graph.about, (first, second))):
        return True
    pairs = zip(first.shape, second.shape, strict=False)
    return first.rank != second.rank or any(one != other and -1 not in (one, other) for one, other in pairs)


def _selected(graph: Graph, facts: Facts, condition: Term, one: Value, other: Value) -> Value:
    """Return `one` if the condition holds, and otherwise `other`. An axis on which they differ is padded."""
    one, other = stacked(graph, one, other), stacked(graph, other, one)
    if graph.about(one).items is not None:  # both lists are empty
        return one
    if one.rank != other.rank:
        unset, real = (one, other) if graph.about(one).is_unset else (other, one)
        if not graph.about(unset).is_unset:
            raise Unsupported("its branches give results of different ranks")
        return real
    terms, axes = [graph.term(one), graph.term(other)], list[Axis | None]([None] * one.rank)
    if _differ(graph, one, other):
        for number, pair in enumerate(zip(axes_of(graph, one), axes_of(graph, other), strict=True)):
            if any(axis.count.varies for axis in pair) or one.shape[number] != other.shape[number]:
                first, second = _given(pair[0], facts.if_true), _given(pair[1], facts.if_false)
                room = larger(first.room, second.room)
                count = smaller(chosen(condition, first.count, second.count), room)
                axes[number] = Axis(count, room if count.varies else count)
                terms = [
                    padding.fitted(x, number, one.rank, own.room, room) for x, own in zip(terms, pair, strict=True)
                ]
    result = graph.holding(terms[0].where(condition, terms[1]), one.dtype, one.shape)
    padding.mark(graph, result, axes)
    _note_choice(graph, graph.about(result), facts, condition, one, other)
    return result


def _given(axis: Axis, positive: list[Size]) -> Axis:
    """Return the axis with no more room than it needs where these sizes are above 0."""
    bounds = (size + axis.count - 1 for size in positive)
    room = next((smaller(bound, axis.room) for bound in bounds if axis.count.varies and not bound.varies), axis.room)
    return dataclasses.replace(axis, room=larger(room, Size(0)))


def _note_choice(graph: Graph, result: Facts, facts: Facts, condition: Term, one: Value, other: Value) -> None:
    """Pass on what is known about the two sides' integers, or about the flag with which `break` leaves a loop."""
    if one.dtype == "bool" and graph.about(one).truth:
        result.if_false = facts.if_false + graph.about(other).if_false
    if "int" in one.dtype and result.varies and not result.padded:
        first, second = sizes_of(graph, one), sizes_of(graph, other)
        if first and second and len(first) == len(second):
            result.sizes = [chosen(condition, *pair) for pair in zip(first, second, strict=True)]
