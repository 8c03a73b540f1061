"""Finds outputs whose comparison shows nothing, because zeros or a constant would pass in place of the answer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from conformance.oracle import budget
from conformance.oracle.budget import Arithmetic
from conformance.oracle.compare import ExpectedRun, compare
from conformance.oracle.expected import Expected
from conformance.precision import is_float


@dataclass(frozen=True)
class Blind:
    """Why an output's comparison shows nothing."""

    output: int
    cause: str
    """`empty`, `nan`, `constant` if Paddle's answer is one number, or `wide` if the budget hides its differences."""
    constant: float = 0.0
    """The number that would pass."""

    def __str__(self) -> str:
        passing = "zeros" if self.constant == 0 else f"the constant {self.constant:g}"
        return {
            "empty": f"output {self.output} is empty",
            "nan": f"output {self.output} is NaN everywhere",
            "constant": f"output {self.output} is {self.constant:g} everywhere",
            "wide": f"output {self.output} varies less than rounding may move it, so {passing} would pass",
        }[self.cause]

    @property
    def advice(self) -> str:
        """Return which input would make the comparison show something."""
        return {
            "empty": "values in which the model finds something",
            "nan": "values within the domain of its ops, such as positive ones for a log or a root",
            "constant": "values on which the answer varies, such as real samples of different kinds",
            "wide": "values on which the answer varies more, such as real samples, or a more precise dtype",
        }[self.cause]


@dataclass(frozen=True)
class _Run:
    label: str
    outputs: Sequence[Expected]


def blind_outputs(points: Sequence[ExpectedRun], arithmetic: Arithmetic) -> list[Blind]:
    """Return the outputs for which one number would pass at every point."""
    with np.errstate(all="ignore"):
        found = [_blind(points, index, arithmetic) for index in range(len(points[0].outputs))]
    return [each for each in found if each]


def _blind(points: Sequence[ExpectedRun], index: int, arithmetic: Arithmetic) -> Blind | None:
    outputs = [point.outputs[index] for point in points]
    values = np.concatenate([each.values.astype(np.float64) for each in outputs])
    if not values.size:
        return Blind(index, "empty")
    if np.isnan(values).all():
        return Blind(index, "nan")
    # Any single number is a constant, so for an answer of one element only zero counts.
    if (values == values[0]).all() and (values.size > 1 or values[0] == 0):
        return Blind(index, "constant", values[0])
    if any(each.in_rows for each in outputs):
        return Blind(index, "wide") if all(_rows_are_free(point.outputs, index) for point in points) else None
    low, high = _common_range(outputs, arithmetic)
    constants = [0.0, float(np.clip(np.median(values), low, high))] if values.size > 1 else [0.0]
    for constant in constants:
        if low <= constant <= high and _passes(constant, outputs, arithmetic):
            return Blind(index, "wide", constant)
    return None


def _common_range(outputs: Sequence[Expected], arithmetic: Arithmetic) -> tuple[float, float]:
    """Return the range that the budgets of all elements with a single answer share. It may be empty."""
    low, high = -np.inf, np.inf
    for expected in outputs:
        single = np.ones(expected.values.size, bool)
        if expected.choices:
            single[expected.choices.at] = False
        values, allowed = expected.values[single].astype(np.float64), budget.per_element(expected, arithmetic)[single]
        low = np.max(values - allowed, initial=low)
        high = np.min(values + allowed, initial=high)
    return low, high


def _passes(constant: float, outputs: Sequence[Expected], arithmetic: Arithmetic) -> bool:
    runs = [[np.full(each.shape, constant, np.float64 if is_float(each.dtype) else each.dtype)] for each in outputs]
    points = [_Run("", [each]) for each in outputs]
    return compare(runs, points, arithmetic).finding is None


def _rows_are_free(outputs: Sequence[Expected], index: int) -> bool:
    """Return whether so many rows tie that any rows at all would pass."""
    sets = [each.rows for each in outputs if each.rows and index in each.rows.outputs]
    return all(rows.strays >= rows.counts[1] for rows in sets)
