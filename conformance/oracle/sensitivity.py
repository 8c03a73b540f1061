"""Measures how an output moves in Paddle's perturbed runs, and turns that into an expectation.

A perturbed run has every input moved by a rounding error. A probe is a pair of runs with errors
`DISCONTINUITY_PROBE` times as large, in opposite directions. It shows what lies just past a threshold or a tie.
"""

import dataclasses
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from conformance.oracle import budget, whole
from conformance.oracle.budget import DISCONTINUITY_PROBE, SIGMAS, Arithmetic, rms
from conformance.oracle.expected import Choices, Expected
from conformance.precision import Array, Precision, is_float

Probes = Sequence[tuple[Array, Array]]

_LARGE = 2**20
"""The changes of a larger output are kept in float32. Only changes below 1e-38 suffer."""
_ONE_SIDED = 4.0
"""An element is at a discontinuity if a probe moves it this many times as far in one direction as in the other."""
_FARTHEST_RUN = 2.5
"""The farthest of the probes' runs is seldom more than this many standard deviations out."""
_NOISE_REACH = 2 * DISCONTINUITY_PROBE
"""Where steps are common, the probes move an element by less than this many times its median change."""


def measure(
    exact: Array, perturbed: Sequence[Array], values_only: Array, precision: Precision, typical: float = 0.0
) -> Expected:
    """Measure the output of one op that has no discontinuity.

    `values_only` is a run with the coordinates unperturbed, so its change gives the size of the terms that were summed.
    `typical` is a lower bound on the typical sensitivity, for an output with too few elements to estimate it.
    """
    changes = [change(exact, run, precision) for run in perturbed]
    spread = _rms_over_runs(changes)
    partial = max(rms(change(exact, values_only, precision)), typical) / precision.unit
    expected = _expected(exact, spread, precision)
    expected = dataclasses.replace(expected, partial=partial, typical=max(rms(spread), typical) if typical else None)
    return whole.with_lean(expected, changes, precision)


def measure_discontinuous(exact: Array, pairs: Probes, precision: Precision, single: Probes = ()) -> Expected:
    """Measure the output of one op that has a threshold, from probes alone.

    Each of `single` moves only one tensor. The errors of two tensors may cancel in all the other probes by chance.
    """
    if not is_float(exact.dtype.name):
        return measure_integers(exact, [run for pair in (*pairs, *single) for run in pair])
    moves = [(change(exact, up, precision), change(exact, down, precision)) for up, down in (*pairs, *single)]
    changes = _smooth_parts(moves[: len(pairs)])
    smooth = _expected(exact, _rms_over_runs(changes), precision)
    jumping = _jumping(smooth, moves, precision) | _uneven(smooth, moves, precision)
    return whole.with_lean(_with_jumps(smooth, moves, precision, jumping), changes, precision)


class Smooth:
    """Gathers the runs of a model's float output that depends on no decision. It keeps little of each."""

    def __init__(self, exact: Array, precision: Precision) -> None:
        self._exact, self._precision = exact, precision
        self._changes: list[Array] = []
        self._reach = np.zeros(())

    def add(self, perturbed: Array) -> None:
        moved = change(self._exact, perturbed, self._precision)
        self._changes.append(moved.astype(np.float32) if moved.size > _LARGE else moved)

    def add_probe(self, probed: Array) -> None:
        self._reach = np.maximum(self._reach, np.abs(change(self._exact, probed, self._precision)))

    def expectation(self) -> Expected:
        spread = _with_kinks(_rms_over_runs(self._changes), self._reach)
        return whole.with_variation(_expected(self._exact, spread, self._precision), self._changes, self._precision)


def measure_decided(exact: Array, perturbed: Sequence[Array], pairs: Probes, precision: Precision) -> Expected:
    """Measure a float output of a model that depends on an op with a discontinuity."""
    changes = [change(exact, run, precision) for run in perturbed]
    moves = [(change(exact, up, precision), change(exact, down, precision)) for up, down in pairs]
    if not moves:
        return whole.with_variation(_expected(exact, _rms_over_runs(changes), precision), changes, precision)
    smooth = _expected(exact, _rms_over_runs(_smooth_parts(moves)), precision)
    assert smooth.spread is not None
    jumping = _jumping(smooth, moves, precision)
    changes = [np.where(jumping, 0, each) for each in changes]
    spread = np.where(jumping, smooth.spread, _with_kinks(_rms_over_runs(changes), _reach(moves)))
    expected = _with_jumps(_expected(exact, spread, precision), moves, precision, jumping)
    return whole.with_variation(expected, changes, precision)


def measure_quantized(exact: Array, perturbed: Sequence[Array], pairs: Probes, precision: Precision) -> Expected:
    """Measure a float output of a model that depends on quantized values.

    A rounding error moves a few of those by a whole step. An element that such steps move in most runs has them as
    its noise, and stays in the tests of the whole output. One that they seldom move may lie anywhere in their reach.
    """
    changes = [change(exact, run, precision) for run in perturbed]
    moves = [(change(exact, up, precision), change(exact, down, precision)) for up, down in pairs]
    if not moves:
        return measure_decided(exact, perturbed, pairs, precision)
    usual, reach = np.median(np.abs(changes), 0), _reach(moves)
    smooth = _expected(exact, np.minimum(usual, _rms_over_runs(_smooth_parts(moves))), precision)
    jumping = _jumping(smooth, moves, precision) | _uneven(smooth, moves, precision)
    seldom = jumping & (reach > _NOISE_REACH * usual)
    changes = [np.where(seldom, 0, each) for each in changes]
    spread = np.where(seldom, usual, _with_kinks(_rms_over_runs(changes), reach))
    expected = _expected(exact, spread, precision)
    if (at := np.flatnonzero(seldom)).size:
        choices = Choices(at, expected.values[at].astype(np.float64), 2 * reach[at])
        expected = dataclasses.replace(expected, choices=choices)
    return whole.with_variation(expected, changes, precision)


