"""Writes the result file as the run goes, and the report and summary at its end. Under xdist, in the controller."""

import secrets
from datetime import UTC, datetime
from pathlib import Path

import pytest

from conformance.errors import BadInput
from conformance.report import page, summary
from conformance.results.files import Result, Run, Writer, timestamp
from conformance.suite.bench import command
from conformance.suite.selection import Selection
from conformance.targets.base import GPU_CHECKS


class Recorder:
    def __init__(self, config: pytest.Config, selection: Selection) -> None:
        self._option, self._selection = config.option, selection
        fresh = f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        self._run = Run(config.option.run_id or fresh, timestamp(), selection.tier, selection.seed, {}, selection.shard)
        self._run.command = command(given_arguments(config))
        self._results: Path = config.option.results or Path(".conformance", fresh, "results.jsonl")
        default = (
            self._results.with_suffix(".html") if config.option.results else self._results.with_name("report.html")
        )
        self._report: Path = config.option.report or default
        if self._report.is_dir() or self._report.resolve() == self._results.resolve():
            raise BadInput(f"--report needs a file of its own, and {self._report} is a folder or the result file")
        # A path that the user named is tried now, not after the first case.
        self._writer = Writer(self._results) if config.option.results else None
        self._problems: list[str] = []

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := getattr(report, "conformance", None):
            self._writer = self._writer or Writer(self._results)
            if not self._run.results:
                self._run.environment = carried["environment"]
                self._writer.begin(self._run)
            result = Result.from_json(carried["result"])
            self._run.results[result.key] = result
            self._writer.add(result)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        if not (run.results and self._writer):
            if self._option.require_gpu and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED
            return
        run.notes += [*self._selection.notes, *self._selection.stale_rules()]
        expected = session.testscollected - self._foreign
        if len(run.results) < expected:
            run.gaps.append(f"the run stopped after {len(run.results)} of {expected} checks")
        else:
            self._writer.finish(run.notes)
        missed = [each for each in run.results.values() if each.outcome == "not-run" and each.check in GPU_CHECKS]
        if self._option.require_gpu and missed:
            self._problems.append(f"--require-gpu: {len(missed)} GPU checks could not run")
        try:
            page.write(self._report, run)
        except BadInput as error:
            self._problems.append(str(error))
        if self._problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    _foreign = 0
    """Tests in the same session that are not the suite's."""

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._foreign += "::test_case[" not in nodeid and "::test_latency[" not in nodeid

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._run.results:
            terminalreporter.section("conformance")
            for line in summary.terminal(self._run):
                terminalreporter.write_line(line)
            for problem in self._problems:
                terminalreporter.write_line(f"FAILED {problem}", red=True)
            terminalreporter.write_line(f"results: {self._results.absolute()}")
            if self._report.is_file():
                terminalreporter.write_line(f"report: {self._report.absolute()}")

    def pytest_unconfigure(self) -> None:
        if self._writer:
            self._writer.close()


def given_arguments(config: pytest.Config) -> list[str]:
    return list(getattr(config, "conformance_arguments", config.invocation_params.args))
