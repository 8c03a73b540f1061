"""Collects all op records: the suite's own, and those in plugin folders."""

import importlib
import pkgutil
from functools import cache
from pathlib import Path
from types import ModuleType

from conformance.cases import covering
from conformance.cases.ops import OpSubject, subjects
from conformance.cases.record import Op
from conformance.errors import BadInput
from conformance.system import paths
from conformance.system.folders import Folder


class Catalog:
    """The op records and the paths of their lock files, by op name."""

    def __init__(self, folders: tuple[Folder, ...]) -> None:
        self.ops: dict[str, Op] = {}
        self.locks: dict[str, Path] = {}
        self._subjects: dict[str, dict[str, OpSubject]] = {}
        self._declared: set[Op] = set()
        for builtin in _builtin_modules():
            self._add_records(builtin, paths.FIXTURES / "matrix")
        # A user's record replaces a built-in one of the same name, so an op that the suite gains never breaks a folder.
        replaceable = set(self.ops)
        for folder in folders:
            if module := folder.load("op"):
                self._add_records(module, folder.path, replaceable)

    def subjects(self, op: str) -> dict[str, OpSubject]:
        """Return the op's subjects in all tiers, by id."""
        if op not in self._subjects:
            self._subjects[op] = {subject.id: subject for subject in subjects(self.ops[op], self.locks[op])}
        return self._subjects[op]

    def subject(self, subject_id: str) -> OpSubject:
        op_name = subject_id.partition("-")[0]
        return self.subjects(op_name)[subject_id]

    def folder_of(self, op: Op) -> Path | None:
        """Return the plugin folder that defines the record, or None for one of the suite's own."""
        return None if is_builtin(op) else self.locks[op.name].parent

    def _add_records(self, module: ModuleType, lock_folder: Path, replaceable: set[str] | None = None) -> None:
        """Add the module's records. Each name in `replaceable` may be defined again once, and is then removed."""
        for record in _records_in(module):
            if record not in self._declared:
                self._declared.add(record)
                if replaceable and record.name in replaceable:
                    replaceable.remove(record.name)
                elif record.name in (*self.ops, "model", "graph"):
                    raise BadInput(f"{module.__file__}: there already is an op called {record.name!r}")
                self.locks[record.name] = lock_folder / f"{record.name}.lock"
                self.ops[record.name] = covering.with_added_axes(record, self.locks[record.name])


@cache
def load(folders: tuple[Folder, ...]) -> Catalog:
    return Catalog(folders)


def _records_in(module: ModuleType | None) -> list[Op]:
    """Return the records among the module's variables, and in its lists."""
    values = vars(module).values() if module else ()
    return [each for value in values for each in (value if type(value) is list else [value]) if isinstance(each, Op)]


@cache
def is_builtin(op: Op) -> bool:
    """Return whether the record is one of the suite's own."""
    records = [each for module in _builtin_modules() for each in _records_in(module)]
    return any(record.call is op.call and record.axes is op.axes for record in records)


@cache
def _builtin_modules() -> list[ModuleType]:
    modules = pkgutil.iter_modules([paths.PACKAGE / "ops"])
    return [importlib.import_module(f"conformance.ops.{module.name}") for module in modules]
