"""Finds the places where a program has a pattern, and says how the near misses differ.

The ops are matched first, from the pattern's results back to its operands. Then settings and shapes are compared.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from conformance.convert import kinds
from conformance.convert.pattern import Form, Pattern, Producers, Product, Read, Step, settings_of, tensors_of
from conformance.precision import is_float
from conformance.program import keeping, listing
from conformance.program.model import Node, Value


@dataclass(frozen=True)
class Place:
    """The ops and values of a program that stand for those of a pattern."""

    steps: Mapping[int, tuple[Node, Sequence[Value]]]
    """Each op with the tensors that it reads, in the pattern's order."""
    operands: Mapping[str, Value]
    results: Sequence[Value] = ()

    @property
    def nodes(self) -> list[Node]:
        return [self.steps[number][0] for number in sorted(self.steps)]


class Miss(NamedTuple):
    share: float
    """The share of the pattern's ops that are there."""
    text: str


class Search:
    def __init__(self, pattern: Pattern, producers: Producers) -> None:
        self._producers = producers
        self._misses: dict[Node, Miss] = {}
        self._with_origin: dict[Value, list[Value]] = {}
        for value in producers.of:
            self._with_origin.setdefault(producers.sources(value)[-1][0], []).append(value)
        found: dict[Node, Place] = {}
        for self._form in pattern.forms:
            for self._last in producers.nodes:
                if self._last not in found and (place := next(filter(self._fits, self._places()), None)):
                    found[self._last] = place
        self.places = list(found.values())
        taken = {node for place in self.places for node in place.nodes}
        self.misses = sorted(
            (miss for node, miss in self._misses.items() if node not in taken), key=lambda miss: -miss.share
        )
        """For each op that might have ended the pattern and does not, the nearest miss."""

    def _places(self) -> Iterator[Place]:
        """Yield each way in which the form's ops lead to the current op, as the maker of its first result."""
        return self._with_results(self._form, Place({}, {}), [self._last])

    def _with_results(self, form: Form, place: Place, makers: Sequence[Node]) -> Iterator[Place]:
        if len(place.results) == len(form.results):
            yield place
            return
        read = form.results[len(place.results)]
        assert isinstance(read.source, tuple)
        number, index = read.source
        for node in [place.steps[number][0]] if number in place.steps else makers:
            if node.kind == form.steps[number].kind and index < len(node.outputs):
                origin = node.outputs[index]
                for value in self._with_origin.get(origin, ()) if read.reshaped else [origin]:
                    longer = Place(place.steps, place.operands, [*place.results, value])
                    for each in self._bound(longer, [(read, value, node)]):
                        yield from self._with_results(form, each, self._producers.nodes)

    def _bound(self, place: Place, waiting: Sequence[tuple[Read, Value, Node]]) -> Iterator[Place]:
        """Yield each way to go on. `waiting` has what is yet to be matched, with the op that reads it."""
        if not waiting:
            yield place
            return
        (read, value, reader), *rest = waiting
        sources = self._producers.sources(value)
        if read.source is None:
            yield from self._bound(place, rest)
        elif isinstance(read.source, str):
            known = place.operands.get(read.source)
            choices = [each for each, is_reshaped in sources if read.reshaped or not is_reshaped]
            if known is None:
                for each in choices if read.reshaped else choices[-1:]:
                    yield from self._bound(
                        Place(place.steps, {**place.operands, read.source: each}, place.results), rest
                    )
            elif known in choices:
                yield from self._bound(place, rest)
            else:
                self._miss(
                    place, f"{self._name(reader)} reads another tensor, where the pattern reads {read.source} again"
                )
        else:
            (number, index), origin = read.source, sources[-1][0]
            step, node = self._form.steps[number], self._producers.of.get(origin)
            if node is None or node.kind != step.kind or node.outputs.index(origin) != index:
                found = self._name(node) if node else "a weight" if origin.constant is not None else "an input"
                self._miss(place, f"{self._name(reader)} reads {found}, where the pattern has {step.kind}")
            elif number not in place.steps:
                yield from self._through(place, number, node, rest)
            elif place.steps[number][0] is node:
                yield from self._bound(place, rest)
            else:
                self._miss(place, f"{self._name(reader)} reads another {step.kind} than in the pattern")

    def _through(self, place: Place, number: int, node: Node, rest: list[tuple[Read, Value, Node]]) -> Iterator[Place]:
        step, (tensors, lengths) = self._form.steps[number], tensors_of(node)
        if lengths != step.lengths:
            self._miss(
                place, f"{self._name(node)} reads {len(tensors)} tensors, where the pattern has {len(step.reads)}"
            )
            return
        for order in (tensors, tensors[::-1]) if node.kind in kinds.COMMUTATIVE else (tensors,):
            longer = Place({**place.steps, number: (node, order)}, place.operands, place.results)
            yield from self._bound(longer, [*((*pair, node) for pair in zip(step.reads, order, strict=True)), *rest])

    def _fits(self, place: Place) -> bool:
        differences = list(self._differences(place))
        if differences:
            self._miss(place, differences[0], len(differences))
        return not differences

    def _differences(self, place: Place) -> Iterator[str]:
        for name, operand in self._form.operands.items():
            value = place.operands[name]
            if value.dtype != operand.dtype and not (is_float(value.dtype) and is_float(operand.dtype)):
                yield f"{name} is of {value.dtype}, where the pattern has {operand.dtype}"
            if operand.is_weight and value.constant is None:
                yield f"{name} is computed, where the pattern has a weight"
            yield from _of_shape(name, value, operand.extents, place, may_broadcast=True)
        for number, step in enumerate(self._form.steps):
            node, tensors = place.steps[number]
            yield from (f"{self._name(node)} {text}" for text in _of_settings(step, node, tensors))
            for read, value in zip(step.reads, tensors, strict=True):
                if read.source is None:
                    continue
                if isinstance(read.source, tuple) and self._producers.sources(value)[-1][1] and not read.reshaped:
                    yield f"{self._name(node)} reads a reshaped tensor, where the pattern has no reshape"
                yield from _of_shape(f"what {self._name(node)} reads", value, read.extents, place)
        for read, value in zip(self._form.results, place.results, strict=True):
            yield from _of_shape("the result", value, read.extents, place)

    def _miss(self, place: Place, text: str, differences: float = math.inf) -> None:
        share = (len(place.steps) + 0.5 / differences) / len(self._form.steps)
        if self._last not in self._misses or share > self._misses[self._last].share:
            last = self._name(self._last)
            how = f"which{text.removeprefix(last)}" if text.startswith(f"{last} ") else f"since {text}"
            self._misses[self._last] = Miss(share, f"at {last}, {how}")

    def _name(self, node: Node) -> str:
        return listing.name_among(self._producers.nodes, node)


