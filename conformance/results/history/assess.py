"""Chooses a run's baseline, compares the two, and gives each failure its state: new, still failing, flaky or fixed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from conformance.checks.result import Key
from conformance.results.history import creep, flakiness, gates, origins
from conformance.results.history.accepted import Acceptance
from conformance.results.history.gates import Change
from conformance.results.history.store import WINDOW, History
from conformance.results.runs import Run
from conformance.results.verdict import Verdict, count, decide


@dataclass
class Assessment:
    """A run, and its comparison with a baseline if it has one."""

    run: Run
    baseline: Run | None = None
    changes: list[Change] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Other reasons for which the run fails, such as a missing baseline where one is required."""
    unproved: list[str] = field(default_factory=list)
    without_evidence: list[str] = field(default_factory=list)
    states: list[Change] = field(default_factory=list)
    """What is no change from the baseline: failures that it has too, flaky checks, and fixes of later failures."""
    only_new: bool = False

    @property
    def excused(self) -> set[Key]:
        """Return the failures that count as known. As in `all_problems`, a new comparison replaces a recorded one."""
        if self.baseline is None and not self.only_new:
            return set(self.run.excused)
        old_or_flaky = {state.key for state in self.states if state.worse and self.only_new}
        return {key for key in old_or_flaky if self.run.results[key].outcome == "failed"}

    @property
    def regressions(self) -> list[Change]:
        return [change for change in self.changes if change.is_regression]

    @property
    def all_problems(self) -> list[str]:
        """Return the reasons, other than its own results, for which the run fails.

        Problems that an earlier comparison recorded in the result file still count, unless the run has now been
        compared again.
        """
        if self.baseline is None:
            return list(dict.fromkeys([*self.run.problems, *self.problems]))
        if regressions := self.regressions:
            return [f"{count(len(regressions), 'regression')} against {self.baseline.id}", *self.problems]
        return self.problems

    @property
    def all_without_evidence(self) -> list[str]:
        """Return what was asked for and not done. As in `all_problems`, a new comparison replaces a recorded one."""
        recorded = [] if self.baseline else self.run.without_evidence
        return list(dict.fromkeys([*recorded, *self.without_evidence]))

    @property
    def all_unproved(self) -> list[str]:
        """Return what the run could not prove. As in `all_problems`, a new comparison replaces a recorded one."""
        flaky = sum(state.kind == "flaky" for state in self.states)
        own = [*self.unproved, *([f"{count(flaky, 'flaky check')}"] if flaky else [])]
        if self.baseline and (timings := self.uncompared_timings):
            own.append(f"the latency of {count(timings, 'case')}, which the baseline did not time")
        return own if self.baseline else list(dict.fromkeys([*self.run.unproved, *own]))

    @property
    def uncompared_timings(self) -> int:
        """Return the number of cases that were timed, with no earlier time to hold them to."""
        earlier = self.baseline.results if self.baseline else {}
        timed = {(key, result.definition) for key, result in self.run.results.items() if result.latency_us}
        return len(timed - {(key, result.definition) for key, result in earlier.items() if result.latency_us})

    @property
    def verdict(self) -> Verdict:
        return decide(self.run, self.all_problems, self.all_unproved, self.all_without_evidence, self.excused)

    @property
    def passes_gates(self) -> bool:
        """Return whether the run may become a baseline. A failure that the baseline had too does not prevent that."""
        anything_ran = any(result.ran for result in self.run.results.values())
        return anything_ran and not (self.regressions or self.run.gaps or self.problems)

    @property
    def compared_anything(self) -> bool:
        """Return whether at least one check ran, with the same definition, in both the run and its baseline."""
        earlier = self.baseline.results if self.baseline else {}
        return any(
            result.ran and key in earlier and earlier[key].ran and earlier[key].definition == result.definition
            for key, result in self.run.results.items()
        )


def against(baseline: Run | None, run: Run, accepted: Sequence[Acceptance]) -> Assessment:
    """Compare the run with the baseline, and mark the changes that `accepted` covers."""
    if baseline is None:
        return Assessment(run, notes=["there is no baseline, so nothing was compared"])
    if not gates.comparable(baseline, run):
        gpus = f"{baseline.id} ran on {baseline.gpu or 'no GPU'}, and this run on {run.gpu}"
        return Assessment(run, notes=[f"nothing was compared: {gpus}"])

    assessment = Assessment(run, baseline, [*gates.changes(baseline, run), *creep.changes(baseline, run)])
    for change in assessment.changes:
        origins.set_origin(change, previous=baseline, first=run)
    for acceptance in accepted:
        if acceptance.baseline != baseline.id:
            continue
        covered = [change for change in assessment.changes if change.worse and acceptance.covers(change)]
        for change in covered:
            change.accepted = acceptance.reason
        if not covered:
            assessment.notes.append(f"the accepted change at {acceptance.where} matches nothing")
    assessment.notes += _comparison_notes(baseline, run)
    return assessment


def _comparison_notes(baseline: Run, run: Run) -> list[str]:
    """Return a note on each thing that could not be compared."""
    notes = []
    shared_keys = baseline.results.keys() & run.results.keys()
    redefined = sum(baseline.results[key].definition != run.results[key].definition for key in shared_keys)
    if redefined:
        notes.append(f"{redefined} checks have a new definition, so their measurements start a new history")
    left_out = len(baseline.results) - len(shared_keys)
    if left_out and not gates.covers(run, baseline):
        notes.append(f"{left_out} checks of the baseline were not selected")
    if baseline.seed != run.seed:
        notes.append(f"the baseline has seed {baseline.seed}, so accuracy drift was not compared")
    notes += [f"the baseline is incomplete: {gap}" for gap in baseline.gaps]
    return notes


