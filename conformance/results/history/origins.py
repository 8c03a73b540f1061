"""Traces each change and each failure to the run in which it began, and to the versions that changed there."""

from collections.abc import Sequence
from dataclasses import replace

from conformance.checks.result import Result
from conformance.results.history import creep, gates, stats
from conformance.results.history.gates import Change
from conformance.results.history.store import History
from conformance.results.runs import Run

_NO_CAUSE = "?"
"""Stands in a result's `origins` for the versions, if no run is known from before the failure."""


def set_origin(change: Change, previous: Run | None, first: Run) -> None:
    """Record the first run that showed the change, and the versions that differ from the last run without it."""
    change.since = first.id
    change.predates_history = previous is None
    change.alongside = gates.version_changes(previous, first, change.key[1]) if previous else []
    if change.new_tactics:
        change.alongside.append("a change of tactic")


def stored(change: Change) -> list[str]:
    """Return the origin as a result holds it. Later runs read it there, and so need not look further back."""
    return [change.since or "", *([_NO_CAUSE] if change.predates_history else change.alongside)]


def trace_changes(history: History, earlier: Sequence[Run], baseline: Run, run: Run, changes: Sequence[Change]) -> None:
    """Walk back from the run toward the baseline, until each change disappears."""
    first_seen_in = {id(change): run for change in changes}
    pending = list(changes)
    for entry in reversed([other for other in earlier if other.started > baseline.started]):
        if not pending:
            break
        keys = {change.key for change in pending}
        other = history.load(entry.id, keys)
        part = replace(baseline, results={key: baseline.results[key] for key in keys & baseline.results.keys()})
        shown = {(change.key, change.topic) for change in gates.changes(part, other)}
        still_pending = []
        for change in pending:
            result = other.results.get(change.key)
            if (change.key, change.topic) in shown:
                first_seen_in[id(change)], change.is_new = entry, False
                if not _take_stored(change, result):
                    still_pending.append(change)
            elif result and result.outcome != "not-run":
                set_origin(change, entry, first_seen_in[id(change)])
            else:  # a run that lacks the check is no evidence either way
                still_pending.append(change)
        pending = still_pending
    for change in pending:
        set_origin(change, baseline, first_seen_in[id(change)])


def trace_failures(history: History, earlier: Sequence[Run], run: Run, failures: Sequence[Change]) -> None:
    """Walk back from the run until each check did not fail in the same way."""
    first_seen_in = {change.key: run for change in failures}
    before: dict[object, Run] = {}
    pending = list(failures)
    for entry in reversed(earlier):
        if not pending:
            break
        other = history.load(entry.id, {change.key for change in pending})
        still_pending = []
        for change in pending:
            result = other.results.get(change.key)
            if not (result and result.ran):
                before.setdefault(change.key, entry)
                still_pending.append(change)
            elif result.fails_like(run.results[change.key]):
                first_seen_in[change.key], change.is_new = entry, False
                before.pop(change.key, None)
                if not _take_stored(change, result):
                    still_pending.append(change)
            else:
                set_origin(change, entry, first_seen_in[change.key])
        pending = still_pending
    for change in pending:
        set_origin(change, before.get(change.key), first_seen_in[change.key])


def trace_creep(history: History, earlier: Sequence[Run], run: Run, change: Change) -> None:
    """Find where a creep began. It has no single cause, so all the versions that have changed since are listed."""
    runs, values = [run], [creep.measurements(run.results[change.key])[change.kind]]
    for previous in reversed(earlier):
        result = history.load(previous.id, [change.key]).results.get(change.key)
        if not (result and result.outcome == "passed" and change.kind in creep.measurements(result)):
            continue
        if len(runs) == 1 and _take_stored(change, result):
            change.is_new = False
            return
        runs.insert(0, previous)
        values.insert(0, creep.measurements(result)[change.kind])
        if previous.id == change.anchor:
            break
    first = stats.ramp_start(values)
    set_origin(change, runs[first - 1] if first else None, run)
    change.since = runs[first].id


def _take_stored(change: Change, result: Result | None) -> bool:
    origin = (result.origins or {}).get(change.topic) if result else None
    if origin:
        change.since, *versions = origin
        change.predates_history = versions == [_NO_CAUSE]
        change.alongside = [] if change.predates_history else versions
    return bool(origin)
