"""Intended changes, accepted in a reviewed file."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from conformance import paths
from conformance.history.gates import KINDS, Change
from conformance.results.rulefile import Entry, read_entries

FORMAT = 1


@dataclass(frozen=True)
class Acceptance:
    baseline: str
    """It holds against this run only, so it lapses by itself and cannot hide a later regression."""
    cases: tuple[str, ...]
    target: str
    kinds: tuple[str, ...]
    up_to: float | None
    reason: str
    where: str

    def covers(self, change: Change) -> bool:
        case, target, _ = change.key
        selected = target == self.target and any(fnmatchcase(case, pattern) for pattern in self.cases)
        return selected and change.kind in self.kinds and (change.ratio or math.inf) <= (self.up_to or math.inf)


def load(user: Iterable[Path] = ()) -> list[Acceptance]:
    files = dict.fromkeys(path.resolve() for path in (paths.FIXTURES / "accepted-changes.yaml", *user))
    return [_acceptance(entry) for path in files for entry in read_entries(path, "changes", FORMAT)]


def _acceptance(entry: Entry) -> Acceptance:
    fields = entry.fields(["baseline", "cases", "target", "kinds", "reason"], ["up_to"])
    up_to = None
    if limit := fields.get("up_to"):
        try:
            up_to = float(limit.text())
        except ValueError:
            up_to = 0.0
        if not up_to > 1:
            raise limit.error(f"up_to is a ratio above 1, such as 1.2 for 20% more, not {limit.text()!r}")
    kinds = fields["kinds"].texts([kind for kind in KINDS if kind != "failure"])  # failures have known-failure rules
    baseline, target, reason = (fields[name].text() for name in ("baseline", "target", "reason"))
    return Acceptance(baseline, fields["cases"].texts(), target, kinds, up_to, reason, entry.where)
