"""Compares each measurement with its anchor, so that many small steps add up to an alarm.

An anchor is a check's first value. Each run hands it on to the next, until a change is accepted, a run is promoted,
or the measurement gets clearly better.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from conformance.checks.result import Key, Result
from conformance.results.history import gates
from conformance.results.history.gates import Change
from conformance.results.runs import Run

LATENCY_RATIO = 1.06
"""Twice the gate between two runs. An anchor is one run's median, and was measured on another day."""
_GATES = {
    "latency": (LATENCY_RATIO, 0.0),
    "accuracy": (gates.ACCURACY_RATIO, gates.ACCURACY_STEP),
    "plan-size": (gates.SIZE_RATIO, gates.SIZE_STEP),
    "memory": (gates.SIZE_RATIO, gates.SIZE_STEP),
}


def measurements(result: Result) -> dict[str, float]:
    latency = statistics.median(result.latency_us) if result.latency_us else None
    values = zip(_GATES, (latency, result.budget_used, result.plan_bytes, result.device_bytes), strict=True)
    return {kind: value for kind, value in values if value is not None}


@dataclass(frozen=True)
class _Series:
    """One measurement of one check: at its anchor, in the baseline, and now."""

    result: Result
    kind: str
    anchor_run: str
    anchor: float
    before: float
    now: float

    def passes_gate(self, low: float, high: float) -> bool:
        ratio, step = _GATES[self.kind]
        return high >= ratio * low and high - low >= step

    @property
    def has_crept(self) -> bool:
        """The baseline must be half-way there, so that neither a single step nor one noisy night counts."""
        halfway = self.anchor * _GATES[self.kind][0] ** 0.5
        fastest = min(self.result.latency_us or ()) if self.kind == "latency" else self.now
        return self.passes_gate(self.anchor, self.now) and min(self.before, fastest) > halfway


def changes(baseline: Run, run: Run) -> Iterator[Change]:
    for series in _all_series(baseline, run):
        if series.has_crept:
            old, new = series.anchor, series.now
            if series.kind == "latency":
                detail = f"{old:.1f} → {new:.1f} µs ({new / old - 1:+.1%})"
            else:
                detail = gates.describe(series.kind, old, new)
            detail += f" in small steps from {series.anchor_run}"
            yield Change(
                series.result.key, series.kind, detail, ratio=new / old if old else None, anchor=series.anchor_run
            )


def anchors(baseline: Run, run: Run, found: Sequence[Change]) -> dict[Key, dict[str, tuple[str, float]]]:
    """Return the anchors that the run hands on, where they are not its own values."""
    moved = {(change.key, change.kind) for change in found if not change.is_regression}
    handed_on: dict[Key, dict[str, tuple[str, float]]] = {}
    for series in _all_series(baseline, run):
        key = series.result.key
        if (key, series.kind) not in moved and not series.passes_gate(series.now, series.anchor):
            handed_on.setdefault(key, {})[series.kind] = series.anchor_run, series.anchor
    for key, result in run.results.items():
        if (before := baseline.results.get(key)) and before.fails_like(result):
            inherited = (None if baseline.promoted else before.anchors) or {}
            if sizes := {name: inherited.get(name, (baseline.id, size)) for name, size in before.sizes.items()}:
                handed_on[key] = sizes
    return handed_on


def _all_series(baseline: Run, run: Run) -> Iterator[_Series]:
    """Yield the measurements that can be compared, and that differ from their anchors."""
    same_budget = baseline.seed == run.seed and gates.budget_version(baseline) == gates.budget_version(run)
    for key, result in run.results.items():
        before = baseline.results.get(key)
        if not (before and before.definition == result.definition and before.outcome == result.outcome == "passed"):
            continue
        earlier, inherited = measurements(before), (None if baseline.promoted else before.anchors) or {}
        for kind, now in measurements(result).items():
            if kind in earlier and (kind != "accuracy" or (same_budget and before.sampled == result.sampled)):
                anchor_run, anchor = inherited.get(kind, (baseline.id, earlier[kind]))
                if anchor != now:
                    yield _Series(result, kind, anchor_run, anchor, earlier[kind], now)
