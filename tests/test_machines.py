"""Machines that CI lacks: older GPUs and drivers, and full TensorRT. Our own code is told of them, not TensorRT."""

import contextlib
import dataclasses
import json
from types import SimpleNamespace

import onnx
import pytest
from packaging.version import Version
from runs import result, run, save, timed

from conformance.cases.case import Case
from conformance.checks.registry import perform
from conformance.errors import NotRun
from conformance.results.verdict import decide
from conformance.runtime import driver, edition, inspector, install, machine, tactics
from conformance.runtime.bindings import trt
from conformance.runtime.machine import Machine
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.targets.base import Built
from conformance.targets.builtin import Builtin

T4 = Machine("tensorrt", "10.3", True, "Tesla T4", "535", ["GPU-0"], capability=(7, 5), driver_cuda=(12, 2))


@pytest.mark.parametrize(
    ("capability", "driver_cuda", "line"),
    [
        ((8, 9), (13, 0), "pip install -e '.[dev]'"),
        ((8, 6), (12, 2), "CONFORMANCE_CUDA=12 pip install -e '.[dev]'"),
        ((7, 5), (12, 2), "CONFORMANCE_CUDA=12 pip install -e '.[dev,tensorrt]'"),
        ((9, 0), (13, 1), "pip install -e '.[dev,tensorrt]'"),
        ((8, 0), (12, 4), "CONFORMANCE_CUDA=12 pip install -e '.[dev,tensorrt]'"),
        ((7, 0), (13, 0), "CONFORMANCE_CUDA=12 pip install -e '.[dev,tensorrt]' 'tensorrt-cu12<10.5'"),
    ],
)
def test_the_install_line_fits_the_gpu_and_the_driver(capability, driver_cuda, line):
    assert install.command(capability, driver_cuda) == line


