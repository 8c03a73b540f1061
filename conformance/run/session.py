"""Turns jobs into results: it runs the check, applies known failures, and has what fails explained."""

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

from conformance import compiled
from conformance.cases.case import Case
from conformance.cases.models import Model
from conformance.cases.ops import OpSubject
from conformance.cases.point import FedProgram, Point
from conformance.checks import registry
from conformance.checks.result import Result
from conformance.errors import BadInput, CheckError, FatalError, Finding, NotRun
from conformance.explain import fixed_cases, inner_values
from conformance.explain.reducer import Reduction
from conformance.explain.stand_in import StandIn
from conformance.oracle.accuracy import percent
from conformance.program import listing
from conformance.reference.store import PaddleStore, cannot_run
from conformance.results import known_failures
from conformance.run import replay
from conformance.run.explaining import Explainer
from conformance.run.schedule import Pool
from conformance.run.select.selection import Job, Search, Selection
from conformance.stages.case_run import CaseRun, tf32_override
from conformance.stages.plan_store import PlanStore
from conformance.stages.workers import Workers
from conformance.system import outputs
from conformance.targets import plugin_loading
from conformance.targets.builtin import Builtin
from conformance.targets.exported import ExportedFile
from conformance.targets.protocols import HasNotes, supports

Progress = Callable[[str], None]
_USUAL_RETRIES = 2


def silent(text: str) -> None:
    """Drop a progress message."""


