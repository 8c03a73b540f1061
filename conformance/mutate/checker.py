"""Runs the suite's real checks in workers that hold a mutant."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from conformance.cases.case import Case
from conformance.checks import registry
from conformance.checks.result import Result
from conformance.errors import BadInput, Crash
from conformance.mutate import loading, tracing
from conformance.mutate.loading import Change
from conformance.reference.data import Reference
from conformance.results import known_failures
from conformance.run.select.selection import Selection
from conformance.runtime import machine
from conformance.stages.case_run import CaseRun
from conformance.stages.workers import Workers
from conformance.system.workers import Worker

CHECKS = ("convert", "build", "contract", "accuracy", "contract_gpu")
"""The checks that can kill a mutant, with the cheapest first."""

_WARM_UP_SECONDS = 300


class Checker(Workers):
    """The workers of one thread. Every call in them runs with `change` in place."""

    def __init__(self, selection: Selection, slot: int, texts: Mapping[Path, str], time_limit: float) -> None:
        """`texts` holds the unmutated Python files."""
        super().__init__(selection.open_store(), time_limit, slot, targets=selection.targets)
        self.target = selection.targets[0]
        self.change: Change | None = None
        self.is_tracing = False
        self._selection = selection
        self._texts = texts
        self._process_ids: dict[Worker, int] = {}
        self._traced_workers: set[Worker] = set()

    def probe_machine(self) -> None:
        """Fill in `machine`. Before Python 3.12, `cached_property` would let only one thread probe at a time."""
        self.machine = vars(Workers)["machine"].func(self)

    def builder(self, override: str | None) -> Worker:
        return self._with_change(super().builder(override), warm_up=True)

    def loader(self, override: str | None) -> Worker:
        return self._with_change(super().loader(override), warm_up=False)

    def without_gpu(self, override: str | None) -> Worker:
        if not self.machine.gpu:
            return self.builder(override)
        return self._with_change(super().without_gpu(override), warm_up=False)

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that does not depend on a case's precision."""
        return self.builder(self.usual_override).call(function, *arguments)

    def case_run(self, case: Case, reference: Reference | None = None) -> CaseRun:
        return CaseRun(self, self.target, case, reference)

    def runnable(self, checks: Sequence[str]) -> list[str]:
        """Return those of the checks that this machine can run."""
        obstacles = {"cpu": None, "builder": self.machine.no_build, "gpu": self.machine.no_gpu}
        return [check for check in checks if not obstacles[registry.CHECKS[check].needs]]

    def perform(self, run: CaseRun, check: str) -> Result:
        """Return the result that a run of the suite would have."""
        try:
            result = registry.perform(run, check)
        except BadInput:
            raise
        except Exception as error:  # under pytest, this fails the test too
            result = Result(run.case.id, "", run.case.subject.name, self.target.name, check, "failed")
            result.fail("error", str(Crash.from_exception(error)))
        known_failures.apply(self._selection.rules, result, self.environment)
        return result

    def take_trace(self) -> tracing.Trace:
        """Return what the calls under `is_tracing` have executed since this was last called."""
        total = tracing.Trace()
        while self._traced_workers:
            trace = self._traced_workers.pop().call(tracing.take)
            total.lines |= trace.lines
            total.launch_lines |= trace.launch_lines
            total.kernels |= trace.kernels
        return total

    def _with_change(self, worker: Worker, warm_up: bool) -> Worker:
        def call(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            self._prepare(worker, warm_up)
            if self.is_tracing:
                self._traced_workers.add(worker)
                return worker.call(loading.call_with, self.change, tracing.traced, function, *arguments, **keywords)
            return worker.call(loading.call_with, self.change, function, *arguments, **keywords)

        return cast(Worker, _Wrapped(call, worker))

    def _prepare(self, worker: Worker, warm_up: bool) -> None:
        """Set up a worker whose process is new. `warm_up` starts its libraries now, outside any time limit."""
        process_id = worker.call(os.getpid)  # which starts it if need be
        if self._process_ids.get(worker) == process_id:
            return
        time_limit, worker.time_limit = worker.time_limit, _WARM_UP_SECONDS
        try:
            # CUDA maps more memory than it uses, so there is a limit only without a GPU.
            memory_shares = None if self.machine.gpu else 2 * self._selection.settings.running.jobs
            worker.call(loading.start, self._texts, memory_shares)
            if warm_up:
                worker.call(loading.import_runtime)
                machine.probe(worker)
        finally:
            worker.time_limit = time_limit
        self._process_ids[worker] = process_id


class _Wrapped:
    """A worker with another `call`."""

    def __init__(self, call: Callable[..., Any], worker: Worker) -> None:
        self.call = call
        self._worker = worker

    def __getattr__(self, name: str) -> Any:
        return getattr(self._worker, name)
