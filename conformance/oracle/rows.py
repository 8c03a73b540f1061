"""The expectation of outputs whose rows are picked by value, as top-k and detections are.

Rounding may reorder rows whose scores nearly tie, and swap one at the cut for the next. So the rows of all perturbed
runs are gathered as candidates. One that was there in every run is required, and the others are allowed.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.oracle import budget, whole
from conformance.oracle.budget import Arithmetic
from conformance.oracle.expected import Expected, Rows, Variation
from conformance.precision import Array, Precision, Shape

MOST_ROWS = 2048
"""Matching takes cubic time, so a longer list is compared element by element. So are more groups than this."""
_SAME_ROW = 5.5
"""A row of a perturbed run is the same as a candidate if no column differs by more standard deviations than this."""
_OUTLIER = 30.0
"""A difference of this many times the column's median is another row, and not noise."""
_IDENTIFYING = 4
"""So many measured columns, as the corners of a box, tell a row from all others."""
_OFTEN = 0.25
"""Labels flip in a few rows of a hundred, and ranks in about half."""
_STEP = 2**-8
"""So small a change of a run's errors seldom tips a decision, and is still far above float32's rounding in fp16."""


@dataclass(frozen=True)
class PerturbedTable:
    amplitude: float
    """The size of the run's errors, in rounding errors."""
    draw: int
    """Runs of the same draw have the same errors, at different sizes."""
    table: Array
    shrunk: Callable[[float], Array]
    """Returns the table of the same run with its errors multiplied by a factor."""

    @cached_property
    def errors(self) -> Array:
        """Return the error of each element. A run with slightly smaller errors picks the same rows, and shows them."""
        near = self.shrunk(1 - _STEP)
        with np.errstate(invalid="ignore"):
            return (self.table - near) / _STEP if near.shape == self.table.shape else np.full(self.table.shape, np.inf)


def row_axis(shape: Shape, batch: Sequence[int], count: int) -> int | None:
    """Return how an output holds `count` rows for each group, in the form that `table` takes, or None."""
    for axis, extent in enumerate(shape):
        others = shape[:axis] + shape[axis + 1 :]
        if extent == count and list(others[: len(batch)]) == list(batch):
            return axis
    for leading in range(1, len(shape) + 1):
        if math.prod(shape[:leading]) == math.prod(batch) * count:
            return -leading
    return None


def table(outputs: Sequence[Array], axes: Sequence[int], batch: Sequence[int]) -> Array:
    """Join the outputs into one array of shape (groups, rows, columns).

    An entry of `axes` is the axis of an output's rows. If it is `-n`, the first `n` axes run over groups and rows.
    """
    groups, parts = math.prod(batch), []
    for output, axis in zip(outputs, axes, strict=True):
        moved = output if axis < 0 else np.moveaxis(output, axis, len(batch))
        leading = -axis if axis < 0 else len(batch) + 1
        shape = groups, math.prod(moved.shape[:leading]) // groups, math.prod(moved.shape[leading:])
        parts.append(moved.reshape(shape).astype(np.float64))
    return np.concatenate(parts, 2)


