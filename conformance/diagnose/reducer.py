"""Reduces a failing program: it makes one move after another, as long as the same failure stays."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from conformance.checks.case_run import CaseRun
from conformance.checks.registry import perform
from conformance.diagnose.causes import signature
from conformance.diagnose.inner_values import Observer
from conformance.diagnose.shrinking import Move, Shrinker, size
from conformance.errors import Finding
from conformance.matrix import programs
from conformance.matrix.case import Case, ProgramSubject
from conformance.reference.data import Reference
from conformance.reference.store import PaddleStore
from conformance.results.records import Result

_CLEARLY_WRONG = 3.0
"""A gross error must stay this many times its budget, so that it cannot be traded for a marginal one."""


@dataclass(frozen=True)
class Reduced:
    run: CaseRun
    """The case of the smallest program that fails."""
    result: Result

    @property
    def subject(self) -> ProgramSubject:
        return self.run.case.config.subject or self.run.reference.subject


def is_same_failure(original: Result, other: Result) -> bool:
    if other.outcome not in ("failed", "known") or signature(other) != signature(original):
        return False
    return _excess(other) >= _CLEARLY_WRONG or _excess(original) < 3 * _CLEARLY_WRONG


def with_subject(run: CaseRun, subject: ProgramSubject, reference: Reference | None = None) -> CaseRun:
    """Return a run of another program, on the same target and in the same precision."""
    config = programs.config_of(programs.config_id("reduced", run.precision), subject)
    return CaseRun(run.workers, run.target, Case(config, run.case.route), reference)


def reduce(run: CaseRun, failure: Result, store: PaddleStore, say: Callable[[str], None]) -> Reduced:
    """Return a program that fails as `run` does, and that no single move makes any smaller."""
    smallest = Reduced(run, failure)
    for smaller in descend(run, failure, store, partial(with_subject, run)):
        if (ops := size(smaller.subject)[0]) < size(smallest.subject)[0]:
            say(f"reducing: {ops} ops are left")
        smallest = smaller
    return smallest


def descend(
    run: CaseRun,
    failure: Result,
    observer: Observer,
    run_of: Callable[[ProgramSubject], CaseRun],
    is_screen: bool = False,
) -> Iterator[Reduced]:
    """Yield ever smaller programs that fail as `run` does. With `is_screen`, the observer is not Paddle."""
    # A failure in TensorRT must not be traded for a program that is converted wrongly. Nor must it be traded for
    # a value at a threshold, which only Paddle's reference allows for.
    must_convert = failure.check != "convert" and not run.failed_stage
    must_convert = must_convert and (is_screen or perform(run, "convert").outcome == "passed")
    rejected: set[str] = set()

    def attempt(subject: ProgramSubject | None) -> Reduced | None:
        if subject is None or subject.digest in rejected:
            return None
        rejected.add(subject.digest)
        try:
            smaller = run_of(subject)
        except Finding:  # it has no reference
            return None
        if run.failed_stage and not smaller.fails_in(run.failed_stage):  # so no reference is computed
            return None
        result = perform(smaller, failure.check)
        if not is_same_failure(failure, result) or (must_convert and perform(smaller, "convert").outcome == "failed"):
            return None
        return Reduced(smaller, result)

    subject = Reduced(run, failure).subject
    tried: set[Move] = set()
    is_all_fresh = True
    """Whether every move in `tried` was tried on the present program, and not on a larger one."""
    while True:
        shrinker = Shrinker(subject, observer, run.precision.storage)
        for move in (move for move in shrinker.moves(keeps_extents=is_screen) if move not in tried):
            tried.add(move)
            if smaller := attempt(shrinker.make(move)):
                yield smaller
                subject, is_all_fresh = smaller.subject, False
                break
        else:
            if is_all_fresh:
                return
            tried, is_all_fresh = set(), True


def _excess(result: Result) -> float:
    return max(result.budget_used or 0, result.bias_used or 0)
