"""The `engine_memory` check: loading and unloading a plan many times leaks no GPU memory."""

import gc
import itertools
import statistics

from conformance.checks.base import Check, has_several_engines
from conformance.checks.result import Result
from conformance.errors import Finding
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Feeds, Kernels, Target

_WINDOWS = 10
_LOADS_PER_WINDOW = 20
_ALLOCATION_GRANULARITY = 2**21
"""The driver hands out memory in pieces of this size."""


def engine_memory(run: CaseRun, result: Result) -> None:
    run.need_gpu()
    saved, kernels = run.built.saved, run.ran.kernels
    with run.workers.gpu(alone=True):
        growth = run.builder.call(_growth_per_window, run.target, saved, kernels, run.feeds[0])
    # The driver counts all processes. The median ignores another one that starts meanwhile.
    typical = statistics.median(growth)
    if typical >= _ALLOCATION_GRANULARITY:
        leaked = f"{typical / 2**20:.0f} MiB"
        raise Finding("leak", f"every {_LOADS_PER_WINDOW} loads and unloads leak {leaked} of GPU memory")


def _growth_per_window(target: Target, saved: bytes, kernels: Kernels, feeds: Feeds) -> list[int]:
    """In a worker, return by how many bytes the GPU's memory use grew in each window of loads."""
    from conformance.runtime import cuda

    def free_bytes_after(loads: int) -> int:
        for _ in range(loads):
            in_worker.load(target, saved, kernels).run(feeds)
        gc.collect()
        return cuda.call("cuMemGetInfo")[0]

    free = [free_bytes_after(2)]  # warms up
    free += [free_bytes_after(_LOADS_PER_WINDOW) for _ in range(_WINDOWS)]
    return [before - after for before, after in itertools.pairwise(free)]


CHECK = Check(
    "engine_memory",
    engine_memory,
    needs="gpu",
    applies=lambda target, case: has_several_engines(target, case) and case.subject.is_timed,
    exclusive=True,
)
