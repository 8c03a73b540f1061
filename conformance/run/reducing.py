"""Reduces the failures in a result file, and writes a folder for each cause: the work of `conformance reduce`."""

import shlex
import zipfile
from collections.abc import Sequence
from contextlib import closing
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from conformance.cases.case import Case
from conformance.cases.graphs.subjects import Draw, GeneratedGraph, generator
from conformance.cases.models import Model
from conformance.cases.point import FedProgram
from conformance.checks import registry
from conformance.checks.result import Result
from conformance.errors import BadInput, Finding
from conformance.explain import handover, rounds
from conformance.explain.reducer import Reduction
from conformance.program import listing
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore, paddle_version
from conformance.results import files
from conformance.results.runs import Run
from conformance.run import bundling
from conformance.run.select.selection import Job, Selection
from conformance.run.session import Progress, Session, sessions
from conformance.run.settings import Settings
from conformance.stages.case_run import CaseRun
from conformance.system import outputs


def reduce(results: Path, settings: Settings, folder: Path, say: Progress, finish: bool = False) -> None:
    """Reduce what can be checked here, and write a round for the rest. With `finish`, write no further round."""
    outputs.claim([(folder / name, kind) for name, kind in rounds.FILES.items()], settings.input_paths)
    if paddle_version() is None:
        _screen(files.read(results), settings, folder, say)
        return
    if zipfile.is_zipfile(results):
        reductions = rounds.load(results)
        selection = _selection(settings, settings.tested.seed, [reduction.failure for reduction in reductions])
    elif rounds.is_round(run := files.read(results)):
        reductions = rounds.resume(folder, run)
        selection = _selection(settings, run.seed, [reduction.failure for reduction in reductions])
    else:
        failures = _failures(run, settings.matrix.cases)
        selection = _selection(settings, run.seed, failures)
        reductions = _start(failures, run, selection, settings.matrix.bundle, folder, say)
    remote = [reduction for reduction in reductions if reduction.is_remote]
    if not finish and _write_round(remote, selection, folder):
        rounds.save(folder, reductions)
        _say_next_steps(remote, selection, folder, say)
        return
    with closing(Session(selection, folder)) as session:
        for line in handover.write(reductions, partial(_run_of, session, selection), folder):
            say(line)
    for name, kind in rounds.FILES.items():
        if not (zipfile.is_zipfile(results) and (folder / name).resolve() == results.resolve()):
            outputs.remove(folder / name, kind)


def _screen(run: Run, settings: Settings, folder: Path, say: Progress) -> None:
    """On a host with no Paddle, propose smaller programs. The state is saved after each failure."""
    if not (bundle := settings.matrix.bundle):
        raise BadInput("without Paddle, reducing needs the run's --bundle")
    failures = _failures(run, settings.matrix.cases)
    selection = _selection(settings, settings.tested.seed, failures, bundle)

    def screen(session: Session, failure: Result) -> Reduction:
        reduction = Reduction(failure, _bundled_subject(failure, bundle), failure, run.environment, is_remote=True)
        reduction.propose(_run_of(session, selection, reduction))
        return reduction

    reductions = []
    with sessions(selection, folder, len(failures)) as pool:
        for reduction in pool.map(screen, failures):
            reductions.append(reduction)
            rounds.save(folder, reductions)
            smallest = (
                ", ".join(listing.op_pairs(reduction.proposed[-1].program)) if reduction.proposed else "nothing smaller"
            )
            say(f"{reduction.failure.case}: proposes {smallest}")
    command = shlex.join(["conformance", "reduce", rounds.STATE, "-o", str(folder)])
    say(f"Only Paddle can confirm these. Take {folder / rounds.STATE} to a host that has it, and go on with: {command}")


def _failures(run: Run, patterns: Sequence[str]) -> list[Result]:
    """Return the first failure of each graph and model."""
    first: dict[tuple[str, str], Result] = {}
    for result in sorted(run.results.values(), key=lambda result: registry.position(result.check)):
        is_program = result.is_graph or result.model
        is_wanted = not patterns or any(fnmatchcase(result.case, pattern) for pattern in patterns)
        is_reducible = result.check in registry.CHECKS and result.symptom not in ("reference", "unexpected-pass")
        if result.outcome == "failed" and is_program and is_wanted and is_reducible:
            first.setdefault((result.case, result.target), result)
    if not first:
        raise BadInput(f"the run {run.id} has no failure of a graph or a model{' that matches' if patterns else ''}")
    return list(first.values())


def _selection(
    settings: Settings, seed: int | None, failures: Sequence[Result], bundle: Path | None = None
) -> Selection:
    targets = sorted({failure.target for failure in failures})
    return Selection(settings.but(targets=targets, seed=seed, bundle=bundle))


