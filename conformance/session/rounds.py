"""Reduces failures in rounds, for a GPU host that has no Paddle.

Each round is a bundle of smaller programs, which that host checks. The smallest one that still fails is the start of
the next round.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance import archive, outputs
from conformance.diagnose.reducer import is_same_failure
from conformance.diagnose.shrinking import Move, Shrinker, size
from conformance.errors import BadInput
from conformance.matrix import programs
from conformance.matrix.case import ProgramSubject
from conformance.outputs import kinds
from conformance.precision import PRECISIONS, Precision
from conformance.reference.bundle import Bundle
from conformance.reference.data import Reference
from conformance.reference.store import PaddleStore
from conformance.results.records import Result, Run

FORMAT = 1
BUNDLE, STATE = "round.zip", "state.zip"
_KIND = "reduction"
FILES = {BUNDLE: kinds.BUNDLE, STATE: kinds.packed(_KIND)}
_MOVES_PER_ROUND = 32
_PROPOSAL: Move = ("proposal",)


@dataclass
class Task:
    """The reduction of one failure."""

    failure: Result
    subject: ProgramSubject
    """The smallest program so far."""
    result: Result
    """Its failure."""
    environment: dict[str, str | None]
    is_remote: bool = False
    """Whether it fails only on another machine."""
    tried: list[Move] = field(default_factory=list)
    """The moves that have been tried on `subject`."""
    promising: list[Move] = field(default_factory=list)
    """The other moves that kept the failure in the last round."""
    pending: dict[str, Move] = field(default_factory=dict)
    """The move of each case in the bundle. A task with none is finished."""
    proposed: list[ProgramSubject] = field(default_factory=list)
    """Smaller programs that the other machine has found by itself, and that Paddle has yet to confirm."""

    @property
    def precision(self) -> Precision:
        return PRECISIONS.get(self.failure.dtype or "", PRECISIONS["fp32"])

    def candidates(self, prefix: str, store: PaddleStore) -> dict[str, ProgramSubject]:
        """Return the next programs to check, by case id."""
        made: dict[str, ProgramSubject] = {}
        proposed = [(_PROPOSAL, subject) for subject in self.proposed]
        self.proposed = []
        for move, subject in proposed or itertools.islice(self._smaller(store), _MOVES_PER_ROUND):
            if all(subject.digest != other.digest for other in made.values()):
                case = programs.config_id(f"{prefix}_{subject.digest[:12]}", self.precision)
                made[case], self.pending[case] = subject, move
        return made

    def take(self, run: Run, bundle: Bundle) -> None:
        """Go on from the smallest of the round's programs that fails as the original does."""
        failing = {}
        for case in self.pending:
            result = run.results.get((case, self.failure.target, self.failure.check))
            if result is None or result.outcome == "not-run":
                why = f": {result.reason}" if result else ""
                raise BadInput(f"these results have no {self.failure.check} of {case} on {self.failure.target}{why}")
            converted = run.results.get((case, self.failure.target, "convert"), result)
            if is_same_failure(self.failure, result) and (converted is result or converted.outcome != "failed"):
                failing[case] = bundle.reference(case).subject, result
        self.promising = []
        if failing:
            best, *others = sorted(failing, key=lambda case: size(failing[case][0]))
            self.subject, self.result = failing[best]
            self.environment, self.tried = run.environment, []
            self.promising = [self.pending[case] for case in others if self.pending[case] != _PROPOSAL]
        self.pending = {}

    def _smaller(self, store: PaddleStore) -> Iterator[tuple[Move, ProgramSubject]]:
        """Yield the promising moves, each on top of those before it, and then the single moves not yet tried."""
        storage, combined = self.precision.storage, self.subject
        for move in self.promising[: _MOVES_PER_ROUND // 2]:
            if smaller := Shrinker(combined, store, storage).make(move):
                combined = smaller
                yield move, smaller
        shrinker = Shrinker(self.subject, store, storage)
        for move in (move for move in shrinker.moves() if move not in self.tried):
            self.tried.append(move)
            if smaller := shrinker.make(move):
                yield move, smaller


def is_round(run: Run) -> bool:
    return bool(run.results) and all(case.startswith("model-reducing") for case, _, _ in run.results)


def resume(folder: Path, run: Run) -> list[Task]:
    """Return the tasks kept in `folder`, after the round whose results are `run`."""
    path = folder / STATE
    if not path.is_file():
        raise BadInput(f"these are the results of a round, but {folder} holds no reduction: pass the same -o as before")
    tasks = load(path)
    with closing(Bundle(folder / BUNDLE)) as bundle:
        for task in tasks:
            if task.pending:
                task.take(run, bundle)
    return tasks


def load(path: Path) -> list[Task]:
    with archive.reading(str(path)):
        return [_from_fields(fields, path) for fields in archive.read(_KIND, FORMAT, path)]


def save(folder: Path, tasks: Sequence[Task]) -> None:
    listed = []
    for task in tasks:
        fields = {each.name: getattr(task, each.name) for each in dataclasses.fields(task)}
        fields |= {"failure": task.failure.to_json(), "result": task.result.to_json()}
        fields["proposed"] = [Reference.of_subject(subject).pack() for subject in task.proposed]
        listed.append(fields | {"subject": Reference.of_subject(task.subject).pack()})
    outputs.write(folder / STATE, FILES[STATE], archive.pack(_KIND, FORMAT, listed, compress=True))


def _from_fields(fields: dict[str, Any], path: Path) -> Task:
    return Task(
        Result.from_json(fields["failure"]),
        Reference.unpack(fields["subject"], str(path)).subject,
        Result.from_json(fields["result"]),
        fields["environment"],
        fields["is_remote"],
        list(map(tuple, fields["tried"])),
        list(map(tuple, fields["promising"])),
        {case: tuple(move) for case, move in fields["pending"].items()},
        [Reference.unpack(packed, str(path)).subject for packed in fields["proposed"]],
    )
