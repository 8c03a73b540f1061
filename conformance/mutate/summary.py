"""The scores of a run, its exit status, and the text that the terminal shows."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from conformance.mutate.equivalents import Equivalent, Equivalents
from conformance.mutate.mutant import INVALID, KILLED, KINDS, NOT_RUN, OTHER_GPU, SURVIVED, Fate, Mutant

_EQUIVALENT = "equivalent"
_UNDECIDED = "undecided"


@dataclass(frozen=True)
class Summary:
    fates: Mapping[Mutant, Fate | None]
    equivalents: Equivalents
    notes: Sequence[str]

    def exit_status(self, least_score: float | None) -> int:
        """Return 0 if the run is whole, scored something, and has no survivors or else `least_score` in percent."""
        counts = self._counts()
        scored = counts[KILLED] + counts[SURVIVED]
        if counts[_UNDECIDED] or not (scored or counts[_EQUIVALENT]):
            return 1
        return int(100 * counts[KILLED] < (100 if least_score is None else least_score) * scored)

    def lines(self) -> Iterator[str]:
        for label, outcome in (("UNDECIDED", _UNDECIDED), ("SURVIVED", SURVIVED)):
            for mutant in sorted(self.fates, key=lambda mutant: (mutant.file.shown, mutant.edit)):
                if self._outcome(mutant) == outcome:
                    yield from self._describe(label, mutant)
        reasons = Counter(fate.reason for fate in self.fates.values() if fate and fate.outcome in (NOT_RUN, OTHER_GPU))
        for reason, count in reasons.most_common():
            yield f"not-run ({count}): {reason}"
        for mutant, fate in self.fates.items():
            if fate and fate.outcome == KILLED and (entry := self._entry(mutant)):
                yield f"note: {entry.where}: the mutant {mutant.id} is not equivalent: {fate.case} fails {fate.check}"
        for note in self.notes:
            yield f"note: {note}"
        for kind in KINDS:
            if counts := self._counts(kind):
                yield f"{kind}: {_totals(counts)}"
        yield _score(self._counts())

    def _describe(self, label: str, mutant: Mutant) -> Iterator[str]:
        key, fate = mutant.key, self.fates[mutant]
        place = f"{mutant.file.shown}:{mutant.line}"
        if key.function:
            place += f" in {key.function}"
        if key.occurrence > 1:
            place += f", occurrence {key.occurrence}"
        yield f"{label} {place} [{mutant.id}]" + (f": {fate.reason}" if fate else "")
        yield f"  - {key.before}"
        yield f"  + {key.after}"

    def _entry(self, mutant: Mutant) -> Equivalent | None:
        return self.equivalents.get((mutant.file.equivalents, mutant.key))

    def _outcome(self, mutant: Mutant) -> str:
        fate = self.fates[mutant]
        if fate is None:
            return _UNDECIDED
        if fate.outcome == SURVIVED and self._entry(mutant):
            return _EQUIVALENT
        return NOT_RUN if fate.outcome == OTHER_GPU else fate.outcome

    def _counts(self, kind: str | None = None) -> Counter[str]:
        counts = Counter(self._outcome(mutant) for mutant in self.fates if kind in (None, mutant.file.kind))
        shown = (KILLED, SURVIVED, _EQUIVALENT, NOT_RUN, _UNDECIDED, INVALID)
        return Counter({outcome: counts[outcome] for outcome in shown if counts[outcome]})


def _totals(counts: Counter[str]) -> str:
    parts = [f"{counts[KILLED]} killed", f"{counts[SURVIVED]} survived"]
    parts += [f"{counts[outcome]} {outcome}" for outcome in (_EQUIVALENT, NOT_RUN, _UNDECIDED) if counts[outcome]]
    left_out = f" (left out: {counts[INVALID]} that do not import or compile)" if counts[INVALID] else ""
    return ", ".join(parts) + left_out


def _score(counts: Counter[str]) -> str:
    killed = counts[KILLED]
    scored = killed + counts[SURVIVED] + counts[_UNDECIDED]
    if not scored:
        return "score: none, since no mutant was killed or survived"
    text = f"score: {'at least ' if counts[_UNDECIDED] else ''}{_share(killed, scored)}"
    if counts[_EQUIVALENT]:
        text += f"; with the equivalents counted as survivors, {_share(killed, scored + counts[_EQUIVALENT])}"
    return text


def _share(part: int, whole: int) -> str:
    """Round down, so that a score never looks as if it met a threshold that it missed."""
    return f"{1000 * part // whole / 10:.1f}% ({part} of {whole})"
