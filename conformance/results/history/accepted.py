"""Reads the reviewed YAML files that list intended changes, which then do not count as regressions."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from conformance.results.history.gates import KINDS, Change
from conformance.system import paths
from conformance.system.yaml_files import Entry, read_entries

FORMAT = 1


@dataclass(frozen=True)
class Acceptance:
    """One entry of an accepted-changes file."""

    baseline: str
    """The only run against which the entry applies. So it expires by itself, and cannot hide a later regression."""
    cases: tuple[str, ...]
    target: str
    kinds: tuple[str, ...]
    up_to: float | None
    """The largest accepted ratio of the new value to the old one. None means no limit."""
    reason: str
    where: str
    """The file and line of the entry."""

    def covers(self, change: Change) -> bool:
        """Return whether the entry accepts the change. A change with no ratio needs an entry with no limit."""
        case, target, _ = change.key
        is_selected = target == self.target and any(fnmatchcase(case, pattern) for pattern in self.cases)
        is_within_limit = (change.ratio or math.inf) <= (self.up_to or math.inf)
        return is_selected and change.kind in self.kinds and is_within_limit


def load(user: Iterable[Path] = ()) -> list[Acceptance]:
    """Return the entries of the suite's own file, and then those of the files in `user`."""
    files = dict.fromkeys(path.resolve() for path in (paths.FIXTURES / "accepted-changes.yaml", *user))
    return [_parse_acceptance(entry) for path in files for entry in read_entries(path, "changes", FORMAT)]


def _parse_acceptance(entry: Entry) -> Acceptance:
    fields = entry.fields(["baseline", "cases", "target", "kinds", "reason"], ["up_to"])
    up_to = fields["up_to"].number(1, "1.2 for 20% more") if "up_to" in fields else None
    # A failure cannot be accepted here. That takes a known-failure rule.
    kinds = fields["kinds"].texts([kind for kind in KINDS if kind != "failure"])
    baseline = fields["baseline"].text()
    target = fields["target"].text()
    reason = fields["reason"].text()
    cases = fields["cases"].texts()
    return Acceptance(baseline, cases, target, kinds, up_to, reason, entry.where)
