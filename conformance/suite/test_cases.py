"""Every check of every selected case. The plugin supplies the parameters and markers."""

import pytest

from conformance.checks.result import Result
from conformance.errors import BadInput
from conformance.report import summary
from conformance.run.select.selection import Job, Search
from conformance.run.session import Session


class GpuClock:
    """The timer that pytest-benchmark reads. It moves only by the time measured on the GPU."""

    seconds = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.seconds

    @classmethod
    def advance(cls, samples: list[float]) -> None:
        cls.seconds += samples.pop(0) / 1e6


def test_case(conformance_job: Job, conformance_session: Session, request: pytest.FixtureRequest) -> None:
    _conclude(_perform(conformance_job, conformance_session, request))


@pytest.mark.benchmark(timer=GpuClock.read, group="GPU time")
def test_latency(conformance_job: Job, conformance_session: Session, request: pytest.FixtureRequest) -> None:
    result = _perform(conformance_job, conformance_session, request)
    if samples := result.latency_us:
        request.getfixturevalue("benchmark").pedantic(GpuClock.advance, args=(list(samples),), rounds=len(samples))
    _conclude(result)


def test_search(conformance_job: Search, conformance_session: Session, request: pytest.FixtureRequest) -> None:
    _conclude(_perform(conformance_job, conformance_session, request))


def _perform(job: Job | Search, session: Session, request: pytest.FixtureRequest) -> Result:
    """Run the job, and leave its result on the test's item for the recorder."""
    try:
        result = session.perform(job) if isinstance(job, Job) else session.search(job)
        environment, notes = session.workers.environment, session.notes
    except BadInput as error:
        request.node.conformance = {"fatal": str(error)}
        pytest.skip("the run cannot go on")
    request.node.conformance = {"result": result.to_json(), "environment": environment, "notes": notes}
    return result


def _conclude(result: Result) -> None:
    """End the test with the pytest outcome that is nearest to the result's."""
    if result.outcome == "failed":
        pytest.fail(summary.failure(result), pytrace=False)
    if result.outcome == "known":
        pytest.xfail(f"known failure {result.rule}")
    if result.outcome != "passed":
        pytest.skip(f"{result.outcome}: {result.reason}")
