"""Measures a slowdown or a larger plan again before it counts as a regression."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from conformance.checks.result import Result
from conformance.results.history import assess
from conformance.results.history.accepted import Acceptance
from conformance.results.runs import Run
from conformance.run.select.selection import Job, Selection
from conformance.run.session import Session

_TRIES = {"latency": 1, "plan-size": 20}
"""The most measurements in one process. TensorRT-RTX gives some graphs one of several plans at random."""
_SECONDS_PER_PROCESS = 5
_MOST_CONFIRMED = 10
"""The run fails by then, and after an upgrade thousands of plans may be larger."""


def unconfirmed(
    selection: Selection, folder: Path, baseline: Run, run: Run, accepted: Sequence[Acceptance]
) -> Iterator[tuple[Result, str]]:
    """Yield a new result, and a note, for each regression that does not repeat."""
    suspects = {each.key: each for each in assess.against(baseline, run, accepted).regressions if each.kind in _TRIES}
    if not suspects:
        return

    def is_good(result: Result) -> bool:
        old = dataclasses.replace(baseline, results={result.key: baseline.results[result.key]})
        new = dataclasses.replace(run, results={result.key: result})
        return result.outcome == "passed" and not assess.against(old, new, accepted).regressions

    jobs, confirmed = [*selection.earlier_jobs, *selection.jobs], 0
    with contextlib.closing(Session(selection, folder)) as session:
        for job in (job for job in jobs if job.key in suspects and confirmed < _MOST_CONFIRMED):
            change = suspects[job.key]
            if result := next(filter(is_good, _attempts(session, job, _TRIES[change.kind])), None):
                result.replay = run.results[job.key].replay
                yield result, f"{result.case} on {result.target}: {change.detail} did not repeat when measured again"
            else:
                confirmed += 1


def _attempts(session: Session, job: Job, tries: int) -> Iterator[Result]:
    for _ in range(session.retries):
        session.workers.restart()
        deadline = time.monotonic() + _SECONDS_PER_PROCESS
        for _ in range(tries):
            yield session.check_anew(job)
            if time.monotonic() > deadline:
                break