def _start(
    failures: Sequence[Result], run: Run, selection: Selection, bundle: Path | None, folder: Path, say: Progress
) -> list[Reduction]:
    """Return a reduction for each failure. Those that fail on this machine too are reduced at once."""

    def start(session: Session, failure: Result) -> Reduction | None:
        store = session.workers.store
        assert isinstance(store, PaddleStore)
        reduction = Reduction(failure, _subject(failure, selection, bundle, store), failure, run.environment)
        case_run = _run_of(session, selection, reduction)
        result = registry.perform(case_run, failure.check)
        here = session.workers.environment
        if reduction.is_kept_by(result):
            reduction.result, reduction.environment = result, here
            list(reduction.descend(case_run, store))
            say(f"{failure.case}: reduced")
        elif result.outcome == "not-run" or any(
            here[name] != run.environment.get(name) for name in ("tensorrt", "gpu")
        ):
            reduction.is_remote = True
        else:
            say(f"{failure.case}: left out, since it does not fail in the same way again ({result.outcome})")
            return None
        return reduction

    with sessions(selection, folder, len(failures)) as pool:
        return list(filter(None, pool.map(start, failures)))


def _subject(failure: Result, selection: Selection, bundle: Path | None, store: PaddleStore) -> FedProgram:
    if bundle:
        return _bundled_subject(failure, bundle)
    case = failure.case.removesuffix(f"-{failure.route}")
    if not (draw := Draw.parse(case)):
        raise BadInput(f"{case} cannot be drawn from its id: pass its --bundle, or use `conformance check --reduce`")
    graph = GeneratedGraph(draw, generator(selection.folders))
    if graph.definition != failure.definition:
        raise BadInput(f"{case} was drawn from other records than these: pass its --bundle, or the same --plugins")
    try:
        return store.get(graph).saved
    except Finding as finding:
        raise BadInput(f"{case}: {finding.gist}") from None


def _bundled_subject(failure: Result, bundle: Path) -> FedProgram:
    case = failure.case.removesuffix(f"-{failure.route}")
    opened = Bundle(bundle)
    if case not in opened.manifest.definitions:
        raise BadInput(f"{opened.name} does not hold {case}")
    return opened.reference(case).saved


def _job(selection: Selection, reduction: Reduction, model: Model) -> Job:
    target = next(target for target in selection.targets if target.name == reduction.failure.target)
    return Job(target, Case(model, reduction.failure.route), reduction.failure.check)


def _run_of(session: Session, selection: Selection, reduction: Reduction) -> CaseRun:
    return session.case_run(_job(selection, reduction, Model("reduced", reduction.precision.name, reduction.subject)))


def _write_round(reductions: Sequence[Reduction], selection: Selection, folder: Path) -> bool:
    """Write the bundle of the next round. Return False if no reduction has a move left."""

    def jobs_of(session: Session, number: int) -> list[Job]:
        assert isinstance(session.workers.store, PaddleStore)
        models = rounds.candidates(reductions[number], number, session.workers.store)
        return [_job(selection, reductions[number], model) for model in models]

    with sessions(selection, folder, len(reductions)) as pool:
        jobs = [job for each in pool.map(jobs_of, range(len(reductions))) for job in each]
    if jobs:
        bundling.write(selection, jobs, folder / rounds.BUNDLE)
        failures = Bundle(folder / rounds.BUNDLE).manifest.failures
        for reduction in reductions:  # Paddle may have given no reference for some
            reduction.pending = {case: move for case, move in reduction.pending.items() if case not in failures}
    return bool(jobs)


def _say_next_steps(reductions: Sequence[Reduction], selection: Selection, folder: Path, say: Progress) -> None:
    waiting = [reduction for reduction in reductions if reduction.pending]
    checks = sorted({"convert", *(reduction.failure.check for reduction in waiting)}, key=registry.position)
    words = ["conformance", "check", rounds.BUNDLE, "--checks", ",".join(checks), "--results", "round.jsonl"]
    words += [f"--target={target.name}" for target in selection.targets]
    if any(reduction.failure.route == "plugin" for reduction in waiting):
        words.append("--route=plugin")
    say(f"{folder / rounds.BUNDLE} holds {sum(len(reduction.pending) for reduction in waiting)} smaller programs.")
    say(f"On the machine where they failed, run: {shlex.join(words)}")
    say(f"Then go on here with: {shlex.join(['conformance', 'reduce', 'round.jsonl', '-o', str(folder)])}")
    say("Add --finish to that if the programs are small enough.")
