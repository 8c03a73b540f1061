"""Summarizes a run as lines of text, for the terminal and the reports."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.checks import registry
from conformance.checks.result import OUTCOMES, Key, Result
from conformance.explain.causes import Cause, causes
from conformance.results.history.assess import Assessment
from conformance.results.history.gates import KINDS, Change, version_changes
from conformance.results.runs import Run
from conformance.results.verdict import count

STATUSES = ("regression", "flaky", "unchanged", "accepted", "improvement")
"""In the order of reports. `unchanged` is a failure that the baseline has too."""
_MAX_CAUSES = 20


@dataclass
class Group:
    """Changes of one kind that first appeared in the same run."""

    status: str
    """One of `STATUSES`."""
    title: str
    since: str
    alongside: list[str]
    accepted: str | None
    changes: list[Change] = field(default_factory=list)

    @property
    def is_new(self) -> bool:
        return any(change.is_new for change in self.changes)

    @property
    def cause(self) -> str:
        if self.status == "flaky":
            return f"first seen to fail in {self.since}"
        if any(change.predates_history for change in self.changes):
            return f"since {self.since}, the first run that is known"
        cause = f"since {self.since}, with {'; '.join(self.alongside) or 'no change of version'}"
        return f"{cause}; accepted: {self.accepted}" if self.accepted else cause

    @property
    def heading(self) -> str:
        return f"{self.status}: {self.title} ({len(self.changes)}) {self.cause}"


def describe(run: Run) -> str:
    """Return one line with the run's versions, GPU, tier and seed."""
    environment = run.environment
    if environment.get("tensorrt"):
        tensorrt = f"{environment.get('edition')} {environment['tensorrt']}"
    else:
        tensorrt = "no TensorRT"
    gpu = f"{run.gpu} (driver {environment.get('driver')})" if run.gpu else "no GPU"
    tier = "" if any(result.model for result in run.results.values()) else f"tier {run.tier}, "
    return f"{tensorrt}, {gpu}, Paddle {environment.get('paddle')}; {tier}seed {run.seed}"


def table(found: Assessment) -> list[list[str]]:
    """Return a row of headings, and then a row with the counts of outcomes for each target and check."""
    run, shown = found.run, shown_outcomes(found)
    outcomes = [*OUTCOMES, *{"flaky"}.intersection(shown.values())]
    counts: dict[tuple[str, str], Counter[str]] = {}
    most_budget_used: dict[tuple[str, str], float] = {}
    for result in run.results.values():
        key = (result.target, result.check)
        counts.setdefault(key, Counter())[shown[result.key]] += 1
        if result.outcome == "passed" and result.budget_used is not None:
            most_budget_used[key] = max(most_budget_used.get(key, 0), result.budget_used)

    def row_order(key: tuple[str, str]) -> tuple[str, int]:
        target, check = key
        return target, registry.position(check)

    rows = [["target", "check", *outcomes, "most budget used"]]
    for key in sorted(counts, key=row_order):
        outcome_cells = [str(counts[key][outcome]) for outcome in outcomes]
        budget_cell = f"{most_budget_used[key]:.2f}" if key in most_budget_used else ""
        rows.append([*key, *outcome_cells, budget_cell])
    return rows


def remarks(run: Run) -> Iterator[str]:
    """Yield the lines below the table. A reason for not running appears once, however many checks it stopped."""
    results = run.results.values()
    for outcome in ("not-run", "unsupported", "inconclusive"):
        reasons = Counter(result.reason for result in results if result.outcome == outcome)
        for reason, checks in reasons.most_common(10):
            yield f"{outcome} ({checks}): {reason}"

    for result in results:
        if result.outcome == "passed":
            yield from (f"warning for {result.case}: {line}" for line in result.diagnosis or ())

    rules = Counter(result.rule for result in results if result.outcome == "known")
    for rule, checks in rules.items():
        yield f"known failure {rule}: {count(checks, 'check')}"

    built = {(result.case, result.execution) for result in results if result.execution and result.check == "build"}
    executions = Counter(execution for _, execution in built)
    if executions:
        yield "plugin cases were built as: " + ", ".join(f"{mode} ({cases})" for mode, cases in executions.items())
    if executions and not run.gpu:
        yield "no plugin's kernel has run: without a GPU, `convert` checks only the lowered form that stands in for it"

    old_plans = Counter(result.old_plan for result in results if result.old_plan)
    if old_plans:
        yield "plans of an earlier run: " + ", ".join(f"{status} ({cases})" for status, cases in old_plans.items())

    for note in run.notes:
        yield f"note: {note}"


def causes_new_first(run: Run, found: Assessment | None) -> list[tuple[Cause, str]]:
    """Return the causes of the run's failures, each with its state: `failed`, `flaky` or `still failing`."""
    changes = [*found.changes, *found.states] if found else []
    states = {change.key: "still failing" for change in changes if change.topic == "failure" and not change.is_new}
    states |= {change.key: "flaky" for change in changes if change.kind == "flaky"}
    listed = []
    for state in ("failed", "flaky", "still failing"):
        results = [
            result
            for key, result in run.results.items()
            if result.outcome != "failed" or states.get(key, "failed") == state
        ]
        listed += [(cause, state) for cause in causes(results)]
    return listed


