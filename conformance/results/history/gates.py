"""Finds the changes between two runs, and decides which of them are regressions."""

import dataclasses
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.cases.record import TIERS
from conformance.checks import layers, old_plan
from conformance.checks.result import EXCUSED_GROWTH, Key, Result
from conformance.results.history import layer_changes, stats
from conformance.results.runs import Run

# A measurement has changed if it differs by at least its RATIO, and by at least its STEP where it has one.
LATENCY_RATIO = 1.03
ACCURACY_RATIO = 1.5
ACCURACY_STEP = 0.1
SIZE_RATIO = 1.1
SIZE_STEP = 512
ALPHA = 0.01
"""The accepted probability of any false latency alarm in one comparison."""

KINDS = {
    "failure": "new failure",
    "lost": "no longer runs",
    "accuracy": "accuracy",
    "latency": "latency",
    "plan-size": "plan size",
    "memory": "GPU memory",
    "execution": "execution",
}
"""The title of each kind of change."""
_OUTCOMES_THAT_RAN = ("passed", "failed", "known")
_VERSION_NAMES = ("edition", "tensorrt", "paddle", "driver", "commit")
_LIBRARY_NAMES = ("suite", "python", "onnx", "onnxruntime")
"""Earlier releases did not record all of these, so one counts only if both runs have it."""

_LatencySamples = tuple[Key, list[float], list[float]]
"""A check, its samples in the old run, and its samples in the new run."""


@dataclass
class Change:
    """A difference in one check between two runs."""

    key: Key
    kind: str
    detail: str
    worse: bool = True
    ratio: float | None = None
    accepted: str | None = None
    """The reason from an accepted-changes file, if the change is intended."""
    since: str | None = None
    """The first run that showed the change."""
    alongside: list[str] = field(default_factory=list)
    """The versions that changed in that run."""
    new_tactics: bool = False
    """Whether TensorRT chose other kernels than in the baseline, which is then the likely cause."""
    anchor: str | None = None
    """For a creep, the run from which it is measured."""
    is_new: bool = True
    """Whether the run before did not show it."""
    predates_history: bool = False
    """Whether it was there already when the check first ran, so that no cause can be named."""

    @property
    def is_regression(self) -> bool:
        return self.worse and not self.accepted

    @property
    def topic(self) -> str:
        """Return the name under which a result's `origins` hold the change."""
        return f"{self.kind} creep" if self.anchor else self.kind if self.worse else f"better {self.kind}"


def comparable(old: Run, new: Run) -> bool:
    """Return whether the runs used the same GPU model. A new run with no GPU counts too, so that the loss shows."""
    return new.gpu in (old.gpu, None)


def covers(new: Run, old: Run) -> bool:
    """Return whether `new` selected every check that `old` did. Only then is a missing check a regression."""
    if new.tier in TIERS and old.tier in TIERS:
        covers_tier = TIERS.index(new.tier) >= TIERS.index(old.tier)
    else:
        covers_tier = new.tier == old.tier
    covers_selection = new.selection == old.selection or (not new.selection and "--target" not in old.selection)
    covers_shard = new.shard in (None, old.shard)
    return covers_tier and covers_selection and covers_shard


def version_changes(old: Run, new: Run, target: str | None = None) -> list[str]:
    """Return a text such as `driver 570 → 580` for each version that differs. `target` leaves out other targets'."""
    in_both = [name for name in _LIBRARY_NAMES if name in old.environment and name in new.environment]
    others = sorted({*old.environment, *new.environment} - {*_VERSION_NAMES, *_LIBRARY_NAMES, "gpu", "budget", "files"})
    # What remains is a target's name, or has a space, as in `plugin lerp`.
    others = [name for name in others if " " in name or target in (None, name)]
    differences = []
    for name in (*_VERSION_NAMES, *in_both, *others):
        before = old.environment.get(name)
        after = new.environment.get(name)
        if before != after:
            differences.append(f"{name} {before or 'none'} → {after or 'none'}")
    return differences


def changes(old: Run, new: Run) -> list[Change]:
    """Return every change from `old` to `new`, improvements included."""
    detected: list[Change] = []
    timed: list[_LatencySamples] = []
    for key, after in new.results.items():
        before = old.results.get(key)
        detected += _outcome_changes(before, after)
        if before and before.definition == after.definition and before.outcome == after.outcome == "passed":
            same_data = old.seed == new.seed and before.sampled == after.sampled
            if budget_version(old) != budget_version(new):
                before = _in_new_budget(before, after)
            detected += _measurement_changes(before, after, same_data)
            if before.latency_us and after.latency_us:
                timed.append((key, before.latency_us, after.latency_us))
    if covers(new, old) and not new.gaps:  # each night draws other graphs, so those are never lost
        for key, before in old.results.items():
            if key not in new.results and before.outcome in _OUTCOMES_THAT_RAN and not before.generated:
                detected.append(Change(key, "lost", "it is missing from this run"))
    detected += _latency_changes(timed)
    for change in detected:
        _note_tactics(change, old.results.get(change.key), new.results.get(change.key))
        of_layers = (*change.key[:2], layers.CHECK.name)
        if of_layers in old.results and of_layers in new.results:
            phrases = layer_changes.explain(change.kind, change.worse, old.results[of_layers], new.results[of_layers])
            change.detail = "; ".join([change.detail, *phrases])
    return detected


