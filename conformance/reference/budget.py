"""The allowed error of each output element, and of the output as a whole. docs/budget.md derives the terms."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from conformance.precision import PRECISIONS, Array, Precision, is_float
from conformance.reference.data import Expected

SIGMAS = 4.0
JUMP_SHAKE = 2 * SIGMAS
"""As many rounding errors as the budget of a typical element allows."""
DEEP_MARGIN = 2.5
"""The shaken runs of a deep model err only as much as an engine does. Those of one op err this many times as much."""
FP32 = PRECISIONS["fp32"]
_SPLIT = 2.0**-21
"""Tensor cores multiply in fp32 by splitting each factor into two TF32 numbers, and a product loses up to this."""


@dataclass(frozen=True)
class Arithmetic:
    """How an output was allowed to be computed."""

    precision: Precision
    terms: int = 0
    accumulator: Precision = FP32
    margin: float = 1.0
    """A factor on each element's budget. The limit on the output as a whole does not have it."""

    @property
    def truncation(self) -> float:
        """Tensor cores add into fp32 by truncating, so every step errs toward zero and the loss grows with length."""
        return FP32.unit * self.terms / 4

    @property
    def accumulation(self) -> float:
        """The error of the whole sum, relative to its partial sums."""
        if self.accumulator.bits >= FP32.bits:
            return self.truncation
        # A narrow accumulator is rounded to nearest after every 16 products: a random walk.
        return self.truncation + 1.5 * self.accumulator.unit * float(np.sqrt(self.terms / 16))


def default_accumulator(precision: Precision) -> Precision:
    """TensorRT may keep the sums of an fp16 layer in fp16."""
    return precision if precision.name == "fp16" else FP32


def measure(
    exact: Array, shaken: Sequence[Array], values_only: Array, precision: Precision, typical: float = 0.0
) -> Expected:
    """Summarize how a float64 output moved when its inputs were shaken by one rounding error each.

    In `values_only`, coordinates were held still, so its change tells the size of the terms that were summed.
    `typical` is a floor on the typical change, for an output with too few elements to tell it.
    """
    changes = [change(exact, run, precision) for run in shaken]
    partial = max(rms(change(exact, values_only, precision)), typical) / precision.unit
    return _summarize(exact, changes, np.zeros(exact.size), precision, partial, typical)


def measure_jumps(exact: Array, pairs: Sequence[tuple[Array, Array]], precision: Precision) -> Expected:
    """As `measure`, from pairs of runs that were shaken by `JUMP_SHAKE` rounding errors, in opposite directions.

    A smooth element moves equally far in both. One that moves far more in one of them stands at a jump. It may land on
    either side, and its jump must not widen the budget of the others.
    """
    changes, reach = [], np.zeros(exact.size)
    for pair in pairs:
        up, down = (change(exact, run, precision) for run in pair)
        changes.append(np.where(np.abs(up) < np.abs(down), up, -down) / JUMP_SHAKE)
        reach = np.maximum(reach, np.maximum(np.abs(up), np.abs(down)))
    if not is_float(exact.dtype.name):
        spread = reach.astype(ml_dtypes.bfloat16) if reach.any() else None
        return Expected(exact.shape, exact.dtype.name, exact.ravel(), spread, typical=0.0)
    smooth = _summarize(exact, changes, np.zeros(exact.size), precision)
    jumps = np.where(reach > JUMP_SHAKE * per_element(smooth, Arithmetic(precision)), reach, 0)
    return _summarize(exact, changes, jumps, precision)


def change(exact: Array, shaken: Array, precision: Precision) -> Array:
    """Flattened. Elements that are not finite in the dtype have a rule of their own, and count as unmoved."""
    with np.errstate(invalid="ignore", over="ignore"):
        moved = _finite(shaken.astype(np.float64).ravel() - exact.astype(np.float64).ravel())
    return np.where(np.abs(exact.ravel()) <= 2 * precision.largest, moved, 0) if is_float(exact.dtype.name) else moved


def _summarize(
    exact: Array, changes: Sequence[Array], jumps: Array, precision: Precision, partial: float = 0, floor: float = 0
) -> Expected:
    values = exact.ravel()
    smooth = np.sqrt(sum(each**2 for each in changes) / len(changes))
    # Eight bits of a spread are plenty, and float32 holds a reference for anything narrower than itself.
    spread = np.maximum(smooth, jumps / 2).astype(ml_dtypes.bfloat16)
    with np.errstate(over="ignore"):
        stored = values if precision is FP32 else values.astype(np.float32)
    typical = max(rms(smooth), floor) if floor or jumps.any() else None
    expected = Expected(exact.shape, precision.storage, stored, spread, partial, typical=typical)
    weights, held = 1 / _rounding(expected, precision), _held(expected)
    lean = max(rms(column) for column in np.array([leaning(each, held, weights) for each in changes]).T)
    return dataclasses.replace(expected, lean=lean)


def per_element(expected: Expected, arithmetic: Arithmetic) -> Array:
    if expected.spread is None:
        return np.zeros(expected.values.shape)
    if not is_float(expected.dtype):
        return SIGMAS * expected.spread.astype(np.float64)
    summing = (arithmetic.accumulation + _SPLIT * bool(arithmetic.terms)) * (np.abs(_held(expected)) + expected.partial)
    return arithmetic.margin * (SIGMAS * _rounding(expected, arithmetic.precision) + summing)


def bias(error: Array, expected: Expected, arithmetic: Arithmetic) -> tuple[float, float, float]:
    """The output's gain and shift, both relative to its mean magnitude, and the limit on each.

    Rounding errors mostly cancel over an output. An error that is small in each element but the same in all does not.
    """
    if expected.spread is None or not is_float(expected.dtype) or not (values := _held(expected)).any():
        return 0.0, 0.0, np.inf
    weights = 1 / _rounding(expected, arithmetic.precision)
    copies = values.size / np.unique(values).size  # equal elements may share one error
    sigma = per_element(expected, arithmetic) / (SIGMAS * arithmetic.margin)
    chance = np.sqrt(copies * np.sum((weights * sigma) ** 2)) / np.sum(weights * np.abs(values))
    limit = SIGMAS * (arithmetic.precision.unit + expected.lean + chance) + arithmetic.truncation
    return *leaning(error, values, weights), float(limit)


def leaning(error: Array, values: Array, weights: Array) -> tuple[float, float]:
    size = np.sum(weights * np.abs(values)) or np.inf
    return float(np.sum(weights * error * np.sign(values)) / size), float(np.sum(weights * error) / size)


def rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def _rounding(expected: Expected, precision: Precision) -> Array:
    assert expected.spread is not None
    spread = expected.spread.astype(np.float64)
    typical = rms(spread) if expected.typical is None else expected.typical
    return spread + typical + precision.unit * (np.abs(_held(expected)) + precision.smallest)


def _held(expected: Expected) -> Array:
    """The values, with zero for those that the dtype cannot hold."""
    values = _finite(expected.values)
    return np.where(np.abs(values) <= float(ml_dtypes.finfo(np.dtype(expected.dtype)).max), values, 0)


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0).astype(np.float64)
