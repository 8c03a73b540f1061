"""Turns the options of a run into its files, its mutants and its cases."""

import difflib
import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.cases import catalog
from conformance.cases.case import Case
from conformance.cases.graphs.subjects import Graph
from conformance.errors import BadInput
from conformance.mutate import cuda_rules, python_rules, sources
from conformance.mutate.checker import CHECKS
from conformance.mutate.mutant import Mutant, SourceFile
from conformance.run.select.matrix import MatrixSelection
from conformance.run.settings import Settings
from conformance.system import folders


@dataclass(frozen=True)
class Options:
    """docs/mutation.md describes the options of the same names."""

    state: Path
    plugin_folders: Sequence[Path] = ()
    kinds: Sequence[str] = ()
    files: Sequence[Path] = ()
    ops: Sequence[str] = ()
    mutants: Sequence[str] = ()
    seed: int = 0
    count: int | None = None
    tier: str = "pr"
    bundle: Path | None = None
    resume: bool = False
    jobs: int = 1
    time_limit: float = 60
    stop_after: float | None = None


class Choice:
    def __init__(self, options: Options) -> None:
        self.options = options
        discovered = folders.discover(options.plugin_folders)
        users_folders = sources.named_folders(discovered, options.plugin_folders)
        builtin = sources.builtin()
        users = [file for folder in users_folders for file in sources.of_folder(folder)]
        self.loaded_files = [*users, *(file for file in builtin if file.path not in {each.path for each in users})]
        """Every converter, plugin and kernel, whether this run mutates it or not."""
        self.files = self._files(users if options.plugin_folders else builtin)
        self.mutants = [mutant for file in self.files for mutant in _mutants_of(file)]
        self.candidates = self._candidates()
        """The mutants to draw from, in the order in which they are drawn."""

        ops = self._ops(catalog.load(discovered), [folder.path for folder in users_folders])
        self.selection = MatrixSelection(
            Settings.of(
                plugins=options.plugin_folders,
                bundle=options.bundle,
                tier=options.tier,
                markers="" if options.bundle and not options.ops else " or ".join(ops),  # a bundle may lack some
                checks=CHECKS,
                jobs=options.jobs,
            )
        )
        self.cases = self._cases(ops)
        """Each with its checks."""

    def _files(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        options = self.options
        narrowed = sources.narrowed(files, options.files)
        chosen = [file for file in narrowed if file.path not in sources.FOR_USERS_FOLDERS]
        if options.kinds:
            chosen = [file for file in chosen if file.kind in options.kinds]
        if self._is_narrowed_only_by_op:
            chosen = [file for file in chosen if not sources.is_shared_helper(file)]
        return chosen

    @property
    def _is_narrowed_only_by_op(self) -> bool:
        """If so, the code that all ops share is left alone. One op's cases could never be expected to test it."""
        options = self.options
        return bool(options.ops) and not (options.files or options.plugin_folders or options.mutants)

    def _candidates(self) -> list[Mutant]:
        options = self.options
        candidates = self.mutants
        if options.mutants:
            candidates = [mutant for mutant in candidates if mutant.id in options.mutants]
            if unknown := sorted(set(options.mutants) - {mutant.id for mutant in candidates}):
                raise BadInput(f"there is no mutant {unknown[0]}; an id changes with the line that it mutates")
        if self._is_narrowed_only_by_op:
            candidates = [mutant for mutant in candidates if not _is_table_of_other_ops(mutant, options.ops)]
        if not candidates:
            raise BadInput("the selected files have nothing to mutate")
        # Sorting by a hash is a uniform shuffle in which an edit to the code leaves the other mutants in their order.
        return sorted(candidates, key=lambda mutant: hashlib.sha256(f"{options.seed} {mutant.id}".encode()).digest())

    def _ops(self, records: catalog.Catalog, users_folders: Sequence[Path]) -> list[str]:
        """Return the ops that were named, or else those of the user's records, or else all but the large models.

        The fixed graphs count as one more op.
        """
        for name in self.options.ops:
            if name not in records.ops:
                close = difflib.get_close_matches(name, records.ops, 1)
                hint = f"did you mean {close[0]}?" if close else "`conformance ops` lists them"
                raise BadInput(f"there is no op {name!r}; {hint}")
        if self.options.ops:
            return list(self.options.ops)
        homes = {name: records.folder_of(op) for name, op in records.ops.items()}
        if users_folders and set(users_folders) <= set(homes.values()):
            return [name for name, home in homes.items() if home in users_folders]
        return [*(name for name, op in records.ops.items() if not ("model" in op.marks and op.only_fixed)), Graph.name]

    def _cases(self, ops: Sequence[str]) -> dict[Case, list[str]]:
        needs_plugin = all(mutant.file.kind != "converter" for mutant in self.candidates)
        cases: dict[Case, list[str]] = {}
        for job in self.selection.jobs:
            if job.case.subject.name in ops and (job.case.route == "plugin" or not needs_plugin):
                cases.setdefault(job.case, []).append(job.check)
        if not cases:
            where = f" in {self.selection.bundle.name}" if self.selection.bundle else ""
            raise BadInput(f"there is no {self.options.tier} case{where} that could execute the selected code")
        return cases


def _mutants_of(file: SourceFile) -> list[Mutant]:
    return cuda_rules.mutants(file) if file.kind == "kernel" else python_rules.mutants(file)


def _is_table_of_other_ops(mutant: Mutant, ops: Sequence[str]) -> bool:
    """Return whether the mutant is in Python code outside any function, and takes away none of the ops' names."""
    if mutant.file.kind == "kernel" or mutant.scope.function_lines:
        return False
    key = mutant.key
    dropped = set(re.findall(r'"(\w+)"', key.before)) - set(re.findall(r'"(\w+)"', key.after))
    return dropped.isdisjoint(ops)
