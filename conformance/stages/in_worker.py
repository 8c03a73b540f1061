"""The functions that several checks call inside a worker."""

from collections.abc import Sequence
from typing import NamedTuple

from conformance.precision import Array
from conformance.targets.base import Feeds, Kernels, Loaded, Target
from conformance.targets.protocols import CachesKernels, supports

Runs = list[list[Array]]
"""The outputs of each run."""


class Ran(NamedTuple):
    outputs: Runs
    device_bytes: int
    kernel_dtypes: list[str]
    kernels: Kernels


def run(target: Target, saved: bytes, runs: Sequence[Feeds]) -> Ran:
    """Load the plan and run it once on each of `runs`."""
    loaded = load(target, saved, {})
    outputs = [loaded.run(feeds) for feeds in runs]
    return Ran(outputs, loaded.device_bytes, sorted(loaded.kernel_dtypes), compiled(target, loaded))


def load(target: Target, saved: bytes, kernels: Kernels) -> Loaded:
    """Load the plan, with a kernel cache that starts as `kernels` if the target has one."""
    return target.load_with(saved, kernels) if supports(target, CachesKernels) else target.load(saved)


def compiled(target: Target, loaded: Loaded) -> Kernels:
    return target.compiled(loaded) if supports(target, CachesKernels) else {}
