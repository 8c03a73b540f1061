"""The converter for loops.

TensorRT's loops keep their shapes from round to round. So a tensor that grows gets room for all rounds, and its count
goes round with it. The body is first converted on trial, outside the loop, to see what grows and for how many rounds.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from conformance.convert import padding
from conformance.convert.blocks import bind, results_of, trial
from conformance.convert.counting import axes_of, sizes_of
from conformance.convert.graph import Graph, known
from conformance.convert.ops.lists import stacked
from conformance.convert.registry import converter
from conformance.convert.sizes import Axis, Size, larger, smaller
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import MOST_AXES
from conformance.program.model import Node, Program, Value

_MOST_UNROLLED = 16
_PASS_ON = ("assign", "assign_out", "cast", "concat", "gather", "index_select", "slice", "strided_slice")
_NO_BOUND = "a tensor grows in each round, and the program sets no bound on the rounds: pass --max-length"

Place = tuple[int, int | None]
"""Where a number goes round: the position of a value in the loop's state, and its axis. None is the value itself."""


@converter("while")
def loop(graph: Graph, node: Node) -> list[Term]:
    """A loop over the images of a fixed batch is unrolled, since it keeps results of varying size in lists."""
    condition, *start = node.inputs
    facts = graph.about(condition)
    is_short = facts.truth is not None and any(Size(_MOST_UNROLLED).is_at_least(each) for each in facts.if_true)
    has_lists = any(graph.about(value).items is not None for value in start)
    ways = [_Loop.written] if not is_short else [_unrolled, _Loop.written] if has_lists else [_Loop.written, _unrolled]
    refusals, exceeded = {}, list(graph.exceeded)
    for way in ways:
        try:
            return [bind(graph, *pair) for pair in zip(node.outputs, way(graph, node), strict=True)]
        except Unsupported as refusal:
            refusals[way], graph.exceeded = refusal, list(exceeded)
    raise refusals[_Loop.written]


def _unrolled(graph: Graph, node: Node) -> list[Value]:
    condition, *state = node.inputs
    for _ in range(_MOST_UNROLLED):
        if not graph.about(condition).truth:
            break
        condition, *state = results_of(graph, node.blocks[0], state)
    if graph.about(condition).truth is not False:
        raise Unsupported("its number of rounds is not known")
    return state


@dataclasses.dataclass
class _Number:
    """A counter, or the count of a padded axis."""

    start: Size
    most: Size | None
    """Before any round."""
    least: int | None = None
    room: Size | None = None