@pytest.mark.parametrize(
    ("capability", "driver_cuda", "words"),
    [
        ((7, 5), (12, 2), ["the CUDA 13 packages need driver 580", "CONFORMANCE_CUDA=12 pip install"]),
        ((7, 0), (13, 0), ["CUDA 13 does not support compute capability 7.0", "tensorrt-cu12<10.5"]),
        ((6, 1), (12, 2), ["no TensorRT that this suite works with supports compute capability 6.1"]),
        ((8, 6), (11, 8), ["install driver 525"]),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_one_reason_and_no_attempt(monkeypatch, capability, driver_cuda, words):
    monkeypatch.setattr("cuda.bindings.__version__", "13.0.0")
    monkeypatch.setattr(driver, "gpus", lambda: [driver.Gpu("Old GPU", capability, "GPU-0")])
    monkeypatch.setattr(driver, "cuda_version", lambda: driver_cuda)
    calls = []
    found = machine.probe(SimpleNamespace(call=lambda step: calls.append(step) or step()))
    assert all(each in found.no_gpu for each in words) and calls == [machine._inventory]
    assert ("pip install" in found.no_gpu) == (len(words) == 2)


@pytest.mark.gpu
def test_the_driver_is_read_as_the_bindings_read_it(workers):
    from conformance.runtime import cuda

    major, minor = workers.machine.driver_cuda
    assert workers.builder("0").call(cuda.call, "cuDriverGetVersion") == 1000 * major + 10 * minor
    assert workers.machine.capability[0] == workers.builder("0").call(cuda.attribute, "COMPUTE_CAPABILITY_MAJOR", 0)


def on(described, workers, locks=None):
    """Real workers, under another description of the machine."""

    def gpu(alone=False):
        (locks if locks is not None else []).append(alone)
        return contextlib.nullcontext()

    return SimpleNamespace(
        machine=described, gpu=gpu, builder=workers.builder, loader=workers.loader, store=workers.store
    )


@pytest.mark.parametrize("dtype", ["bf16", "tf32"])
def test_a_dtype_that_the_gpu_lacks_is_not_run_and_not_required(workers, records, dtype):
    case_run = CaseRun(
        on(T4, workers), Builtin(folders.discover()), Case(records.subject(f"dcnv2-{dtype}-batch2"), "lowered")
    )
    results = [perform(case_run, check) for check in ("convert", "build", "accuracy", "serialization")]
    assert [each.outcome for each in results] == ["passed", "not-run", "not-run", "not-run"]
    assert results[2].reason == f"{dtype} needs compute capability 8.0, and the Tesla T4 has 7.5"
    required = dataclasses.replace(run(1, *results, result("op-fp32-a")), require_gpu=True)
    assert decide(required).name == "partial"
    required.results["another"] = result(outcome="not-run")
    assert decide(required).name == "failed"


@pytest.mark.no_gpu
def test_rtx_is_asked_to_build_for_turing_and_what_it_lacks_there_is_not_run(monkeypatch, workers, records):
    def build(case):
        source = CaseRun(workers, Builtin(), Case(records.subject(case))).source
        return Builtin().build(Builtin().convert(source), source).engines

    default = build("conv2d-fp16-sum4608")
    monkeypatch.setattr(driver, "gpus", lambda: [driver.Gpu("Tesla T4", (7, 5), "GPU-0")])
    assert build("conv2d-fp16-sum4608") != default
    if Version(trt.__version__) >= Version("1.7"):  # RTX 1.4 builds this plan
        with pytest.raises(NotRun, match=r"Turing GPU \(FP32 GEMM is not supported\)"):
            build("fc-fp32-shared_weight")


def build_with_tuning(target, converted, source, inspect):
    """In a worker, make the calls that full TensorRT gets. RTX has them all, though its timing cache stays empty."""
    from conformance.runtime import runner

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(edition.Edition, "times_tactics", True)
        if not inspect:
            patch.setattr(runner, "inspected", lambda plan: [])
        return target.build(converted, source)


def test_a_build_has_the_gpu_alone_until_its_timings_are_cached(workers, records, tmp_path):
    locks = []
    target = Builtin(timing_cache=tmp_path, max_workspace=64)
    case_run = CaseRun(on(T4, workers, locks), target, Case(records.subject("fc-fp32-shared_weight")))

    def build():
        with case_run.building():
            case_run.builder.call(build_with_tuning, target, case_run.converted, case_run.source, False)

    build()
    [path] = tmp_path.iterdir()
    build()
    path.write_bytes(path.read_bytes()[:-30])
    build()
    build()
    assert locks == [True, False, True, False]
    assert not target.has_timings(case_run.converted + b"edited", case_run.source)
    assert tactics.TimingCache.open(tmp_path).timings == b"" and target._timings(case_run.source).timings


@pytest.mark.gpu
def test_the_inspector_names_the_tactics(workers, records, tmp_path):
    target = Builtin(timing_cache=tmp_path)
    case_run = CaseRun(workers, target, Case(records.subject("fc-fp32-shared_weight")))
    assert case_run.builder.call(build_with_tuning, target, case_run.converted, case_run.source, True).tactics


def test_tactics_are_read_from_either_field_and_from_no_bare_name():
    layers = [{"TacticName": "gemm_128", "TacticValue": "0x1"}, {"TacticValue": "0x2"}, {"Name": "reshape"}, "a name"]
    assert inspector.from_inspector(json.dumps({"Layers": layers})) == ["gemm_128", "0x2"]
    assert inspector.from_inspector('{"Layers": [{"TacticName": "fused", "Metadata": "[a]\x1f[b]"}]}') == ["fused"]
    generated = {"Name": "__myl_FcAddRelu_myl0_0", "LayerType": "runtime_fusion", "TacticName": ""}  # as RTX 1.6 has it
    assert inspector.from_inspector(json.dumps({"Layers": [generated]})) == ["__myl_FcAddRelu_myl0_0"]


def test_each_build_of_a_latency_check_has_a_time_limit_of_its_own(workers, records):
    calls = []

    def call(function, *arguments):
        calls.append(function.__name__)
        return {"convert": b"graph", "read_timers": [1.0] * 5}.get(
            function.__name__, Built(b"", 0, [], tactics=["gemm"])
        )

    scripted = on(Machine(), workers)
    scripted.builder = scripted.loader = lambda precision: SimpleNamespace(call=call)
    latency = perform(CaseRun(scripted, Builtin(), Case(records.subject("fc-fp32-shared_weight"))), "latency")
    assert calls.count("build") == 5 and (latency.outcome, latency.tactics) == ("passed", ["gemm"])


def test_a_gate_names_a_change_of_tactic_as_the_cause(cli, tmp_path):
    def night(day, level, tactic):
        timed_case = dataclasses.replace(timed(level), tactics=["transpose", tactic])
        return save(tmp_path, run(day, timed_case, timed(level, "op-b")))

    status, output = cli("compare", night(1, 100, "gemm_128"), night(2, 120, "gemm_64"))
    assert status == 1 and "tactic gemm_128 → gemm_64" in output
    assert "latency (1) since day2, with a change of tactic" in output
    assert "latency (1) since day2, with no change of version" in output


@pytest.mark.parametrize(("case", "route"), [("dcnv2-fp32-batch2", "lowered"), ("conv2d-fp16-sum4608", None)])
def test_a_convolution_names_its_kernel_shape_as_the_parser_of_10_3_needs(workers, records, case, route):
    graph = onnx.load_from_string(CaseRun(workers, Builtin(), Case(records.subject(case), route)).converted).graph
    [convolution] = [node for node in graph.node if node.op_type == "Conv"]
    assert "kernel_shape" in [attribute.name for attribute in convolution.attribute]
