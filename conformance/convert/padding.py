"""Pads, cuts, masks and lines up the tensors whose size varies. `conformance.convert.sizes` says what those are."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.convert.counting import axes_of, axis_of
from conformance.convert.graph import Graph
from conformance.convert.sizes import Axis, Size, chosen, larger, smaller
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.onnx_tools.padded import EXCEEDED
from conformance.precision import is_float
from conformance.program.model import Value

ACROSS = "it reads across the rows of a result whose size depends on the data"
NO_BOUND = "the program sets no bound on a size that depends on the data: pass --max-length"

Labels = Sequence[Hashable]
"""A name for each axis of a tensor. Axes with the same name correspond. One named None must not be padded."""


def with_room(graph: Graph, count: Size) -> Axis:
    """Return an axis for `count` elements. If the program sets no bound, the engine checks the one that it assumes."""
    if most := count.most:
        return Axis(count, larger(most, Size(0)))
    if graph.depth or not (graph.max_length or graph.can_measure):
        raise Unsupported(NO_BOUND)
    room = Size(graph.max_length or max(graph.largest_of(count.extent), 1))
    graph.exceeded.append((count.extent > room.number, room))
    graph.caveats.append(
        f"the program sets no bound on a size that depends on the data, so the engine has room for {room.number}. "
        f"Past that, its output {EXCEEDED} is not 0. --max-length sets the room"
    )
    return Axis(smaller(count, room), room)


def mark(graph: Graph, value: Value, axes: Sequence[Axis | None]) -> None:
    """Note the axes of a result. Paddle may have declared an extent that it cannot know."""
    facts = graph.about(value)
    facts.axes = {number: axis for number, axis in enumerate(axes) if axis}
    declared = value.shape if value.rank == len(axes) else [-1] * len(axes)
    extents = (
        extent if not axis else None if axis.count.varies else axis.count.constant
        for extent, axis in zip(declared, axes, strict=True)
    )
    value.shape = tuple(-1 if extent is None else extent for extent in extents)
    facts.varies |= bool(facts.padded)


def along(graph: Graph, room: Size, number: int, rank: int) -> Term:
    """Return the positions on axis `number`, in a shape that broadcasts against a tensor of that rank."""
    return graph.range(room.extent).reshape(-1, *[1] * (rank - 1 - number))


def taken(x: Term, number: int, positions: Term, count: Size) -> Term:
    """Return the elements at these positions of an axis. One that is out of range stands for the nearest end."""
    return x.then("Gather", positions.at_most((count - 1).extent).at_least(0), axis=number)


def fitted(x: Term, number: int, rank: int, old: Size, new: Size) -> Term:
    """Pad or cut axis `number` of `x`, from the extent `old` to `new`."""
    if not old.is_at_least(new):
        amounts = [0] * (rank + number) + [larger(new - old, Size(0)).extent] + [0] * (rank - 1 - number)
        numbers = x.to("int32") if x.dtype == "bool" else x
        x = numbers.then("Pad", x.graph.ints(amounts)).to(x.dtype)
    return x if new.is_at_least(old) else x.then("Slice", [0], x.graph.ints([new.extent]), [number])


def masked(x: Term, number: int, rank: int, axis: Axis, fill: float) -> Term:
    """Put `fill` into the padding of an axis. For integers and booleans, an infinity means the end of the range."""
    if not axis.count.varies:
        return x
    if x.dtype == "bool":
        fill = fill > 0
    elif not is_float(x.dtype) and np.isinf(fill):
        fill = np.iinfo(x.dtype).max if fill > 0 else np.iinfo(x.dtype).min
    return x.where(along(x.graph, axis.room, number, rank) < axis.count.extent, fill)


def lined_up(
    graph: Graph,
    operands: Sequence[tuple[Value, Labels]],
    fills: Mapping[Any, float] | None = None,
    broadcasts: bool = False,
) -> tuple[list[Value], dict[Any, Axis]]:
    """Return unpadded stand-ins for the operands, and the axis of each label that is padded in any of them.

    Axes with the same label get the same room. With `broadcasts`, one whose count turns out to be 1 is repeated. The
    padding of a label in `fills` is set to that number.
    """
    padded = [labels[number] for value, labels in operands for number in graph.about(value).padded]
    if None in padded:
        raise Unsupported(ACROSS)
    axes = {}
    for label in dict.fromkeys(padded):
        every = [
            axis_of(graph, value, at) for value, labels in operands for at, own in enumerate(labels) if own == label
        ]
        axes[label] = _broadcast(every) if broadcasts else _same(every)
    stand_ins = []
    for value, labels in operands:
        if axes.keys().isdisjoint(labels):
            stand_ins.append(value)
            continue
        x, shape = graph.term(value), list(value.shape)
        for number, own in enumerate(axes_of(graph, value)):
            if (common := axes.get(labels[number])) and not (broadcasts and own.count == 1):
                if broadcasts and own.count != common.count:
                    x = taken(x, number, graph.range(common.room.extent), own.count)
                else:
                    x = fitted(x, number, value.rank, own.room, common.room)
                if fills and labels[number] in fills:
                    x = masked(x, number, value.rank, common, fills[labels[number]])
                shape[number] = -1
        stand_ins.append(graph.holding(x, value.dtype, shape))
    return stand_ins, axes


def _same(axes: Sequence[Axis]) -> Axis:
    """Return one axis for several that the program requires to be equally long."""
    count = min((axis.count for axis in axes), key=lambda size: size.varies)
    return Axis(count, functools.reduce(smaller, (axis.room for axis in axes)) if count.varies else count)


def _broadcast(axes: Sequence[Axis]) -> Axis:
    first, *others = [axis for axis in axes if axis.count != 1]
    for other in others:
        if first.count.constant is not None or other.count.constant is not None:
            first = other if first.count.constant is None else first
        elif first.count != other.count:
            first = Axis(chosen(first.count.extent.equals(1), other.count, first.count), larger(first.room, other.room))
    return first


def zeros(graph: Graph, dtype: str, axes: Sequence[Axis]) -> Value:
    rooms = graph.ints([graph.term(axis.room.extent) for axis in axes] or [])
    value = graph.holding(graph.term(0), dtype, [-1] * len(axes))
    graph.terms[value] = graph.constant(0, graph.dtype(value)).then("Expand", rooms)
    mark(graph, value, axes)
    return value
