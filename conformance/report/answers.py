"""For each case of a user's model: whether it can be shipped, and if not, why and what to run next."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote

from conformance.checks import registry
from conformance.checks.result import Result
from conformance.report.summary import shown_outcomes
from conformance.results.history.assess import Assessment

_STATES = {
    "failed": "Do not ship it",
    "inconclusive": "It could not be fully checked",
    "partial": "No fault was found, but not all is proved",
    "passed": "It can be shipped, for inputs like those that were checked",
}


@dataclass(frozen=True)
class Answer:
    case: str
    target: str
    """With its version."""
    state: str
    facts: Sequence[tuple[str, str]]
    command: str | None = None

    @property
    def text(self) -> str:
        return _STATES[self.state]


def answers(found: Assessment) -> list[Answer]:
    """The worst come first."""
    cases: dict[tuple[str, str], list[Result]] = {}
    for result in sorted(found.run.results.values(), key=lambda result: registry.position(result.check)):
        if result.model:
            cases.setdefault((result.case, result.target), []).append(result)
    every = (_answer(found, results) for results in cases.values())
    return sorted(every, key=lambda answer: list(_STATES).index(answer.state))


def _answer(found: Assessment, results: Sequence[Result]) -> Answer:
    case, name, _ = results[0].key
    environment, shown = found.run.environment, shown_outcomes(found)
    target = f"{name} {environment.get('suite' if name == 'builtin' else name) or ''}".strip()
    if failure := next((each for each in results if shown[each.key] == "failed"), None):
        script = (
            failure.reproduction and failure.script and f"sh {quote(str(Path(failure.reproduction, 'reproduce.sh')))}"
        )
        return Answer(case, target, "failed", list(_of_failure(failure)), failure.remedy or script or None)
    if slower := [change.detail for change in found.regressions if change.key[:2] == (case, name)]:
        return Answer(case, target, "failed", [("Worse than the baseline", "; ".join(slower))], found.run.command)
    unclear = [each.reason or each.outcome for each in results if each.outcome in ("inconclusive", "unsupported")]
    unclear += [
        f"an input was not checked: {why}" for each in results if each.agreement for why in each.agreement.unread
    ]
    if unclear or not any(each.budget_used is not None for each in results):
        return Answer(
            case, target, "inconclusive", [("Why", next(iter(unclear), "no output was compared with Paddle's"))]
        )
    still_open = dict.fromkeys(
        each.unproved or f"{each.check} ({each.rule or each.reason})"
        for each in results
        if each.unproved or each.outcome != "passed"
    )
    still_open |= dict.fromkeys([*found.run.unproved, *found.run.without_evidence])
    if not any(each.check == "accuracy" for each in results):
        still_open["accuracy, which was left out"] = None
    return Answer(case, target, "partial" if still_open else "passed", [("Unproved", each) for each in still_open])


def _of_failure(failure: Result) -> Iterator[tuple[str, str]]:
    lines = (failure.reason or "").splitlines()
    yield from [("At fault", failure.culprit)] if failure.culprit else ()
    told = {*(failure.diagnosis or ()), failure.culprit}
    plain = (line for line in lines if line not in told and "--keep-fp32" not in line and "--dtype" not in line)
    yield f"Found by {failure.check}", next(plain, failure.symptom or "")
    yield from (("What to do", line) for line in lines if "--dtype" in line and line not in told)