class _Loop:
    def __init__(self, graph: Graph, node: Node) -> None:
        self._graph, self._body = graph, node.blocks[0]
        self._condition, *self._start = node.inputs
        read = {*(value for inner in self._body.nodes for value in inner.operands), *self._body.outputs}
        self._is_read = [argument in read for argument in self._body.inputs]
        self._padded = set(_growing(self._body))
        self._numbers: dict[Place, _Number] = {}
        self._is_guarded = False

    @classmethod
    def written(cls, graph: Graph, node: Node) -> list[Value]:
        loop = cls(graph, node)
        with trial(graph, nested=True):
            loop._bound(*loop._settle())
        return loop._write()

    def _state(self, terms: Sequence[Term], counts: Sequence[Term] = ()) -> list[Value]:
        """Return the loop's values for these tensors. Without `counts`, the numbers are those at the start."""
        graph, state = self._graph, []
        given = dict(zip(self._counted, counts, strict=False))
        for at, (start, term) in enumerate(zip(self._start, terms, strict=True)):
            state.append(value := graph.holding(term, start.dtype, start.shape))
            facts = graph.about(value)
            facts.items, facts.is_unset = graph.about(start).items, graph.about(start).is_unset
            axes: list[Axis | None] = [None] * value.rank
            for (_, axis), number in ((place, each) for place, each in self._numbers.items() if place[0] == at):
                own = term.to("int64").reshape() if axis is None else given.get((at, axis))
                size = Size.unknown(own or graph.term(number.start.extent), True, number.least, number.most)
                if axis is None:
                    facts.sizes = [size]
                else:
                    axes[axis] = Axis(size, number.room or size)
            padding.mark(graph, value, axes)
        return state

    @property
    def _counted(self) -> list[Place]:
        return [place for place in self._numbers if place[1] is not None]

    def _tensors(self, values: Sequence[Value]) -> list[Term]:
        """Return the tensors of the values, each with the room that it has in the loop."""
        graph = self._graph
        terms = [graph.term(value if graph.about(value).items is None else 0) for value in values]
        for at, axis in self._counted:
            room = self._numbers[at, axis].room
            assert axis is not None and room
            terms[at] = padding.fitted(terms[at], axis, values[at].rank, axes_of(graph, values[at])[axis].room, room)
        return terms

    def _number(self, values: Sequence[Value], place: Place) -> Size:
        at, axis = place
        if axis is not None:
            return axes_of(self._graph, values[at])[axis].count
        sizes = sizes_of(self._graph, values[at])
        return sizes[0] if sizes else Size.unknown(self._graph.cast(values[at], "int64").reshape(), True)

    def _try(self) -> tuple[list[Value], Value, list[Value]]:
        arguments = self._state(self._tensors(self._start))
        condition, *results = results_of(self._graph, self._body, arguments)
        return arguments, condition, results

    def _settle(self) -> tuple[list[Value], Value, list[Value]]:
        """Try the first round until the state has the same ranks and padded axes before it and after it."""
        graph = self._graph
        while True:
            self._numbers = dict(self._first_numbers())
            arguments, condition, results = self._try()
            before = list(self._start), set(self._padded)
            for at, result in enumerate(results):
                if graph.about(self._start[at]).items is not None:
                    self._start[at] = stacked(graph, self._start[at], result)
                    self._padded.update([(at, 0)] if self._start[at].dtype else [])
                    continue
                start, axes = self._start[at], axes_of(graph, result)
                is_number = start.constant is not None and start.constant.size == 1 and not self._is_read[at]
                if graph.about(start).is_unset or (is_number and start.shape != result.shape):
                    empty = [Axis(Size(0), axis.room) if axis.count.varies else axis for axis in axes]
                    start = self._start[at] = padding.zeros(
                        graph, result.dtype, [Axis(each.room, each.room) for each in empty]
                    )
                if start.rank != result.rank:
                    raise Unsupported("a tensor changes its rank from one round to the next")
                for number, (old, new) in enumerate(zip(start.shape, result.shape, strict=True)):
                    if axes[number].count.varies or (old != new and -1 not in (old, new)):
                        self._padded.add((at, number))
            if before == (self._start, self._padded):
                return arguments, condition, results

    def _first_numbers(self) -> Iterator[tuple[Place, _Number]]:
        graph = self._graph
        for at, value in enumerate(self._start):
            if graph.about(value).items is not None or graph.about(value).is_unset:
                continue
            if "int" in value.dtype and value.shape in ((), (1,)) and (at, 0) not in self._padded:
                start = self._number(self._start, (at, None))
                yield (at, None), _Number(start, start.most, start.least)
            for number, axis in enumerate(axes_of(graph, value)):
                if axis.count.varies or (at, number) in self._padded:
                    yield (
                        (at, number),
                        _Number(axis.count, axis.count.most or axis.room, axis.count.least or 0, axis.room),
                    )

    def _bound(self, arguments: list[Value], condition: Value, results: list[Value]) -> None:
        """Work out the most that each number can reach, from its step in the first round and the number of rounds."""
        graph = self._graph
        before, after = ({place: self._number(each, place) for place in self._numbers} for each in (arguments, results))
        steps = {place: after[place] - before[place] for place in self._numbers}
        rounds = self._rounds(condition, before, steps)
        if is_assumed := rounds is None and bool(graph.max_length):
            rounds = Size(graph.max_length or 0)
        for place, number in self._numbers.items():
            step, reached = steps[place], after[place].most
            if not step.is_at_least(0):
                number.least = None if place[1] is None else 0
            growth = step.most or (reached and number.most and reached - number.most)
            if growth and Size(0).is_at_least(growth) and (not step.varies or place[1] is not None):
                self._is_guarded |= step.most is None and self._is_read[place[0]]
            elif growth and rounds and number.most and (step.most or place[1] is not None):
                number.most += larger(rounds - 1, Size(0)) * larger(growth, Size(0))
                self._is_guarded |= is_assumed or step.most is None
            elif place[1] is None:
                number.most = None
            else:
                raise Unsupported(_NO_BOUND)
            number.room = number.room and number.most and larger(number.room, number.most)
        if self._counted:
            *_, results = self._try()
            for at, axis in self._counted:
                number, reached_axis = self._numbers[at, axis], axes_of(graph, results[at])[axis or 0]
                assert number.room
                number.room = larger(
                    number.room, smaller(reached_axis.count.most or reached_axis.room, reached_axis.room)
                )

    def _rounds(self, condition: Value, before: dict[Place, Size], steps: dict[Place, Size]) -> Size | None:
        """Return the most rounds, from a part of the condition that nears failing by the same step in each."""
        unknowns = {place: next(iter(size.factors)) for place, size in before.items()}
        at_start = {unknowns[place]: number.start for place, number in self._numbers.items()}
        moved = {unknowns[place]: before[place] + step for place, step in steps.items() if step.constant is not None}
        bounds = []
        for margin in self._graph.about(condition).if_true:
            loss, first = (margin - margin.replaced(moved)).constant, margin.replaced(at_start).most
            if first and loss and loss > 0 and all(each in moved for each in margin.factors if each.varies):
                bounds.append((larger(first, Size(0)) + (loss - 1)) // loss + 1)
        return functools.reduce(smaller, bounds) if bounds else None

    def _write(self) -> list[Value]:
        """A guarded loop stops before a number passes its bound. Its last value says whether it would have gone on."""
        graph, size = self._graph, len(self._start)
        if self._is_guarded and graph.depth:
            raise Unsupported("inside another loop or a branch, a loop must show how much its tensors grow")

        def round_of(condition: Value, values: Sequence[Value]) -> list[Term]:
            goes_on = graph.term(condition).reshape()
            counts = [graph.term(self._number(values, place).extent) for place in self._counted]
            state = [*self._tensors(values), *counts]
            if not self._is_guarded:
                return [goes_on, *state]
            is_wanted = goes_on
            for place, number in self._numbers.items():
                reached = graph.term(self._number(values, place).extent)
                if number.most and self._is_read[place[0]]:
                    goes_on &= reached <= number.most.extent
                if number.room:
                    is_wanted |= reached > number.room.extent
            return [goes_on, *state, is_wanted.to("int32")]

        # A tensor that grows is large, and too costly to copy.
        as_it_is = {at for at, _ in self._counted} | {at for at, x in enumerate(self._start) if x.rank >= MOST_AXES}

        def step(*state: Term) -> list[Term]:
            terms = [x if at in as_it_is else _copied(x) for at, x in enumerate(state)]
            condition, *results = results_of(graph, self._body, self._state(terms[:size], terms[size:]))
            return round_of(condition, results)

        condition, *start = round_of(self._condition, self._start)
        last = graph.loop(condition, start, step)
        if self._is_guarded:
            rooms = [number.room for number in self._numbers.values() if number.room]
            graph.exceeded.append((last[-1] > 0, Size(graph.max_length) if graph.max_length else rooms[0]))
        for number in self._numbers.values():
            number.most = number.room
        return self._state(last[:size], last[size:])


def _copied(x: Term) -> Term:
    """Return a copy of a value of the state, for a round to read.

    TensorRT-RTX may update the value in the very kernel that broadcasts it, and some threads then read the new one.
    """
    return x.to("int32").unfused().to("bool") if x.dtype == "bool" else x.unfused()


def _growing(body: Program) -> Iterator[Place]:
    """Yield the axes along which a `concat` lies between a value of the state and its next value."""
    makers = {value: node for node in body.walk() for value in node.outputs}

    @functools.cache
    def joined(value: Value, argument: Value) -> frozenset[int] | None:
        """Return the axes of the `concat` ops on the way from the argument to `value`, or None if there is no way."""
        node = makers.get(value)
        if node is None or value.rank != argument.rank:
            return frozenset() if value is argument else None
        if node.kind == "if":
            sources = [block.outputs[node.outputs.index(value)] for block in node.blocks]
        elif node.kind == "select_input":
            sources = node.inputs[1:]
        else:
            sources = [] if node.kind not in _PASS_ON else node.inputs[0] if node.kind == "concat" else node.inputs[:1]
        ways = [axes for source in sources if (axes := joined(source, argument)) is not None]
        own = known(node.inputs[1]) if node.kind == "concat" else None
        return frozenset(axis % value.rank for axis in own or ()).union(*ways) if ways else None

    for at, (argument, result) in enumerate(zip(body.inputs, body.outputs[1:], strict=True)):
        yield from ((at, axis) for axis in sorted(joined(result, argument) or ()))