class Session:
    """Runs one job at a time. A parallel run has a session for each pytest-xdist process or `-j` thread."""

    def __init__(self, selection: Selection, folder: Path, slot: int = 0, progress: Progress = silent) -> None:
        """Reproductions and the cases that the search finds go into `folder`. `slot` numbers the session."""
        self._selection = selection
        self._settings = selection.settings
        self._folder = folder
        self._progress = progress
        usual_retries = _USUAL_RETRIES if self._settings.judging.baseline else 0
        self.retries = usual_retries if self._settings.judging.retries is None else self._settings.judging.retries
        plans = PlanStore(self._settings.matrix.keep_plans, self._settings.matrix.old_plans, selection.seed)
        store, time_limit = selection.open_store(), self._settings.running.time_limit
        override = next((tf32_override(job.target, job.case) for job in selection.jobs), "0")
        self.workers = Workers(store, time_limit, slot, plans, selection.targets, selection.custom_ops, override)
        self._run: CaseRun | None = None
        self._retried: CaseRun | None = None
        self._explainer = Explainer(selection.settings, selection.rules, folder, progress)
        self._small_inputs: dict[FedProgram, tuple[Point, str] | None] = {}

    @cached_property
    def notes(self) -> list[str]:
        """Return what the targets have to say about the user's plugin folders."""
        notes = list(self._library_notes)
        for target in self._selection.targets if self._settings.tested.plugins else ():
            if supports(target, HasNotes):
                try:
                    builder = self.workers.builder(self.workers.usual_override)
                    notes += builder.call(target.notes)
                    if isinstance(target, Builtin) and not self._settings.models.paths:
                        builder.call(target.require_records)
                except FatalError:
                    raise
                except (BadInput, CheckError):  # the checks themselves report a folder that does not load
                    continue
        return notes

    @cached_property
    def _library_notes(self) -> list[str]:
        """Load the plugin libraries once before any case, so that a mistake ends the run with one line."""
        selection, settings = self._selection, self._settings
        if not (selection.plugin_libraries or compiled.mappings(selection.folders)):
            return []
        has_converters = any(folder.is_users and folder.has("convert") for folder in selection.folders)
        is_used_by_name = bool(has_converters or settings.models.onnx or settings.models.engine)
        builder = self.workers.builder(self.workers.usual_override)
        try:
            return builder.call(plugin_loading.check_libraries, selection.targets[0], is_used_by_name)
        except NotRun:  # each check will say so
            return []
        except Finding as finding:
            names = ", ".join(map(str, selection.plugin_libraries))
            raise FatalError(f"loading {names} failed: {finding.gist}") from None

    def perform(self, job: Job) -> Result:
        result = self._check(job)
        if result.outcome == "failed" and result.symptom != "unexpected-pass":
            self._retry(job, result)
        if result.outcome in ("failed", "known"):
            result.replay = replay.command(self._selection, job)
            if registry.CHECKS[job.check].reproducible:
                self._explainer.explain(self.case_run(job), result)
        elif result.latency_us:  # a baseline may find it too slow
            result.replay = replay.command(self._selection, job)
        elif result.expectation and result.model:
            self._explainer.warn(self.case_run(job), result)
        return result

    def check_anew(self, job: Job) -> Result:
        """Run a check once, with none of the stages that earlier ones left."""
        self._run = None
        return self._check(job)

    def add_reproduction(self, job: Job, failure: Result) -> None:
        """Write the reproduction of a failure that another session found and wrote none for."""
        self._explainer.export(self.case_run(job), failure, failure)

    def search(self, asked: Search) -> Result:
        """Draw configurations of one op until the time is up or one fails."""
        from conformance.run.search import search  # Hypothesis is slow to import

        record, target = asked.op, asked.target
        result = Result(asked.key[0], record.fingerprint, record.name, target.name, registry.FUZZ, "passed")
        passes: Counter[str] = Counter()
        skipped: dict[str, str | None] = {}

        def attempt(subject: OpSubject) -> Result | None:
            for case in (Case(subject, route) for route in target.routes(record)):
                for check in (check for check in target.checks if not registry.CHECKS[check].timed):
                    tried = self._check(Job(target, case, check))
                    if tried.symptom in ("reference", "refused") or tried.outcome == "unsupported":
                        break  # a drawn configuration need not be valid
                    if tried.outcome == "failed" and tried.symptom != "unexpected-pass":
                        return tried
                    if tried.outcome == "passed":
                        passes[check] += 1
                    elif tried.outcome == "not-run":
                        skipped[check] = tried.reason
            return None

        if self._selection.bundle or self.workers.store.paddle is None:
            result.outcome = "not-run"
            result.reason = "the search needs Paddle, and no bundle"
            return result
        count, smallest = search(record, attempt, self._settings.matrix.fuzz_time, self._settings.tested.seed)
        result.reason = f"{count} configurations drawn; passed: {dict(passes)}"
        if smallest:
            subject, failure = smallest
            name = f"{target.name}-{record.name}.yaml"
            content = fixed_cases.of_op(subject, f"{failure.symptom} in {failure.check} on {target.name}")
            path = outputs.write_new_folder(self._folder / "found", {name: content}) / name
            job = Job(target, Case(subject, failure.route), failure.check)
            reason = f"{failure.case}, in {failure.check}: {failure.reason}\nwritten as a fixed case to {path}"
            result.fail(failure.symptom or "error", reason)
            result.reproduction = self.perform(job).reproduction
            result.replay = replay.command(self._selection, job, f"--regressions={path}")
        elif not passes:
            result.outcome = "not-run"
            result.reason = "no configuration that was drawn could be checked"
        elif never := [check for check in skipped if check not in passes]:
            result.leave_unproved(f"the search ran without {', '.join(never)}: {skipped[never[0]]}")
        return result

    def case_run(self, job: Job) -> CaseRun:
        """Return the stages of the job's case. Consecutive jobs of one case share them."""
        if self._run is None or (self._run.target, self._run.case) != (job.target, job.case):
            subject = job.case.subject
            is_new = self._run is None or self._run.case.subject is not subject
            if subject.saved and is_new and not self._selection.bundle:
                shapes = (point.input_shapes for point in subject.saved.points)
                self._progress(f"{subject.id}: checking at {'; '.join(dict.fromkeys(shapes))}")
            self._run = CaseRun(self.workers, job.target, job.case)
            self._run.has_accuracy = "accuracy" in job.target.checks and "accuracy" in (
                self._settings.checking.checks or ["accuracy"]
            )
        return self._run

    def cancel(self) -> None:
        self.workers.cancel()

    def close(self) -> None:
        self.workers.close()

    def _retry(self, job: Job, failure: Result) -> None:
        """Run a failed check again in new processes, until it passes, and record how often it failed."""
        if not self.retries:
            return
        failure.attempts = failure.failed_attempts = 1 + self.retries
        if self._run is self._retried and self.case_run(job).failed_stage:  # an earlier check has just retried that
            return
        for attempt in range(2, 2 + self.retries):
            self.workers.restart()
            if self.check_anew(job).outcome == "passed":
                failure.attempts, failure.failed_attempts = attempt, attempt - 1
                return
        self._retried = self._run

    def _check(self, job: Job) -> Result:
        self._library_notes  # noqa: B018  (reading it checks the libraries)
        result = registry.perform(self.case_run(job), job.check)
        subject = job.case.subject
        lines: list[str] = []
        if result.ran and (result.is_graph or (result.model and result.outcome == "failed")):
            with contextlib.suppress(CheckError):
                lines = self._listed_for_rules(self.case_run(job), result)
                if smallest := self._reduced_for_rules(self.case_run(job), result, lines):
                    lines = self._listed_for_rules(smallest, result)
                    result.reduced = listing.lines(smallest.saved.program)
        known_failures.apply(self._selection.rules, result, self.workers.environment, lines)
        if isinstance(subject, Model):
            self._judge_model(self.case_run(job), subject, result)
        return result

    def _reduced_for_rules(self, run: CaseRun, result: Result, lines: Sequence[str]) -> CaseRun | None:
        """Reduce a generated graph that a rule would excuse by its ops, since the fault may lie in its other ops."""
        store, environment = self.workers.store, self.workers.environment
        if not (result.generated and result.outcome == "failed" and isinstance(store, PaddleStore)):
            return None
        by_ops = [rule for rule in self._selection.rules if (rule.ops or rule.line) and rule.fits(lines)]
        if not any(rule.applies(result, environment) and rule.expects(result) for rule in by_ops):
            return None
        return [run, *Reduction(result, run.saved, result, environment).descend(run, store)][-1]

    def _listed_for_rules(self, run: CaseRun, result: Result) -> list[str]:
        """Note the program's ops, and list it if a rule asks for a line, also at its first run if it is dynamic."""
        result.op_pairs = listing.op_pairs(run.source.program)
        rules = [rule for rule in self._selection.rules if rule.line and rule.applies(result, self.workers.environment)]
        lines = listing.lines(run.source.program) if rules else []
        if result.outcome == "failed" and any(rule.describes(result) and not rule.fits(lines) for rule in rules):
            store, subject = self.workers.store, run.saved
            observer = store if isinstance(store, PaddleStore) else StandIn(run.loader)
            if len(subject.points) > 1:
                with contextlib.suppress(Finding):
                    lines += listing.lines(inner_values.at_first_point(observer, subject))
        return lines

    def _judge_model(self, run: CaseRun, model: Model, result: Result) -> None:
        """Add what only the result of a saved model needs. Inputs that the model cannot take end a run of one model."""
        if model.saved.left_out:
            how = "only in part" if isinstance(run.target, ExportedFile) else "in parts"
            result.leave_unproved(f"{model.model} was checked {how}, and {model.saved.left_out}")
        elif result.outcome == "unsupported" and run.failed_stage == "convert" and not self._settings.checking.in_parts:
            result.reason = f"{result.reason}. Pass --in-parts to check the rest of the model"
        if result.outcome != "failed":
            return
        if result.symptom in ("bias", "noise") and (error := result.error_l2 or 0) > model.max_error:
            result.reason = f"an output differs from Paddle's by {percent(error)} (relative L2)\n{result.reason}"
        store, may_be_too_small = self.workers.store, result.symptom in ("error", "shape")
        if may_be_too_small and isinstance(store, PaddleStore) and (small := self._too_small(store, model.saved)):
            result.fail("reference", cannot_run(model, f"at {small[0].input_shapes}: {small[1]}").message)
        if result.symptom == "reference" and len(self._settings.models.paths) == 1:
            raise FatalError(result.reason)

    def _too_small(self, store: PaddleStore, subject: FedProgram) -> tuple[Point, str] | None:
        if subject not in self._small_inputs:
            self._small_inputs[subject] = None
            with contextlib.suppress(Finding):
                self._small_inputs[subject] = inner_values.too_small_for_a_filter(store, subject)
        return self._small_inputs[subject]


def sessions(selection: Selection, folder: Path, items: int, progress: Progress = silent) -> Pool[Session]:
    """Return as many sessions as `--jobs` allows, for that many items of work."""
    count = max(min(selection.settings.running.jobs, items), 1)
    return Pool([Session(selection, folder, slot, progress) for slot in range(count)])
