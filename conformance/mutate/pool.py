"""Gives each checker a thread, shows progress while they work, and stops them at a deadline or on Ctrl-C."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import TypeVar

from conformance import workers
from conformance.mutate.checker import Checker

T = TypeVar("T")

_PROGRESS_SECONDS = 5


class OutOfTime(Exception):
    """The run has reached its deadline."""


class Pool:
    def __init__(self, checkers: Sequence[Checker], progress: Callable[[str], None], deadline: float | None) -> None:
        """`deadline` is a value of `time.monotonic`."""
        self.checkers = checkers
        self.is_stopping = False
        self._progress = progress
        self._deadline = math.inf if deadline is None else deadline

    def on_each_checker(self, work: Callable[[Checker], object], status: Callable[[], str]) -> None:
        """Call `work` on all threads, and show `status()` now and then. If one raises, the others are stopped."""
        with ThreadPoolExecutor(len(self.checkers)) as threads:
            pending = {threads.submit(work, checker) for checker in self.checkers}
            try:
                while pending:
                    seconds = min(_PROGRESS_SECONDS, max(self._deadline - time.monotonic(), 0))
                    done, pending = wait(pending, seconds, FIRST_EXCEPTION)
                    for future in done:
                        future.result()
                    self._progress(status())
                    if pending and time.monotonic() >= self._deadline:
                        raise OutOfTime
            except BaseException:
                self.is_stopping = True
                while pending:  # a thread may be just about to start another worker
                    workers.cancel_all()
                    pending = wait(pending, 0.2).not_done
                raise

    def for_each(self, work: Callable[[Checker, T], None], items: Iterable[T], status: Callable[[], str]) -> None:
        """Call `work` for each item, on whichever thread is free."""
        remaining = iter(list(items))

        def take_items(checker: Checker) -> None:
            for item in remaining:
                if self.is_stopping:
                    return
                work(checker, item)

        self.on_each_checker(take_items, status)

    def close(self) -> None:
        with ThreadPoolExecutor(len(self.checkers)) as threads:  # a process that holds a GPU is slow to end
            list(threads.map(Checker.close, self.checkers))