def _of_settings(step: Step, node: Node, tensors: Sequence[Value]) -> Iterator[str]:
    if keeping.is_kept(node):
        yield "is kept in fp32"
    rank = max(each.rank for each in (*tensors[:1], node.outputs[0]))
    for name, value in settings_of(node).items():
        if not _same(value, step.attributes.get(name, value), rank if "axis" in name or "axes" in name else 0):
            yield f"has {name}={_shown(value)}, where all the record's cases have {_shown(step.attributes[name])}"
    place_of_axes = kinds.AXES_AT.get(node.kind)
    axes = node.inputs[place_of_axes] if isinstance(place_of_axes, int) and node.inputs[place_of_axes:] else None
    for read, value in zip(step.reads, tensors, strict=True):
        if read.source is not None:
            continue
        if value.constant is None:
            if read.numbers is not None or is_float(value.dtype):  # an open size may be computed from a shape
                yield "reads a computed tensor, where the pattern has a constant"
        elif read.numbers is not None:
            numbers = value.constant.ravel().tolist()
            if not _same(numbers, read.numbers, rank if value is axes else 0):
                yield f"reads {_shown(numbers)}, where all the record's cases have {_shown(read.numbers)}"


def _same(found: Any, wanted: Any, rank: int) -> bool:
    """With a `rank`, the numbers are axes, which may count from the end."""
    ours, theirs = np.ravel(found), np.ravel(wanted)
    if ours.shape != theirs.shape or not {ours.dtype.kind, theirs.dtype.kind} <= {"i", "f"}:
        return np.array_equal(ours, theirs)
    if rank:
        return np.array_equal(ours % rank, theirs % rank)
    return np.allclose(ours, theirs, 1e-6 * (ours.dtype.kind == "f"), 0, equal_nan=True)


def _shown(value: Any) -> str:
    if isinstance(value, list):
        return (
            _shown(value[0]) if len(value) == 1 else f"[{', '.join(map(_shown, value[:8]))}{', …' * bool(value[8:])}]"
        )
    return f"{value:g}" if isinstance(value, float) else str(value)


def _of_shape(
    what: str, value: Value, extents: Sequence[Sequence[Product]], place: Place, may_broadcast: bool = False
) -> Iterator[str]:
    """An extent that the program does not state may be any, except the 1 with which an operand is broadcast."""
    if value.rank != len(extents):
        yield f"{what} has {value.rank} axes, where the record's cases have {len(extents)}"
        return

    def equals(extent: int, product: Product) -> bool:
        shapes = [(place.operands[name].shape[axis:] or [-1])[0] for name, axis in product]
        size = -1 if -1 in shapes else math.prod(shapes)
        return extent == size or (-1 in (extent, size) and not (may_broadcast and 1 in (extent, size)))

    for axis, (extent, products) in enumerate(zip(value.shape, extents, strict=True)):
        if products and not any(equals(extent, product) for product in products):
            rule = " times ".join(f"axis {at} of {name}" for name, at in products[0]) or "1"
            yield f"{what} has the shape {list(value.shape)}, but in the record its axis {axis} always equals {rule}"
