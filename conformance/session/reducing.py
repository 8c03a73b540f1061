"""Reduces the failures in a result file, and writes a folder for each cause: the work of `conformance reduce`."""

import dataclasses
import shlex
import threading
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from pathlib import Path

from conformance import outputs
from conformance.checks import registry
from conformance.checks.case_run import CaseRun
from conformance.diagnose import reducer, screening
from conformance.diagnose.reducer import Reduced
from conformance.errors import BadInput, Finding
from conformance.graphs import ids
from conformance.matrix import programs
from conformance.matrix.case import Case, ProgramSubject
from conformance.program import listing
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore, paddle_version
from conformance.results import files
from conformance.results.records import Result, Run
from conformance.session import bundling, handover, parallel, rounds
from conformance.session.rounds import Task
from conformance.session.runner import Progress, Session
from conformance.session.selection import Job, Selection
from conformance.session.settings import Settings

_MOST_PROPOSALS = 3


def reduce(results: Path, settings: Settings, folder: Path, say: Progress, finish: bool = False) -> None:
    """Reduce what can be checked here, and write a round for the rest. With `finish`, write no further round."""
    outputs.claim([(folder / name, kind) for name, kind in rounds.FILES.items()], settings.input_paths)
    if paddle_version() is None:
        _screen(files.read(results), settings, folder, say)
        return
    if zipfile.is_zipfile(results):
        tasks = rounds.load(results)
        selection = _selection(settings, settings.seed, [task.failure for task in tasks])
    elif rounds.is_round(run := files.read(results)):
        tasks = rounds.resume(folder, run)
        selection = _selection(settings, run.seed, [task.failure for task in tasks])
    else:
        failures = _failures(run, settings.cases)
        selection = _selection(settings, run.seed, failures)
        tasks = _start(failures, run, selection, settings.bundle, folder, say)
    remote = [task for task in tasks if task.is_remote]
    if not finish and _write_round(remote, selection, folder):
        rounds.save(folder, tasks)
        _say_next_steps(remote, selection, folder, say)
        return
    with closing(Session(selection, folder)) as session:
        members = [
            handover.Member(task.failure, Reduced(_run_of(session, selection, task), task.result), task.environment)
            for task in tasks
        ]
        for line in handover.write(members, folder):
            say(line)
    for name, kind in rounds.FILES.items():
        if not (zipfile.is_zipfile(results) and (folder / name).resolve() == results.resolve()):
            outputs.remove(folder / name, kind)


def _screen(run: Run, settings: Settings, folder: Path, say: Progress) -> None:
    """On a host with no Paddle, propose smaller programs. The state is saved after each failure."""
    if not (bundle := settings.bundle):
        raise BadInput("without Paddle, reducing needs the run's --bundle")
    failures = _failures(run, settings.cases)
    targets = sorted({failure.target for failure in failures})
    selection = Selection(dataclasses.replace(settings, targets=targets, cases=()))
    tasks: list[Task] = []
    saving = threading.Lock()

    def screen(session: Session, failure: Result) -> None:
        task = Task(failure, _bundled_subject(failure, bundle), failure, run.environment, is_remote=True)
        proposals = screening.proposals(_run_of(session, selection, task), task.subject, failure)
        task.proposed = list(proposals)[-_MOST_PROPOSALS:]
        with saving:
            tasks.append(task)
            rounds.save(folder, tasks)
            smallest = ", ".join(listing.op_pairs(task.proposed[-1].program)) if task.proposed else "nothing smaller"
            say(f"{failure.case}: proposes {smallest}")

    with parallel.mapped(screen, failures, selection, folder) as done:
        list(done)
    command = shlex.join(["conformance", "reduce", rounds.STATE, "-o", str(folder)])
    say(f"Only Paddle can confirm these. Take {folder / rounds.STATE} to a host that has it, and go on with: {command}")


def _failures(run: Run, patterns: Sequence[str]) -> list[Result]:
    """Return the first failure of each graph and model."""
    first: dict[tuple[str, str], Result] = {}
    for result in sorted(run.results.values(), key=lambda result: registry.position(result.check)):
        is_program = ids.is_graph(result.case) or programs.is_program_case(result.case)
        is_wanted = not patterns or any(fnmatchcase(result.case, pattern) for pattern in patterns)
        is_reducible = result.check in registry.CHECKS and result.symptom not in ("reference", "unexpected-pass")
        if result.outcome == "failed" and is_program and is_wanted and is_reducible:
            first.setdefault((result.case, result.target), result)
    if not first:
        raise BadInput(f"the run {run.id} has no failure of a graph or a model{' that matches' if patterns else ''}")
    return list(first.values())


