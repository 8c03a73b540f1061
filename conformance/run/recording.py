"""Writes a run's result file as it goes, and at the end decides its verdict and writes its reports."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from functools import cached_property

from conformance.checks import registry
from conformance.checks.result import Result
from conformance.errors import WRONG_ANSWERS, BadInput, FatalError
from conformance.explain.causes import causes
from conformance.report import summary
from conformance.report.files import Reports
from conformance.results.files import Places, Writer
from conformance.results.history import accepted, assess, sources
from conformance.results.history.assess import Assessment
from conformance.results.history.store import History, is_history
from conformance.results.history.timeline import timeline
from conformance.results.runs import Run, fresh_id, timestamp
from conformance.run import remeasuring
from conformance.run.select.selection import Selection
from conformance.run.session import Session
from conformance.run.settings import Settings
from conformance.system import outputs
from conformance.system.outputs import kinds

Environment = dict[str, str | None]
_MOST_CAUSES = 20


class Recording:
    """Call `start`, then `add` for each result, then `finish`, and always `close`."""

    def __init__(self, settings: Settings, write_files: bool = True) -> None:
        """Move an earlier run's files aside at once, so that they cannot be taken for this run's if it fails early.

        Without `write_files`, only the files that the settings name are written.
        """
        self._settings = settings
        self._default_id = fresh_id()
        self.places = Places.of(self._default_id, settings.outputs.results, settings.outputs.report)
        self._has_result_file = write_files or settings.outputs.results is not None
        has_page = self._has_result_file or settings.outputs.report is not None
        self._reports = Reports(
            self.places.report if has_page else None, settings.outputs.markdown, settings.outputs.junit
        )
        self._files = [(self.places.results, kinds.RESULTS), *self._reports.files]
        others = [(settings.checking.write_bundle, kinds.BUNDLE), (settings.pytest.pytest_junit, kinds.PYTEST_JUNIT)]
        outputs.claim([*outputs.with_previous(self._files), *others], settings.input_paths)
        self._writer: Writer | None = None
        self._has_header = False
        self._history: History | None = None
        self.assessment: Assessment | None = None
        if not settings.matrix.resume:
            for file in self._files:
                outputs.set_aside(*file)

    def start(self, selection: Selection) -> None:
        """Try everything that the user has named now, and not after an hour of checks."""
        settings = self._settings
        self._selection = selection
        if selection.bundle:
            selection.bundle.verify()
        self._accepted = accepted.load(settings.judging.accepted)
        if settings.judging.baseline and not settings.judging.baseline.exists():
            raise BadInput(
                f"there is no baseline at {settings.judging.baseline}. For a first run, leave out --baseline"
            )
        self._history = sources.gather(
            list(filter(None, [settings.judging.baseline])), self._accepted, only_recent=True
        )
        if settings.outputs.results:
            self._writer = Writer(self.places.results)
        if selection.earlier:
            self._continue(selection.earlier)
        else:
            self.run = Run(settings.matrix.run_id or self._default_id, timestamp(), selection.tier, selection.seed, {})
            self.run.shard = selection.shard
            self.run.command = settings.running.command
            self.run.selection = selection.narrowing
        self.run.require_gpu |= settings.judging.require_gpu
        self._resumed_results = len(self.run.results)
        for file in self._reports.files if settings.matrix.resume else ():
            outputs.set_aside(*file)

    def add(self, result: Result, environment: Environment, notes: Sequence[str] = ()) -> None:
        """`environment` and `notes` come from the `Session` that ran the check."""
        if not self._has_header:
            self.run.environment = environment
        if writer := self._open_result_file():
            writer.add(result)
        self.run.results[result.key] = result
        self.run.notes += [note for note in notes if note not in self.run.notes]

    def counts_as_known(self, failure: Result) -> bool:
        """Return whether `--only-new` excuses a failure, as far as that can be told before the run has ended."""
        if not self._settings.judging.only_new:
            return False
        before = self._baseline.results.get(failure.key) if self._baseline else None
        is_flaky = failure.passed_when_run_again and failure.symptom not in WRONG_ANSWERS
        return is_flaky or bool(before and before.fails_like(failure) and not before.was_flaky)

    def finish(self, expected: int, gaps: Sequence[str] = (), stopped_at_failure: bool = False) -> Assessment:
        """End the run. `expected` is the number of checks that it set out to do, and `gaps` say what went wrong."""
        run = self.run
        run.notes += [note for note in self._selection.final_notes() if note not in run.notes]
        run.gaps += gaps
        if run.shard and not (expected or run.results):  # the other shards must see that it ran on the same versions
            run.environment = self._environment()
        if len(run.results) < (total := self._resumed_results + expected):
            run.gaps.append(f"the run stopped after {len(run.results)} of {total} checks")
        run.stopped_at_failure = stopped_at_failure and not gaps and bool(run.gaps)
        writer = self._open_result_file()
        if self._baseline and not run.gaps:
            compared = self._baseline, self._as_judged, self._accepted
            for result, note in remeasuring.unconfirmed(self._selection, self.places.folder, *compared):
                self.add(result, run.environment, [note])
        if writer and not gaps:
            self._add_missing_reproductions(writer)
        assessment = self._assess()
        run.problems = assessment.all_problems
        run.unproved = assessment.all_unproved
        run.without_evidence = assessment.all_without_evidence
        run.excused = sorted(assessment.excused)
        try:
            assert self._history
            self._reports.write(assessment, timeline(self._history, assessment.run))
            if writer:
                writer.finish(run, assessment.verdict.name)
        except FatalError:
            for file in self._reports.files:  # with no last line, the result file now says `incomplete`
                with contextlib.suppress(FatalError):
                    outputs.remove(*file)
            raise
        if not run.gaps:
            for path, kind in self._files:
                outputs.remove(outputs.previous(path), kind)
        self.assessment = assessment
        return assessment

    def abandon(self, expected: int, error: BaseException) -> None:
        """Record why the run cannot go on, as far as the disk allows."""
        with contextlib.suppress(BadInput, OSError):
            self.finish(expected, [str(error) or "the run was interrupted"])

    def summary(self, with_table: bool = True) -> Iterator[str]:
        """Yield the lines that end a finished run on the terminal."""
        assert self.assessment
        yield from summary.drift(self.assessment)
        yield from summary.terminal(self.assessment, with_table)
        yield from summary.conclusion(self.assessment)
        yield f"results: {self.places.results.absolute()}"
        yield f"report: {self.places.report.absolute()}"

    def close(self) -> None:
        if self._history:
            self._history.close()
        if self._writer:
            with contextlib.suppress(OSError, FatalError):
                if not self.places.results.stat().st_size:
                    outputs.remove(self.places.results, kinds.RESULTS)
            self._writer.close()

    def _environment(self) -> Environment:
        with contextlib.closing(Session(self._selection, self.places.folder)) as session:
            return session.workers.environment

    def _continue(self, earlier: Run) -> None:
        """Take over a stopped or finished run, unless a version has changed since."""
        environment = self._environment()
        for name in {**earlier.environment, **environment}:
            before, now = earlier.environment.get(name), environment.get(name)
            if before != now:
                change = f"from {before or 'none'} to {now or 'none'}"
                what = "the suite's own code has been edited" if name == "files" else f"its {name} has changed {change}"
                raise BadInput(f"{self.places.results} cannot be resumed: {what}")
        self.run = dataclasses.replace(earlier, gaps=[], problems=[], unproved=[], without_evidence=[], excused=[])
        assert self._writer
        self._writer.resume()
        self._has_header = True

    def _open_result_file(self) -> Writer | None:
        """Return the writer, past the header. The header waits for the first result, which brings the environment."""
        if self._has_result_file and not self._has_header:
            self._writer = self._writer or Writer(self.places.results)
            self._writer.begin(self.run)
        self._has_header = True
        return self._writer

    def _add_missing_reproductions(self, writer: Writer) -> None:
        """Give the largest causes a reproduction. Sessions write only a few, before the causes are known."""
        lacking = [cause.first for cause in causes(self.run.results.values())[:_MOST_CAUSES] if not cause.reproduction]
        jobs = {job.key: job for job in self._selection.jobs if lacking and registry.CHECKS[job.check].reproducible}
        if failures := [failure for failure in lacking if failure.key in jobs and failure.symptom != "reference"]:
            with contextlib.closing(Session(self._selection, self.places.folder)) as session:
                for failure in failures:
                    session.add_reproduction(jobs[failure.key], failure)
                    if failure.reproduction:
                        writer.add(failure)  # a later line replaces an earlier one

    @property
    def _as_judged(self) -> Run:
        """A shard stands for itself here: the other shards are not missing, only not selected."""
        run = self.run
        narrowing = f"{run.selection} --shard {run.shard}" if run.shard else run.selection
        return dataclasses.replace(run, shard=None, selection=narrowing)

    @cached_property
    def _baseline(self) -> Run | None:
        """A result file is the baseline whatever its verdict. A history or a folder chooses its own."""
        assert self._history
        path, runs = self._settings.judging.baseline, self._history.runs()
        is_result_file = path is not None and path.is_file() and not is_history(path)
        chosen = (
            runs[0]
            if runs and is_result_file
            else assess.choose_baseline(runs, dataclasses.replace(self._as_judged, id=""))
        )
        return self._history.load(chosen.id) if chosen else None

    def _assess(self) -> Assessment:
        assert self._history
        path, baseline = self._settings.judging.baseline, self._baseline
        assessment = assess.assess(self._history, self._history.add_beside(self._as_judged), self._accepted, baseline)
        assessment.only_new = self._settings.judging.only_new
        assessment.unproved += self._selection.unproved
        assessment.without_evidence += self.run.without_evidence
        if path is None:
            assessment.notes.clear()
        elif not assessment.compared_anything:
            assessment.without_evidence.append(f"nothing could be compared with the baseline {path}")
        return assessment