def measure(
    exact: Array, runs: Sequence[PerturbedTable], precision: Precision, ordered: bool, layout: dict[str, list[int]]
) -> Rows:
    """Gather the candidates. `layout` has the fields of `Rows` that say how the table was made."""
    own = exact.reshape(-1, exact.shape[2])
    usual = [run.table for run in runs if run.amplitude == 1]
    changes = _noise_of_rows(exact, usual)
    seen = np.isfinite(changes)
    changes = np.where(seen, changes, 0)
    spread = np.sqrt((changes**2).sum(0) / np.maximum(seen.sum(0), 1))
    of_column = np.sqrt((changes**2).sum((0, 1)) / np.maximum(seen.sum((0, 1)), 1))
    spread = np.where(seen.sum(0) < len(usual) / 2, np.maximum(spread, of_column), spread)
    expected = Expected(own.shape, precision.storage, own.ravel(), spread.ravel(), steady=True)
    expected = whole.with_variation(expected, [each.ravel() for each in changes], precision)
    assert expected.variation

    deviation = budget.deviation(expected, precision).reshape(exact.shape)
    relative = np.median(spread / np.maximum(np.abs(budget.finite(own)), precision.smallest), 0)
    pools = [
        _Pool(*each, of_column, relative) for each in zip(exact, spread.reshape(exact.shape), deviation, strict=True)
    ]
    for run in sorted(runs, key=lambda run: run.amplitude):  # so that a new row is first seen with the least noise
        for group, pool in enumerate(pools):
            pool.add(run, group)

    def own_rows_first(arrays: list[Array]) -> Array:
        count = exact.shape[1]
        return np.concatenate([each[:count] for each in arrays] + [each[count:] for each in arrays])

    counts = [exact.shape[1], *(run.table.shape[1] for run in runs)]
    return Rows(
        **layout,
        group=own_rows_first([np.full(len(pool.values), number) for number, pool in enumerate(pools)]),
        values=own_rows_first([pool.values for pool in pools]),
        spread=own_rows_first([pool.spread for pool in pools]).astype(np.float32),
        required=own_rows_first([pool.sightings > len(runs) for pool in pools]),
        places=own_rows_first([pool.places for pool in pools]) if ordered else None,
        counts=[min(counts), max(counts)],
        strays=2 * max(pool.novelty(len(usual)) for pool in pools),
        variation=expected.variation,
        lean=expected.lean,
    )


def as_expected(rows: Rows, precision: Precision, count: int | None = None) -> Expected:
    """Return the first `count` candidates as an ordinary output, so that the budget applies to them."""
    values, spread = rows.values[:count], rows.spread[:count]
    variation = rows.variation if count else Variation(rows.variation.runs, 0, 0)
    return Expected(
        values.shape,
        precision.storage,
        values.ravel(),
        spread.ravel(),
        steady=True,
        lean=rows.lean,
        variation=variation,
    )


def tolerances(rows: Rows, own: int, is_integer: Array, precision: Precision) -> Array:
    """Return the budget of each element of each candidate. The first `own` are Paddle's own rows."""
    arithmetic = Arithmetic(precision)
    allowed = budget.per_element(as_expected(rows, precision), arithmetic).reshape(rows.values.shape).copy()
    # The other candidates were seen with large errors, which must not loosen Paddle's own rows.
    allowed[:own] = budget.per_element(as_expected(rows, precision, own), arithmetic).reshape(own, -1)
    return np.where(is_integer & (rows.spread == 0), 0, allowed)


def shares(found: Array, candidates: Array, allowed: Array) -> Array:
    """Return, for each row and each candidate, the largest share of a column's budget that their difference uses."""
    worst = np.zeros((len(found), len(candidates)))
    with np.errstate(all="ignore"):
        for column in range(found.shape[1]):
            ours, theirs = found[:, column, None], candidates[:, column]
            same = (ours == theirs) | (np.isnan(ours) & np.isnan(theirs))
            share = np.nan_to_num(np.abs(ours - theirs) / allowed[:, column], nan=np.inf)
            np.maximum(worst, np.where(same, 0, share), out=worst)
    return np.minimum(worst, 1e9)


def assignment(cost: Array) -> tuple[Array, Array]:
    """Pair rows with columns, each at most once, so that the sum of the costs is least."""
    from scipy.optimize import linear_sum_assignment  # slow to import

    return linear_sum_assignment(cost)


