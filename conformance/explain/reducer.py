"""Reduces a failing program: it makes one move after another, as long as the same failure stays."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

from conformance.cases.point import FedProgram
from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.errors import Finding
from conformance.explain.causes import signature
from conformance.explain.inner_values import Observer
from conformance.explain.shrinking import Move, Shrinker
from conformance.explain.stand_in import StandIn
from conformance.precision import PRECISIONS, Precision
from conformance.stages.case_run import CaseRun

_CLEARLY_WRONG = 3.0
"""A gross error must stay this many times its budget, so that it cannot be traded for a marginal one."""
_MOST_PROPOSALS = 3
_PROMISING_MOVES = 16


@dataclass
class Reduction:
    """The reduction of one failure. It goes on here with `descend`, or on another machine in `rounds`."""

    failure: Result
    subject: FedProgram
    """The smallest program so far."""
    result: Result
    """Its failure."""
    environment: dict[str, str | None]
    """Of the machine on which that failed."""
    is_remote: bool = False
    """Whether it fails only on another machine."""
    tried: list[Move] = field(default_factory=list)
    promising: list[Move] = field(default_factory=list)
    """The other moves that kept the failure in the last round."""
    pending: dict[str, Move] = field(default_factory=dict)
    """The move of each case in the round's bundle."""
    proposed: list[FedProgram] = field(default_factory=list)
    """Smaller programs that the other machine has found by itself, and that Paddle has yet to confirm."""

    @property
    def precision(self) -> Precision:
        return PRECISIONS.get(self.failure.dtype or "", PRECISIONS["fp32"])

    def is_kept_by(self, other: Result) -> bool:
        """Return whether another program's result is the same failure."""
        if other.outcome not in ("failed", "known") or signature(other) != signature(self.failure):
            return False
        return other.budgets >= _CLEARLY_WRONG or self.failure.budgets < 3 * _CLEARLY_WRONG

    def smaller(self, observer: Observer, keeps_extents: bool = False) -> Iterator[tuple[Move, FedProgram]]:
        """Yield the promising moves, each on top of those before it, and then the single moves not yet tried."""
        storage, combined = self.precision.storage, self.subject
        for move in self.promising[:_PROMISING_MOVES]:
            if smaller := Shrinker(combined, observer, storage).make(move):
                combined = smaller
                yield move, smaller
        shrinker = Shrinker(self.subject, observer, storage)
        for move in (move for move in shrinker.moves(keeps_extents) if move not in self.tried):
            self.tried.append(move)
            if smaller := shrinker.make(move):
                yield move, smaller

    def descend(self, run: CaseRun, observer: Observer) -> Iterator[CaseRun]:
        """Yield the runs of ever smaller programs that fail as `run` does, until no single move gives another."""
        is_screen, check = isinstance(observer, StandIn), self.failure.check
        # A failure in TensorRT must not be traded for a program that is converted wrongly. Nor must it be traded for
        # a value at a threshold, which only Paddle's reference allows for.
        must_convert = check != "convert" and not run.failed_stage
        must_convert = must_convert and (is_screen or perform(run, "convert").outcome == "passed")
        seen: set[str] = set()

        def attempt(subject: FedProgram) -> CaseRun | None:
            if subject.digest in seen:
                return None
            seen.add(subject.digest)
            try:
                trial = observer.trial(run, subject) if isinstance(observer, StandIn) else run.trial(subject)
            except Finding:  # it has no reference
                return None
            if run.failed_stage and not trial.fails_in(run.failed_stage):  # so no reference is computed
                return None
            result = perform(trial, check)
            if not self.is_kept_by(result) or (must_convert and perform(trial, "convert").outcome == "failed"):
                return None
            self.subject, self.result = subject, result
            return trial

        start = None
        while self.subject is not start:  # a move that lost the failure may keep it in a smaller program
            start, self.tried = self.subject, []
            while found := next(filter(None, (attempt(each) for _, each in self.smaller(observer, is_screen))), None):
                yield found

    def propose(self, run: CaseRun) -> None:
        """On a host with no Paddle, find smaller programs against a stand-in. A small error does not show that way."""
        stand_in = StandIn(run.loader)
        with contextlib.suppress(Finding):
            start = stand_in.trial(run, self.subject)
            if self.is_kept_by(result := perform(start, self.failure.check)):
                screen = Reduction(result, self.subject, result, self.environment)
                self.proposed = [screen.subject for _ in screen.descend(start, stand_in)][-_MOST_PROPOSALS:]
