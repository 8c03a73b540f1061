"""Runs and records the checks of saved models, for `conformance check` and the Python API."""

import contextlib
import itertools
import statistics
import threading
import time
from collections.abc import Iterator, Sequence

from conformance.checks.result import EngineLayer, Layer, Result
from conformance.errors import BadInput
from conformance.oracle.accuracy import percent
from conformance.oracle.expected import KINDS
from conformance.run import bundling
from conformance.run.models.exporting import Exporter
from conformance.run.models.preparing import PreparedModels
from conformance.run.recording import Recording
from conformance.run.select.selection import Job
from conformance.run.session import Progress, Session, sessions, silent
from conformance.run.settings import Settings
from conformance.stages.case_run import CaseRun

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 30.0
_MOST_LAYERS = 5
_STAGES = {
    "reference": "Paddle is computing the reference",
    "convert": "converting",
    "build": "TensorRT is building the engine",
    "run": "running the engine",
}


def check(settings: Settings, progress: Progress = silent, write_files: bool = True) -> Recording:
    """Check the models of the settings, and return the finished recording."""
    with contextlib.closing(Recording(settings, write_files)) as recording:
        selection = PreparedModels(settings, progress)
        if not (selection.jobs or selection.unreadable):
            raise BadInput(
                f"none of the checks {', '.join(settings.checking.checks)} applies to these models and targets"
            )
        if unused := sorted(set(settings.checking.checks) - {job.check for job in selection.jobs}):
            selection.unproved.append(f"{', '.join(unused)}, which these models and targets do not have")
        recording.start(selection)
        exporter = (
            Exporter(selection.deliveries, settings.checking.export, settings.input_paths)
            if settings.checking.export
            else None
        )
        one_at_a_time = threading.Lock()

        def run_case(session: Session, jobs: list[Job]) -> None:
            for job in jobs:
                started = time.monotonic()
                with _heartbeat(session.case_run(job), progress):
                    result = session.perform(job)
                environment, notes = session.workers.environment, session.notes
                with one_at_a_time:
                    recording.add(result, environment, notes)
                    for line in _describe(result, time.monotonic() - started, settings.running.verbose):
                        progress(line)
            if exporter:
                with one_at_a_time:
                    exporter.add(session.case_run(job), [recording.run.results[job.key] for job in jobs], recording.run)

        # The checks of one case stay together, so that they share its reference and its engine.
        cases = [list(jobs) for _, jobs in itertools.groupby(selection.jobs, lambda job: (job.target, job.case))]
        try:
            with sessions(selection, recording.places.folder, len(cases), progress) as pool:
                list(pool.map(run_case, cases))
            for result in selection.unreadable:
                recording.add(result, recording.run.environment)
                progress(f"{result.case}: {result.reason}")
            if path := settings.checking.write_bundle:
                bundling.write(selection, selection.jobs, path, None, selection.spares, selection.unreadable)
                progress(f"bundle: {path} ({path.stat().st_size / 2**20:.1f} MiB)")
        except (BadInput, KeyboardInterrupt) as error:
            recording.abandon(len(selection.jobs), error)
            raise
        recording.finish(len(selection.jobs))
        return recording


@contextlib.contextmanager
def _heartbeat(run: CaseRun, progress: Progress) -> Iterator[None]:
    """Say what the case is doing, first after a few seconds and then less and less often."""
    done, started = threading.Event(), time.monotonic()

    def report() -> None:
        pause = _FIRST_PAUSE
        while not done.wait(pause):
            doing = run.status or _STAGES.get(run.current_stage or "", "checking")
            progress(f"{run.case.id}: {doing} ({time.monotonic() - started:.0f} s)")
            pause = min(2 * pause, _LONGEST_PAUSE)

    thread = threading.Thread(target=report, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _describe(result: Result, seconds: float, is_verbose: bool) -> Iterator[str]:
    if result.outcome == "passed" and result.latency_us:  # only a baseline can find that too slow
        latency = statistics.median(result.latency_us)
        yield f"{result.case} on {result.target}: latency is {latency:,.1f} µs, or {1e6 / latency:,.0f} runs a second"
        yield from filter(None, [result.reason and f"  {result.reason}"])
        return
    error = (
        f": the relative L2 error is {percent(result.error_l2)}"
        if result.error_l2 and result.outcome == "passed"
        else ""
    )
    yield f"{result.case} on {result.target}: {result.check} {result.outcome} ({seconds:.1f} s){error}"
    if result.outcome in ("failed", "inconclusive"):
        yield from (f"  {line}" for line in (result.reason or "").splitlines())
    elif result.layers or result.engine_layers:
        has_own_errors = any(layer.added for layer in result.engine_layers or ())
        yield from _worst_layers((result.engine_layers if has_own_errors else result.layers) or ())
        yield from _slowest_layers(result.engine_layers or ())
        yield f"  {result.reason}"
    elif result.outcome == "passed" and result.expectation:
        yield from [f"  {_what_it_could_see(result)}"] if is_verbose else ()
    elif result.outcome == "passed" and (remark := result.reason or result.eight_bit):
        yield f"  {remark}"


def _worst_layers(layers: Sequence[Layer | EngineLayer]) -> Iterator[str]:
    worst = sorted((each for each in layers if each.added), key=lambda each: -(each.added or 0))[:_MOST_LAYERS]
    for each in worst:
        added, error = percent(each.added or 0), percent(each.error or 0)
        yield f"  {each.title} ({each.precision}) adds {added}, for a total of {error}"


def _slowest_layers(layers: Sequence[EngineLayer]) -> Iterator[str]:
    total = sum(each.microseconds for each in layers)
    for each in sorted(layers, key=lambda each: -each.microseconds)[:_MOST_LAYERS] if total else ():
        title = f"{each.title} ({each.precision})" if each.precision else each.title
        yield f"  {title} takes {each.microseconds:,.1f} µs, or {percent(each.microseconds / total)} of the time"


def _what_it_could_see(result: Result) -> str:
    kinds = " and ".join(KINDS[kind] for kind in (result.expectation or "").split(", "))
    parts = [f"compared {kinds}"]
    parts.append(f"the largest error is {percent(result.budget_used or 0)} of what rounding explains")
    if result.visible_error:
        parts.append(f"an error of {percent(result.visible_error)} in a whole output would have failed")
    if (result.visible_channel_error or 0) >= 1:
        parts.append("some channel or column might be twice as large and still pass")
    elif result.visible_channel_error:
        parts.append(f"so would {percent(result.visible_channel_error)} in any one channel or column")
    if result.undecided:
        parts.append(f"{percent(result.undecided)} of an output is so near a tie that it has several right answers")
    return "; ".join(parts)
