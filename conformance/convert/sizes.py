"""Sizes and positions as sums of unknowns, and what else is known about a value before the engine runs.

TensorRT needs every shape before it runs. A size that is *fixed* follows from the inputs' shapes, and may go into one.
A size that *varies* depends on the data or on a loop's round. Its tensor is padded to the most that the size can be.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.convert.term import Term
from conformance.program.model import Value


@dataclass(frozen=True)
class Unknown:
    key: object
    """Unknowns with equal keys are the same number."""
    term: Term = field(compare=False)
    """An int64 scalar."""
    varies: bool = field(compare=False)
    least: int | None = field(compare=False)
    most: "Size | None" = field(compare=False)
    """A fixed size. It is needed only if the unknown varies."""


@dataclass(frozen=True, eq=False)
class Size:
    """A whole number plus multiples of unknowns."""

    number: int = 0
    factors: Mapping[Unknown, int] = field(default_factory=dict)

    @staticmethod
    def unknown(
        term: Term, varies: bool, least: int | None = None, most: "Size | None" = None, key: object = None
    ) -> "Size":
        return Size(0, {Unknown(key or object(), term, varies, least, most): 1})

    @property
    def constant(self) -> int | None:
        return None if self.factors else self.number

    @property
    def varies(self) -> bool:
        return any(unknown.varies for unknown in self.factors)

    @property
    def extent(self) -> Any:
        """Return the size as an integer if it is constant, and otherwise as a term."""
        return sum((unknown.term * factor for unknown, factor in self.factors.items()), self.number)

    @property
    def least(self) -> int | None:
        least = self.number
        for unknown, factor in self.factors.items():
            bound = unknown.least if factor > 0 else unknown.most.constant if unknown.most else None
            if bound is None:
                return None
            least += factor * bound
        return least

    @property
    def most(self) -> "Size | None":
        """Return a fixed size that this one never exceeds, if there is one."""
        most = Size(self.number)
        for unknown, factor in self.factors.items():
            lowest = None if unknown.least is None else Size(unknown.least)
            bound = Size(0, {unknown: 1}) if not unknown.varies else unknown.most if factor > 0 else lowest
            if bound is None:
                return None
            most += bound * factor
        return most

    def is_at_least(self, other: "Size | int") -> bool:
        """Return whether that is certain."""
        difference = (self - other).least
        return difference is not None and difference >= 0

    def replaced(self, sizes: Mapping[Unknown, "Size"]) -> "Size":
        parts = (sizes.get(unknown, Size(0, {unknown: 1})) * factor for unknown, factor in self.factors.items())
        return sum(parts, Size(self.number))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size | int) and (self - other).constant == 0

    def __add__(self, other: "Size | int") -> "Size":
        other = _size(other)
        sums = {
            each: self.factors.get(each, 0) + other.factors.get(each, 0) for each in (*self.factors, *other.factors)
        }
        return Size(self.number + other.number, {unknown: factor for unknown, factor in sums.items() if factor})

    def __sub__(self, other: "Size | int") -> "Size":
        return self + other * -1

    def __mul__(self, other: "Size | int") -> "Size":
        other = _size(other)
        if other.constant is not None:
            factors = {unknown: factor * other.number for unknown, factor in self.factors.items() if other.number}
            return Size(self.number * other.number, factors)
        if self.constant is not None:
            return other * self
        term, varies = self.extent * other.extent, self.varies or other.varies
        if not (self.is_at_least(0) and other.is_at_least(0)):
            return Size.unknown(term, varies)
        most = self.most * other.most if varies and self.most and other.most else None
        return Size.unknown(term, varies, (self.least or 0) * (other.least or 0), most)

    def __floordiv__(self, other: "Size | int") -> "Size":
        """Neither may be negative. A divisor of 0 counts as 1."""
        other = larger(_size(other), Size(1))
        if (by := other.constant) and not any(factor % by for factor in self.factors.values()):
            return Size(self.number // by, {unknown: factor // by for unknown, factor in self.factors.items()})
        varies = self.varies or other.varies
        most = self.most // (other.least or 1 if other.varies else other) if varies and self.most else None
        return Size.unknown(self.extent // other.extent, varies, 0, most)


def smaller(one: Size, other: Size) -> Size:
    if one.is_at_least(other) or other.is_at_least(one):
        return other if one.is_at_least(other) else one
    varies, first, second = one.varies or other.varies, one.most, other.most
    most = None if not varies else smaller(first, second) if first and second else first or second
    least = None if one.least is None or other.least is None else min(one.least, other.least)
    return Size.unknown(_combined("Min", one, other), varies, least, most)


def larger(one: Size, other: Size) -> Size:
    if one.is_at_least(other) or other.is_at_least(one):
        return one if one.is_at_least(other) else other
    varies, first, second = one.varies or other.varies, one.most, other.most
    least = max((each for each in (one.least, other.least) if each is not None), default=None)
    most = larger(first, second) if varies and first and second else None
    return Size.unknown(_combined("Max", one, other), varies, least, most)


def chosen(condition: Term, one: Size, other: Size) -> Size:
    """Return `one` if the scalar `condition` is true, and otherwise `other`."""
    if one == other:
        return one
    least = None if one.least is None or other.least is None else min(one.least, other.least)
    most = larger(one.most, other.most) if one.most and other.most else None
    return Size.unknown(condition.then("Where", one.extent, other.extent), True, least, most)


def _size(given: Size | int) -> Size:
    return given if isinstance(given, Size) else Size(given)


def _combined(kind: str, one: Size, other: Size) -> Term:
    return next(iter({**one.factors, **other.factors})).term.graph.op(kind, one.extent, other.extent)


@dataclass(frozen=True)
class Axis:
    count: Size
    """The extent that the axis has in Paddle."""
    room: Size
    """The extent that it has in the engine. It is padded if `count` varies. The padding may hold anything, even NaN."""


@dataclass
class Facts:
    """What is known about one value of the program, beside its tensor."""

    varies: bool = False
    """Whether its elements depend on the data, or on a loop's round."""
    axes: dict[int, Axis] = field(default_factory=dict)
    """The padded axes, and any others of which more is known than the saved program says."""
    sizes: list[Size] | None = None
    """The elements of a few integers."""
    if_true: list[Size] = field(default_factory=list)
    if_false: list[Size] = field(default_factory=list)
    """For a condition, sizes that are above 0 whenever it is true, or false."""
    items: list[Value] | None = None
    """The tensors in a list whose length is known. Any other list is one tensor, with the list as its first axis."""
    parts: list[Value] | None = None
    """The real and the imaginary part of a complex tensor."""
    is_unset: bool = False
    """Whether it only stands for a name that has no value yet. Paddle gives such a name a number."""

    @property
    def padded(self) -> dict[int, Axis]:
        return {number: axis for number, axis in self.axes.items() if axis.count.varies}

    @property
    def truth(self) -> bool | None:
        """Return whether the condition holds, if that is certain."""
        for truth, sizes in ((False, self.if_true), (True, self.if_false)):
            if any(Size(0).is_at_least(size) for size in sizes):
                return truth
        return None
