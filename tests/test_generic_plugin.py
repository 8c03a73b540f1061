"""The generic plugin's kernels. They are plain C++ for each element, so their logic can also be run on the host."""

import ctypes
import shutil
import subprocess
from functools import cache

import numpy as np
import onnx
import pytest
from project import ROOT

from conformance.cases.case import Case
from conformance.cases.variants import Variant
from conformance.oracle.compare import compare
from conformance.plugin.kernels import Kernel, compile_cubin
from conformance.runtime.plan import Payload
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.targets.builtin import Builtin

FOLDER = folders.Folder(ROOT / "plugins/generic")
ONE_THREAD = """
#pragma once
#include <math.h>
#define __global__
#define __device__
typedef _Float16 __half;
static const struct { int x; } blockIdx{0}, threadIdx{0}, blockDim{1}, gridDim{1};
"""


@pytest.mark.parametrize(
    ("architecture", "dtype"),
    [("sm_75", "float16"), ("sm_80", "bfloat16"), ("sm_90", "float16"), ("sm_120", "float32")],
)
def test_the_kernels_compile(architecture, dtype):
    plugin = FOLDER.load("plugin")
    assert compile_cubin(plugin.SOURCE, architecture, (("T", plugin.C_TYPES[dtype]),)).startswith(b"\x7fELF")


@pytest.fixture
def on_the_host(tmp_path, monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("not-run: there is no g++")
    for header in ("cuda_fp16.h", "cuda_bf16.h"):
        (tmp_path / header).write_text(ONE_THREAD if "fp16" in header else "")

    @cache
    def library(source, kind):
        built = tmp_path / f"{kind}.so"
        subprocess.run(
            ["g++", "-xc++", "-shared", "-fPIC", f"-DT={kind}", f"-I{tmp_path}", source, "-o", built], check=True
        )
        return ctypes.CDLL(built)

    def launch(kernel, grid, threads, stream, *arguments):
        getattr(library(kernel.source, dict(kernel.defines)["T"]), kernel.name)(*arguments)

    monkeypatch.setattr(Kernel, "launch", launch)


@pytest.mark.parametrize("op", ["pad3d", "gather_nd", "unfold", "grid_sample", "yolo_box"])
def test_the_kernels_logic_gives_paddles_answer(on_the_host, workers, records, op):
    from conformance.plugin.base import DeviceTensor
    from conformance.runtime import host

    host.register(FOLDER)
    configs = [c for c in records.subjects(op).values() if c.in_tier("pr") and not c.invalid and "bf16" not in c.id]
    # The other variants put further ops around the plugin, or run it several times.
    configs = [c for c in configs if type(c.variant) in (type(None), Variant) and not (c.variant and c.variant.call)]
    assert len(configs) > 15
    for config in configs:
        case_run = CaseRun(workers, Builtin(folders.discover()), Case(config, "plugin"))
        [node] = filter(host.is_plugin, onnx.load_from_string(case_run.converted).graph.node)
        plugin, runs = host.from_payload(host.to_payload(host.from_node(node))), []
        for feeds in case_run.feeds:  # the records scale x by 2 before the op, and its results by -0.5
            inputs = [feeds["x"] * 2, *(array for name, array in feeds.items() if name != "x")]
            shapes = host.output_shapes(plugin, [each.shape for each in inputs])
            outputs = [np.full(shape, np.nan, inputs[0].dtype) for shape in shapes]
            plugin.launch(
                *([DeviceTensor(a.ctypes.data, a.shape, a.dtype.name) for a in s] for s in (inputs, outputs)), 0, 0
            )
            runs.append([each * -0.5 for each in outputs])
        assert compare(runs, case_run.reference.sequence, case_run.arithmetic).finding is None, config.id


def test_a_kept_payload_loads():
    from conformance.runtime import host

    host.register(FOLDER)
    kept = (ROOT / "fixtures/payloads/generic-v1.bin").read_bytes()
    plugin = host.from_payload(Payload("PaddleGeneric", "1", "", [("payload", "INT8", kept)]))
    assert host.output_shapes(plugin, [(1, 2, 3, 4, 5)]) == [(1, 2, 5, 5, 8)]


def test_the_documented_example_needs_no_plugin_code(project):
    outcome = project.pytest("--plugins=docs/examples/softshrink", "-m", "softshrink and fp16 and dynamic")
    passed = {each.check for each in outcome.run.results.values() if each.outcome == "passed"}
    assert outcome.status == 0 and {"build", "contract"} <= passed


@pytest.mark.gpu
def test_fp16_cases_run_their_kernel_in_fp16(project):
    results = project.pytest("-m", "generic_plugin and fp16 and accuracy").run.results.values()
    assert {(each.outcome, each.kernel_dtype) for each in results} == {("passed", "float16")}
