"""The verdict of a run. The terminal, the exit status, the result file and every report show this one value."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from conformance.checks import registry
from conformance.checks.result import Agreement, Key, Result
from conformance.oracle.accuracy import percent
from conformance.results.runs import Run

EXIT_STATUS = {"passed": 0, "partial": 0, "inconclusive": 1, "failed": 1, "incomplete": 1}
_MOST_SHAPES = 6
_ORIGINS = {"drawn": "randomly drawn values", "real": "your own real inputs,", "inner": "the model's inner values"}


@dataclass(frozen=True)
class Verdict:
    name: str
    """A key of `EXIT_STATUS`."""
    reasons: tuple[str, ...] = ()
    """Why the run did not simply pass. For `partial`, what is still unproved."""
    covers: tuple[str, ...] = ()
    """The inputs at which each model was checked."""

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
    covers = (*agreement(run), *coverage(run))
    without_evidence = [*without_evidence, *_unread(run)]
    if run.gaps and not (run.stopped_at_failure and failures):
        return Verdict("incomplete", (*run.gaps, *failures), covers)
    if failures:
        return Verdict("failed", (*failures, *without_evidence, *run.gaps), covers)
    if lacking := [*_lack_of_evidence(run), *without_evidence]:
        return Verdict("inconclusive", tuple(lacking), covers)
    if still_open := [*_unproved(run), *unproved]:
        return Verdict("partial", tuple(f"still unproved: {what}" for what in still_open), covers)
    return Verdict("passed", (), covers)


def agreements(run: Run) -> list[tuple[Result, Agreement]]:
    """Return how each model agreed over its input files: on the GPU, or else in `convert`."""
    in_order = sorted(run.results.values(), key=lambda result: registry.position(result.check))
    return list({(each.case, each.target): (each, each.agreement) for each in in_order if each.agreement}.values())


def agreement(run: Run) -> Iterator[str]:
    notes: dict[str, None] = {}
    for result, found in agreements(run):
        where = f"{result.case} on {result.target}" + (
            "" if registry.needs_gpu(result.check) else ", converted and run on a CPU"
        )
        if found.task != "none" or found.inputs > 1:
            names = [
                f"{each.file} ({percent(each.error_l2)})" if found.task == "none" else each.file for each in found.worst
            ]
            yield f"{where}: {found.summary}" + (f"; the worst are {', '.join(names)}" if found.inputs > 1 else "")
        if found.passed_over:
            notes[
                f"{count(found.passed_over, 'other file')} among the inputs had no image or array, and did not count"
            ] = None
        if found.assumed:
            notes[f"for {result.model}, {found.assumed}: pass --preprocess"] = None
    yield from notes


def _unread(run: Run) -> Iterator[str]:
    for found in {(result.model, found.unread_count): found for result, found in agreements(run)}.values():
        yield from (f"an input was not checked: {reason}" for reason in found.unread)
        if more := found.unread_count - len(found.unread):
            yield f"{count(more, 'more input')} could not be checked"


def coverage(run: Run) -> list[str]:
    """Return a line for each input of each model, with the only shapes and values that the verdict speaks for."""
    lines: dict[tuple[str, str, str], str] = {}
    for result in run.results.values():
        for each in result.inputs or ():
            more = [f"{len(each.shapes) - _MOST_SHAPES} more"] if each.shapes[_MOST_SHAPES:] else []
            shapes = ", ".join([*each.shapes[:_MOST_SHAPES], *more])
            values = f"{_ORIGINS.get(each.origin, 'values')} from {_figure(each.low)} to {_figure(each.high)}"
            line = f"{result.model} was checked only at {each.name}={shapes}, with {values}"
            lines.setdefault((result.model or "", each.name, repr(each.shapes)), line)
    return list(lines.values())


def _figure(number: float) -> str:
    return f"{number:.0f}" if 100 <= abs(number) < 1e9 else f"{number:.3g}"


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def _failures(run: Run, excused: Collection[Key]) -> Iterator[str]:
    if failed := sum(result.outcome == "failed" and key not in excused for key, result in run.results.items()):
        yield f"{count(failed, 'check')} failed"
    if run.require_gpu:
        not_run = [result for result in run.results.values() if result.outcome == "not-run"]
        if missed := sum(registry.needs_gpu(result.check) and not result.gpu_lacks_precision for result in not_run):
            yield f"--require-gpu: {count(missed, 'GPU check')} could not run"
        elif not run.gaps:
            on_gpu = {result.target for result in run.results.values() if _used_gpu(result)}
            for target in sorted({result.target for result in run.results.values()} - on_gpu):
                yield f"--require-gpu: nothing of {target} ran on a GPU"


def _used_gpu(result: Result) -> bool:
    return registry.needs_gpu(result.check) and (result.ran or result.outcome == "inconclusive")


def _lack_of_evidence(run: Run) -> Iterator[str]:
    if blind := list(_only_inconclusive(run)):
        yield from blind
        return
    if not any(result.ran for result in run.results.values()):
        yield "no check ran, so nothing was shown"
        return
    idle = {result.target for result in run.results.values() if not result.model}
    idle -= {result.target for result in run.results.values() if result.ran}
    yield from (f"no check ran on {target}" for target in sorted(idle))
    # Someone who names a model asks about that model. Other models that pass do not answer for it.
    models = [result for result in run.results.values() if result.model]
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
        return result.case if result.model else result.op, result.target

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
