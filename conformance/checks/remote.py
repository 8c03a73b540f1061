"""The parts of checks that run inside a worker."""

from collections.abc import Callable, Sequence

from conformance.errors import Finding
from conformance.precision import Array
from conformance.targets.base import Feeds, Source, Target

Runs = list[list[Array]]

_timers: list[Callable[[], float]] = []


def run(target: Target, saved: bytes, runs: Sequence[Feeds]) -> tuple[Runs, int]:
    loaded = target.load(saved)
    return [loaded.run(feeds) for feeds in runs], loaded.device_bytes


def reload_twice(target: Target, saved: bytes, runs: Sequence[Feeds]) -> list[Runs]:
    results = []
    for turn in ("first", "second"):
        try:
            loaded = target.load(saved)
            results.append([loaded.run(feeds) for feeds in runs])
            saved = loaded.save()
        except Exception as error:
            if isinstance(error, Finding) and error.symptom != "error":
                raise
            raise Finding("reload", f"the {turn} load in another process failed: {error}") from error
    return results


def prepare_timers(target: Target, converted: bytes, source: Source, feeds: Feeds, first: bool) -> None:
    """Build and load once more. Doing that apart from the timing keeps the GPU's time alone short."""
    if first:
        _timers.clear()
    _timers.append(target.load(target.build(converted, source).saved).timer(feeds))


def read_timers() -> list[float]:
    try:
        return [timer() for timer in _timers]
    finally:
        _timers.clear()
