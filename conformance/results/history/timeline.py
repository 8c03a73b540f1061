"""Collects the earlier results of each of a run's checks into arrays, and finds the step changes in them."""

import math
from dataclasses import dataclass

import numpy as np

from conformance.checks.result import OUTCOMES, Key
from conformance.precision import Array
from conformance.results.history import gates, stats
from conformance.results.history.store import History
from conformance.results.runs import Run

_OUTCOME_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES, 1)}
_MIN_RATIOS = {"latency": gates.LATENCY_RATIO, "build": gates.SIZE_RATIO}


@dataclass(frozen=True)
class Step:
    """A lasting change in one check's measurement."""

    key: Key
    at: int
    """The index of the first run at the new level."""
    ratio: float
    """Infinite for a step from zero."""
    alongside: list[str]
    """The versions that changed in that run."""
    levels: tuple[float, float] = (0.0, 0.0)
    is_gradual: bool = False

    @property
    def size(self) -> str:
        before, after = self.levels
        size = f"x{self.ratio:.3g}" if math.isfinite(self.ratio) else f"from {before:.3g} to {after:.3g}"
        return f"{size} in small steps" if self.is_gradual else size


@dataclass
class Timeline:
    """The history of a run's checks. Each array has a row for each of `keys`, and a column for each of `runs`."""

    runs: list[Run]
    """The runs on the same GPU model, up to and including the run itself."""
    keys: list[Key]
    outcomes: Array
    """The position of each outcome in `OUTCOMES`, counted from 1. It is 0 where the run lacks the check."""
    values: Array
    """The `headline` number of each result, or NaN."""
    left_out: int = 0
    """The number of older runs that the history has too."""

    def steps(self) -> list[Step]:
        """Return the step changes in the measurements of all checks. Only results that passed are used."""
        steps = []
        budgets = [gates.budget_version(run) for run in self.runs]
        highest, lowest = np.fmax.reduce(self.values, 1, initial=0), np.fmin.reduce(self.values, 1, initial=np.inf)
        for row in np.flatnonzero(highest > lowest):
            _, _, check = key = self.keys[row]
            is_usable = np.isfinite(self.values[row]) & (self.outcomes[row] == _OUTCOME_CODES["passed"])
            columns = np.flatnonzero(is_usable)
            values = self.values[row, columns].astype(np.float64)
            for first, last, before, after in _moves(check, values):
                if check not in _MIN_RATIOS and budgets[columns[first - 1]] != budgets[columns[last]]:
                    continue  # the budget changed, and not the error
                versions = gates.version_changes(self.runs[columns[first - 1]], self.runs[columns[last]], key[1])
                ratio = after / before if before else math.inf
                steps.append(Step(key, int(columns[first]), ratio, versions, (before, after), is_gradual=last > first))
        return steps


def _moves(check: str, values: Array) -> list[stats.Move]:
    """Find the moves that are as large as the check's gate: a ratio for latency and plan size, else a difference."""
    if check not in _MIN_RATIOS:
        return stats.moves(values, gates.ACCURACY_STEP)
    found = stats.moves(np.log(np.maximum(values, 1e-9)), np.log(_MIN_RATIOS[check]))
    return [move._replace(before=math.exp(move.before), after=math.exp(move.after)) for move in found]


def timeline(history: History, run: Run) -> Timeline:
    """Return the timeline of the checks in `run`, which must be in the history."""
    every = [other for other in history.runs() if other.gpu == run.gpu and other.started <= run.started]
    runs = history.at_hand(every)
    history.read(other.id for other in runs)
    series_ids = history.series()
    row_of_series = np.full(max(series_ids.values(), default=0) + 1, -1)  # -1 for a series that `run` lacks
    for row, result in enumerate(run.results.values()):
        series_id = series_ids[result.case, result.definition, result.op, result.target, result.check]
        row_of_series[series_id] = row

    shape = (len(run.results), len(runs))
    outcomes = np.zeros(shape, np.uint8)
    values = np.full(shape, np.nan, np.float32)
    for column, entry in enumerate(runs):
        points = history.points(entry.id)
        if not points:
            continue
        run_series, run_outcomes, run_values = zip(*points, strict=True)
        rows = row_of_series[list(run_series)]
        has_row = rows >= 0
        outcomes[rows[has_row], column] = np.array([_OUTCOME_CODES[outcome] for outcome in run_outcomes])[has_row]
        values[rows[has_row], column] = np.array(run_values, np.float32)[has_row]
    return Timeline(runs, list(run.results), outcomes, values, len(every) - len(runs))
