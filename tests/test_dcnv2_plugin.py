import dataclasses
import json
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.cases.case import Case
from conformance.errors import Finding, Unsupported
from conformance.oracle.compare import compare
from conformance.plugin import payload
from conformance.plugin.kernels import Device, compile_cubin
from conformance.runtime.plan import Payload
from conformance.stages.case_run import CaseRun
from conformance.system import folders, paths
from conformance.targets.builtin import Builtin
from plugins.dcnv2 import launch, tiling
from plugins.dcnv2.problem import Problem, Settings, workspace_bytes

DEVICES = [
    Device((7, 5), 40, 65536),
    Device((8, 0), 108, 166912),
    Device((8, 6), 84, 101376),
    Device((8, 9), 128, 101376),
    Device((9, 0), 132, 232448),
    Device((12, 0), 170, 101376),
]
PAYLOADS = sorted((paths.FIXTURES / "payloads").glob("dcnv2-v*.bin"))


def problem(dtype="float16", n=1, c=512, size=20, tf32=False, nhwc=True):
    return Problem(
        Settings((1, 1), (1, 1), (1, 1), 1, 1, True, True, nhwc, tf32), dtype, (n, c, size, size), (c, 3, 3, c)
    )


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.architecture)
def test_every_kernel_compiles(device):
    for dtype, tf32 in (("float16", False), ("bfloat16", False), ("float32", True), ("float32", False)):
        kernels = {launch.kernel(file, "", dtype) for file in ("general.cu", "transpose_reduce.cu")}
        for each in (problem(dtype, tf32=tf32), problem(dtype, 8, 128, 80, tf32)):
            if chosen := tiling.choose(each, device):  # before Ampere there is only the general kernel
                kernels.add(launch.fused(each, chosen))
            assert bool(chosen) == (device.capability >= (8, 0))
        assert all(kernel.compile(device.architecture).startswith(b"\x7fELF") for kernel in kernels)


def test_the_example_compiles_and_a_mistake_is_reported(tmp_path, pytestconfig):
    assert b"lerp_float16" in compile_cubin(pytestconfig.rootpath / "docs/examples/lerp/lerp.cu", "sm_86")
    (tmp_path / "bad.cu").write_text("__global__ void f() { nothing(); }")
    with pytest.raises(Finding, match=r"(?s)bad\.cu does not compile.*nothing"):
        compile_cubin(tmp_path / "bad.cu", "sm_86")


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(DEVICES[1:]),
    st.sampled_from(["float16", "float32"]),
    st.sampled_from([8, 24, 64, 512]),
    st.booleans(),
    *(st.lists(st.integers(1, most), min_size=3, max_size=3).map(sorted) for most in (9, 130)),
)
def test_the_workspace_holds_every_shape_of_a_dynamic_engine(device, dtype, channels, nhwc, batches, sizes):
    smallest, between, largest = (
        problem(dtype, n, channels, size, nhwc=nhwc) for n, size in zip(batches, sizes, strict=True)
    )
    chosen = tiling.choose(between, device)
    partial = chosen.shares * between.pixels * channels * 4 if chosen.shares > 1 else 0
    assert between.transposed_bytes + partial <= workspace_bytes(smallest, largest)
    assert chosen.shared_bytes(between) <= device.shared_bytes


def load_payload(data):
    from conformance.runtime import host

    host.register(folders.discover()[0])
    plugin = host.from_payload(Payload("DCNv2", "1", "", [("payload", "INT8", data)]))
    return json.loads(json.dumps(dataclasses.asdict(plugin.settings))), plugin.settings_version


def test_the_payload_of_every_version_still_loads(workers):
    for version, path in enumerate(PAYLOADS, 1):
        assert payload.unseal(path.read_bytes(), version)[0] == version
        found, newest = workers.loader("0").call(load_payload, path.read_bytes())
        assert found == json.loads(path.with_suffix(".json").read_text())
        assert newest == len(PAYLOADS), "keep a payload of the new version in fixtures/payloads"
    with pytest.raises(Finding, match="version 99"):
        workers.loader("0").call(load_payload, payload.seal(99, {}))


def test_every_cut_and_every_flipped_bit_is_refused():
    data = PAYLOADS[-1].read_bytes()
    flips = (data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :] for at in range(len(data)) for bit in range(8))
    for damaged in [*(data[:end] for end in range(len(data))), data + b"\0", *flips]:
        with pytest.raises(payload.BadPayload):
            payload.unseal(damaged, 1)


@pytest.mark.parametrize("route", ["plugin", "lowered"])
def test_a_weight_that_fp16_cannot_hold_is_reported(workers, records, route):
    case_run = CaseRun(workers, Builtin(folders.discover()), Case(records.subject("dcnv2-fp16-batch2"), route))
    weights = {**case_run.source.weights, "weight": np.full((8, 8, 3, 3), 1e5, np.float32)}
    with pytest.raises(Unsupported, match="'weight' holds 100000, which is outside the range of float16"):
        case_run.builder.call(case_run.target.convert, dataclasses.replace(case_run.source, weights=weights))


def run_with_portable_kernels(target, saved, runs):
    """As on a GPU that has neither wgmma, nor the copy engine, nor clusters."""
    chooser = sys.modules[target.folders[0].load("plugin").launch.__module__]
    real = chooser.choose
    chooser.choose = lambda each, device: real(each, DEVICES[1])
    try:
        loaded = target.load(saved)
        return [loaded.run(feeds) for feeds in runs]
    finally:
        chooser.choose = real


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "tf32", "fp16", "bf16"])
def test_the_tilings_of_other_gpus_are_right_on_this_one(workers, records, dtype):
    for name in ("ragged_tiles", "ragged_tiles_nhwc", "wide_groups", "sum4608"):
        case_run = CaseRun(
            workers, Builtin(folders.discover(), hosted=True), Case(records.subject(f"dcnv2-{dtype}-{name}"), "plugin")
        )
        runs = case_run.builder.call(run_with_portable_kernels, case_run.target, case_run.built.saved, case_run.feeds)
        assert compare(runs, case_run.reference.sequence, case_run.arithmetic).finding is None