def _selection(settings: Settings, seed: int | None, failures: Sequence[Result]) -> Selection:
    targets = sorted({failure.target for failure in failures})
    return Selection(dataclasses.replace(settings, targets=targets, seed=seed, bundle=None))


def _start(
    failures: Sequence[Result], run: Run, selection: Selection, bundle: Path | None, folder: Path, say: Progress
) -> list[Task]:
    """Return a task for each failure. Those that fail on this machine too are reduced at once."""

    def start(session: Session, failure: Result) -> Task | None:
        store = session.workers.store
        assert isinstance(store, PaddleStore)
        task = Task(failure, _subject(failure, selection, bundle, store), failure, run.environment)
        case_run = _run_of(session, selection, task)
        result = registry.perform(case_run, failure.check)
        here = session.workers.environment
        if reducer.is_same_failure(failure, result):
            reduced = reducer.reduce(case_run, result, store, lambda text: None)
            task.subject, task.result, task.environment = reduced.subject, reduced.result, here
            say(f"{failure.case}: reduced")
        elif result.outcome == "not-run" or any(
            here[name] != run.environment.get(name) for name in ("tensorrt", "gpu")
        ):
            task.is_remote = True
        else:
            say(f"{failure.case}: left out, since it does not fail in the same way again ({result.outcome})")
            return None
        return task

    with parallel.mapped(start, failures, selection, folder) as started:
        return [task for task in started if task]


def _subject(failure: Result, selection: Selection, bundle: Path | None, store: PaddleStore) -> ProgramSubject:
    if bundle:
        return _bundled_subject(failure, bundle)
    case = failure.case.removesuffix(f"-{failure.route}")
    if not (graph := ids.parse(case)):
        raise BadInput(f"{case} cannot be drawn from its id: pass its --bundle, or use `conformance check --reduce`")
    config = ids.config_of(graph, selection.folders)
    if config.definition != failure.definition:
        raise BadInput(f"{case} was drawn from other records than these: pass its --bundle, or the same --plugins")
    try:
        return store.get(config).subject
    except Finding as finding:
        raise BadInput(f"{case}: {finding.gist}") from None


def _bundled_subject(failure: Result, bundle: Path) -> ProgramSubject:
    case = failure.case.removesuffix(f"-{failure.route}")
    with closing(Bundle(bundle)) as opened:
        if case not in opened.manifest.definitions:
            raise BadInput(f"{opened.name} does not hold {case}")
        return opened.reference(case).subject


def _job(selection: Selection, task: Task, case: str, subject: ProgramSubject) -> Job:
    target = next(target for target in selection.targets if target.name == task.failure.target)
    return Job(target, Case(programs.config_of(case, subject), task.failure.route), task.failure.check)


def _run_of(session: Session, selection: Selection, task: Task) -> CaseRun:
    return session.case_run(_job(selection, task, programs.config_id("reduced", task.precision), task.subject))


def _write_round(tasks: Sequence[Task], selection: Selection, folder: Path) -> bool:
    """Write the bundle of the next round. Return False if no task has a move left."""

    def jobs_of(session: Session, numbered: tuple[int, Task]) -> Iterator[Job]:
        number, task = numbered
        assert isinstance(session.workers.store, PaddleStore)
        candidates = task.candidates(f"reducing{number}", session.workers.store)
        return (_job(selection, task, *candidate) for candidate in candidates.items())

    with parallel.mapped(jobs_of, enumerate(tasks), selection, folder) as listed:
        jobs = [job for each in listed for job in each]
    if jobs:
        bundling.write(selection, jobs, folder / rounds.BUNDLE)
        with closing(Bundle(folder / rounds.BUNDLE)) as bundle:
            for task in tasks:  # Paddle may have given no reference for some
                task.pending = {
                    case: move for case, move in task.pending.items() if case not in bundle.manifest.failures
                }
    return bool(jobs)


def _say_next_steps(tasks: Sequence[Task], selection: Selection, folder: Path, say: Progress) -> None:
    waiting = [task for task in tasks if task.pending]
    checks = sorted({"convert", *(task.failure.check for task in waiting)}, key=registry.position)
    words = ["conformance", "check", rounds.BUNDLE, "--checks", ",".join(checks), "--results", "round.jsonl"]
    words += [f"--target={target.name}" for target in selection.targets]
    if any(task.failure.route == "plugin" for task in waiting):
        words.append("--route=plugin")
    say(f"{folder / rounds.BUNDLE} holds {sum(len(task.pending) for task in waiting)} smaller programs.")
    say(f"On the machine where they failed, run: {shlex.join(words)}")
    say(f"Then go on here with: {shlex.join(['conformance', 'reduce', 'round.jsonl', '-o', str(folder)])}")
    say("Add --finish to that if the programs are small enough.")
