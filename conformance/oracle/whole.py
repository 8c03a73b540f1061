"""Tests of an output as a whole, and of each of its channels.

Rounding errors mostly cancel over many elements. An error that is small in each element but the same in all does not.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.oracle import budget
from conformance.oracle.budget import SIGMAS, Arithmetic
from conformance.oracle.expected import Expected, Variation
from conformance.precision import Array, Precision, is_float

_MOST_SLICES = 2**16
_FEW_STEPS = 16
"""In halves of the dtype's smallest step. Above that, rounding up and down are about as common."""


@dataclass(frozen=True)
class SliceBias:
    """The gain and shift of each slice along one axis, and their limits. Row 0 has the gains and row 1 the shifts."""

    axis: int
    found: Array
    limit: Array


class Weighted:
    """Weighted means of an output's errors. Each weight is the inverse of the element's rounding error."""

    def __init__(self, expected: Expected, precision: Precision) -> None:
        self._expected = expected
        self._values = budget.representable(expected)
        self._weights = 1 / budget.rounding(expected, precision)
        if expected.variation:  # a softmax has many values that round to zero, which is a bias and yet no fault
            is_lost = (self._values != 0) & (np.abs(self._values) < _FEW_STEPS * precision.unit * precision.smallest)
            self._weights = np.where(is_lost, 0, self._weights)
        self._indices = list(budget.slices(expected)) if expected.variation else []

    def overall(self, error: Array) -> tuple[float, float]:
        return gain_and_shift(error, self._values, self._weights)

    def by_slice(self, error: Array, axis: int) -> Array:
        """Return the gains and the shifts of the slices along `axis`."""
        weighted = self._weights * error
        return np.array([self._mean(weighted * np.sign(self._values), axis), self._mean(weighted, axis)])

    def standard_error(self, sigma: Array, axis: int | None = None) -> Array:
        """Return the standard error of a gain or shift if the elements' errors, of these sizes, are independent."""
        copies = self._values.size / np.unique(self._values).size  # equal elements may share one error
        return np.sqrt(copies * self._sum((self._weights * sigma) ** 2, axis)) / self._size(axis)

    def _mean(self, terms: Array, axis: int) -> Array:
        return self._sum(terms, axis) / self._size(axis)

    def _size(self, axis: int | None) -> Array:
        size = self._sum(self._weights * np.abs(self._values), axis)
        return np.where(size > 0, size, np.inf)

    def _sum(self, terms: Array, axis: int | None) -> Array:
        if axis is None:
            return np.asarray(terms.sum())
        return np.bincount(self._indices[axis], terms, self._expected.shape[axis])


def gain_and_shift(error: Array, values: Array, weights: Array) -> tuple[float, float]:
    size = np.sum(weights * np.abs(values)) or np.inf
    return float(np.sum(weights * error * np.sign(values)) / size), float(np.sum(weights * error) / size)


def bias(error: Array, expected: Expected, arithmetic: Arithmetic) -> tuple[float, float, float]:
    """Return the output's gain and shift, both relative to its mean magnitude, and the limit on each."""
    if expected.spread is None or not is_float(expected.dtype) or not budget.representable(expected).any():
        return 0.0, 0.0, np.inf
    precision = arithmetic.precision
    weighted = Weighted(expected, precision)
    if expected.variation:
        deviation = max(expected.lean, float(weighted.standard_error(_scatter(expected, precision))))
        limit = SIGMAS * precision.unit + budget.deviations(precision, expected.variation.runs, 2) * deviation
    else:
        sigma = budget.per_element(expected, arithmetic) / (SIGMAS * arithmetic.margin)
        standard_error = float(weighted.standard_error(sigma))
        limit = SIGMAS * (precision.unit + expected.lean + standard_error) + arithmetic.truncation
    return *weighted.overall(error), limit


def slice_biases(error: Array, expected: Expected, precision: Precision) -> Iterator[SliceBias]:
    """Yield the biases along each axis of a deep model's output."""
    variation = expected.variation
    if not variation or not (tests := sum(each.size for each in variation.correlated)):
        return
    weighted = Weighted(expected, precision)
    sigma = _scatter(expected, precision)
    reach = budget.deviations(precision, variation.runs, tests)
    # Student's t allows for a deviation that came out too small by chance. The largest of an axis has not.
    known_reach = budget.deviations(precision, math.inf, tests)
    for axis, correlated in enumerate(variation.correlated):
        if correlated.size:
            deviation = np.maximum(correlated, weighted.standard_error(sigma, axis))
            limit = np.minimum(reach * deviation, known_reach * deviation.max(1, keepdims=True))
            yield SliceBias(axis, weighted.by_slice(error, axis), SIGMAS * precision.unit + limit)


def noise(error: Array, expected: Expected, precision: Precision) -> tuple[float, float]:
    """Return the noise level of a deep model's output, and its limit. For labels, it is the share that differ."""
    variation = expected.variation
    if not variation or not error.size:
        return 0.0, np.inf
    usual = budget.ENGINE_NOISE[precision.name] * variation.noise
    reach = budget.deviations(precision, variation.runs, 1)
    if is_float(expected.dtype):
        limit = max(usual + reach * variation.noise_deviation, 1.0)  # rounding the result alone may give a level of 1
        return budget.rms(error / _noise_unit(expected, precision)), limit
    # A count scatters by its square root at least. That matters for a sample, and where the runs changed few labels.
    scatter = np.sqrt(max(variation.noise * error.size, 1)) / error.size
    return float(np.mean(error != 0)), usual + reach * max(variation.noise_deviation, scatter)


def with_lean(expected: Expected, changes: Sequence[Array], precision: Precision) -> Expected:
    """Add the correlated error: the larger of the RMS gain and the RMS shift over the perturbed runs."""
    weighted = Weighted(expected, precision)
    gains, shifts = np.array([weighted.overall(each) for each in changes]).T
    return dataclasses.replace(expected, lean=max(budget.rms(gains), budget.rms(shifts)))


def with_variation(expected: Expected, changes: Sequence[Array], precision: Precision) -> Expected:
    """Add all that the tests of a deep model's output need to know of its perturbed runs."""
    unit = _noise_unit(expected, precision)
    variation = variation_of([budget.rms(each / unit) for each in changes])
    expected = dataclasses.replace(expected, variation=variation)
    weighted = Weighted(expected, precision)
    for axis, extent in enumerate(expected.shape):
        if 1 < extent < expected.values.size and extent <= _MOST_SLICES:
            squares = sum(weighted.by_slice(each, axis) ** 2 for each in changes)
            variation.correlated.append(np.sqrt(squares / len(changes)).astype(np.float32))
        else:
            variation.correlated.append(np.zeros((2, 0), np.float32))
    return with_lean(expected, changes, precision)


def variation_of(levels: Sequence[float]) -> Variation:
    """Summarize the noise level of each perturbed run."""
    return Variation(len(levels), float(np.mean(levels)), float(np.std(levels)))


def _scatter(expected: Expected, precision: Precision) -> Array:
    """Return the size of each element's error. Below the normal range, the dtype's fixed step sets it."""
    return np.maximum(budget.deviation(expected, precision), precision.unit * precision.smallest)


def _noise_unit(expected: Expected, precision: Precision) -> Array:
    return budget.deviation(expected, precision) + budget.last_rounding(expected, precision)