def _noise_of_rows(exact: Array, runs: Sequence[Array]) -> Array:
    """Return how far each of Paddle's rows moved in each run, as (runs, rows, columns). It is NaN if the row left."""
    from scipy.spatial.distance import cdist

    exact, runs = budget.finite(exact), [budget.finite(run) for run in runs]
    own = exact.reshape(-1, exact.shape[2])
    scale = np.where(own.std(0) > 0, own.std(0), np.maximum(np.abs(own[0]), 1))
    changes = np.full((len(runs), *exact.shape), np.nan)
    for number, run in enumerate(runs):
        for group, (ours, theirs) in enumerate(zip(exact, run, strict=True)):
            at, partner = assignment(cdist(ours / scale, theirs / scale, "cityblock"))
            changes[number, group, at] = theirs[partner] - ours[at]
    changes = changes.reshape(len(runs), *own.shape)

    sizes, limit = np.abs(changes), np.zeros(own.shape)
    is_measured = (sizes % 1 > 0).any((0, 1))
    for column in np.flatnonzero(is_measured):
        moved = sizes[..., column] > 0
        steps, magnitudes = sizes[..., column][moved], np.broadcast_to(np.abs(own[:, column]), moved.shape)
        relative = np.median(steps / np.maximum(magnitudes[moved], steps))
        limit[:, column] = _OUTLIER * (np.median(steps) + relative * magnitudes[0])
    # A column of whole numbers is a label or an index, and a row in which it differs is another row. But if it often
    # differs in rows that are plainly the same, it is a rank, such as a box's place in the reading order.
    is_same = (sizes <= limit)[..., is_measured].all(2)
    if is_measured.sum() >= _IDENTIFYING and is_same.any():
        limit[:, ~is_measured & ((sizes[is_same] > 0).mean(0) > _OFTEN)] = np.inf
    return np.where((sizes <= limit).all(2, keepdims=True), changes, np.nan)


class _Pool:
    """The candidates of one group."""

    def __init__(self, own: Array, spread: Array, deviation: Array, of_column: Array, relative: Array) -> None:
        self.values = own
        self.spread = spread
        self.sightings = np.ones(len(own), int)
        self.places = np.repeat(np.arange(len(own))[:, None], 2, 1)
        self._deviation = deviation
        self._of_column = of_column
        self._relative = relative
        self._new_in_run: list[slice] = []
        self._only_draw = np.full(len(own), -1)

    def add(self, run: PerturbedTable, group: int) -> None:
        rows, amplitude, draw = run.table[group], run.amplitude, run.draw
        used = shares(rows, self.values, _SAME_ROW * amplitude * self._deviation)
        # Of two candidates that fit, prefer one that every run has had, and then the nearer one.
        steady = self.sightings > len(self._new_in_run)
        at, candidate = assignment(np.where(used <= 1, used**2 - steady, len(rows) * 2 + 1))
        fits = used[at, candidate] <= 1
        at, candidate = at[fits], candidate[fits]
        self.sightings[candidate] += 1
        self._only_draw[candidate[self._only_draw[candidate] != draw]] = -1
        self.places[candidate, 0] = np.minimum(self.places[candidate, 0], at)
        self.places[candidate, 1] = np.maximum(self.places[candidate, 1], at)

        new = np.setdiff1d(np.arange(len(rows)), at)
        self._new_in_run.append(slice(len(self.values), len(self.values) + len(new)))
        sensitivity = np.maximum(self._of_column, self._relative * np.abs(budget.finite(rows[new])))
        # A new candidate is the row without the run's errors, so that it is held as tightly as Paddle's own rows.
        errors = run.errors[group][new] if new.size else rows[new]
        is_known = (np.abs(errors) <= _OUTLIER * amplitude * sensitivity).all(1, keepdims=True)
        spread = np.where(is_known, np.maximum(sensitivity, np.abs(errors) / amplitude), sensitivity)
        self.values = np.concatenate([self.values, rows[new] - np.where(is_known, errors, 0)])
        self.spread = np.concatenate([self.spread, np.where(is_known, 1, math.hypot(1, amplitude)) * spread])
        self._deviation = np.concatenate([self._deviation, np.where(is_known, 1, math.sqrt(2)) * spread])
        self.sightings = np.concatenate([self.sightings, np.ones(len(new), int)])
        self._only_draw = np.concatenate([self._only_draw, np.full(len(new), draw)])
        self.places = np.concatenate([self.places, np.repeat(new[:, None], 2, 1)])

    def novelty(self, runs: int) -> int:
        """Return the most rows that one of the first `runs` had and no other draw did. An engine may have as many."""
        return max(int(np.sum(self._only_draw[new] >= 0)) for new in self._new_in_run[:runs])
