"""One run of `conformance mutate`, from its options to its summary."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

from conformance.errors import BadInput
from conformance.mutate import equivalents
from conformance.mutate.checker import CHECKS, Checker
from conformance.mutate.choice import Choice, Options
from conformance.mutate.mutant import Mutant
from conformance.mutate.python_trial import PythonTrial
from conformance.mutate.schedule import Schedule
from conformance.mutate.state import State
from conformance.mutate.summary import Summary
from conformance.mutate.survey import Survey
from conformance.mutate.trial import Trial
from conformance.run.schedule import OutOfTime, Pool
from conformance.system import outputs, paths
from conformance.system.outputs import kinds


def run(choice: Choice, progress: Callable[[str], None]) -> Summary:
    """Run the mutants. At the deadline or on Ctrl-C, the summary has those that are decided so far."""
    options = choice.options
    deadline = time.monotonic() + options.stop_after if options.stop_after else math.inf
    outputs.claim([(options.state, kinds.MUTATION)], [options.bundle])
    listed = equivalents.load(file.equivalents for file in choice.files)
    notes = [*choice.selection.notes, *_stale_entries(listed, choice)]
    texts = {file.path: file.text for file in choice.loaded_files if file.kind != "kernel"}
    checkers = [Checker(choice.selection, slot, texts, options.time_limit) for slot in range(options.jobs)]
    survey = Survey()
    schedule = None
    with contextlib.closing(State(options.state)) as state, Pool(checkers, deadline) as pool:
        try:
            list(pool.map(lambda _, checker: checker.probe_machine(), checkers))
            header = _header(options, choice, checkers[0])
            earlier = state.resume(header) if options.resume else {}
            if not options.resume:
                state.begin(header)
            schedule = Schedule(choice.candidates, options.count or len(choice.candidates), earlier)
            progress(f"{len(choice.candidates)} mutants to draw from, and {len(choice.cases)} cases")
            if not schedule.is_finished:
                _decide_all(schedule, choice, survey, pool, state, progress)
        except (OutOfTime, KeyboardInterrupt):
            notes.append(f"the run was stopped; the same command with --resume goes on from {options.state}")
    if failures := survey.failures():
        first = failures[0]
        example = f"{first.check} of {first.case} ({first.symptom})"
        notes.append(f"{len(failures)} checks fail without any mutation, and so kill nothing, such as {example}")
    if schedule and checkers[0].machine.no_gpu:
        notes.append(f"{' and '.join(_not_runnable(checkers[0]))} did not run: {checkers[0].machine.no_gpu}")
    if schedule is None:
        return Summary({}, {}, listed, notes)
    return Summary(schedule.fates, schedule.how_far(), listed, notes)


def _decide_all(
    schedule: Schedule,
    choice: Choice,
    survey: Survey,
    pool: Pool[Checker],
    state: State,
    progress: Callable[[str], None],
) -> None:
    kinds = {mutant.file.kind for mutant in choice.candidates}
    survey.take(pool, progress, choice.cases, with_python=kinds != {"kernel"})
    if not survey.cases:
        raise BadInput("Paddle gives no reference for any of the cases; `conformance run` shows why")
    only_if_entered = bool(choice.options.ops)
    if "kernel" in kinds:
        from conformance.mutate.kernel_trial import KernelTrial  # converters need no CUDA
        from conformance.mutate.kernel_usage import KernelUsage

        usage = KernelUsage([file for file in choice.files if file.kind == "kernel"], survey, pool, progress)

    def new_trial(mutant: Mutant) -> Trial:
        if mutant.file.kind == "kernel":
            return KernelTrial(mutant, survey, only_if_entered, usage)
        return PythonTrial(mutant, survey, only_if_entered)

    def work(checker: Checker, _: object) -> None:
        schedule.work(checker, new_trial, state.add, lambda: pool.is_stopping)

    list(pool.map(work, pool.lanes, lambda: progress(schedule.status())))


def _not_runnable(checker: Checker) -> list[str]:
    return [check for check in CHECKS if check not in checker.runnable(CHECKS)]


def _stale_entries(listed: equivalents.Equivalents, choice: Choice) -> Iterator[str]:
    """Yield a note for each entry that matches no mutant. Files that this run does not mutate are not looked at."""
    existing = {(mutant.file.equivalents, mutant.key) for mutant in choice.mutants}
    not_mutated = {(file.equivalents, file.name) for file in choice.loaded_files if file not in choice.files}
    for (path, key), entry in listed.items():
        if (path, key) not in existing and (path, key.file) not in not_mutated:
            yield f"{entry.where}: the entry is stale: no mutant of {key.file} gives `{key.after}`"


def _header(options: Options, choice: Choice, checker: Checker) -> dict[str, Any]:
    """Return all that a fate depends on. A run is resumed only if none of it has changed."""
    code = {file.path for file in choice.loaded_files}
    code.update(paths.PACKAGE.rglob("*.py"))
    code.add(paths.FIXTURES / "known-failures.yaml")
    for folder in choice.selection.folders:
        code.update(path for pattern in ("*.py", "*.json", "*.h") for path in folder.path.glob(pattern))
    cases = [(case.id, case.subject.definition, checks) for case, checks in choice.cases.items()]
    return {
        "seed": options.seed,
        "code": _digest(sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in code)),
        "mutants": _digest([mutant.id for mutant in choice.candidates]),
        "cases": _digest((cases, choice.selection.seed, checker.store.paddle)),
        "machine": checker.machine.description,
    }


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
