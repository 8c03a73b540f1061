"""The input files of a user's model in one dtype, and what Paddle answered to them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.cases.point import Point
from conformance.oracle.digests import Digest
from conformance.oracle.expected import Expected
from conformance.oracle.tasks import Task
from conformance.precision import is_float

FEW = 4
"""Up to so many files all get the full budget."""
MANY = 20
"""From so many inputs on, a share of them means something."""
_USUAL_AGREEMENT = 0.95


@dataclass(eq=False)
class Facts:
    """What a bundle holds beside the files. The field names are part of its format."""

    names: list[str]
    task: Task
    digest: str
    """A hash of all the files."""
    noun: str = "input"
    passed_over: int = 0
    assumed: str | None = None
    unread: dict[str, str] = field(default_factory=dict)
    """Why a file could not be checked."""
    answers: dict[str, Digest] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)
    """Of the arrays that Paddle was given."""
    preprocessing: dict[str, Any] | None = None
    """As `deploy.json` gives it."""


@dataclass(eq=False, kw_only=True)
class Data(Facts):
    point: Callable[[str], Point]
    """Reads one file, or raises `BadInput`."""
    pack: Callable[[], bytes]
    """Returns all the files, as a bundle holds them."""
    worst: list[str] | None = None
    """The files that got the full budget for agreeing worst, once all have run."""
    least_agreement: float | None = None

    def pools_errors(self, outputs: Sequence[Expected]) -> bool:
        """Return whether the limit on the error holds for all inputs together, since the task judges each one."""
        are_smooth = all(each.kind == "budget" for each in outputs if is_float(each.dtype))
        return len(self.names) >= MANY and self.task.name != "none" and are_smooth

    @property
    def wanted_agreement(self) -> float:
        usual = _USUAL_AGREEMENT if len(self.names) >= MANY else 0
        return usual if self.least_agreement is None else self.least_agreement
