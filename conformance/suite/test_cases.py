"""Every check of every selected case. The plugin supplies the parameters and markers."""

import pytest

from conformance.results.files import Result
from conformance.suite.bench import Bench
from conformance.suite.selection import Job, Search


class GpuClock:
    """The timer that pytest-benchmark reads. It moves only by the time measured on the GPU."""

    seconds = 0.0

    @classmethod
    def read(cls) -> float:
        return cls.seconds

    @classmethod
    def advance(cls, samples: list[float]) -> None:
        cls.seconds += samples.pop(0) / 1e6


def test_case(conformance_job: Job, conformance_bench: Bench, request: pytest.FixtureRequest) -> None:
    _conclude(_perform(conformance_job, conformance_bench, request))


@pytest.mark.benchmark(timer=GpuClock.read, group="GPU time")
def test_latency(conformance_job: Job, conformance_bench: Bench, request: pytest.FixtureRequest) -> None:
    result = _perform(conformance_job, conformance_bench, request)
    if samples := result.latency_us:
        request.getfixturevalue("benchmark").pedantic(GpuClock.advance, args=(list(samples),), rounds=len(samples))
    _conclude(result)


def test_search(conformance_job: Search, conformance_bench: Bench, request: pytest.FixtureRequest) -> None:
    _conclude(_perform(conformance_job, conformance_bench, request))


def _perform(job: Job | Search, bench: Bench, request: pytest.FixtureRequest) -> Result:
    result = bench.perform(job) if isinstance(job, Job) else bench.search(job)
    request.node.conformance = {"result": result.to_json(), "environment": bench.lab.environment}
    return result


def _conclude(result: Result) -> None:
    if result.outcome == "failed":
        lines = [f"{result.symptom} in {result.check} on {result.target}: {result.reason}", f"replay: {result.replay}"]
        lines += [f"reproduction: {result.reproduction}"] * bool(result.reproduction)
        pytest.fail("\n".join(lines), pytrace=False)
    if result.outcome == "known":
        pytest.xfail(f"known failure {result.rule}")
    if result.outcome != "passed":
        pytest.skip(f"{result.outcome}: {result.reason}")
