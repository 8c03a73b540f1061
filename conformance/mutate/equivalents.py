"""Reads the reviewed files that list equivalent mutants: those that cannot change any output."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance.mutate.mutant import Key, squeezed
from conformance.system.yaml_files import read_entries

FORMAT = 1


@dataclass(frozen=True)
class Equivalent:
    reason: str
    where: str
    """The file and line of its entry."""


Equivalents = dict[tuple[Path, Key], Equivalent]
"""By the file that lists them, and the mutant's key."""


def load(files: Iterable[Path]) -> Equivalents:
    """Return the entries of those files that exist."""
    equivalents: Equivalents = {}
    for path in filter(Path.exists, dict.fromkeys(files)):
        for entry in read_entries(path, "equivalents", FORMAT):
            fields = entry.fields(["file", "from", "to", "reason"], ["function", "occurrence"])
            function = fields["function"].text() if "function" in fields else ""
            occurrence = fields["occurrence"].text() if "occurrence" in fields else "1"
            if not occurrence.isdecimal():
                raise fields["occurrence"].error("expected a whole number, counted from 1")
            before = squeezed(fields["from"].text())
            for after in fields["to"].texts():
                key = Key(fields["file"].text(), function, before, squeezed(after), int(occurrence))
                if (path, key) in equivalents:
                    raise entry.error(f"the same mutant is listed at {equivalents[path, key].where}")
                equivalents[path, key] = Equivalent(fields["reason"].text(), entry.where)
    return equivalents
