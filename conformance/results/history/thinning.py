"""Chooses the old runs that a history can do without."""

import itertools
from datetime import datetime, timedelta

from conformance.results.history import gates
from conformance.results.history.store import History
from conformance.results.history.timeline import timeline
from conformance.results.runs import Run

KEPT_DAYS = 90


def dispensable(history: History, days: int = KEPT_DAYS) -> list[str]:
    """Return the runs to delete. docs/drift.md states the rule."""
    runs = history.runs()
    history.read(history.files)
    kept = _baselines(runs) | {run.id for run in runs if run.promoted}
    alike: dict[object, list[Run]] = {}
    for run in runs:
        alike.setdefault((run.gpu, run.tier, run.selection), []).append(run)
    for group in alike.values():
        oldest_kept = _started(group[-1]) - timedelta(days)
        kept.update(run.id for run in group if _started(run) >= oldest_kept)
        complete = [run for run in group if not run.gaps]
        kept.update({_started(run).isocalendar()[:2]: run.id for run in reversed(complete)}.values())
        for before, after in itertools.pairwise(complete):
            upgrades = [
                text for text in gates.version_changes(before, after) if not text.startswith(("commit ", "plugin "))
            ]
            if upgrades or before.passed != after.passed:
                kept.update((before.id, after.id))
        past = timeline(history, history.load((complete or group)[-1].id))
        for step in past.steps():  # a step needs two runs at each level to be found again
            kept.update(run.id for run in past.runs[max(step.at - 2, 0) : step.at + 2])
    return [run.id for run in runs if run.id not in kept]


def _baselines(runs: list[Run]) -> set[str]:
    """Return the run that would be chosen as the baseline, for each GPU model and selection."""
    eligible = [run for run in runs if not run.gaps and (run.passed or run.promoted)]
    eligible.sort(key=lambda run: (run.promoted or "", run.started))
    return set({(run.gpu, run.tier, run.selection): run.id for run in eligible}.values())


def _started(run: Run) -> datetime:
    return datetime.fromisoformat(run.started)
