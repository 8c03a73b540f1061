"""The `latency` check: it measures GPU time. Only a comparison with a baseline can find that too slow."""

import dataclasses
import statistics
import time
from collections.abc import Callable

from conformance.cases.models import Model
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.errors import CheckError, Finding
from conformance.program import keeping
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Feeds, Kernels, Target

SAMPLES = 5
"""Each comes from its own engine, since two engines differ more than two runs of one. A user's model takes long to
build, so its one plan is loaded that many times."""
_SPAN_SECONDS = 0.75
"""The least time that a case's timings are spread over. A GPU can run a few percent slow for a quarter of a second."""
_LONG_SPAN_SECONDS, _DISTURBED = 2.0, 1.02
"""If two rounds differ by that ratio, timing goes on for so long that a disturbance is in the minority."""
_PAUSE_SECONDS = 0.2
"""The pause between two rounds of timing. Constant load in its place could make the GPU throttle."""

_timers: list[Callable[[], float]] = []
"""In the worker, the engines that are loaded and ready to be timed."""
_kernels: dict[int, bytes] = {}
"""In the worker, the kernel cache of the first of them, which spares the others the JIT compilation."""


def latency(run: CaseRun, result: Result) -> None:
    _measure(run, result)
    subject = run.case.subject.saved
    costs = []
    if subject and (names := keeping.kept_names(subject.program)):
        reference = dataclasses.replace(run.reference, program=keeping.unmarked(run.reference.program))
        plain = CaseRun(run.workers, run.target, run.case, reference)
        result.kept_fp32 = names
        costs.append(_beside(result, plain, "with nothing kept in fp32"))
    if isinstance(run.case.subject, Model) and run.case.route == "plugin" and run.built.payloads:
        lowered = CaseRun(run.workers, run.target, dataclasses.replace(run.case, route=None), run.reference)
        costs.append(_beside(result, lowered, "without plugins"))
    if run.target.barriers:
        fused = CaseRun(run.workers, dataclasses.replace(run.target, barriers=()), run.case, run.reference)
        costs.append(_beside(result, fused, "without the work-around"))
    result.reason = "; ".join(costs) or result.reason


def _beside(result: Result, other: CaseRun, how: str) -> str:
    """Time another form of the model too, and return a sentence that compares the two."""
    timed = dataclasses.replace(result)
    try:
        _measure(other, timed)
    except CheckError as error:
        return f"{how} it cannot be timed: {str(error).splitlines()[0]}"
    this, that = (statistics.median(each.latency_us or ()) for each in (result, timed))
    return f"{how} it takes {that:,.1f} µs, so this engine takes {this / that:.2f} times as long"


def _measure(run: CaseRun, result: Result) -> None:
    run.need_gpu()
    feeds = next(point.feeds for point in run.reference.points if point.name == "opt")
    target = dataclasses.replace(run.target, engine_cache=None)
    converted = run.converted
    kernels: Kernels = {}
    for index in range(SAMPLES):  # each build is a call of its own, and so has its own time limit
        if isinstance(run.case.subject, Model):
            built, kernels = run.built, run.ran.kernels
        else:
            with run.building():
                built = run.builder.call(target.build, converted, run.source)
        with run.workers.gpu():
            run.builder.call(_add_timer, target, built.saved, feeds, None if index else kernels)
        result.execution, result.tactics = built.execution, list(built.tactics) or None
    with run.workers.gpu(alone=True):
        samples = run.builder.call(read_timers)
    if len(samples) != SAMPLES:
        raise Finding("abort", "the worker died between loading the engines and timing them")
    result.latency_us = [round(sample, 3) for sample in samples]
    if not all(sample > 0 for sample in result.latency_us):
        result.latency_us = None
        raise Finding("error", f"the timer gave {samples} microseconds, so no work was timed")


def _add_timer(target: Target, saved: bytes, feeds: Feeds, first_kernels: Kernels | None) -> None:
    """In a worker, load one more engine. The first comes with the kernels that have been compiled for it, if any."""
    if first_kernels is not None:
        _timers.clear()
        _kernels.clear()
    loaded = in_worker.load(target, saved, first_kernels or _kernels)
    _timers.append(loaded.timer(feeds))
    if first_kernels is not None:
        _kernels.update(in_worker.compiled(target, loaded))


def read_timers() -> list[float]:
    """In a worker, take one sample of each engine that `_add_timer` loaded, and unload them.

    The engines are timed in rounds, and a sample is its engine's median round. One round can be so short that a
    disturbance slows all of its timings alike, which the gate would take for a significant change.
    """
    from conformance.runtime import cuda

    try:
        cuda.switch_contexts()
        start, rounds = time.monotonic(), [[timer() for timer in _timers]]
        # An even number of rounds has no middle one.
        while time.monotonic() < start + _span(rounds) or len(rounds) % 2 == 0:
            time.sleep(_PAUSE_SECONDS)
            rounds.append([timer() for timer in _timers])
        return [statistics.median(timings) for timings in zip(*rounds, strict=True)]
    finally:
        _timers.clear()


def _span(rounds: list[list[float]]) -> float:
    levels = list(map(statistics.median, rounds))
    return _LONG_SPAN_SECONDS if max(levels) > _DISTURBED * min(levels) else _SPAN_SECONDS


CHECK = Check(
    "latency",
    latency,
    needs="gpu",
    applies=lambda target, case: "latency" in target.checks and case.subject.is_timed,
    exclusive=True,
    timed=True,
)
