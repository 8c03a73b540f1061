"""How latency samples are taken, with scripted timers and a scripted clock."""

import fcntl
import statistics
import tempfile
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from runs import result, run

from conformance.checks import latency
from conformance.results.history import gates
from conformance.run import remeasuring
from conformance.runtime.machine import Machine
from conformance.stages.workers import Workers


@pytest.fixture
def sample(monkeypatch):
    """Take the samples of five engines, whose microseconds at each second of the clock are given by a function."""

    def take(microseconds_at):
        clock = SimpleNamespace(now=0.0, timings=0)

        def sleep(seconds):
            clock.now += seconds

        def timer():
            microseconds = microseconds_at(clock.now)
            clock.timings += 1
            sleep(190 * microseconds / 1e6)  # 19 replays of 10 runs
            return microseconds

        monkeypatch.setattr(latency, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
        monkeypatch.setattr(latency, "_timers", [timer] * latency.SAMPLES)
        return latency.read_timers(), clock.timings

    return take


def regressions(old, new):
    before, after = (run(day, result("a", "latency", latency_us=samples)) for day, samples in enumerate((old, new), 1))
    return [change.kind for change in gates.changes(before, after) if change.is_regression]


def test_another_context_runs_before_the_first_round(sample, monkeypatch):
    levels = [40.2]
    monkeypatch.setattr("conformance.runtime.cuda.switch_contexts", lambda: levels.append(37.9))
    assert sample(lambda now: levels[-1])[0] == [37.9] * latency.SAMPLES


@pytest.mark.parametrize("level", [2.5, 60.3, 361, 1491])
@pytest.mark.parametrize("start", [0, 0.1, 0.3, 0.6])
def test_a_gpu_that_is_slow_for_half_a_second_raises_no_alarm(sample, level, start):
    quiet, _ = sample(lambda now: level)
    disturbed, _ = sample(lambda now: level * (1.044 if start <= now < start + 0.5 else 1))
    assert statistics.median(disturbed) == level and not regressions(quiet, disturbed)


@pytest.mark.parametrize("level", [25, 60.3, 361, 13704])
def test_a_slowdown_that_lasts_is_still_a_regression(sample, level):
    quiet, _ = sample(lambda now: level)
    slowed, _ = sample(lambda now: level * 1.044)
    assert regressions(quiet, slowed) == ["latency"]


@pytest.mark.parametrize("spared", [0, 0.4, 0.8])
def test_a_slowdown_that_spares_one_round_is_a_regression(sample, spared):
    quiet, _ = sample(lambda now: 25)
    slowed, _ = sample(lambda now: 25 if spared <= now < spared + 0.2 else 27)
    assert regressions(quiet, slowed) == ["latency"]


def test_a_slow_model_is_timed_only_once(sample):
    assert sample(lambda now: 13704) == ([13704] * latency.SAMPLES, latency.SAMPLES)


@pytest.mark.parametrize("uses_gpu", [True, False])
def test_workers_that_used_the_gpu_end_under_its_lock(monkeypatch, tmp_path, uses_gpu):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    could_be_alone = []

    def close():
        with (tmp_path / "paddle-trt-conformance-GPU-0.lock").open("ab") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                could_be_alone.append(True)
            except BlockingIOError:
                could_be_alone.append(False)

    monkeypatch.setattr("conformance.stages.workers.Worker", lambda *arguments: SimpleNamespace(close=close))
    monkeypatch.setattr("conformance.runtime.machine.probe", lambda worker: Machine(devices=["GPU-0"]))
    workers = Workers(SimpleNamespace(close=lambda: None), 10)
    assert workers.machine.devices
    if uses_gpu:
        with workers.gpu():
            pass
    workers.close()
    assert could_be_alone == [not uses_gpu]


@pytest.mark.parametrize(("again", "kept"), [([42, 40], [40]), ([42, 42, 40], []), ([None, 42], [])])
def test_a_slowdown_is_dropped_only_if_a_retry_passes_the_gate(monkeypatch, again, kept):
    def timed(level):
        return result("a", "latency", latency_us=[level] * 5) if level else result("a", "latency", outcome="failed")

    later = map(timed, again)
    session = Mock(retries=2, check_anew=lambda job: next(later))
    monkeypatch.setattr(remeasuring, "Session", lambda *_: session)
    selection = SimpleNamespace(earlier_jobs=[], jobs=[SimpleNamespace(key=timed(40).key)])
    found = remeasuring.unconfirmed(selection, None, run(1, timed(40)), run(2, timed(42)), [])
    assert [each.latency_us[0] for each, _ in found] == kept
    assert session.workers.restart.call_count == 2
