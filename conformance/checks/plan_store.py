"""Plans kept from one run for the next: a folder with a file for each target and case."""

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance import archive, outputs, paths
from conformance.errors import NotRun
from conformance.graphs import ids
from conformance.matrix.case import Case
from conformance.outputs import kinds
from conformance.precision import Array
from conformance.results.records import Result

FORMAT = 1
_KIND = "kept plan"
KIND = kinds.packed(_KIND)


@dataclass(frozen=True)
class KeptPlan:
    """The field names are the file format."""

    saved: bytes
    maker: str
    """The TensorRT and GPU that built and ran it."""
    definition: str
    seed: int
    outputs: str
    """The `digest` of its outputs in that run."""


@dataclass(frozen=True)
class PlanStore:
    new: Path | None = None
    """Where this run keeps its plans."""
    old: Path | None = None
    """Where an earlier run kept its plans."""
    seed: int = 0

    def keep(self, result: Result, saved: bytes, maker: str, runs: Sequence[Sequence[Array]]) -> None:
        if self.new:
            kept = KeptPlan(saved, maker, result.definition, self.seed, digest(runs))
            outputs.write(
                self.new / file_of(result.target, result.case),
                KIND,
                archive.pack(_KIND, FORMAT, dataclasses.asdict(kept)),
            )

    def fetch(self, result: Result) -> KeptPlan:
        if self.old is None or not (path := self.old / file_of(result.target, result.case)).is_file():
            raise NotRun(f"{self.old} holds no plan of this case")
        with archive.reading(str(path)):
            kept = KeptPlan(**archive.read(_KIND, FORMAT, path))
        if (kept.definition, kept.seed) != (result.definition, self.seed):
            raise NotRun("the kept plan is of another seed, or of another definition of the case")
        return kept


def is_kept(case: Case) -> bool:
    """Return False for a generated graph. Later runs draw other graphs, so its plan would only fill the folder."""
    return ids.parse(case.id) is None


def digest(runs: Sequence[Sequence[Array]]) -> str:
    """Return a hash of the outputs of several runs, for bitwise comparison."""
    total = hashlib.sha256()
    for output in (output for run in runs for output in run):
        total.update(f"{output.dtype} {output.shape}".encode() + output.tobytes())
    return total.hexdigest()


def file_of(target: str, case: str) -> str:
    return f"{target}/{paths.file_name(case)}.plan"
