"""Plans kept from one run for the next: a folder with a file for each target and case."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.cases.case import Case
from conformance.cases.graphs.subjects import GeneratedGraph
from conformance.errors import NotRun
from conformance.precision import Array
from conformance.system import archive, outputs, paths
from conformance.system.outputs import kinds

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

    def keep(self, target: str, case: Case, saved: bytes, maker: str, runs: Sequence[Sequence[Array]]) -> None:
        if self.new:
            kept = KeptPlan(saved, maker, case.subject.definition, self.seed, digest(runs))
            outputs.write(
                self.new / file_of(target, case.id),
                KIND,
                archive.pack(_KIND, FORMAT, kept),
            )

    def fetch(self, target: str, case: Case) -> KeptPlan:
        if self.old is None or not (path := self.old / file_of(target, case.id)).is_file():
            raise NotRun(f"{self.old} holds no plan of this case")
        with archive.reading(str(path)):
            kept = KeptPlan(**archive.read(_KIND, FORMAT, path))
        if (kept.definition, kept.seed) != (case.subject.definition, self.seed):
            raise NotRun("the kept plan is of another seed, or of another definition of the case")
        return kept


def is_kept(case: Case) -> bool:
    """Return False for a generated graph. Later runs draw other graphs, so its plan would only fill the folder."""
    return not isinstance(case.subject, GeneratedGraph)


def digest(runs: Sequence[Sequence[Array]]) -> str:
    """Return a hash of the outputs of several runs, for bitwise comparison."""
    total = hashlib.sha256()
    for output in (output for run in runs for output in run):
        total.update(f"{output.dtype} {output.shape}".encode() + output.tobytes())
    return total.hexdigest()


def file_of(target: str, case: str) -> str:
    return f"{target}/{paths.file_name(case)}.plan"
