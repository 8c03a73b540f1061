"""`--layers` on an engine, and `--work-around`."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from runs import result, run, timed
from small_models import save

from conformance.checks.result import EngineLayer, Layer
from conformance.explain.halving import fewest
from conformance.onnx_tools import barriers
from conformance.results import files
from conformance.results.history import gates
from conformance.runtime.inspector import fused_layers
from conformance.targets import onnx_cpu

SCRIPTED = f"--target={Path(__file__).with_name('scripted_engine.py')}"


def results():
    return {each.check: each for each in files.read(Path("run.jsonl")).results.values()}


def chain(beside=None):
    import paddle

    def body(*given):
        *layers, x = given
        others = beside(x) if beside else []
        for layer in layers:
            x = paddle.nn.functional.relu(layer(x))
        return [x.tanh(), *others]

    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        return save("chain/model", body, (4, 8), [paddle.nn.Linear(8, 8, bias_attr=False) for _ in range(3)])


def test_a_model_that_tensorrt_cannot_build_is_worked_around_and_exported(cli, workers):
    import paddle

    if workers.machine.edition != "tensorrt-rtx" or not workers.machine.tensorrt.startswith(("1.6.", "1.7.")):
        pytest.skip("not-run: the fault is one of TensorRT-RTX 1.6 and 1.7")

    def body(layer, x):
        gathered = paddle.repeat_interleave(x[:3, :1, :3], 3, -1).transpose([2, 0, 1])
        return paddle.atan2(gathered, x[:, :3, :1]), layer(x)

    words = "check", save("odd/model", body, (9, 6, 5), [paddle.nn.Linear(5, 96, bias_attr=False)]), "--dtype=tf32"
    status, output = cli(*words, "--results=run.jsonl")
    assert status == 1 and "it looks like the known fault rtx-graph-unrelated-product" in output
    assert results()["build"].remedy.endswith(" --work-around")

    status, output = cli(*words, "--work-around", "--export=out")
    assert status == 0 and "fails build as it is, through a fault of TensorRT" in output
    deploy, exported = json.loads(Path("out/deploy.json").read_text()), onnx.load("out/model.onnx")
    onnx.checker.check_model(exported, full_check=True)
    assert deploy["engine"] and len(deploy["barriers"]) == 1 and len(exported.graph.output) == 2
    assert cli(*words, "--onnx=out/model.onnx")[0] == 0


@pytest.mark.new_process
def test_a_silent_fault_of_fusion_is_placed_and_gets_one_barrier_also_from_a_bundle(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.environment["LOSES_RELU"] = "1"
    words = SCRIPTED, "--checks=convert,accuracy"
    plain = project.conformance("check", chain(), *words, "--no-blame", "--write-bundle=b.zip")
    assert plain.status == 1 and "`--work-around` may find" in plain.output
    blamed = project.conformance("check", "b.zip", *words, "--layers", "--results=run.jsonl")
    assert results()["accuracy"].culprit == (
        "the engine's layer at fault is matmul:2 + relu:2, "
        "or one before it whose result is not seen, with matmul:1, relu:1"
    )
    assert "matmul:2 + relu:2 (fp32) adds " in blamed.output
    mended = project.conformance("check", "b.zip", *words, "--work-around")
    assert mended.status == 0, mended.output
    [note] = [line for line in mended.output.splitlines() if "fails accuracy as it is" in line]
    assert "," not in note.rpartition(": ")[2]


@pytest.mark.new_process
def test_what_half_precision_does_in_any_engine_is_not_blamed_on_a_layer(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.environment["LOSES_RELU"] = "1"
    model = chain(lambda x: [((x.sin() + 4000) - 4000).abs() * 1e-3 + x])  # the difference is 0 in fp16
    project.conformance("check", model, SCRIPTED, "--dtype=fp16", "--checks=accuracy", "--results=run.jsonl")
    assert results()["accuracy"].culprit == "the engine's layer at fault is matmul:2 + relu:2"


def test_a_wrong_converter_is_not_worked_around(project, monkeypatch):
    monkeypatch.chdir(project.path)
    words = "check", chain(), SCRIPTED, project.spoil("tanh", "result + 1"), "--checks=accuracy", "--no-blame"
    assert "--work-around" not in project.conformance(*words).output
    outcome = project.conformance(*words, "--work-around")
    assert outcome.status == 1 and "TensorRT is not at fault" in outcome.output


@pytest.mark.new_process
def test_each_op_is_in_a_layer_and_compare_names_the_layer_that_became_slower(project, monkeypatch):
    monkeypatch.chdir(project.path)
    words = "check", chain(), SCRIPTED, "--checks=latency", "--layers"
    assert project.conformance(*words, "--results=run.jsonl").status == 0
    found = results()["layers"]
    assert [layer.ops for layer in found.engine_layers] == [
        *([f"matmul:{n}", f"relu:{n}"] for n in (1, 2, 3)),
        ["tanh:1"],
    ]
    assert [layer.error for layer in found.engine_layers] == [None, 0, 0, 0] and found.folded_ops == []
    assert "the layers take 40.0 µs in all, and the engine 40.0 µs" in found.reason
    project.environment["SLOWER"] = "30"
    slower = project.conformance(*words, "--results=new.jsonl")
    assert "matmul:2 + relu:2 (fp32) takes 40.0 µs, or 57% of the time" in slower.output
    compared = project.conformance("compare", "run.jsonl", "new.jsonl")
    assert compared.status == 1 and "[matmul:2 + relu:2 in fp32]: 10.0 → 40.0 µs" in compared.output
    assert "matmul:1" not in compared.output


def test_a_change_is_explained_by_a_lost_fusion_and_by_the_op_that_adds_error():
    def of(day, microseconds, share, added, *layers):
        errors = [Layer("exp:1", "", "fp16", 0.01, 0.001), Layer("sum:1", "", "fp16", 0.02, added)]
        engine = [EngineLayer(f"{day}_{n}", ops, "fp16", time) for n, (ops, time) in enumerate(layers)]
        inside = result(check="layers", layers=errors, engine_layers=engine)
        return run(day, timed(microseconds), result(budget_used=share), inside)

    old = of(1, 20, 0.1, 0.001, (["exp:1", "sum:1"], 10), (["relu:1"], 10))
    new = of(2, 35, 0.5, 0.009, (["exp:1"], 9), ([], 7), (["sum:1"], 9), (["relu:1"], 10.1))
    assert {change.kind: change.detail.split("; ")[1:] for change in gates.changes(old, new)} == {
        "accuracy": ["sum:1 adds 0.1% → 0.9%"],
        "latency": [
            "[exp:1 + sum:1 in fp16] is now [exp:1 in fp16] [sum:1 in fp16]: 10.0 → 18.0 µs",
            "changes of layout: 0.0 → 7.0 µs",
        ],
    }


def test_the_inspectors_names_lead_to_nodes_of_the_outer_graph():
    metadata = "[ONNX Layer: a[0]]\x1e[ONNX Layer: node_of_y]\x1f[ONNX Layer: inner | t (then_branch) | choice (If)]"
    layer = {"Name": "fused", "Metadata": metadata, "Inputs": [{"Datatype": "BFloat16"}, {"Datatype": "Float"}]}
    found = fused_layers(json.dumps({"Layers": [layer, "bare"]}), {"fused": 1.0, "bare": 2.0}, {})
    assert [(*each[:3], each.microseconds) for each in found] == [
        ("fused", ["a[0]", "y", "choice"], "bf16", 1.0),
        ("bare", [], None, 2.0),
    ]


@pytest.mark.parametrize(("dtype", "opset"), [("float32", 9), ("int64", 17), ("bool", 22)])
def test_a_barrier_changes_no_value(dtype, opset):
    kind = {"float32": "float"}.get(dtype, dtype)
    text = f'<ir_version: 8, opset_import: ["": {opset}]> g ({kind}[4] x) => ({kind}[4] y) {{ y = Identity(x) }}'
    model = barriers.added(onnx.parser.parse_model(text), ["y"])
    x = np.array([np.nan, -np.inf, 0, 1e-40] if dtype == "float32" else [0, 2**62 + 1, -3, 0]).astype(dtype)
    assert "CumSum" in [node.op_type for node in model.graph.node]
    np.testing.assert_array_equal(onnx_cpu.opened(model.SerializeToString())[0]({"x": x})[0], x, strict=True)


@pytest.mark.gpu
def test_tensorrts_own_layers_are_timed_from_a_bundle(cli):
    bundle = Path(__file__).parent / "stored/v3/network.zip"
    assert cli("check", bundle, "--dtype=fp16", "--checks=accuracy", "--layers", "--results=run.jsonl")[0] == 0
    layers = results()["layers"].engine_layers
    assert sum(layer.microseconds for layer in layers) > 0
    assert any(
        layer.precision == "fp16" and "conv2d:1" in layer.ops and 0 < (layer.error or 0) < 0.01 for layer in layers
    )


def test_of_two_items_that_each_suffice_the_costly_one_is_dropped():
    assert [fewest(["a", "b", "c"], lambda kept: {"a", "b"} & set(kept), [each]) for each in "ab"] == [["b"], ["a"]]


@pytest.mark.new_process
def test_the_search_for_ops_to_keep_in_fp32_starts_with_the_slowest_layer(project, monkeypatch):
    from paddle.nn.functional import relu

    monkeypatch.chdir(project.path)
    project.environment["SLOWER"] = "500"
    model = save("large/model", lambda x: relu(relu((x * 300).square()) / 90000), (4, 8), [])
    checked = project.conformance("check", model, SCRIPTED, "--dtype=fp16", "--checks=accuracy", "--keep-fp32=auto")
    assert checked.status == 0 and "to do without the slowest: square:1, " in checked.output
