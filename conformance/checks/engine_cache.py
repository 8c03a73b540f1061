"""The `engine_cache` check: subgraphs get their own engines, and the cache never serves a wrong one."""

import dataclasses
import tempfile
from pathlib import Path

from conformance.checks.base import Check, has_several_engines
from conformance.checks.result import Result
from conformance.errors import Finding
from conformance.precision import PRECISIONS, is_float
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Built, Source, Target


def engine_cache(run: CaseRun, result: Result) -> None:
    """Require hits after a restart, misses after any change that matters, and recovery from truncated files."""
    count = len(run.built.engines)
    result.engine_ops = count
    if len(set(run.built.engines)) < count:
        raise Finding("engine", f"the {count} subgraphs have different weights, but share engines")
    with tempfile.TemporaryDirectory() as folder:
        target = dataclasses.replace(run.target, engine_cache=Path(folder))

        def expect_hits(hits: int, when: str, source: Source) -> Built:
            with run.building(same_graph=False):
                built = run.builder.call(convert_and_build, target, source)
            if built.cache_hits != hits:
                raise Finding("engine", f"{when}, the cache served {built.cache_hits} of {count} engines, not {hits}")
            return built

        first = expect_hits(0, "when it was empty", run.source)
        run.builder.close()
        if expect_hits(count, "after a restart", run.source).engines != first.engines:
            raise Finding("engine", "the cache served other engines than it was given")
        other_dtype = "bf16"
        if run.workers.machine.lacks(PRECISIONS[other_dtype]):
            other_dtype = "fp32" if run.precision.name == "fp16" else "fp16"
        for what, changed in _changed_sources(run.source, other_dtype).items():
            expect_hits(0, f"after a change of {what}", changed)
        for path in Path(folder).iterdir():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
        expect_hits(0, "with its files truncated", run.source)
        expect_hits(count, "after it had replaced its truncated files", run.source)


def convert_and_build(target: Target, source: Source) -> Built:
    return target.build(target.convert(source), source)


def _changed_sources(source: Source, other_dtype: str) -> dict[str, Source]:
    """Return copies of `source` that each need other engines, by what was changed."""

    def in_precision(name: str) -> Source:
        storage = PRECISIONS[name].storage
        dtypes = {tensor: storage if is_float(dtype) else dtype for tensor, dtype in source.dtypes.items()}
        return dataclasses.replace(source, precision=PRECISIONS[name], dtypes=dtypes)

    weights = {name: array.copy() for name, array in source.weights.items()}
    for matrix in (array for array in weights.values() if array.ndim > 1):
        matrix.flat[matrix.size // 2] += 1  # one element only, to catch a key that samples the weights
    changes = {"one weight": dataclasses.replace(source, weights=weights), "dtype": in_precision(other_dtype)}
    if source.precision.name == "fp32" and other_dtype == "bf16":  # a GPU that has bf16 has TF32
        changes["settings"] = in_precision("tf32")
    if any(low != high for low, _, high in source.shapes.values()):
        wider = {name: (low, best, (high[0] + 1, *high[1:])) for name, (low, best, high) in source.shapes.items()}
        changes["the largest shape"] = dataclasses.replace(source, shapes=wider)
    return changes


CHECK = Check("engine_cache", engine_cache, needs="builder", applies=has_several_engines)
