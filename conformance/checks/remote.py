"""The parts of checks that run inside a worker."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from conformance.errors import Finding
from conformance.precision import Array
from conformance.targets.base import Feeds, Kernels, Source, Target

Runs = list[list[Array]]

_timers: list[Callable[[], float]] = []


class Ran(NamedTuple):
    outputs: Runs
    device_bytes: int
    kernel_dtypes: list[str]
    kernels: Kernels


def run(target: Target, saved: bytes, runs: Sequence[Feeds]) -> Ran:
    loaded = target.load_with(saved, {})
    outputs = [loaded.run(feeds) for feeds in runs]
    return Ran(outputs, loaded.device_bytes, sorted(loaded.kernel_dtypes), target.compiled(loaded))


def run_unless_refused(target: Target, saved: bytes, runs: Sequence[Feeds]) -> Runs | str:
    """The outputs, or the words with which TensorRT refused to load the plan."""
    try:
        loaded = target.load(saved)
    except Finding as finding:
        if finding.symptom != "error":
            raise
        return finding.message
    return [loaded.run(feeds) for feeds in runs]


def reload_twice(target: Target, saved: bytes, runs: Sequence[Feeds], kernels: Kernels) -> list[Runs]:
    results = []
    for turn in ("first", "second"):
        try:
            loaded = target.load_with(saved, kernels)
            results.append([loaded.run(feeds) for feeds in runs])
            saved, kernels = loaded.save(), kernels or target.compiled(loaded)
        except Exception as error:
            if isinstance(error, Finding) and error.symptom != "error":
                raise
            raise Finding("reload", f"the {turn} load in another process failed: {error}") from error
    return results


def prepare_timers(target: Target, converted: bytes, source: Source, feeds: Feeds, count: int) -> str | None:
    """Build and load `count` times, and say how plugins run. Apart from this, the time alone on the GPU is short."""
    builds = [target.build(converted, source) for _ in range(count)]
    kernels: Kernels = {}
    _timers.clear()
    for built in builds:
        loaded = target.load_with(built.saved, kernels)
        _timers.append(loaded.timer(feeds))
        kernels = kernels or target.compiled(loaded)
    return builds[0].execution


def read_timers() -> list[float]:
    try:
        return [timer() for timer in _timers]
    finally:
        _timers.clear()
