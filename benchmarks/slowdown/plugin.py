"""A fault for benchmarks/latency_gate.py: loaded with `--plugins`, it makes timed work take 5% longer on the GPU.

A kernel that only spins follows each ten runs. One after every run would itself cost the fastest cases over 5%.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

from conformance.plugin.kernels import Kernel
from conformance.runtime import cuda
from conformance.runtime.runner import Runner
from conformance.targets.base import Feeds

SLOWDOWN, RUNS = 0.05, 10
SPIN = Kernel(Path(__file__).with_name("spin.cu"), "spin")


def slow_timer(self: Runner, feeds: Feeds) -> Callable[[], float]:
    def spin(cycles: float) -> None:
        SPIN.launch([1], 1, cuda.stream(), ctypes.c_longlong(int(cycles)))

    def time(cycles: float | None) -> float:
        def work() -> None:
            for _ in range(RUNS):
                self.enqueue()
            if cycles is not None:
                spin(cycles)

        return cuda.Graph(work).microseconds() / RUNS

    def measure() -> float:
        short, long = (cuda.Graph(partial(spin, cycles), RUNS).microseconds() for cycles in (0, 50000))
        return time(max(time(None) * RUNS * SLOWDOWN - short, 0) * 50000 / (long - short))

    self.run(feeds)
    spin(0)
    return measure


Runner.timer = slow_timer  # type: ignore[method-assign]
