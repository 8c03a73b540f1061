"""Reduces failures in rounds, for a GPU host that has no Paddle.

Each round is a bundle of smaller programs, which that host checks. The smallest one that still fails is the start of
the next round.
"""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

from conformance.cases.models import Model
from conformance.errors import BadInput
from conformance.explain.reducer import Reduction
from conformance.explain.shrinking import Move, size
from conformance.reference.bundle import Bundle
from conformance.reference.data import Reference
from conformance.reference.store import PaddleStore
from conformance.results.migration import result_of
from conformance.results.runs import Run
from conformance.system import archive, outputs
from conformance.system.outputs import kinds

FORMAT = 1
BUNDLE, STATE = "round.zip", "state.zip"
_KIND = "reduction"
FILES = {BUNDLE: kinds.BUNDLE, STATE: kinds.packed(_KIND)}
_MOVES_PER_ROUND = 32
_PROPOSAL: Move = ("proposal",)


def candidates(reduction: Reduction, number: int, store: PaddleStore) -> list[Model]:
    """Return the next programs to check. `number` is the reduction's place among all."""
    made: dict[str, Model] = {}
    proposed, reduction.proposed = [(_PROPOSAL, subject) for subject in reduction.proposed], []
    for move, subject in proposed or itertools.islice(reduction.smaller(store), _MOVES_PER_ROUND):
        model = Model(f"reducing{number}_{subject.digest[:12]}", reduction.precision.name, subject)
        made.setdefault(model.id, model)
        reduction.pending.setdefault(model.id, move)
    return list(made.values())


def is_round(run: Run) -> bool:
    names = {result.model or "" for result in run.results.values()}
    return bool(names) and all(re.fullmatch(r"reducing\d+_[0-9a-f]{12}", name) for name in names)


def resume(folder: Path, run: Run) -> list[Reduction]:
    """Return the reductions kept in `folder`, after the round whose results are `run`."""
    path = folder / STATE
    if not path.is_file():
        raise BadInput(f"these are the results of a round, but {folder} holds no reduction: pass the same -o as before")
    reductions = load(path)
    bundle = Bundle(folder / BUNDLE)
    for reduction in reductions:
        if reduction.pending:
            _take(reduction, run, bundle)
    return reductions


def _take(reduction: Reduction, run: Run, bundle: Bundle) -> None:
    """Go on from the smallest of the round's programs that fails as the original does."""
    target, check, pending = reduction.failure.target, reduction.failure.check, reduction.pending
    failing = {}
    for case in pending:
        result = run.results.get((case, target, check))
        if result is None or result.outcome == "not-run":
            why = f": {result.reason}" if result else ""
            raise BadInput(f"these results have no {check} of {case} on {target}{why}")
        converted = run.results.get((case, target, "convert"), result)
        if reduction.is_kept_by(result) and (converted is result or converted.outcome != "failed"):
            failing[case] = bundle.reference(case).saved, result
    reduction.promising, reduction.pending = [], {}
    if failing:
        best, *others = sorted(failing, key=lambda case: size(failing[case][0]))
        reduction.subject, reduction.result = failing[best]
        reduction.environment, reduction.tried = run.environment, []
        reduction.promising = [pending[case] for case in others if pending[case] != _PROPOSAL]


def save(folder: Path, reductions: Sequence[Reduction]) -> None:
    listed = []
    for reduction in reductions:
        fields = vars(reduction) | {"failure": reduction.failure.to_json(), "result": reduction.result.to_json()}
        fields["proposed"] = [Reference.of_saved(subject).pack() for subject in reduction.proposed]
        listed.append(fields | {"subject": Reference.of_saved(reduction.subject).pack()})
    outputs.write(folder / STATE, FILES[STATE], archive.pack(_KIND, FORMAT, listed, compress=True))


def load(path: Path) -> list[Reduction]:
    with archive.reading(str(path)):
        return [
            Reduction(
                result_of(fields["failure"]),
                Reference.unpack(fields["subject"], str(path)).saved,
                result_of(fields["result"]),
                fields["environment"],
                fields["is_remote"],
                list(map(tuple, fields["tried"])),
                list(map(tuple, fields["promising"])),
                {case: tuple(move) for case, move in fields["pending"].items()},
                [Reference.unpack(packed, str(path)).saved for packed in fields["proposed"]],
            )
            for fields in archive.read(_KIND, FORMAT, path)
        ]