def choose_baseline(runs: Sequence[Run], run: Run) -> Run | None:
    """Return the earlier run that was promoted last, or else the last one that passed its gates.

    Runs that selected the same cases are preferred, then runs that selected more, then any comparable run.
    """

    def has_same_selection(other: Run) -> bool:
        return other.gpu == run.gpu and other.tier == run.tier and other.selection == run.selection

    def has_wider_selection(other: Run) -> bool:
        return other.gpu == run.gpu and gates.covers(other, run)

    def is_comparable(other: Run) -> bool:
        return gates.comparable(other, run)

    earlier = [other for other in runs if other.id != run.id and other.started <= run.started]
    eligible = [other for other in earlier if not other.gaps and (other.promoted or other.passed)]
    for is_suitable in (has_same_selection, has_wider_selection, is_comparable):
        candidates = [other for other in eligible if is_suitable(other)]
        if candidates:
            return max(candidates, key=lambda other: (other.promoted or "", other.started))
    return None


def assess(history: History, name: str, accepted: Sequence[Acceptance], baseline: Run | None = None) -> Assessment:
    """Compare the run called `name` with `baseline`, or else with a baseline chosen from the history."""
    runs = history.runs()
    run = history.load(name)
    if baseline is None and (chosen := choose_baseline(runs, run)):
        baseline = history.load(chosen.id)
    return _with_history(history, runs, against(baseline, run, accepted))


def remember(history: History, assessment: Assessment) -> None:
    """Store whether the run passed its gates, and the anchors and origins that it hands on to later runs."""
    run, baseline = assessment.run, assessment.baseline
    anchors = creep.anchors(baseline, run, assessment.changes) if baseline else {}
    begun: dict[Key, dict[str, list[str]]] = {}
    for change in (*assessment.changes, *assessment.states):
        begun.setdefault(change.key, {})[change.topic] = origins.stored(change)
    altered = []
    for key, result in run.results.items():
        if (result.anchors, result.origins) != (anchors.get(key), begun.get(key)):
            result.anchors, result.origins = anchors.get(key), begun.get(key)
            altered.append(result)
    with history.writing():
        history.update(run.id, altered)
        history.set_passed(run.id, assessment.passes_gates)


def judge_new(history: History, accepted: Sequence[Acceptance]) -> None:
    """Record, oldest first, whether each run that has no verdict yet passes its gates."""
    with history.writing():
        runs = history.runs()
        likely_baseline: Run | None = None  # kept with its results, to save loading them for the next run
        for entry in runs:
            if entry.passed is not None:
                continue
            chosen = choose_baseline(runs, entry)
            if chosen is None:
                baseline = None
            elif likely_baseline and likely_baseline.id == chosen.id:
                baseline = likely_baseline
            else:
                baseline = history.load(chosen.id)
            run = history.load(entry.id)
            assessment = _with_history(history, runs, against(baseline, run, accepted))
            entry.passed = assessment.passes_gates
            remember(history, assessment)
            is_baseline_promoted = chosen and chosen.promoted
            likely_baseline = run if entry.passed and not is_baseline_promoted else baseline


def _with_history(history: History, runs: Sequence[Run], assessment: Assessment) -> Assessment:
    """Add what the earlier runs show: the state of each failure, and when each change began."""
    run, baseline = assessment.run, assessment.baseline
    earlier = [other for other in runs if other.gpu == run.gpu and other.started <= run.started and other.id != run.id]
    earlier = history.at_hand(earlier)
    if baseline and all(other.id != baseline.id for other in earlier):
        earlier = [baseline]
    recent = earlier[1 - WINDOW :]
    failed = [key for key, result in run.results.items() if result.outcome == "failed"]
    suspects = set(failed).union(*(history.failed_checks(other.id) for other in recent)) & run.results.keys()
    window = [*(history.load(other.id, suspects) for other in recent if suspects), run]
    assessment.states = list(flakiness.flaky_checks(window, sorted(suspects)))
    flaky = {state.key for state in assessment.states}
    assessment.changes = [each for each in assessment.changes if each.kind != "failure" or each.key not in flaky]

    covered = flaky | {change.key for change in assessment.changes if change.kind == "failure"}
    if baseline:
        assessment.states += [
            Change(key, "failure", run.results[key].symptom or "failed") for key in failed if key not in covered
        ]
    for key in sorted(suspects - covered):
        last = next((other for other in window[-2::-1] if key in other.results and other.results[key].ran), None)
        if last and last.results[key].outcome == "failed" and run.results[key].outcome == "passed":
            assessment.states.append(Change(key, "failure", "failed → passed", worse=False))
            origins.set_origin(assessment.states[-1], last, run)

    failures = [each for each in (*assessment.changes, *assessment.states) if each.topic == "failure"]
    origins.trace_failures(history, earlier, run, failures)
    if baseline:
        steps = [change for change in assessment.changes if change.topic != "failure" and not change.anchor]
        origins.trace_changes(history, earlier, baseline, run, steps)
        for change in (change for change in assessment.changes if change.anchor):
            origins.trace_creep(history, earlier, run, change)
    for change in failures:
        result = run.results[change.key]
        if change.is_new:
            change.detail += f", in all {result.attempts} attempts" if result.attempts else ", not run again"
    return assessment
