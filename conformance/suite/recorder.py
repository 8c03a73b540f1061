"""Writes the result file as the run goes, then applies the gates and reports. Under xdist, in the controller."""

import contextlib
import dataclasses

import pytest

from conformance.errors import BadInput
from conformance.history import accepted, assess, sources
from conformance.history.store import is_history
from conformance.history.timeline import timeline
from conformance.report import page, summary
from conformance.results.files import Places, Result, Run, Writer, fresh_id, timestamp
from conformance.suite.bench import command
from conformance.suite.selection import Selection
from conformance.targets.base import GPU_CHECKS


class Recorder:
    def __init__(self, config: pytest.Config, selection: Selection) -> None:
        self._option = option = config.option
        self._selection, fresh = selection, fresh_id()
        self._run = Run(option.run_id or fresh, timestamp(), selection.tier, selection.seed, {}, selection.shard)
        self._run.command = command(list(getattr(config, "conformance_arguments", config.invocation_params.args)))
        self._run.selection = selection.narrowing
        if selection.earlier:
            self._run = dataclasses.replace(selection.earlier, gaps=[], notes=[])
        self._kept, self._begun = len(self._run.results), False
        places = Places.of(fresh, option.results, option.report, [option.baseline, option.bundle])
        self._results, self._report, self.folder = places.results, places.report, places.folder
        # What the user named is tried now, not after an hour of tests.
        self._accepted = accepted.load(option.accepted)
        self._history = sources.gather(
            [option.baseline] if option.baseline and option.baseline.exists() else [], self._accepted
        )
        self._writer = Writer(self._results) if option.results else None
        self._foreign = 0  # tests of the same session that are not the suite's
        self._found: assess.Assessment | None = None

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if carried := getattr(report, "conformance", None):
            self._writer = self._writer or Writer(self._results)
            if not self._begun:
                self._begin(self._writer, carried["environment"])
            result = Result.from_json(carried["result"])
            self._run.results[result.key] = result
            self._writer.add(result)

    def _begin(self, writer: Writer, environment: dict[str, str | None]) -> None:
        if not self._selection.earlier:
            self._run.environment = environment
            writer.begin(self._run)
        elif changed := [name for name, value in environment.items() if self._run.environment.get(name) != value]:
            self._run.results.clear()  # the file stays as it is
            pytest.exit(f"{self._results} cannot be resumed: its {changed[0]} has changed", pytest.ExitCode.USAGE_ERROR)
        else:
            writer.resume()
        self._begun = True

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        self._foreign += not any(f"::test_{name}[" in nodeid for name in ("case", "latency", "search"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        run = self._run
        if not (run.results and self._writer):
            return
        if not self._begun:  # all was done before it was resumed
            self._begin(self._writer, run.environment)
            session.exitstatus = pytest.ExitCode.OK if not session.testscollected else session.exitstatus
        run.notes += [*self._selection.notes, *self._selection.stale_rules()]
        if len(run.results) < (expected := self._kept + session.testscollected - self._foreign):
            run.gaps.append(f"the run stopped after {len(run.results)} of {expected} checks")
        else:
            self._writer.finish(run)

        # Here a shard stands for itself: the others are not missing, only not selected.
        narrowing = f"{run.selection} --shard {run.shard}" if run.shard else run.selection
        name = sources.add_beside(self._history, dataclasses.replace(run, shard=None, selection=narrowing))
        found = self._found = self._assess(name)
        missed = [each for each in run.results.values() if each.outcome == "not-run" and each.check in GPU_CHECKS]
        if self._option.require_gpu and missed:
            found.problems.append(f"--require-gpu: {len(missed)} GPU checks could not run")
        try:
            page.write(self._report, found, timeline(self._history, found.run))
        except BadInput as error:
            found.problems.append(str(error))
        if (run.counts()["failed"] or not found.passes_gates) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _assess(self, name: str) -> assess.Assessment:
        """A result file is the baseline whatever its verdict. A history or a folder supplies its own."""
        path, others = self._option.baseline, [each.id for each in self._history.runs() if each.id != name]
        named = self._history.load(others[0]) if others and path.is_file() and not is_history(path) else None
        found = assess.assess(self._history, name, self._accepted, named)
        if path is None:
            found.notes.clear()
        elif not path.exists():
            found.notes[:] = [f"there is no baseline at {path}, so nothing was compared"]
        return found

    @pytest.hookimpl(trylast=True)
    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self._found:
            terminalreporter.section("conformance")
            for line in [*summary.terminal(self._run), *summary.drift(self._found)]:
                terminalreporter.write_line(summary.printable(line), red=line.startswith(("FAILED", "regression")))
            terminalreporter.write_line(f"results: {self._results.absolute()}")
            if self._report.is_file():
                terminalreporter.write_line(f"report: {self._report.absolute()}")

    def pytest_unconfigure(self) -> None:
        with contextlib.closing(self._history):
            if self._writer:
                self._writer.close()