def terminal(found: Assessment, with_table: bool = True) -> Iterator[str]:
    """Yield the run's description, its table of outcomes, its remarks and the causes of its failures."""
    run, rows = found.run, table(found)
    yield describe(run)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for target, check, *numbers in rows if with_table else ():
        cells = [target.ljust(widths[0]), check.ljust(widths[1])]
        cells += [number.rjust(width) for number, width in zip(numbers, widths[2:], strict=True)]
        yield "  ".join(cells).rstrip()
    yield from remarks(run)
    failure_causes = causes_new_first(run, found)
    for cause, state in failure_causes[:_MAX_CAUSES]:
        yield f"{state.upper()} {cause.heading}"
        yield from () if cause.first.case in cause.heading else [f"  such as {cause.first.case}"]
        if cause.nearest:
            yield f"  nearest pass: {cause.nearest.case} ({', '.join(cause.differences) or 'the same values'})"
        if cause.reproduction:
            yield f"  reproduction: {cause.reproduction}"
    if len(failure_causes) > _MAX_CAUSES:
        yield f"and {len(failure_causes) - _MAX_CAUSES} more causes, in the report"


def shown_outcomes(found: Assessment) -> dict[Key, str]:
    """Return each check's outcome, with `flaky` for a flaky one, and `known` for a failure that counts as known."""
    outcomes = {key: result.outcome for key, result in found.run.results.items()}
    outcomes |= dict.fromkeys(found.excused & outcomes.keys(), "known")
    return outcomes | {state.key: "flaky" for state in found.states if state.kind == "flaky"}


def verdict(found: Assessment) -> tuple[str, str]:
    """Return the verdict as a heading, and the counts behind it."""
    counts = Counter(shown_outcomes(found).values())
    failed_first = dict.fromkeys(("failed", "flaky", *OUTCOMES))
    parts = [f"{counts[outcome]} {outcome}" for outcome in failed_first if counts[outcome]]
    if found.baseline:
        parts.insert(0, count(len(found.regressions), "regression"))
    return found.verdict.name.capitalize(), ", ".join(parts) or "no results"


def conclusion(found: Assessment) -> Iterator[str]:
    """Yield the verdict, and then its reasons."""
    yield ": ".join(verdict(found))
    yield from (f"  {reason}" for reason in (*found.verdict.reasons, *found.verdict.covers))


def failure(result: Result) -> str:
    """Return the text with which a failed check is reported."""
    lines = [f"{result.symptom} in {result.check} on {result.target}: {result.reason}"]
    if result.attempts:
        flaky = "it is flaky: " if result.passed_when_run_again else ""
        lines.append(f"{flaky}it failed in {result.failed_attempts} of {result.attempts} attempts")
    if result.replay:
        lines.append(f"replay: {result.replay}")
    if result.reproduction:
        lines.append(f"reproduction: {result.reproduction}")
    return "\n".join(lines)


def groups(found: Assessment) -> list[Group]:
    """Group the changes by kind and by when they began. What is new comes first, and in a group the largest change."""
    grouped: dict[tuple[object, ...], Group] = {}
    listed = [(_status(change), change) for change in found.changes]
    listed += [(_status_of_state(state), state) for state in found.states]
    kinds = [*KINDS, "flaky"]
    listed.sort(key=lambda each: (not each[1].is_new, STATUSES.index(each[0]), kinds.index(each[1].kind)))
    for status, change in listed:
        title = _title(change)
        key = (status, title, change.is_new, change.since, *change.alongside, change.accepted, change.predates_history)
        if key not in grouped:
            grouped[key] = Group(status, title, change.since or "", change.alongside, change.accepted)
        grouped[key].changes.append(change)
    for group in grouped.values():
        group.changes.sort(key=_magnitude, reverse=True)
    return list(grouped.values())


def sections(found: Assessment) -> list[tuple[str, list[Group]]]:
    """Return the groups under two headings. The first is there even if nothing is new."""
    every = groups(found)
    new, old = [group for group in every if group.is_new], [group for group in every if not group.is_new]
    listed = [("New in this run" if new else "Nothing is new in this run", new)] if every or found.baseline else []
    return [*listed, ("From earlier runs", old)] if old else listed


def _title(change: Change) -> str:
    if change.kind == "flaky":
        return "flaky check"
    if change.kind != "failure":
        return f"{KINDS[change.kind]} creep" if change.anchor else KINDS[change.kind]
    if not change.worse:
        return "fixed"
    return KINDS["failure"] if change.is_new else "still failing"


def _status(change: Change) -> str:
    if change.is_regression:
        return "regression"
    return "accepted" if change.worse else "improvement"


def _status_of_state(state: Change) -> str:
    if state.kind == "flaky":
        return "flaky"
    return "unchanged" if state.worse else "improvement"


def _magnitude(change: Change) -> float:
    """Return the factor by which the measurement grew or shrank, or 1 if the change has no ratio."""
    ratio = change.ratio or 1
    return max(ratio, 1 / ratio)


def drift(found: Assessment, most: int = 10) -> Iterator[str]:
    """Yield the comparison with the baseline. Each group lists up to `most` of its largest changes."""
    if found.baseline:
        versions = "; ".join(version_changes(found.baseline, found.run)) or "no version changed"
        yield f"baseline {found.baseline.id} ({versions}): {count(len(found.regressions), 'regression')}"
    for heading, section in sections(found):
        yield f"{heading}:" if section else heading
        for group in section:
            yield group.heading
            for change in group.changes[:most]:
                case, target, check = change.key
                yield f"  {target}:{case}:{check}  {change.detail}"
            if len(group.changes) > most:
                yield f"  and {len(group.changes) - most} more"
    if not found.baseline and (timings := found.uncompared_timings):
        yield f"note: {count(timings, 'case')} timed, and compared with nothing: only a baseline can show a slowdown"
    yield from (f"note: {note}" for note in found.notes)


def printable(line: str) -> str:
    """Replace unprintable characters with spaces, so that a user's text cannot send control codes to the terminal."""
    return "".join(character if character.isprintable() else " " for character in line)