def measure_integers(exact: Array, runs: Sequence[Array], labels: bool = False) -> Expected:
    """Let each element take the values that it took in the runs.

    One that took three or more is a count or a rounded number, and may lie between them too, unless it is a label.
    """
    values = exact.ravel()
    moved = [np.flatnonzero(run.ravel() != values) for run in runs]
    at = np.concatenate([np.zeros(0, np.int64), *moved])
    if not at.size:
        return Expected(exact.shape, exact.dtype.name, values)
    seen = np.concatenate([run.ravel()[places] for run, places in zip(runs, moved, strict=True)]).astype(np.int64)
    at, seen = np.unique([at, seen], axis=1)
    ranging = np.bincount(at)[at] >= 2 if not labels else np.zeros(at.size, bool)
    # The radius about each value reaches back to Paddle's own.
    halfway = (seen - values[at].astype(np.int64)) / 2
    choices = Choices(at, np.where(ranging, seen - halfway, seen), np.where(ranging, np.abs(halfway), 0))
    return Expected(exact.shape, exact.dtype.name, values, choices=choices)


def change(exact: Array, perturbed: Array, precision: Precision) -> Array:
    """Return how far each element moved, flattened. One that is not finite in the dtype counts as unmoved."""
    with np.errstate(invalid="ignore", over="ignore"):
        moved = budget.finite(perturbed.astype(np.float64).ravel() - exact.astype(np.float64).ravel())
    return np.where(np.abs(exact.ravel()) <= 2 * precision.largest, moved, 0) if is_float(exact.dtype.name) else moved


def _expected(exact: Array, spread: Array, precision: Precision) -> Expected:
    # Eight bits of a spread are plenty, and float32 holds a reference for anything narrower than itself.
    with np.errstate(over="ignore"):
        stored = exact.ravel() if precision == budget.FP32 else exact.ravel().astype(np.float32)
    # Below the normal range, bfloat16 would round away the spread of an fp32 result.
    is_tiny = precision == budget.FP32 and ((spread > 0) & (spread < precision.smallest)).any()
    narrow = spread.astype(np.float32 if is_tiny else ml_dtypes.bfloat16)
    return Expected(exact.shape, precision.storage, stored, narrow, steady=True)


def _rms_over_runs(changes: Sequence[Array]) -> Array:
    return np.sqrt(sum(np.square(each, dtype=np.float64) for each in changes) / len(changes))


def _smooth_parts(moves: Probes) -> list[Array]:
    """Return each probe's smaller change, scaled to one rounding error. A discontinuity lies on one side only."""
    return [np.where(np.abs(up) < np.abs(down), up, -down) / DISCONTINUITY_PROBE for up, down in moves]


def _reach(moves: Probes) -> Array:
    reach = np.zeros(())
    for up, down in moves:
        reach = np.maximum(reach, np.maximum(np.abs(up), np.abs(down)))
    return reach


def _with_kinks(spread: Array, reach: Array) -> Array:
    """Raise the spread of an element that only larger errors move, such as one that a ReLU has just cut off."""
    return np.maximum(spread, reach / (DISCONTINUITY_PROBE * _FARTHEST_RUN))


def _jumping(smooth: Expected, moves: Probes, precision: Precision) -> Array:
    """Return which elements are at a discontinuity."""
    allowed = budget.per_element(smooth, Arithmetic(precision))
    jumping = _reach(moves) > 2 * DISCONTINUITY_PROBE * allowed
    for up, down in moves:
        smaller, larger = np.minimum(np.abs(up), np.abs(down)), np.maximum(np.abs(up), np.abs(down))
        jumping |= larger > _ONE_SIDED * smaller + 2 * allowed
    return jumping


def _uneven(smooth: Expected, moves: Probes, precision: Precision) -> Array:
    """Return which elements a probe's two runs do not move by opposite amounts, as they would without a jump.

    This also finds a jump that is hardly larger than the budget, such as a quantizer's step in fp16.
    """
    allowed = budget.per_element(smooth, Arithmetic(precision))
    return np.any([np.abs(up + down) > allowed for up, down in moves], 0)


def _with_jumps(smooth: Expected, moves: Probes, precision: Precision, jumping: Array) -> Expected:
    """Give each element at a discontinuity a second answer: what the probes found on the other side."""
    at = np.flatnonzero(jumping)
    if not at.size:
        return smooth
    assert smooth.spread is not None
    values = smooth.values[at].astype(np.float64)
    moved = np.array([each[at] for pair in moves for each in pair])
    reach = np.abs(moved).max(0)
    own = budget.per_element(smooth, Arithmetic(precision))[at]
    far = np.where(np.abs(moved) >= np.minimum(2 * own, reach), moved, np.nan)
    low, high = np.nanmin(far, 0), np.nanmax(far, 0)
    middle = (low + high) / 2
    # The other side's values are themselves off by the probe's errors, of which one sample shows nothing.
    moving = (smooth.spread > 0) & (smooth.values != 0)
    relative = np.median(smooth.spread[moving] / np.abs(smooth.values[moving])) if moving.any() else precision.unit
    radius = high - low + DISCONTINUITY_PROBE * SIGMAS * float(relative) * np.abs(values + middle) + own
    # Where the far values are scattered, several decisions add up, and any sum of them may come out.
    scattered = high - low > np.abs(middle) / 2
    choices = Choices(at, np.where(scattered, values, values + middle), np.where(scattered, 2 * reach + own, radius))
    return dataclasses.replace(smooth, choices=choices)
