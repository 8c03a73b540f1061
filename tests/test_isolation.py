import os
import sys
import threading
import time
from types import SimpleNamespace

import pytest

from conformance.errors import Finding
from conformance.runtime import cuda, machine
from conformance.runtime.edition import Edition
from conformance.stages.workers import Workers
from conformance.system.workers import Worker

CASES = ["--case=dcnv2-fp16-groups2-plugin", "--case=dcnv2-fp16-stride2-plugin", "--case=dcnv2-fp16-batch2-plugin"]


def assert_only_stride2_failed(outcome, symptom):
    results = outcome.run.results.values()
    assert (outcome.status, outcome.run.gaps) == (1, [])
    assert {(each.case, each.symptom) for each in results if each.outcome == "failed"} == {
        ("dcnv2-fp16-stride2-plugin", symptom)
    }
    assert [each.case for each in results if each.outcome == "passed"][-1] == "dcnv2-fp16-batch2-plugin"


@pytest.mark.parametrize(
    ("statement", "symptom"), [("os.abort()", "abort"), ("time.sleep(600)", "hang"), ("sys.exit(3)", "error")]
)
def test_a_converter_that_dies_costs_one_case(project, statement, symptom):
    wrong = project.spoil(
        "deformable_conv", before=f"import os, sys, time; node['strides'] != [2, 2] or {statement}", route="plugin"
    )
    assert_only_stride2_failed(project.pytest(*CASES, wrong, "-m", "convert", "--time-limit=8"), symptom)


@pytest.mark.gpu
def test_a_kernel_that_poisons_its_context_costs_one_case(project):
    project.mutate("plugins/dcnv2/common.cuh", "  Sample s;\n", "  if (p.sh == 2) __trap();\n  Sample s;\n")
    outcome = project.pytest(*CASES, "-m", "accuracy")
    assert_only_stride2_failed(outcome, "cuda-error")


def last_words():
    print("the real cause", file=sys.stderr, flush=True)
    os.abort()


def report(symptom):
    raise Finding(symptom, "reported")


@pytest.fixture
def worker():
    made = Worker(30)
    yield made
    made.close()


def wait_for_ever():
    threading.Event().wait()


def test_a_hang_says_where_the_worker_was(worker):
    worker.call(str)  # it starts before the limit is lowered
    worker.time_limit = 5
    with pytest.raises(Finding, match=r"(?s)no answer in 5 s.*in wait_for_ever"):
        worker.call(wait_for_ever)
    assert worker.call(str, 1) == "1"


def test_a_death_comes_with_the_workers_last_words(worker):
    with pytest.raises(Finding, match=r"(?s)Aborted.*the real cause"):
        worker.call(last_words)
    assert worker.call(divmod, 7, 2) == (3, 1)


@pytest.mark.parametrize(("symptom", "replaced"), [("mismatch", False), ("cuda-error", True)])
def test_only_a_poisoned_worker_is_replaced(worker, symptom, replaced):
    before = worker.call(os.getpid)
    with pytest.raises(Finding):
        worker.call(report, symptom)
    assert (worker.call(os.getpid) != before) == replaced


def test_a_full_gpu_has_a_symptom_of_its_own(monkeypatch):
    monkeypatch.setattr(cuda.driver, "cuMemAlloc", lambda size: (cuda.driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None))
    with pytest.raises(Finding, match="fewer workers") as caught:
        cuda.call("cuMemAlloc", 1)
    assert caught.value.symptom == "out-of-memory"


@pytest.mark.parametrize(
    ("used_gpu", "status", "free", "said"),
    [
        (True, "CUDA_SUCCESS", 300, ["The GPU has 300 of 8,192 MiB free; if it is shared, try fewer workers (-n)"]),
        (True, "CUDA_SUCCESS", 8000, []),
        (True, "CUDA_ERROR_ILLEGAL_ADDRESS", 0, []),
        (False, "CUDA_SUCCESS", 300, []),
    ],
)
def test_an_error_of_tensorrt_says_when_the_gpu_is_crowded(monkeypatch, used_gpu, status, free, said):
    from conformance.runtime.bindings import LOG

    monkeypatch.setattr(cuda, "_THREAD", SimpleNamespace(stream=1) if used_gpu else SimpleNamespace())
    answer = getattr(cuda.driver.CUresult, status), free << 20, 8 << 30
    monkeypatch.setattr(cuda.driver, "cuMemGetInfo", lambda: answer)
    monkeypatch.setattr(cuda, "fault", lambda: None)
    monkeypatch.setattr(LOG, "errors", ["Myelin"])
    with pytest.raises(Finding) as caught:
        LOG.require(False, "run the engine")
    assert caught.value.symptom == "error"
    assert caught.value.message.splitlines() == ["TensorRT could not run the engine: Myelin", *said]


def test_an_error_of_tensorrt_after_a_cuda_fault_has_the_symptom_that_replaces_the_worker(monkeypatch):
    from conformance.runtime.bindings import LOG

    monkeypatch.setattr(cuda, "_THREAD", SimpleNamespace(stream=1))
    monkeypatch.setattr(cuda, "crowding", lambda: None)
    monkeypatch.setattr(cuda.driver, "cuCtxSynchronize", lambda: (cuda.driver.CUresult.CUDA_ERROR_ILLEGAL_ADDRESS,))
    with pytest.raises(Finding, match="CUDA_ERROR_ILLEGAL_ADDRESS") as caught:
        LOG.require(False, "run the engine")
    assert caught.value.symptom == "cuda-error"


def test_a_hung_worker_is_gone_afterwards(worker):
    pid = worker.call(os.getpid)
    worker.time_limit = 0.2
    with pytest.raises(Finding, match="no answer"):
        worker.call(time.sleep, 600)
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def test_a_refused_gpu_gives_an_edition_that_would_work():
    class Refusing:
        def call(self, step):
            if step is machine._inventory:
                advice = Edition("tensorrt-rtx", "1.7.1.116", None).advice((9, 0))
                return machine.Machine("tensorrt-rtx", "1.7.1.116", gpu="NVIDIA H100"), advice
            raise Finding("error", "unsupported compute capability")

    reason = machine.probe(Refusing()).no_gpu
    assert "refuses this GPU (NVIDIA H100)" in reason
    assert "tensorrt-rtx==1.6.1.120" in reason


def test_xdist_processes_are_dealt_over_the_gpus(monkeypatch):
    monkeypatch.setattr(machine, "probe", lambda worker: machine.Machine(devices=["GPU-a", "GPU-b"]))
    seen = []
    for slot in range(3):
        workers = Workers(None, 60, slot)
        seen.append(workers.builder("0").call(os.getenv, "CUDA_VISIBLE_DEVICES"))
        workers.builder("0").close()
    assert seen == ["GPU-a", "GPU-b", "GPU-a"]
