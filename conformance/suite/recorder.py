"""Passes pytest's reports to the `Recording`, and gives pytest its verdict. Under xdist it runs in the controller."""

import contextlib
import sys
from collections.abc import Generator, Iterable, Sequence
from typing import Any

import pytest

from conformance.errors import BadInput
from conformance.report import exports, summary
from conformance.results.migration import result_of
from conformance.run.recording import Recording
from conformance.run.select.selection import Selection
from conformance.system import outputs
from conformance.system.outputs import kinds

_TESTS = ("test_case[", "test_latency[", "test_search[")


class Recorder:
    def __init__(self, config: pytest.Config, selection: Selection, recording: Recording) -> None:
        self._option = config.option
        self._pytest_junit = selection.settings.pytest.pytest_junit
        self._is_resumed = selection.earlier is not None
        self._recording = recording
        self._recording.start(selection)
        self._expected = 0
        self._failed_checks = 0
        self._is_empty_shard = False
        self._gaps: list[str] = []
        self._fatal: BadInput | None = None

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._count(item.nodeid for item in session.items)

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._count(ids)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_logreport(self, report: pytest.TestReport) -> Generator[None, Any, Any]:
        """Record the result before pytest counts it, since `--only-new` may turn a failure into an expected one."""
        self._record(report)
        return (yield)

    def _record(self, report: pytest.TestReport) -> None:
        carried = getattr(report, "conformance", None)
        try:
            if carried and "fatal" in carried:
                raise BadInput(carried["fatal"])
            if carried:
                result = result_of(carried["result"])
                self._recording.add(result, carried["environment"], carried["notes"])
                if result.outcome == "failed" and self._recording.counts_as_known(result):
                    report.outcome = "skipped"
                    report.wasxfail = "flaky" if result.passed_when_run_again else "the baseline has this failure too"
        except BadInput as error:
            self._fatal = error
            pytest.exit(str(error), 2)
        has_failed_result = carried and carried["result"]["outcome"] == "failed"
        self._failed_checks += bool(report.failed and has_failed_result)
        if report.failed and _is_ours(report.nodeid) and not has_failed_result:
            # pytest-xdist reports the death of one of its processes in this way.
            what = "a pytest process died" if report.when == "???" else "the suite itself raised an error"
            if len(self._gaps) < 5:
                self._gaps.append(f"{what} during {report.nodeid.partition('::')[2]}")

    @pytest.hookimpl(trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._fatal:
            self._recording.abandon(self._expected, self._fatal)
        elif self._expected or self._is_resumed or self._is_empty_shard:
            try:
                self._recording.finish(self._expected, self._gaps, self._stops_at_failure)
            except BadInput as error:
                self._fatal = error
                print(f"\n{error}", file=sys.stderr)
        self._amend_pytests_junit()
        if self._fatal:
            session.exitstatus = 2
        elif assessment := self._recording.assessment:
            other_tests_failed = session.testsfailed > self._failed_checks
            session.exitstatus = max(assessment.verdict.exit_status, int(other_tests_failed))

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._fatal or not self._recording.assessment:
            return
        terminalreporter.section("conformance")
        for line in self._recording.summary():
            is_bad = line.startswith(("FAILED", "regression", "Failed", "Inconclusive", "Incomplete"))
            terminalreporter.write_line(summary.printable(line), red=is_bad)

    @property
    def _stops_at_failure(self) -> bool:
        return bool(self._option.maxfail or getattr(self._option, "stepwise", False))

    def _count(self, node_ids: Iterable[str]) -> None:
        self._expected = sum(map(_is_ours, node_ids))
        self._is_empty_shard = self._recording.run.shard is not None and not self._expected

    def _amend_pytests_junit(self) -> None:
        """Add the verdict to the file of `--junitxml`, which pytest has just written."""
        if not (path := self._pytest_junit) or outputs.is_stream(path):
            return
        with contextlib.suppress(OSError, BadInput):  # pytest reports a path that it cannot write
            if self._recording.assessment:
                amended = exports.with_verdict(path.read_bytes(), self._recording.assessment.verdict)
                outputs.write(path, kinds.PYTEST_JUNIT, amended)
            elif self._fatal:
                outputs.remove(path, kinds.PYTEST_JUNIT)


def _is_ours(node_id: str) -> bool:
    return node_id.partition("::")[2].startswith(_TESTS)
