"""How pytest-xdist deals out the checks."""

from collections.abc import Iterable
from typing import Any

import pytest
from xdist.scheduler import LoadScopeScheduling

from conformance.run.schedule import rank_of, unit_of
from conformance.run.select.selection import Job


class ByCase(LoadScopeScheduling):
    """Deals them out in the units and the order of `run.schedule`."""

    def __init__(self, config: pytest.Config, log: Any, jobs: Iterable[Job]) -> None:
        super().__init__(config, log)
        self._jobs = {job.id: job for job in jobs}
        self._ranks = {unit_of(job): rank_of(job) for job in self._jobs.values()}

    def _split_scope(self, nodeid: str) -> str:
        job = self._jobs.get(nodeid.partition("[")[2][:-1])
        return unit_of(job) if job else nodeid

    def _assign_work_unit(self, node: Any) -> None:
        if self._ranks:  # the queue has just been filled
            for scope in sorted(self.workqueue, key=lambda scope: self._ranks.get(scope, 0)):
                self.workqueue.move_to_end(scope)
            self._ranks.clear()
        super()._assign_work_unit(node)
