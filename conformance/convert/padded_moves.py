"""Formulas for the ops that move elements across a padded axis, or to a position that varies."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from conformance.convert.counting import axes_of, sizes_in
from conformance.convert.graph import Graph, fixed
from conformance.convert.padding import along, fitted, lined_up, mark, taken, with_room
from conformance.convert.sizes import Axis, Size, chosen, larger, smaller
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value

_FAR = 2**31 - 1
"""Paddle writes this, or more, for a slice that runs to the end."""


def _product(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes, start=Size(1))


def merged(axes: Sequence[Axis]) -> Axis:
    return Axis(_product([axis.count for axis in axes]), _product([axis.room for axis in axes]))


def _concat(graph: Graph, node: Node) -> list[Term]:
    parts, rank = node.inputs[0], node.outputs[0].rank
    joined = fixed(node.inputs[1], "axis")[0] % rank
    labels = [[f"part{index}" if at == joined else at for at in range(rank)] for index in range(len(parts))]
    values, common = lined_up(graph, list(zip(parts, labels, strict=True)))
    result, whole = graph.term(values[0]), axes_of(graph, parts[0])[joined]
    for part, value in zip(parts[1:], values[1:], strict=True):
        own = axes_of(graph, part)[joined]
        count, room = whole.count + own.count, whole.room + own.room
        if not whole.count.varies:
            result = result.then("Concat", value, axis=joined)
        elif own.room != 0:
            room = smaller(room, count.most or room)
            later = graph.term(value)
            if own.room != 1:
                later = taken(later, joined, graph.range(room.extent) - whole.count.extent, own.room)
            is_earlier = along(graph, room, joined, rank) < whole.count.extent
            result = fitted(result, joined, rank, whole.room, room).where(is_earlier, later)
        whole = Axis(count, room)
    mark(graph, node.outputs[0], [whole if number == joined else common.get(number) for number in range(rank)])
    return [result]


def _from_start(bound: Size, count: Size) -> Size:
    """Return the position for a bound that may count from the end."""
    if bound.is_at_least(_FAR):
        return count
    if bound.is_at_least(0) or Size(-1).is_at_least(bound):
        return bound if bound.is_at_least(0) else bound + count
    return chosen(bound.extent < 0, bound + count, bound)


def _stretch(graph: Graph, axis: Axis, start: Size, end: Size, step: int, is_index: bool) -> tuple[Size, Axis]:
    """Return the first position of a slice, and its axis. One element at a position that varies is taken to exist."""
    first, last = _from_start(start, axis.count), _from_start(end, axis.count)
    if is_index or (start.varies and end - start == 1 and step == 1):
        return first, Axis(Size(1), Size(1))
    if step > 0:
        first = larger(first, Size(0))
        span = smaller(last, axis.count) - first
    else:
        first = smaller(first, axis.count - 1)
        span = first - larger(last, Size(-1))
    count = (larger(span, Size(0)) + (abs(step) - 1)) // abs(step)
    bounds = [count.most, axis.room, Size(0) - start if start.constant and start.number < 0 < step else None]
    if (end - start).constant is not None and (end - start).number * step > 0:
        bounds.append(Size(abs((end - start).number)))
    return first, Axis(count, functools.reduce(smaller, filter(None, bounds)) if count.varies else count)


def _slices(
    graph: Graph, node: Node, bounds: Sequence[Value], dropped: Sequence[int]
) -> dict[int, tuple[Size, int, Axis]]:
    """Return the first position, the step and the new axis, for each axis that the op slices."""
    x, axes = node.inputs[0], axes_of(graph, node.inputs[0])
    starts, ends = (sizes_in(graph, each, "bounds") for each in bounds[:2])
    steps = fixed(bounds[2], "step") if bounds[2:] else [1] * len(starts)
    slices = {}
    for listed, start, end, step in zip(node["axes"], starts, ends, steps, strict=True):
        number = listed % x.rank
        first, axis = _stretch(graph, axes[number], start, end, step, number in dropped)
        slices[number] = first, step, axis
    return slices


def _part(graph: Graph, x: Value, slices: dict[int, tuple[Size, int, Axis]]) -> tuple[Term, list[Axis]]:
    term, axes = graph.term(x), axes_of(graph, x)
    for number, (first, step, axis) in slices.items():
        if first == 0 and step == 1:
            term = fitted(term, number, x.rank, axes[number].room, axis.room)
        else:
            term = taken(term, number, graph.range(axis.room.extent) * step + first.extent, axes[number].room)
        axes[number] = axis
    return term, axes


def _slice(graph: Graph, node: Node) -> list[Term]:
    x = node.inputs[0]
    listed = sorted(axis % x.rank for axis in node.attributes.get("decrease_axis", ()))
    term, axes = _part(graph, x, _slices(graph, node, node.inputs[1:], listed))
    dropped = listed[len(listed) - (x.rank - node.outputs[0].rank) :]  # a Paddle 2.x model keeps one axis
    mark(graph, node.outputs[0], [axis for number, axis in enumerate(axes) if number not in dropped])
    return [term.then("Squeeze", dropped) if dropped else term]


def _split(graph: Graph, node: Node) -> list[Term]:
    x = node.inputs[0]
    number = fixed(node.inputs[-1], "axis")[0] % x.rank
    whole = axes_of(graph, x)[number]
    sizes = (
        sizes_in(graph, node.inputs[1], "sections")
        if node.kind == "split"
        else [whole.count // node["num"]] * node["num"]
    )
    rest = whole.count - sum(sizes, Size(1))  # what the others leave to a section of -1
    sizes = [
        each if each.is_at_least(0) else rest if each == -1 else chosen(each.extent < 0, rest, each) for each in sizes
    ]
    results = []
    for value, size, first in zip(node.outputs, sizes, itertools.accumulate(sizes, initial=Size(0)), strict=False):
        room = smaller(size.most or whole.room, whole.room) if size.varies else size
        term, axes = _part(graph, x, {number: (first, 1, Axis(size, room))})
        mark(graph, value, axes)
        results.append(term)
    return results


def _flip(graph: Graph, node: Node) -> list[Term]:
    x, axes = node.inputs[0], axes_of(graph, node.inputs[0])
    term, _ = _part(graph, x, {number % x.rank: (axes[number].count - 1, -1, axes[number]) for number in node["axis"]})
    mark(graph, node.outputs[0], axes)
    return [term]


def _set_value(graph: Graph, node: Node) -> list[Term]:
    """Each element of the result chooses between the old one and the new one that would land on it."""
    x, axes = node.inputs[0], axes_of(graph, node.inputs[0])
    if node["none_axes"]:
        raise Unsupported("an index that adds an axis is not converted")
    if node.kind == "set_value":
        numbers = np.reshape(node["values"], node["shape"])
        value = graph.holding(graph.constant(numbers, graph.dtype(x)), x.dtype, numbers.shape)
    else:
        value = node.inputs[1]
    dropped = [number % x.rank for number in node["decrease_axes"]]
    slices = _slices(graph, node, node.inputs[-3:], dropped)
    kept = [number for number in range(x.rank) if number not in dropped]
    given = dict(zip(kept[::-1], axes_of(graph, value)[::-1], strict=False))
    shape = [graph.term(given[number].room.extent) if number in given else 1 for number in range(x.rank)]
    new, inside = graph.op("Reshape", value, graph.ints(shape)), []
    for number, axis in enumerate(axes):
        first, step, part = slices.get(number, (Size(0), 1, axis))
        offsets = (graph.range(axis.room.extent) - first.extent) * int(np.sign(step))
        places = offsets // abs(step)
        if number in slices:
            is_hit = (offsets >= 0) & (places * abs(step)).equals(offsets) & (places < part.count.extent)
            inside.append(is_hit.reshape(-1, *[1] * (x.rank - 1 - number)))
        if (
            (own := given.get(number))
            and own.count != 1
            and (number in slices or own.count.varies or axis.count.varies)
        ):
            new = taken(new, number, places, own.count)
    mark(graph, node.outputs[0], axes)
    return [new.where(functools.reduce(operator.and_, inside, graph.constant(True, "bool")), graph.term(x))]


def _flatten(graph: Graph, node: Node) -> list[Term]:
    x, axes = node.inputs[0], axes_of(graph, node.inputs[0])
    start, stop = node["start_axis"] % x.rank, node["stop_axis"] % x.rank + 1
    return [_reshaped(graph, node, axes, [*axes[:start], merged(axes[start:stop]), *axes[stop:]])]


def _reshape(graph: Graph, node: Node) -> list[Term]:
    old, sizes = axes_of(graph, node.inputs[0]), sizes_in(graph, node.inputs[1], "shape")
    wanted = [old[number].count if size == 0 else size for number, size in enumerate(sizes)]
    left, others = list(old), []
    for size in wanted:  # what both sides have cancels, so that an inferred extent need not seem to vary
        if match := next((axis for axis in left if axis.count == size), None):
            left.remove(match)
        elif size != -1:
            others.append(size)
    count, room = merged(left).count // _product(others), merged(left).room
    inferred = Axis(count, room // _product([each for each in others if not each.varies]) if count.varies else count)
    new, unbounded = [], [size for size in wanted if size.varies and not size.most]
    for size in wanted:
        same = next((axis for axis in old if axis.count == size), None)
        is_free = unbounded == [size]  # if several had room for all the elements, the result would be vast
        new.append(inferred if size == -1 else same or (Axis(size, room) if is_free else with_room(graph, size)))
    return [_reshaped(graph, node, old, new)]


def _reshaped(graph: Graph, node: Node, old: Sequence[Axis], new: Sequence[Axis]) -> Term:
    """Return the node's first input in new axes. Unless the padding stays where it is, each element is looked up."""
    x = graph.term(node.inputs[0])
    mark(graph, node.outputs[0], new)
    shape = graph.ints([graph.term(axis.room.extent) for axis in new] or [])
    if _keeps_padding(old, new):
        return x.then("Reshape", shape)
    (old, old_row), (new, new_row) = _without_row(old), _without_row(new)
    row = math.gcd(old_row, new_row)  # so many elements stay together
    old, new = (
        [*axes, Axis(Size(length // row), Size(length // row))] for axes, length in ((old, old_row), (new, new_row))
    )
    index, source, stride = graph.term(0), graph.term(0), Size(1)
    for number, axis in enumerate(new):
        index = index * axis.count.extent + along(graph, axis.room, number, len(new))
    for axis in reversed(old):
        count = larger(axis.count, Size(1)).extent
        source += (index - index // count * count) * stride.extent
        index, stride = index // count, stride * axis.room
    return taken(x.reshape(-1, row), 0, source.reshape(-1), stride).then("Reshape", shape)


def _without_row(axes: Sequence[Axis]) -> tuple[Sequence[Axis], int]:
    """Return the axes without the static ones at the end, and the number of elements in those."""
    static = list(itertools.takewhile(lambda axis: axis.count.constant, reversed(axes)))
    return axes[: len(axes) - len(static)], math.prod(axis.count.number for axis in static)


def _keeps_padding(old: Sequence[Axis], new: Sequence[Axis]) -> bool:
    """Return whether both sides have the same axes, up to one that has only static ones after it."""
    (old, old_row), (new, new_row) = (_without_row([axis for axis in axes if axis.count != 1]) for axes in (old, new))
    return bool(old and new) and old[:-1] == new[:-1] and old[-1].room * old_row == new[-1].room * new_row


FORMULAS: dict[str, Callable[[Graph, Node], list[Term]]] = {
    "concat": _concat,
    "flatten": _flatten,
    "flip": _flip,
    "reshape": _reshape,
    **dict.fromkeys(("set_value", "set_value_with_tensor"), _set_value),
    **dict.fromkeys(("slice", "strided_slice"), _slice),
    **dict.fromkeys(("split", "split_with_num"), _split),
}
