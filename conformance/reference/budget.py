"""The allowed error of each output element, and of the output as a whole. docs/budget.md derives the terms."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from conformance.precision import PRECISIONS, Array, Precision
from conformance.reference.data import Expected

SIGMAS = 4.0
FP32 = PRECISIONS["fp32"]


@dataclass(frozen=True)
class Arithmetic:
    """How an output was allowed to be computed."""

    precision: Precision
    terms: int = 0
    accumulator: Precision = FP32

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


def measure(exact: Array, shaken: Sequence[Array], values_only: Array, precision: Precision) -> Expected:
    """Summarize how a float64 output moved when its inputs were shaken by one rounding error each.

    In `values_only`, coordinates were held still, so its change tells the size of the terms that were summed.
    """
    values = exact.ravel()
    with np.errstate(invalid="ignore"):
        changes = [_finite(run.ravel() - values) for run in shaken]
        partial = rms(_finite(values_only.ravel() - values)) / precision.unit
    # Eight bits of a spread are plenty, and float32 holds a reference for anything narrower than itself.
    spread = np.sqrt(sum(change**2 for change in changes) / len(changes)).astype(ml_dtypes.bfloat16)
    weights = 1 / _rounding(_finite(values), spread, precision)
    lean = max(rms(column) for column in np.array([leaning(change, _finite(values), weights) for change in changes]).T)
    stored = values if precision is FP32 else values.astype(np.float32)
    return Expected(exact.shape, precision.storage, stored, spread, partial, lean)


def per_element(expected: Expected, arithmetic: Arithmetic) -> Array:
    if expected.spread is None:
        return np.zeros(expected.values.shape)
    values = _finite(expected.values)
    summing = arithmetic.accumulation * (np.abs(values) + expected.partial)
    return SIGMAS * _rounding(values, expected.spread, arithmetic.precision) + summing


def bias(error: Array, expected: Expected, arithmetic: Arithmetic) -> tuple[float, float, float]:
    """The output's gain and shift, both relative to its mean magnitude, and the limit on each.

    Rounding errors mostly cancel over an output. An error that is small in each element but the same in all does not.
    """
    values = _finite(expected.values)
    if expected.spread is None or not values.any():
        return 0.0, 0.0, np.inf
    weights = 1 / _rounding(values, expected.spread, arithmetic.precision)
    copies = values.size / np.unique(values).size  # equal elements may share one error
    sigma = per_element(expected, arithmetic) / SIGMAS
    chance = np.sqrt(copies * np.sum((weights * sigma) ** 2)) / np.sum(weights * np.abs(values))
    limit = SIGMAS * (arithmetic.precision.unit + expected.lean + chance) + arithmetic.truncation
    return *leaning(error, values, weights), float(limit)


def leaning(error: Array, values: Array, weights: Array) -> tuple[float, float]:
    size = np.sum(weights * np.abs(values)) or np.inf
    return float(np.sum(weights * error * np.sign(values)) / size), float(np.sum(weights * error) / size)


def rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


def _rounding(values: Array, spread: Array, precision: Precision) -> Array:
    spread = spread.astype(np.float64)
    return spread + rms(spread) + precision.unit * (np.abs(values) + precision.smallest)


def _finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0).astype(np.float64)
