"""The checks of `-m engine_op`: a program that is cut into several engines, each with its own plan and context."""

import dataclasses
import gc
import itertools
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.checks.shelf import digest
from conformance.checks.trial import Trial
from conformance.errors import Finding
from conformance.precision import PRECISIONS
from conformance.results.files import Result
from conformance.targets.base import Built, Feeds, Kernels, Source, Target

_ROUNDS = 20
_WINDOWS, _LOADS = 10, 20
_GRAIN = 2**21
"""The driver hands out memory in pieces of this size."""


def engine_cache(trial: Trial, result: Result) -> None:
    """It hits after a restart, misses after any change that matters, and gets over a cut-off file."""
    source, count = trial.source, len(trial.built.engines)
    result.engine_ops = count
    if len(set(trial.built.engines)) < count:
        raise Finding("engine", f"the {count} subgraphs have different weights, but share engines")
    with tempfile.TemporaryDirectory() as folder, trial.building():
        target = dataclasses.replace(trial.target, engine_cache=Path(folder))

        def expect(hits: int, when: str, changed: Source = source) -> Built:
            built = trial.builder.call(_build, target, changed)
            if built.cache_hits != hits:
                raise Finding("engine", f"{when}, the cache served {built.cache_hits} of {count} engines, not {hits}")
            return built

        first = expect(0, "when it was empty")
        trial.builder.close()
        if expect(count, "after a restart").engines != first.engines:
            raise Finding("engine", "the cache served other engines than it was given")
        for what, changed in _changes(source).items():
            expect(0, f"after a change of {what}", changed)
        for path in Path(folder).iterdir():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        expect(0, "with its files cut off")
        expect(count, "after it had replaced its cut-off files")


def engine_isolation(trial: Trial, result: Result) -> None:
    """Beside a look-alike with other weights, it gives the bits that it gives alone."""
    alone, feeds = trial.ran.outputs, trial.feeds
    negated = {name: -array for name, array in trial.source.weights.items()}
    with trial.lab.gpu():
        twin = trial.builder.call(_build, trial.target, dataclasses.replace(trial.source, weights=negated)).saved
        trial.builder.call(_side_by_side, trial.target, [trial.built.saved, twin], feeds, digest(alone))


def engine_memory(trial: Trial, result: Result) -> None:
    trial.need_gpu()
    saved, kernels = trial.built.saved, trial.ran.kernels
    with trial.lab.gpu(alone=True):
        growth = trial.builder.call(_growth, trial.target, saved, kernels, trial.feeds[0])
    # The driver counts all processes, and a median is not moved by one that starts meanwhile.
    if (typical := statistics.median(growth)) >= _GRAIN:
        raise Finding("leak", f"every {_LOADS} loads and unloads keep {typical / 2**20:.0f} MiB of GPU memory")


def _changes(source: Source) -> dict[str, Source]:
    def as_(name: str) -> Source:
        storage = PRECISIONS[name].storage
        dtypes = {each: storage if "float" in dtype else dtype for each, dtype in source.dtypes.items()}
        return dataclasses.replace(source, precision=PRECISIONS[name], dtypes=dtypes)

    nudged = {name: array.copy() for name, array in source.weights.items()}
    for matrix in (array for array in nudged.values() if array.ndim > 1):
        matrix.flat[matrix.size // 2] += 1  # a key that only samples the weights must not do
    changes = {"one weight": dataclasses.replace(source, weights=nudged), "dtype": as_("bf16")}
    if source.precision.name == "fp32":
        changes["settings"] = as_("tf32")
    if any(low != high for low, _, high in source.shapes.values()):
        wider = {name: (low, best, (high[0] + 1, *high[1:])) for name, (low, best, high) in source.shapes.items()}
        changes["the largest shape"] = dataclasses.replace(source, shapes=wider)
    return changes


def _build(target: Target, source: Source) -> Built:
    return target.build(target.convert(source), source)


def _side_by_side(target: Target, plans: Sequence[bytes], runs: Sequence[Feeds], alone: str) -> None:
    loaded = [target.load(saved) for saved in plans]
    turns = [[each.run(feeds) for each in loaded] for feeds in runs]
    wanted = [digest(outputs) for outputs in zip(*turns, strict=True)]
    if wanted[0] != alone:
        raise Finding("engine", "run in turns with a look-alike, it gives other bits than alone")
    if wanted[1] == alone:
        raise Finding("engine", "a look-alike with other weights gives the same bits")

    def repeat(index: int) -> bool:
        return all(digest([loaded[index].run(feeds) for feeds in runs]) == wanted[index] for _ in range(_ROUNDS))

    with ThreadPoolExecutor(2) as pool:
        if not all(pool.map(repeat, (0, 1))):
            raise Finding("engine", "run on two threads, the look-alikes give other bits than in turns")


def _growth(target: Target, saved: bytes, kernels: Kernels, feeds: Feeds) -> list[int]:
    from conformance.runtime import cuda

    def free_after(loads: int) -> int:
        for _ in range(loads):
            target.load_with(saved, kernels).run(feeds)
        gc.collect()
        return cuda.call("cuMemGetInfo")[0]

    free = [free_after(loads) for loads in [2, *[_LOADS] * _WINDOWS]]
    return [before - after for before, after in itertools.pairwise(free)]
