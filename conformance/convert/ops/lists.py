"""Converters for lists of tensors. One whose length varies is a single tensor, with the list as its first axis."""

import numpy as np

from conformance.convert import padding
from conformance.convert.blocks import bind, emit
from conformance.convert.counting import axes_of, axis_of, sizes_in
from conformance.convert.graph import Graph
from conformance.convert.registry import converter
from conformance.convert.sizes import Axis, Size, larger
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value


def _constant(*numbers: int) -> Value:
    return Value("constant", "int64", (len(numbers),), np.array(numbers, np.int64))


def _integers(graph: Graph, sizes: list[Size]) -> Value:
    term = graph.ints([graph.term(size.extent) for size in sizes])
    value = graph.holding(term, "int64", [len(sizes)], any(size.varies for size in sizes))
    graph.about(value).sizes = sizes
    return value


def _is_ragged(graph: Graph, items: list[Value]) -> bool:
    return any(graph.about(item).padded for item in items)


def stacked(graph: Graph, value: Value, like: Value) -> Value:
    """Return a list as one tensor. If it is empty, `like` is another list that shows what its items would be."""
    items, others = graph.about(value).items, graph.about(like).items
    if items is None or not (items or others is None or others):
        return value
    if _is_ragged(graph, [*items, *(others or ())]):
        raise Unsupported("it keeps tensors of varying size in a list whose length varies too. Pass a fixed batch size")
    if items:
        return emit(graph, "stack", [items], items[0], items[0].rank + 1, axis=0)
    example = others[0] if others else like
    axes = [Axis(Size(0), Size(0)), *axes_of(graph, example)[0 if others else 1 :]]
    return padding.zeros(graph, example.dtype, axes)


def _length(graph: Graph, value: Value) -> Size:
    items = graph.about(value).items
    return axis_of(graph, value, 0).count if items is None else Size(len(items))


@converter("create_array")
def create(graph: Graph, node: Node) -> Term:
    graph.about(node.outputs[0]).items = []
    return graph.term(0)


@converter("array_length")
def length(graph: Graph, node: Node) -> Term:
    return bind(graph, node.outputs[0], _integers(graph, [_length(graph, node.inputs[0])]))


@converter("array_write")
def write(graph: Graph, node: Node) -> Term:
    held, x, index = node.inputs
    [at], items = sizes_in(graph, [index], "index"), graph.about(held).items
    if items is not None and at.constant is not None and 0 <= at.number <= len(items):
        graph.about(node.outputs[0]).items = [*items[: at.number], x, *items[at.number + 1 :]]
        return graph.term(0)
    single = Value("list", "", ())
    graph.about(single).items = [x]
    whole, item = stacked(graph, held, single), stacked(graph, single, single)
    old, *others = axes_of(graph, whole)
    count = larger(old.count, at + 1)
    room = count.most or old.room + 1
    is_hit = padding.along(graph, room, 0, item.rank).equals(at.extent)
    term = graph.term(item).where(is_hit, padding.fitted(graph.term(whole), 0, item.rank, old.room, room))
    result = graph.holding(term, x.dtype, item.shape)
    padding.mark(graph, result, [Axis(count, room), *others])
    return bind(graph, node.outputs[0], result)


@converter("array_read", "slice_array_dense")
def read(graph: Graph, node: Node) -> Term:
    held, index = node.inputs
    [at], items = sizes_in(graph, index, "index"), graph.about(held).items
    if items is not None and at.constant is not None and -len(items) <= at.number < len(items):
        return bind(graph, node.outputs[0], items[at.number])
    whole = stacked(graph, held, held)
    if not whole.dtype:
        raise Unsupported("it reads from an empty list")
    bounds = [_integers(graph, [at]), _integers(graph, [at + 1])]
    return bind(
        graph,
        node.outputs[0],
        emit(graph, "slice", [whole, *bounds], whole, whole.rank - 1, axes=[0], decrease_axis=[0]),
    )


@converter("array_to_tensor")
def join(graph: Graph, node: Node) -> Term:
    held, stacks = node.inputs[0], node["use_stack"]
    if items := graph.about(held).items:
        kind, inputs = ("stack", [items]) if stacks else ("concat", [items, _constant(node["axis"])])
        return bind(
            graph, node.outputs[0], emit(graph, kind, inputs, items[0], items[0].rank + stacks, axis=node["axis"])
        )
    if items is not None:
        raise Unsupported("it joins an empty list")
    axis = node["axis"] % (held.rank - 1 + stacks)
    order = [*range(1, axis + 1), 0, *range(axis + 1, held.rank)]
    result = emit(graph, "transpose", [held], held, held.rank, perm=order)
    padding.mark(graph, result, [axes_of(graph, held)[number] for number in order])
    if not stacks:
        result = emit(graph, "flatten", [result], held, held.rank - 1, start_axis=axis, stop_axis=axis + 1)
    return bind(graph, node.outputs[0], result)
