"""The allowed error of each output element. docs/budget.md derives the terms."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Concatenate, ParamSpec

import ml_dtypes
import numpy as np

from conformance.oracle.expected import Expected
from conformance.precision import PRECISIONS, Array, Precision, is_float

P = ParamSpec("P")

VERSION = 3
"""Raise this when the same error would use another share of the budget, since drift is measured in that share."""
SIGMAS = 4.0
DISCONTINUITY_PROBE = 2 * SIGMAS
"""The perturbation, in rounding errors, that probes for a discontinuity: what a typical element's budget allows."""
DEEP_MARGIN = 2.5
"""The margin of a deep model whose reference has format 1, and so does not say how many perturbed runs it had."""
FALSE_ALARM = 1e-4
"""The accepted chance that one test of one output of a deep model fails though the engine is right."""
ENGINE_NOISE = {"fp32": 3.0, "tf32": 1.5, "fp16": 1.5, "bf16": 1.5}
"""How many times as much as the perturbed runs an engine may err. docs/measurements.md has the calibration."""
FP32 = PRECISIONS["fp32"]
SPLIT = 2.0**-21
"""Tensor cores multiply in fp32 by splitting each factor into two TF32 numbers, and a product loses up to this."""
FP8_SUMS = 2.0**-13
"""Hopper's tensor cores add FP8 products with only about 14 bits, and so a sum loses up to this."""
_SMALLEST_SLICE = 16
"""A slice with fewer elements does not show what is typical of it."""
_SLICE_SLACK = 1.5
"""A slice's RMS sensitivity is itself a noisy figure, and the least of several is taken."""
_BORROW = 4.0
"""An element takes at most this many times its own sensitivity from the elements around it."""


@dataclass(frozen=True)
class Arithmetic:
    """The arithmetic that the target may use to compute an output."""

    precision: Precision
    terms: Any = 0
    """The length of the longest sum. It is a tensor where Paddle works it out as the model runs."""
    accumulator: Precision = FP32
    margin: float = 1.0
    """A factor on each element's budget, unless the reference has a `Variation` from which to derive one."""
    max_error: float = math.inf
    """The largest relative L2 error that an output may have, whatever rounding explains."""
    probabilities: frozenset[int] = frozenset()
    """The outputs that are a sigmoid's."""

    @property
    def truncation(self) -> float:
        """Tensor cores add into fp32 by truncating, so every step errs toward zero and the loss grows with length."""
        return FP32.unit * self.terms / 4

    @property
    def accumulation(self) -> float:
        """Return the error of the whole sum, relative to its partial sums."""
        if self.accumulator.bits >= FP32.bits:
            return self.truncation
        # A narrow accumulator is rounded to nearest after every 16 products: a random walk.
        return self.truncation + 1.5 * self.accumulator.unit * (self.terms / 16) ** 0.5


def default_accumulator(precision: Precision) -> Precision:
    """TensorRT may keep the sums of an fp16 layer in fp16."""
    return precision if precision.name == "fp16" else FP32


def deviations(precision: Precision, runs: float, tests: int) -> float:
    """Return how many standard deviations of the perturbed runs an engine may reach in the worst of `tests` figures.

    A deviation that is estimated from a few runs may be too small by chance, which Student's t allows for.
    """
    from scipy.special import stdtrit  # slow to import, and only deep models need it

    return -ENGINE_NOISE[precision.name] * float(stdtrit(runs, FALSE_ALARM / (2 * max(tests, 1))))


def _kept(function: Callable[Concatenate[Expected, P], Array]) -> Callable[Concatenate[Expected, P], Array]:
    """Keep a function's results with the expectation, since every test of an output asks for them again."""

    def kept(expected: Expected, /, *arguments: P.args, **keywords: P.kwargs) -> Array:
        results, key = vars(expected).setdefault("derived", {}), (function.__name__, *arguments, *keywords.items())
        if key not in results:
            results[key] = function(expected, *arguments, **keywords)
            results[key].flags.writeable = False
        return results[key]

    return kept


