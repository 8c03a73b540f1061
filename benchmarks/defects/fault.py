"""A fault to inject, as edits to the text of a copy of the project."""

from dataclasses import dataclass
from pathlib import Path

Edit = tuple[str, str, str]
"""A file, text that it holds, and what replaces that."""


@dataclass(frozen=True)
class Fault:
    name: str
    selection: str
    """Markers of the ops that the edited code serves. Only their part of the `pr` tier is run."""
    edits: tuple[Edit, ...]
    shipped: bool = False
    """Whether a converter or plugin in this field has really shipped a fault of this kind."""

    def inject(self, root: Path) -> None:
        for file, old, new in self.edits:
            text = (root / file).read_text(encoding="utf-8")
            if old not in text:
                raise ValueError(f"{file} no longer holds {old!r}")
            (root / file).write_text(text.replace(old, new), encoding="utf-8")


def shipped(name: str, selection: str, *edits: Edit) -> Fault:
    return Fault(name, selection, edits, shipped=True)


def subtle(name: str, selection: str, *edits: Edit) -> Fault:
    return Fault(name, selection, edits)


def lowering(family: str, old: str, new: str) -> Edit:
    return f"conformance/convert/ops/{family}.py", old, new
