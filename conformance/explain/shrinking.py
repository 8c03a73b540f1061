"""The moves that make a program smaller. A move is plain data, and still means the same after other moves."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from conformance.cases.point import FedProgram, Point, Tensor
from conformance.errors import Finding
from conformance.explain import inner_values
from conformance.program import editing, listing, pir
from conformance.program.flow import Flow, named
from conformance.program.model import Value

Move = tuple[Any, ...]
"""The name of a method of `Shrinker`, and its arguments. An op goes by the number of its first result."""

_MOST_MULTIPLE = 4


def size(subject: FedProgram) -> tuple[int, ...]:
    """Return what the reducer minimizes, with the most important first. Every move lowers it."""
    flow = Flow(subject.program)
    tensors = [*subject.weights, *(tensor for point in subject.points for tensor in point.inputs)]
    dynamic = sum(value.shape.count(-1) for value in flow.feeds.values())
    elements = sum(math.prod(tensor.shape) for tensor in tensors)
    return len(listing.computing_ops(flow)), len(flow.fetches), len(subject.points), dynamic, elements


class Shrinker:
    """Lists and makes the moves of one subject. `store` gives the values and shapes that a smaller one needs."""

    def __init__(self, subject: FedProgram, store: inner_values.Observer, storage: str) -> None:
        self._subject, self._store, self._storage = subject, store, storage
        self._flow = flow = Flow(subject.program)
        self._ops = {flow.nodes[at].outputs[0].number: at for at in listing.computing_ops(flow)}

    def moves(self, keeps_extents: bool = False) -> Iterator[Move]:
        """Yield the moves, with those that save the most time first."""
        points, flow = self._subject.points, self._flow
        outputs = [value.number for value in flow.fetches]
        if len(outputs) > 1:
            yield from (("drop_outputs", *(other for other in outputs if other != kept)) for kept in outputs)
        if any(-1 in value.shape for value in flow.feeds.values()):
            yield from (("make_static", point.name) for point in points)
        yield from (("drop_ops", *stretch) for stretch in _stretches(list(self._ops)))
        if len(outputs) > 2:
            yield from (("drop_outputs", number) for number in outputs)
        yield from (("bypass", number) for number in self._ops if len(self._ops) > 1)
        yield from (("drop_point", point.name) for point in points if point.name != "opt")
        if not keeps_extents:
            yield from self._extent_moves()

    def make(self, move: Move) -> FedProgram | None:
        """Return the smaller subject, or None if the move does not apply, or gives a program that is not valid."""
        name, *arguments = move
        try:
            smaller = getattr(self, name)(*arguments)
        except Finding:  # Paddle refuses it
            return None
        return smaller if smaller and size(smaller) < size(self._subject) else None

    def drop_ops(self, *numbers: int) -> FedProgram | None:
        """Remove ops. What they read becomes an output, and what they gave becomes an input."""
        flow = self._flow
        kept = [at for number, at in self._ops.items() if number not in numbers]
        dropped = [at for number, at in self._ops.items() if number in numbers]
        read_outside = flow.data_inputs([*flow.fetches, *(x for at in dropped for x in flow.nodes[at].operands)])
        given = [value for at in kept for value in flow.tensors_from(at)]
        read = flow.data_inputs(value for at in kept for value in flow.nodes[at].operands)
        return self._part([value for value in given if value in read_outside], [x for x in read if x not in given])

    def drop_outputs(self, *numbers: int) -> FedProgram | None:
        outputs = [value for value in dict.fromkeys(self._flow.fetches) if value.number not in numbers]
        return self._part(outputs, self._flow.data_inputs(outputs, until=-1))

    def bypass(self, number: int) -> FedProgram | None:
        """Join the ops before and after one whose result has the type of an operand."""
        flow = self._flow
        if number not in self._ops or len(results := flow.tensors_from(self._ops[number])) != 1:
            return None
        operands = flow.data_inputs(flow.nodes[self._ops[number]].operands)
        alike = [value for value in operands if (value.dtype, value.shape) == (results[0].dtype, results[0].shape)]
        if not alike:
            return None
        program = editing.bypassed(self._subject.program, results[0], alike[-1])
        joined = self._observed(dataclasses.replace(self._subject, program=program))
        smaller = joined and Shrinker(joined, self._store, self._storage).drop_outputs()
        # Without a square, say, a root gives NaN. The smaller program could then fail for another reason.
        if smaller and not inner_values.is_finite(self._store, smaller) and self._is_finite:
            return None
        return smaller

    def make_static(self, name: str) -> FedProgram | None:
        points = [dataclasses.replace(point, name="opt") for point in self._subject.points if point.name == name]
        return self._observed(dataclasses.replace(self._subject, points=points), static=True) if points else None

    def drop_point(self, name: str) -> FedProgram:
        return dataclasses.replace(self._subject, points=[each for each in self._subject.points if each.name != name])

    def fix_axis(self, *extents: int) -> FedProgram | None:
        """Make the axes that have these extents at the points static, at the smallest of them."""
        points = self._cropped({extents: (min(extents),) * len(extents)})
        return self._observed(dataclasses.replace(self._subject, points=points), static=True)

    def shorten_axis(self, *extents: int) -> FedProgram | None:
        """Give the dynamic axes that have these extents the extents 1, 2, 3 and so on, in the same order."""
        ranks = tuple(1 + sorted(set(extents)).index(extent) for extent in extents)
        return self._observed(dataclasses.replace(self._subject, points=self._cropped({extents: ranks})))

    def shorten(self, old: int, new: int, where: str) -> FedProgram | None:
        """Replace a static extent in the `inputs` alone, in the `weights` too, or with its `multiples` as well."""
        factors = range(1, _MOST_MULTIPLE + 1) if where == "multiples" else [1]
        extents = {factor * old: factor * new for factor in factors}
        subject, count = self._subject, len(self._subject.points)
        points = self._cropped({(before,) * count: (after,) * count for before, after in extents.items()})
        weights = subject.weights
        if where != "inputs":
            weights = [_crop(each, [extents.get(extent, extent) for extent in each.shape]) for each in weights]
        program = editing.with_extents(subject.program, extents, keeps_weights=where == "inputs")
        return self._observed(FedProgram(program, weights, points))

    @cached_property
    def _is_finite(self) -> bool:
        return inner_values.is_finite(self._store, self._subject)

    def _extent_moves(self) -> Iterator[Move]:
        columns = {column for columns in self._columns() for column in columns}
        for column in sorted(column for column in columns if len(set(column)) > 1):
            yield from (("fix_axis", *column), ("shorten_axis", *column))
        of_inputs = {column[0] for column in columns if len(set(column)) == 1}
        of_weights = {extent for tensor in self._subject.weights for extent in tensor.shape}
        extents = of_inputs | of_weights
        for old in sorted(extents - {0, 1}, reverse=True):
            places = ["weights"] if old in of_weights else []
            if old in of_inputs:
                places.append("inputs")
            if any(factor * old in extents for factor in range(2, _MOST_MULTIPLE + 1)):
                places.append("multiples")
            for new in sorted(each for each in {1, 2, 4, 8, old // 2} if each < old):
                yield from (("shorten", old, new, where) for where in places)

    def _columns(self) -> list[list[tuple[int, ...]]]:
        """Return, for each axis of each input, its extents at the points."""
        by_input = zip(*(point.inputs for point in self._subject.points), strict=True)
        return [list(zip(*(tensor.shape for tensor in tensors), strict=True)) for tensors in by_input]

    def _cropped(self, changes: dict[tuple[int, ...], tuple[int, ...]]) -> list[Point]:
        columns = [[changes.get(column, column) for column in each] for each in self._columns()]
        points = []
        for index, point in enumerate(self._subject.points):
            shapes = [[column[index] for column in each] for each in columns]
            points.append(Point(point.name, list(map(_crop, point.inputs, shapes)), []))
        return points

    def _part(self, outputs: Sequence[Value], inputs: Sequence[Value]) -> FedProgram | None:
        outputs = [value for value in outputs if value not in inputs]
        if not outputs or not inputs or not all(value.dtype for value in (*outputs, *inputs)):
            return None
        names = named(inputs)
        numbers = {name: value.number for name, value in names.items()}
        program = self._flow.part(outputs, names)
        return inner_values.at_values(self._store, self._subject, program, numbers, self._storage)

    def _observed(self, subject: FedProgram, static: bool = False) -> FedProgram | None:
        """Give the program the shapes of Paddle's run. With `static`, an extent that never varies becomes static."""
        shapes = inner_values.shapes(self._store, subject)
        if any(0 in shape for seen in shapes.values() for shape in seen):
            return None
        program = pir.with_shapes(subject.program, shapes, "all" if static else "declared")
        observed = FedProgram(program, subject.weights, subject.points)
        return None if inner_values.too_small_for_a_filter(self._store, observed, shapes) else observed


def _stretches(numbers: list[int]) -> Iterator[list[int]]:
    """Yield the halves, then the quarters, and so on down to single ops. Later ops come first."""
    length = len(numbers)
    while length > 1:
        length = (length + 1) // 2
        yield from (numbers[start : start + length] for start in reversed(range(0, len(numbers), length)))


def _crop(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    if tuple(shape) == tensor.shape:
        return tensor
    return Tensor.holding(tensor.name, tensor.array[tuple(map(slice, shape))].copy())