@_kept
def per_element(expected: Expected, arithmetic: Arithmetic) -> Array:
    """Return the allowed absolute error of each element."""
    if expected.spread is None:
        return np.zeros(expected.values.shape)
    spread = expected.spread.astype(np.float64)
    if not is_float(expected.dtype):
        return SIGMAS * spread
    precision = arithmetic.precision
    if expected.variation:
        reach = deviations(precision, expected.variation.runs, int(np.prod(expected.shape)))
        return reach * deviation(expected, precision) + SIGMAS * last_rounding(expected, precision)
    overall = rms(spread) if expected.typical is None else expected.typical
    typical = _typical(expected, precision)
    if arithmetic.terms or arithmetic.margin > 1:
        # A sum that an activation cut off did not move, or hardly. Rounding may still carry it past the cut.
        cut_off = (spread == 0) | (np.abs(representable(expected)) <= DISCONTINUITY_PROBE * spread)
        typical = np.where(cut_off, overall, typical)
    partial = expected.partial * typical / overall if overall else expected.partial
    summing = (arithmetic.accumulation + SPLIT * bool(arithmetic.terms)) * (np.abs(representable(expected)) + partial)
    return arithmetic.margin * (SIGMAS * (spread + typical + last_rounding(expected, precision)) + summing)


def deviation(expected: Expected, precision: Precision) -> Array:
    """Return each element's standard deviation: its own sensitivity, or the mean of that and a larger typical one."""
    assert expected.spread is not None
    spread = expected.spread.astype(np.float64)
    return np.maximum(spread, (spread + _typical(expected, precision, slack=1)) / 2)


def rounding(expected: Expected, precision: Precision) -> Array:
    """Return the size of the rounding errors in each element. It is never zero, so its inverse serves as a weight."""
    assert expected.spread is not None
    return expected.spread.astype(np.float64) + _typical(expected, precision) + last_rounding(expected, precision)


def last_rounding(expected: Expected, precision: Precision) -> Array:
    """Return the error of rounding the result itself."""
    return precision.unit * (np.abs(representable(expected)) + precision.smallest)


def slices(expected: Expected) -> Iterator[Array]:
    """For each axis of the output, yield the index that each element has along it."""
    places, stride = expected.places.astype(np.int64), int(np.prod(expected.shape))
    for extent in expected.shape:
        stride //= max(extent, 1)
        yield places // max(stride, 1) % max(extent, 1)


@_kept
def _typical(expected: Expected, precision: Precision, slack: float = _SLICE_SLACK) -> Array:
    """Return, for each element, the sensitivity that is typical of the elements like it.

    That is the least of the whole output's, and those of the element's row, column and channel. A formula may round
    an intermediate near 1 though its result is tiny, so only above that rounding is it tied to the element's own.
    """
    assert expected.spread is not None
    spread = expected.spread.astype(np.float64)
    overall = rms(spread) if expected.typical is None else expected.typical
    typical = np.full(spread.shape, overall)
    if expected.steady:
        typical = np.minimum(typical, np.maximum(_BORROW * spread, precision.unit))
    # A saturated element, such as a sigmoid's 1, does not move. It still shows what size the slice is rounded at.
    squares = np.maximum(spread, precision.unit / 2 * np.abs(representable(expected))) ** 2
    for extent, index in zip(expected.shape, slices(expected), strict=True):
        if extent > 1 and spread.size >= _SMALLEST_SLICE * extent:
            counts = np.bincount(index)
            of_slice = slack * np.sqrt(np.bincount(index, squares) / np.maximum(counts, 1))
            typical = np.minimum(typical, np.where(counts >= _SMALLEST_SLICE / 2, of_slice, np.inf)[index])
    return typical


def rms(array: Array) -> float:
    return float(np.sqrt(np.mean(np.square(array, dtype=np.float64)))) if array.size else 0.0


@_kept
def representable(expected: Expected) -> Array:
    """Return the values, with zero for those that the dtype cannot hold."""
    values = finite(expected.values)
    if not is_float(expected.dtype):
        return values
    return np.where(np.abs(values) <= float(ml_dtypes.finfo(np.dtype(expected.dtype)).max), values, 0)


def finite(array: Array) -> Array:
    return np.where(np.isfinite(array), array, 0).astype(np.float64, copy=False)
