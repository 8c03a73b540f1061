"""What the trials of all mutants share: a queue of batches, and the rule for what counts as a kill."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from conformance.checks.result import Result
from conformance.errors import gist_of
from conformance.mutate.checker import Checker
from conformance.mutate.loading import Change
from conformance.mutate.mutant import KILLED, SURVIVED, Fate, Mutant
from conformance.mutate.survey import Survey, Surveyed
from conformance.stages.case_run import CaseRun

_NOTHING_WRONG = ("passed", "inconclusive")
_KILLING_OUTCOMES = ("failed", "unsupported")
"""For a user's record, refusing a case that used to pass is `unsupported`. For one of ours, it is a failure."""
_SYMPTOMS_OF_LOAD = ("hang", "out-of-memory")
"""A busy machine can cause these too, so an earlier pass without the mutation does not show that the mutant did."""


class Batch(NamedTuple):
    cases: Sequence[Surveyed]
    checks: Sequence[str]


class Trial(ABC):
    """One mutant on its way through the cases that execute it. Its batches may run on several threads at once."""

    def __init__(self, mutant: Mutant, survey: Survey, only_if_entered: bool) -> None:
        """With `only_if_entered`, a mutant in a function that no case enters is unselected, and not a survivor."""
        self.mutant = mutant
        self.batches: deque[Batch] = deque()
        self.fate: Fate | None = None
        self._survey = survey
        self._only_if_entered = only_if_entered
        self._change = Change(mutant.file.path, mutant.text)
        self._cases: Sequence[Surveyed] = ()
        self._changed: dict[Surveyed, bool] = {}
        """Whether the mutant changes the graph or the machine code, for each case that has been screened."""
        self._always_checked: set[Surveyed] = set()
        """The cases that the mutant can reach in some other way. The checks of all other unchanged ones are skipped."""
        self._remark = ""

    @abstractmethod
    def prepare(self, checker: Checker) -> Fate | None:
        """Fill in the batches, or return the mutant's fate if that needs no check."""

    def run(self, checker: Checker, batch: Batch) -> Fate | None:
        """Return the mutant's fate if the batch decides it."""
        checker.change = self._change
        if unknown := [each for each in batch.cases if each not in self._changed]:
            changed = self._screen(checker, unknown)
            if isinstance(changed, Fate):
                return changed
            self._changed.update(zip(unknown, changed, strict=True))
        for each in batch.cases:
            is_reached = self._changed[each] or each in self._always_checked
            if is_reached and not self.fate and (fate := self._check(checker, each, batch.checks)):
                return fate
        return None

    def survival(self, checker: Checker) -> Fate:
        """Return the fate of a mutant that no batch has killed."""
        changed = sum(self._changed.values())
        if not changed and self.mutant.file.kind != "plugin":
            return Fate(SURVIVED, f"the {self._product} stays the same in {_cases(len(self._cases))}")
        return Fate(SURVIVED, f"it affects {_cases(changed or len(self._cases))}, and no check fails{self._remark}")

    @property
    @abstractmethod
    def _product(self) -> str:
        """Name what `_screen` compares."""

    @abstractmethod
    def _screen(self, checker: Checker, cases: Sequence[Surveyed]) -> Sequence[bool] | Fate:
        """Return whether the mutant changes each case's graph or machine code, or its fate if that is now known."""

    def _case_run(self, checker: Checker, surveyed: Surveyed) -> CaseRun:
        return checker.case_run(surveyed.case)

    def _check(self, checker: Checker, surveyed: Surveyed, checks: Sequence[str]) -> Fate | None:
        run = self._case_run(checker, surveyed)
        for check in (check for check in checks if check in surveyed.checks):
            known = surveyed.results.get(check)
            if known and known.outcome not in _NOTHING_WRONG:
                continue
            result = checker.perform(run, check)
            if result.symptom == "abort":  # an earlier mutant may have corrupted the process, which is now replaced
                run = self._case_run(checker, surveyed)
                result = checker.perform(run, check)
            if result.outcome in _NOTHING_WRONG or not self._passes_unmutated(checker, surveyed, result):
                continue
            if result.outcome in _KILLING_OUTCOMES:
                reason = gist_of(result.reason or "")
                return Fate(KILLED, reason, result.case, check, result.symptom or result.outcome)
            self._remark = f", though {check} of {result.case} becomes {result.outcome}"
        return None

    def _passes_unmutated(self, checker: Checker, surveyed: Surveyed, result: Result) -> bool:
        check = result.check
        if check not in surveyed.results or result.symptom in _SYMPTOMS_OF_LOAD:
            checker.change = None
            run = checker.case_run(surveyed.case)
            unmutated = checker.perform(run, check)
            if unmutated.outcome == "failed":  # the mutant may have corrupted the process
                run.builder.close()
                run.loader.close()
                unmutated = checker.perform(checker.case_run(surveyed.case), check)
            surveyed.results[check] = unmutated
            checker.change = self._change
        return surveyed.results[check].outcome in _NOTHING_WRONG


def _cases(count: int) -> str:
    return "1 case" if count == 1 else f"{count} cases"
