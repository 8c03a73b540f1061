"""Draws mutants until there are enough, and deals their batches out to the threads."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from conformance.mutate.checker import Checker
from conformance.mutate.mutant import COUNTED, Fate, Mutant
from conformance.mutate.trial import Batch, Trial

_CASES_IN_TURNS = 128
"""The mutants take turns over this many cases, so that the kills come early. The rest run one mutant at a time."""


class Schedule:
    def __init__(self, candidates: Sequence[Mutant], count: int, earlier: Mapping[str, Fate]) -> None:
        """Mutants are drawn in the order of `candidates`. `earlier` has the fates from a resumed run, by id."""
        self.fates: dict[Mutant, Fate | None] = {}
        """Of the mutants drawn so far. It is None until the mutant is decided."""
        self._candidates = deque(candidates)
        self._count = count
        self._earlier = earlier
        self._counted = 0
        self._waiting: deque[Mutant] = deque()
        self._trials: list[Trial] = []
        self._running: Counter[Trial] = Counter()
        self._cases_started: Counter[Trial] = Counter()
        self._changed = threading.Condition()
        self._draw()

    @property
    def is_finished(self) -> bool:
        return None not in self.fates.values()

    def status(self) -> str:
        with self._changed:
            outcomes = Counter(fate.outcome for fate in self.fates.values() if fate and fate.outcome in COUNTED)
        counts = ", ".join(f"{outcomes[outcome]} {outcome}" for outcome in COUNTED)
        return f"decided {outcomes.total()} of {self._counted} mutants: {counts}"

    def work(
        self,
        checker: Checker,
        new_trial: Callable[[Mutant], Trial],
        save: Callable[[Mutant, Fate], None],
        is_stopping: Callable[[], bool],
    ) -> None:
        """Run batches on this thread until all mutants are decided. Each fate is passed to `save` at once."""
        while not is_stopping():
            with self._changed:
                if self.is_finished:
                    return
                trial, batch = self._next(new_trial)
                if trial is None:
                    self._changed.wait(0.2)
                    continue
                self._running[trial] += 1
            fate = trial.run(checker, batch) if batch else trial.prepare(checker)
            with self._changed:
                self._running[trial] -= 1
                if not batch and not fate:
                    self._trials.append(trial)
                if not (fate or trial.batches or self._running[trial]):
                    fate = trial.survival(checker)
                if fate and not trial.fate:
                    save(trial.mutant, fate)
                    self._decide(trial, fate)
                self._changed.notify_all()

    def _next(self, new_trial: Callable[[Mutant], Trial]) -> tuple[Trial | None, Batch | None]:
        """Return a trial and its next batch, or a new trial to prepare, or neither if there is nothing to do now."""

        def priority(trial: Trial) -> tuple[int, int]:
            # The first term spreads the threads out, so that a mutant which hangs holds up as few as possible.
            return self._running[trial], min(self._cases_started[trial], _CASES_IN_TURNS)

        best = min((trial for trial in self._trials if trial.batches), key=priority, default=None)
        if self._waiting and (best is None or self._cases_started[best] or self._running[best]):
            return new_trial(self._waiting.popleft()), None
        if best is None:
            return None, None
        batch = best.batches.popleft()
        self._cases_started[best] += len(batch.cases)
        return best, batch

    def _decide(self, trial: Trial, fate: Fate) -> None:
        trial.fate = self.fates[trial.mutant] = fate
        trial.batches.clear()
        if trial in self._trials:
            self._trials.remove(trial)
        if fate.outcome not in COUNTED:
            self._counted -= 1
            self._draw()

    def _draw(self) -> None:
        while self._candidates and self._counted < self._count:
            mutant = self._candidates.popleft()
            fate = self.fates[mutant] = self._earlier.get(mutant.id)
            if fate is None:
                self._waiting.append(mutant)
            if fate is None or fate.outcome in COUNTED:
                self._counted += 1
