"""Runs each case once without any mutation, and records what it executes."""

import contextlib
import hashlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.cases.case import Case
from conformance.checks.result import Result
from conformance.errors import BadInput, CheckError, Finding
from conformance.mutate import probes
from conformance.mutate.checker import Checker
from conformance.mutate.tracing import Line
from conformance.run.schedule import Pool
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Source

_CHUNK = 32
_LARGE_ELEMENTS = 2**18
"""Cases with more elements than this are tried last."""


@dataclass(eq=False)
class Surveyed:
    """One case, and what is known of it without any mutation."""

    case: Case
    checks: Sequence[str]
    source: Source
    conversion: bytes = b""
    """A hash of its converted graph."""
    kernels: Sequence[Any] = ()
    """The kernels that its plugins launch."""
    run: CaseRun | None = None
    """For a case that launches kernels, its stages. They serve every kernel mutant."""
    results: dict[str, Result] = field(default_factory=dict)
    """By check. Most are filled in only when a mutant fails that check."""

    @property
    def op(self) -> str:
        return self.case.subject.name


class Survey:
    def __init__(self) -> None:
        self.cases: list[Surveyed] = []
        """In the order in which mutants try them."""
        self.at_import: set[Line] = set()
        self.in_conversion: dict[Line, set[Surveyed]] = defaultdict(set)
        """The cases whose conversion executes each line."""
        self.in_plugin: dict[Line, set[Surveyed]] = defaultdict(set)
        """The cases whose plugin executes each line, other than to launch."""
        self.in_launch: dict[Line, set[Surveyed]] = defaultdict(set)

    def take(
        self,
        pool: Pool[Checker],
        progress: Callable[[str], None],
        checks_by_case: dict[Case, list[str]],
        with_python: bool,
    ) -> None:
        """Survey the cases. Without `with_python`, only their kernels are of interest."""
        first = pool.lanes[0]
        try:
            self.at_import = first.call(probes.traced_import, first.target.folders, not first.machine.no_build)
        except Finding as finding:
            raise BadInput(f"the code does not import, even without any mutation: {finding.gist}") from None
        # Plugins take far longer than conversions. They go one by one, so that they spread over the workers.
        with_plugin = [[case] for case in checks_by_case if case.route == "plugin"]
        others = [case for case in checks_by_case if case.route != "plugin"]
        chunks = with_plugin + [others[start : start + _CHUNK] for start in range(0, len(others), _CHUNK)]
        surveyed: list[Surveyed] = []

        def survey_chunk(checker: Checker, cases: list[Case]) -> None:
            chunk = []
            for case in cases:
                run = checker.case_run(case)
                try:
                    chunk.append(Surveyed(case, checker.runnable(checks_by_case[case]), _source(run)))
                except Finding:  # Paddle has no answer, so no check of the case can pass
                    continue
                if case.route == "plugin":
                    self._trace_plugin(checker, chunk[-1], run, with_python)
            if with_python:
                self._trace_conversions(checker, chunk)
            surveyed.extend(chunk)

        status = "ran {} of {} cases without any mutation".format
        list(pool.map(survey_chunk, chunks, lambda: progress(status(len(surveyed), len(checks_by_case)))))
        self.cases = _likeliest_first(surveyed)

    def failures(self) -> list[Result]:
        """Return the checks that were seen to fail without any mutation."""
        return [result for each in self.cases for result in each.results.values() if result.outcome == "failed"]

    def _trace_conversions(self, checker: Checker, chunk: list[Surveyed]) -> None:
        try:
            traces = checker.call(probes.traced_conversions, checker.target, [each.source for each in chunk])
        except Finding:  # one of them aborts or hangs, and is left with no lines
            for each in chunk if len(chunk) > 1 else ():
                self._trace_conversions(checker, [each])
            return
        for each, (conversion, lines) in zip(chunk, traces, strict=True):
            each.conversion = conversion
            _add(self.in_conversion, lines, each)

    def _trace_plugin(self, checker: Checker, surveyed: Surveyed, run: CaseRun, with_python: bool) -> None:
        # With a GPU, `accuracy` launches the kernels. Without one, `build` records those that would be launched.
        launching = "build" if checker.machine.no_gpu else "accuracy"
        wanted = [launching]
        if with_python:
            wanted.append("contract")
            if run.case.subject.invalid:  # it may be the plugin that refuses it
                wanted.append("convert")
        with contextlib.suppress(CheckError):
            run.converted  # noqa: B018  (converts it now, so that the converter is not traced as the plugin)
        checker.is_tracing = True
        try:
            for check in surveyed.checks:
                if check in wanted:
                    surveyed.results[check] = checker.perform(run, check)
        finally:
            checker.is_tracing = False
        trace = checker.take_trace()
        _add(self.in_plugin, trace.lines, surveyed)
        _add(self.in_launch, trace.launch_lines, surveyed)
        if trace.kernels:
            surveyed.kernels = sorted(trace.kernels, key=repr)
            surveyed.run = run


def _add(cases_by_line: dict[Line, set[Surveyed]], lines: Iterable[Line], surveyed: Surveyed) -> None:
    for line in lines:
        cases_by_line.setdefault(line, set()).add(surveyed)


def _likeliest_first(cases: list[Surveyed]) -> list[Surveyed]:
    """Order the cases so that neighbours differ: the ops take turns, and each op's cases are shuffled."""
    groups: dict[tuple[bool, str, str], list[Surveyed]] = defaultdict(list)
    for each in sorted(cases, key=lambda each: hashlib.sha256(each.case.id.encode()).digest()):
        groups[_is_large(each.source), each.op, each.case.route or ""].append(each)
    ordered = []
    for _, keys in itertools.groupby(sorted(groups), lambda key: key[0]):
        for turn in itertools.zip_longest(*(groups[key] for key in keys)):
            ordered += [each for each in turn if each]
    return ordered


def _source(run: CaseRun) -> Source:
    """A converter may measure a size on the samples. Large ones would take too long to send for each mutant."""
    return run.source if _is_large(run.source) else run.source_with_samples


def _is_large(source: Source) -> bool:
    input_elements = sum(math.prod(shapes[-1]) for shapes in source.shapes.values())
    return input_elements + sum(weight.size for weight in source.weights.values()) > _LARGE_ELEMENTS
