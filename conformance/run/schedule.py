"""Deals out work: which jobs stay together, in what order they start, and the threads that run them."""

import math
import queue
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Generic, Protocol, Self, TypeVar

from conformance.checks.registry import CHECKS
from conformance.run.select.selection import Job

_PROGRESS_SECONDS = 5


class Lane(Protocol):
    """What one thread works with. The heavy work is in its worker processes."""

    def cancel(self) -> None: ...

    def close(self) -> None: ...


L = TypeVar("L", bound=Lane)
T = TypeVar("T")
R = TypeVar("R")


class OutOfTime(Exception):
    """The run has reached its deadline."""


def unit_of(job: Job) -> str:
    """Return a name for the jobs that one process runs in a row. They need one reference, and build once."""
    return job.id if CHECKS[job.check].exclusive else f"{job.target.name}:{job.case.subject.id}"


def rank_of(job: Job) -> int:
    """Models go first, so that nothing is still busy with one at the end. What needs the GPU alone goes last."""
    return 1 if CHECKS[job.check].exclusive else -1 if "model" in job.case.subject.marks else 0


class Pool(Generic[L]):
    """A thread for each lane. Leaving its `with` block closes the lanes."""

    def __init__(self, lanes: Sequence[L], deadline: float = math.inf) -> None:
        """`deadline` is a value of `time.monotonic`."""
        self.lanes, self.is_stopping, self._deadline = lanes, False, deadline
        self._threads = ThreadPoolExecutor(len(lanes))
        self._idle: queue.LifoQueue[L] = queue.LifoQueue()  # the last one used is the warmest
        for lane in reversed(lanes):
            self._idle.put(lane)
        self._errors: list[BaseException] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *error: object) -> None:
        if kind:
            self._stop()
        self._threads.shutdown(cancel_futures=True)
        with ThreadPoolExecutor(len(self.lanes)) as threads:  # a process that holds a GPU is slow to end
            list(threads.map(lambda lane: lane.close(), self.lanes))

    def map(
        self, work: Callable[[L, T], R], items: Iterable[T], show_progress: Callable[[], object] = lambda: None
    ) -> Iterator[R]:
        """Yield `work(lane, item)` for each item, in order. The first error stops all the lanes."""
        futures = [self._threads.submit(self._on_a_lane, work, item) for item in items][::-1]
        due = time.monotonic() + _PROGRESS_SECONDS
        try:
            while futures:
                if wait(futures[-1:], max(min(due, self._deadline) - time.monotonic(), 0)).done:
                    if futures[-1].exception():
                        raise self._errors[0]
                    yield futures.pop().result()
                elif time.monotonic() >= self._deadline:
                    raise OutOfTime
                else:
                    show_progress()
                    due = time.monotonic() + _PROGRESS_SECONDS
        except BaseException:
            self._stop()
            raise

    def _on_a_lane(self, work: Callable[[L, T], R], item: T) -> R:
        if self.is_stopping:
            raise OutOfTime
        lane = self._idle.get()
        try:
            return work(lane, item)
        except BaseException as error:
            self._errors.append(error)
            self._stop()
            raise
        finally:
            self._idle.put(lane)

    def _stop(self) -> None:
        self.is_stopping = True
        for lane in self.lanes:
            lane.cancel()
