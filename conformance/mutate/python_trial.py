"""The trial of a mutant of a converter, a pass, or a plugin's Python code."""

import re
from collections.abc import Iterator, Mapping, Sequence

from conformance.errors import BadInput, CheckError, FatalError, Finding
from conformance.mutate import loading, probes
from conformance.mutate.checker import CHECKS, Checker
from conformance.mutate.mutant import INVALID, NOT_RUN, SURVIVED, UNSELECTED, Fate, Mutant
from conformance.mutate.survey import Survey, Surveyed
from conformance.mutate.tracing import Line
from conformance.mutate.trial import Batch, Trial

_FIRST_BATCH = 4
_LARGEST_BATCH = 256


class PythonTrial(Trial):
    _product = "graph"

    def __init__(self, mutant: Mutant, survey: Survey, only_if_entered: bool) -> None:
        super().__init__(mutant, survey, only_if_entered)
        self._file = str(mutant.file.path)

    def prepare(self, checker: Checker) -> Fate | None:
        survey, scope = self._survey, self.mutant.scope
        if self._only_if_entered and scope.function_lines and not self._executing(scope.function_lines):
            return Fate(UNSELECTED)
        if error := self._import_error(checker):
            return Fate(INVALID, error)
        if self.mutant.file.kind == "plugin" and checker.machine.no_build:
            return Fate(NOT_RUN, checker.machine.no_build)

        lines = scope.statement_lines
        if not lines or any((self._file, line) in survey.at_import for line in lines):
            self._cases = self._cases_of_import()
        else:
            self._always_checked = self._in(survey.in_plugin, lines) | self._in(survey.in_launch, lines)
            executing = self._executing(lines)
            self._cases = [each for each in survey.cases if each in executing]
        # A graph is evaluated far sooner than it is built, so all cases are converted before any is built.
        for checks in (CHECKS[:1], CHECKS[1:]):
            self.batches.extend(Batch(cases, checks) for cases in _growing_slices(self._cases))
        return None if self._cases else self.survival(checker)

    def survival(self, checker: Checker) -> Fate:
        lines = self.mutant.scope.function_lines
        only_launches = self._in(self._survey.in_launch, lines) and not self._in(self._survey.in_plugin, lines)
        if self.mutant.file.kind == "plugin" and only_launches and checker.machine.no_gpu:
            return Fate(NOT_RUN, f"the code only launches kernels; {checker.machine.no_gpu}")
        if not self._cases:
            return Fate(SURVIVED, "no case executes it")
        return super().survival(checker)

    def _screen(self, checker: Checker, cases: Sequence[Surveyed]) -> Sequence[bool]:
        try:
            conversions = checker.call(probes.conversions, checker.target, [each.source for each in cases])
        except Finding:  # an abort or a hang, which the real checks will meet again
            return [True] * len(cases)
        pairs = zip(cases, conversions, strict=True)
        return [conversion != each.conversion for each, conversion in pairs]

    def _import_error(self, checker: Checker) -> str | None:
        checker.change = self._change
        try:
            checker.call(loading.import_all, checker.target.folders, not checker.machine.no_build)
        except (CheckError, BadInput) as error:
            checker.change = None
            try:
                checker.call(loading.import_all, checker.target.folders, not checker.machine.no_build)
            except CheckError as unmutated:
                raise FatalError(f"the code no longer imports without any mutation: {unmutated}") from None
            return str(error).partition("\n")[0]
        return None

    def _cases_of_import(self) -> list[Surveyed]:
        """Return the cases for a line that importing executes, such as a table. Any case may depend on it.

        Those of the ops that the line names come first, and then those that execute the file's functions.
        """
        survey = self._survey
        whole_file = range(1, self.mutant.file.text.count("\n") + 2)
        # A plugin may read a constant from any file of its folder.
        folder = self.mutant.file.folder
        for (file, _), cases_of_line in (*survey.in_plugin.items(), *survey.in_launch.items()):
            if file == self._file or (folder and file.startswith(f"{folder}/")):
                self._always_checked |= cases_of_line
        cases = survey.cases
        if self.mutant.file.kind == "plugin":
            self._always_checked = self._always_checked or {each for each in cases if each.case.route == "plugin"}
            cases = [each for each in cases if each in self._always_checked]
        executing = self._executing(whole_file)
        before, after = (set(re.findall(r"\w+", text)) for text in (self.mutant.key.before, self.mutant.key.after))
        dropped = before - after
        return sorted(cases, key=lambda each: (each.op not in dropped, each.op not in before, each not in executing))

    def _executing(self, lines: range) -> set[Surveyed]:
        survey = self._survey
        tables = survey.in_conversion, survey.in_plugin, survey.in_launch
        return set().union(*(self._in(table, lines) for table in tables))

    def _in(self, cases_by_line: Mapping[Line, set[Surveyed]], lines: range) -> set[Surveyed]:
        return set().union(*(cases_by_line.get((self._file, line), ()) for line in lines))


def _growing_slices(cases: Sequence[Surveyed]) -> Iterator[Sequence[Surveyed]]:
    """Yield the cases in slices of growing length. Most mutants die in the first, and long ones cost less per case."""
    start = 0
    while start < len(cases):
        length = min(max(start, _FIRST_BATCH), _LARGEST_BATCH)
        yield cases[start : start + length]
        start += length
