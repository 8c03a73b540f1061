"""The records of a file, of one change to it, and of what became of that change."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

KINDS = ("converter", "plugin", "kernel")
"""`converter` includes passes and graph helpers. `plugin` is a plugin's Python code, and `kernel` its CUDA code."""

KILLED = "killed"
SURVIVED = "survived"
NOT_RUN = "not-run"
OTHER_GPU = "other-gpu"
"""Not run, because the code is compiled only for other GPUs."""
INVALID = "invalid"
"""It does not import or compile."""
UNSELECTED = "unselected"
"""It is outside the code of the ops that were asked for."""
COUNTED = (KILLED, SURVIVED, NOT_RUN)
"""The outcomes that count toward the size of a draw. After any other, another mutant is drawn."""
OUTCOMES = (*COUNTED, OTHER_GPU, INVALID, UNSELECTED)


@dataclass(frozen=True, eq=False)
class SourceFile:
    path: Path
    name: str
    """Its name in the file of equivalents: relative to the project, or to the user's plugin folder."""
    kind: str
    text: str
    equivalents: Path
    """The file that lists its equivalent mutants."""
    folder: Path | None = None
    """The plugin folder that it belongs to."""

    @property
    def shown(self) -> str:
        """Return the path for messages: relative to the working directory, if it is inside that."""
        return str(self.path.relative_to(Path.cwd()) if self.path.is_relative_to(Path.cwd()) else self.path)


class Edit(NamedTuple):
    """Replaces `text[start:end]`."""

    start: int
    end: int
    replacement: str


class Scope(NamedTuple):
    """Where an edit lies. Code outside any function has an empty name and no lines."""

    function: str = ""
    function_lines: range = range(0)
    statement_lines: range = range(0)


class Key(NamedTuple):
    """Identifies a mutant without line numbers, so that it stays the same after edits elsewhere in the file."""

    file: str
    function: str
    before: str
    """The lines that change, without comments, and with each run of white space as one space."""
    after: str
    occurrence: int
    """Counts from 1 among the mutants that agree in the other fields."""


@dataclass(frozen=True, eq=False)
class Mutant:
    file: SourceFile
    edit: Edit
    scope: Scope
    key: Key

    @cached_property
    def id(self) -> str:
        identity = self.file.equivalents.parent.name, *self.key
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:10]

    @property
    def line(self) -> int:
        return self.file.text.count("\n", 0, self.edit.start) + 1

    @property
    def text(self) -> str:
        """Return the whole file with the change."""
        return self.file.text[: self.edit.start] + self.edit.replacement + self.file.text[self.edit.end :]


@dataclass(frozen=True)
class Fate:
    """What became of one mutant. The field names are part of the state file's format."""

    outcome: str
    reason: str = ""
    case: str | None = None
    """For a kill, the case and check that failed, and the symptom."""
    check: str | None = None
    symptom: str | None = None


def mutants_of(file: SourceFile, code: str, edits: Iterable[Edit], scope_of: Callable[[Edit], Scope]) -> list[Mutant]:
    """Return a mutant for each distinct edit. `code` is the file's text with spaces in place of its comments."""
    mutants = []
    occurrences: Counter[tuple[str, str, str]] = Counter()
    seen = set()
    for edit in sorted(edits):
        start = code.rfind("\n", 0, edit.start) + 1
        rest_of_line = code[edit.end :].partition("\n")[0]
        before = squeezed(code[start : edit.end] + rest_of_line)
        after = squeezed(code[start : edit.start] + edit.replacement + rest_of_line) or "(nothing)"
        if before == after or (start, before, after) in seen:
            continue
        seen.add((start, before, after))
        scope = scope_of(edit)
        occurrences[scope.function, before, after] += 1
        key = Key(file.name, scope.function, before, after, occurrences[scope.function, before, after])
        mutants.append(Mutant(file, edit, scope, key))
    return mutants


def squeezed(code: str) -> str:
    return " ".join(code.split())