def budget_version(run: Run) -> str:
    return run.environment.get("budget") or "1"


def _in_new_budget(before: Result, after: Result) -> Result:
    """Estimate what share of the new run's budget the old error would use. The L2 error depends on no budget."""
    if not (before.error_l2 and after.error_l2 and after.budget_used):
        return dataclasses.replace(before, budget_used=None)
    return dataclasses.replace(before, budget_used=after.budget_used * before.error_l2 / after.error_l2)


def _note_tactics(change: Change, before: Result | None, after: Result | None) -> None:
    """If the builder chose other tactics, add the first of the old and new ones to the change's detail."""
    if before and after and before.tactics and after.tactics and before.tactics != after.tactics:
        dropped = [tactic for tactic in before.tactics if tactic not in after.tactics] or before.tactics
        added = [tactic for tactic in after.tactics if tactic not in before.tactics] or after.tactics
        change.new_tactics = True
        change.detail += f"; tactic {dropped[0]} → {added[0]}"


def _outcome_changes(before: Result | None, after: Result) -> Iterator[Change]:
    """Yield the change of outcome, if any. A failure is new unless the same definition failed with the same symptom."""
    old_outcome = before.outcome if before else "not in the baseline"
    same_definition = before is not None and before.definition == after.definition
    if after.outcome == "failed":
        if not (before and before.fails_like(after) and not before.was_flaky):
            yield Change(after.key, "failure", _describe_failure(before, after))
    elif old_outcome in _OUTCOMES_THAT_RAN and after.outcome not in _OUTCOMES_THAT_RAN:
        # A case that was edited has no old plan yet. That is not lost coverage.
        if after.check != old_plan.CHECK.name or same_definition:
            yield Change(after.key, "lost", f"{old_outcome} → {after.outcome}: {after.reason}")
    elif old_outcome in ("failed", "known") and after.outcome == "passed":
        yield Change(after.key, "failure", f"{old_outcome} → passed", worse=False)


def _describe_failure(before: Result | None, after: Result) -> str:
    old = "not in the baseline" if before is None else "flaky" if before.was_flaky else before.outcome
    detail = f"{old} → {after.symptom or 'failed'}"
    if before and old == "failed" and (growth := before.growth_to(after)) > EXCUSED_GROWTH:
        detail += f", {growth:.3g} times as large as when it was first seen"
    if after.passed_when_run_again:
        detail += f", in {after.failed_attempts} of {after.attempts} attempts"
    return detail


def _measurement_changes(before: Result, after: Result, same_data: bool) -> Iterator[Change]:
    """Yield the changes in execution mode, plan size, GPU memory and, if the data is the same, accuracy."""
    if before.execution != after.execution:
        yield Change(after.key, "execution", f"{before.execution} → {after.execution}")
    measurements: list[tuple[str, float | None, float | None, float, float]] = [
        ("plan-size", before.plan_bytes, after.plan_bytes, SIZE_RATIO, SIZE_STEP),
        ("memory", before.device_bytes, after.device_bytes, SIZE_RATIO, SIZE_STEP),
    ]
    if same_data:
        measurements.append(("accuracy", before.budget_used, after.budget_used, ACCURACY_RATIO, ACCURACY_STEP))
    for kind, old, new, min_ratio, min_step in measurements:
        if old is None or new is None:
            continue
        if abs(new - old) >= min_step and max(old, new) >= min_ratio * min(old, new):
            yield Change(after.key, kind, describe(kind, old, new), worse=new > old, ratio=new / old if old else None)


def describe(kind: str, old: float, new: float) -> str:
    return f"{old:.2f} → {new:.2f} of the budget" if kind == "accuracy" else f"{old:,} → {new:,} bytes"


def _latency_changes(timed: list[_LatencySamples]) -> Iterator[Change]:
    """Yield the changes of median latency that are both statistically significant and large enough."""
    p_values = [stats.p_value(old_samples, new_samples) for _, old_samples, new_samples in timed]
    significant = stats.holm(p_values, ALPHA)
    for (key, old_samples, new_samples), is_significant in zip(timed, significant, strict=True):
        old = statistics.median(old_samples)
        new = statistics.median(new_samples)
        is_clear = stats.clearly_slower(old_samples, new_samples) or stats.clearly_slower(new_samples, old_samples)
        if is_clear or (is_significant and max(new / old, old / new) >= LATENCY_RATIO):
            detail = f"{old:.1f} → {new:.1f} µs ({new / old - 1:+.1%})"
            yield Change(key, "latency", detail, worse=new > old, ratio=new / old)
