"""Variants that run an op at sizes that the record's own cases are too small or too few to reach."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.cases.setup import Declared, Setup
from conformance.cases.values import Fill, Values, integers, late_extremes
from conformance.cases.variants.base import Axes, AxisValues, Call, Make, Variant
from conformance.precision import is_float

PAST_FP16 = 2_503
"""Past a block of 1,024 threads, and past 2,048, where fp16 starts to skip integers."""
PAST_UINT16 = 70_001
"""Past 65,535, which is the limit of two of a grid's dimensions, and just past the range of fp16."""
PAST_FP32 = 2**24 + 2**20 + 1
"""Past the point where fp32 starts to skip integers. Enough lies beyond it to be in a bundle's sample."""

_LAST = 64
_BATCH_ELEMENTS = 2**21


@dataclass(frozen=True, eq=False)
class LongAxis(Variant):
    """Makes one axis long, with the answer near its end.

    Floats whose last axis is the long one have their extremes among its last elements. Indices into it point there too.
    """

    name: str = "long"
    at: Callable[[int], AxisValues] = field(kw_only=True)
    """Takes a length, and returns the axis values that give the op an axis of that length."""
    lengths: Sequence[int] = field(default=(PAST_UINT16,), kw_only=True)
    """By default 70,001, which is `PAST_UINT16`. There are also `PAST_FP16` and `PAST_FP32`."""
    mark = "long_axis"

    def combinations(self, axes: Axes) -> list[AxisValues]:
        others = super().combinations(axes)
        return [{**self.at(length), **values} for length in self.lengths for values in others]

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        def make_long(declared: Declared) -> Any:
            return make(dataclasses.replace(declared, fill=_with_answer_near_end(declared)))

        case = Setup(values, point, make_long)
        return case, call(case)


def _with_answer_near_end(declared: Declared) -> Fill:
    if is_float(declared.dtype) and declared.shape and declared.shape[-1] >= PAST_FP16:
        return late_extremes()
    fill = declared.fill
    if isinstance(fill, Values) and fill.distribution == "randint":
        low, high = map(int, fill.parameters)
        if PAST_FP16 <= high <= PAST_FP32 + _LAST:
            return integers(high - _LAST, high) if low == 0 else integers(-_LAST, 0)
    return fill


@dataclass(frozen=True, eq=False)
class LongBatch(Variant):
    """Makes the extent with the letter `n` as long as the size of the first input allows, in a static case."""

    name: str = "long_batch"
    mark = "long_axis"

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        elements = _elements_of_first_tensor(call, values, point)
        lengths = [length for length in (PAST_UINT16, PAST_FP16, 131) if length * elements <= _BATCH_ELEMENTS]
        case = _OneExtent(values, point, make, "n", lambda least: max(lengths, default=9))
        return case, call(case)


class _FirstTensor(Exception):
    """Stops a record at its first declaration."""


def _elements_of_first_tensor(call: Call, values: AxisValues, point: str) -> int:
    """Return the size of the first tensor that the record declares, at a batch of 1."""

    def stop(declared: Declared) -> Any:
        raise _FirstTensor(math.prod(declared.shape))

    try:
        call(_OneExtent(values, point, stop, "n", lambda least: 1))
    except _FirstTensor as first:
        return first.args[0]
    return 0


@dataclass(frozen=True, eq=False)
class Tails(Variant):
    """Runs one engine at consecutive sizes, so that a kernel's last tile or vector is cut short at every length."""

    name: str = "tails"
    count: int = field(default=9, kw_only=True)
    """The number of sizes. They start at the least that the record allows, on the last letter of `dynamic`."""
    mark = "long_axis"

    def combinations(self, axes: Axes) -> list[AxisValues]:
        others = super().combinations(axes)
        letter_sets = [self.values["dynamic"]] if "dynamic" in self.values else axes["dynamic"][1:]
        return [{"dynamic": letters, **values} for letters in letter_sets for values in others]

    def facts(self) -> tuple[Any, ...]:
        return (self.count,)

    def points(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        return (*(f"least+{step}" for step in range(self.count - 1)), "opt")

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        step = self.points(()).index(point)
        case = _OneExtent(values, point, make, values["dynamic"][-1], lambda least: least + step)
        return case, call(case)


class _OneExtent(Setup):
    """Gives the extents with one letter the size `size_from(least)`, and all others their usual sizes."""

    def __init__(
        self, values: AxisValues, point: str, make: Make, letter: str, size_from: Callable[[int], int]
    ) -> None:
        super().__init__(values, point, make)
        self._letter = letter
        self._size_from = size_from

    def extent(self, letter: str, size: int, least: int = 1) -> int:
        return self._size_from(min(least, size)) if letter == self._letter else size
