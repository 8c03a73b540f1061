"""The verdict of a run. The terminal, the exit status, the result file and every report show this one value."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from conformance.checks import registry
from conformance.matrix.programs import is_program_case
from conformance.results.records import Key, Result, Run

EXIT_STATUS = {"passed": 0, "partial": 0, "inconclusive": 1, "failed": 1, "incomplete": 1}


@dataclass(frozen=True)
class Verdict:
    name: str
    """A key of `EXIT_STATUS`."""
    reasons: tuple[str, ...] = ()
    """Why the run did not simply pass. For `partial`, what is still unproved."""

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.name]


def decide(
    run: Run,
    problems: Sequence[str] = (),
    unproved: Sequence[str] = (),
    without_evidence: Sequence[str] = (),
    excused: Collection[Key] = (),
) -> Verdict:
    """Return the verdict of `run`.

    The other arguments come from the caller, which may have compared the run with a baseline: `problems` fail the
    run, `unproved` makes it at best partial, `without_evidence` makes it at best inconclusive, and the `excused`
    failures count as known.
    """
    failures = [*_failures(run, excused), *problems]
    if run.gaps and not (run.stopped_at_failure and failures):
        return Verdict("incomplete", (*run.gaps, *failures))
    if failures:
        return Verdict("failed", (*failures, *run.gaps))
    if lacking := [*_lack_of_evidence(run), *without_evidence]:
        return Verdict("inconclusive", tuple(lacking))
    if still_open := [*_unproved(run), *unproved]:
        return Verdict("partial", tuple(f"still unproved: {what}" for what in still_open))
    return Verdict("passed")


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _failures(run: Run, excused: Collection[Key]) -> Iterator[str]:
    if failed := sum(result.outcome == "failed" and key not in excused for key, result in run.results.items()):
        yield f"{count(failed, 'check')} failed"
    if run.require_gpu:
        not_run = [result for result in run.results.values() if result.outcome == "not-run"]
        if missed := sum(registry.needs_gpu(result.check) and not result.gpu_lacks_precision for result in not_run):
            yield f"--require-gpu: {count(missed, 'GPU check')} could not run"


def _lack_of_evidence(run: Run) -> Iterator[str]:
    if blind := list(_only_inconclusive(run)):
        yield from blind
        return
    if not any(result.ran for result in run.results.values()):
        yield "no check ran, so nothing was shown"
        return
    # Someone who names a model asks about that model. Other models that pass do not answer for it.
    models = [result for result in run.results.values() if is_program_case(result.case)]
    checked = {(result.case, result.target) for result in models if result.ran}
    unsupported = {(result.case, result.target) for result in models if result.outcome == "unsupported"}
    for case, target in dict.fromkeys((result.case, result.target) for result in models):
        if (case, target) in unsupported:
            yield f"{target} does not support {case}"
        elif (case, target) not in checked:
            yield f"no check of {case} ran on {target}"


def _only_inconclusive(run: Run) -> Iterator[str]:
    """Yield a reason for each model or op whose outputs were compared, but never in a way that could have failed."""

    def subject(result: Result) -> tuple[str, str]:
        return result.case if is_program_case(result.case) else result.op, result.target

    results = run.results.values()
    proved = {subject(result) for result in results if result.ran and result.budget_used is not None}
    blind = {subject(result): result.reason for result in results if result.outcome == "inconclusive"}
    for (name, target), reason in blind.items():
        if (name, target) not in proved:
            yield f"{name} on {target}: {reason}"


def _unproved(run: Run) -> Iterator[str]:
    results = sorted(run.results.values(), key=lambda result: registry.position(result.check))
    if skipped := Counter(result.check for result in results if not result.ran):
        yield ", ".join(f"{check} of {count(cases, 'case')}" for check, cases in skipped.items())
    parts = Counter(result.unproved for result in results if result.unproved)
    yield from (f"{what} ({count(checks, 'check')})" for what, checks in parts.most_common(10))
