"""ONNX files as people have them: cut, edited and cast. Also exports, and tools for a converter's author."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper
from project import ROOT
from small_models import WEIGHT, linear, save, save_onnx, write

from conformance.results import files
from conformance.runtime import formats
from conformance.runtime.plan import Plan, profile_for

PRODUCT, BENT = ("MatMul", "x w", "h", {"name": "product"}), ("Tanh", "h", "bent", {"name": "bend"})


@pytest.fixture
def check(cli):
    """Check `mine.onnx`. Return the status, the output and the result of `convert`."""

    def run(model, *options, checks="convert"):
        status, output = cli("check", model, "--onnx=mine.onnx", f"--checks={checks}", "--results=out.jsonl", *options)
        results = files.read(Path("out.jsonl")).results.values() if status < 2 else ()
        return status, output, next((each for each in results if each.check == "convert"), None)

    return run


def network(last=lambda x: x.sin(), shape=(None, 8)):
    import paddle

    return save("net/model", lambda x: last(paddle.tanh(x @ paddle.to_tensor(WEIGHT))), shape)


def file_of(*nodes, weight=WEIGHT, constants=(), **ends):
    return save_onnx("mine.onnx", nodes, {"w": weight, **dict(constants)}, **ends)


def test_nodes_may_be_out_of_order_and_share_a_name(check):
    file_of(("Sin", "bent", "y", {"name": "bend"}), BENT, PRODUCT)
    assert check(network(), checks="convert,build")[0] == 0


def test_a_file_that_ends_early_is_compared_there_and_the_rest_is_named(check):
    file_of(PRODUCT, ("Tanh", "h", "y"))
    status, output, _ = check(network())
    assert status == 0 and "Partial" in output and "the file lacks 1 of the model's 3 ops: sin" in output
    file_of(PRODUCT, ("Tanh", "h", "y"), weight=WEIGHT * np.float32(1.05))
    assert check(network())[2].reason.startswith("the first node at fault is product (MatMul), which comes from matmul")


def test_of_a_plugin_at_the_end_only_the_inputs_are_compared_and_nothing_is_exported(check):
    file_of(PRODUCT, BENT, ("EfficientNMS_TRT", "bent", "y"), y=("int32", ["n", 1]))
    status, output, _ = check(network(), checks="convert,build")
    assert status == 0 and "EfficientNMS_TRT stands for sin, and only its inputs were compared" in output
    status, output, _ = check(network(), "--export=out")
    assert status == 2 and "--export writes only what was checked" in output


def test_a_plugin_in_the_middle_needs_no_namespace(check):
    file_of(PRODUCT, ("SomePlugin_TRT", "h", "bent"), ("Sin", "bent", "y"))
    assert "the plugin SomePlugin_TRT has no lowered form" in check(network())[2].reason


def test_the_node_at_fault_is_named_among_nodes_that_paddle_lacks(check):
    halves = [("Mul", "h half", "small", {"name": "halve"}), ("Add", "small small", "whole", {"name": "double"})]
    wrong = [("Softsign", "whole", "bent", {"name": "bend"}), ("Sin", "bent", "y")]
    file_of(PRODUCT, *halves, *wrong, constants={"half": np.float32(0.5)})
    first, second, *_ = check(network())[2].reason.splitlines()
    assert first.startswith("the first node at fault is bend (Softsign), which comes from tanh number 1")
    assert second == "the export is to blame: the file is wrong in ONNX Runtime too"


def test_a_file_in_fp32_is_cast_and_an_overflow_is_blamed_on_the_cast_and_mended(check):
    model = save("net/model", lambda x: x * 300 / ((x * 300) * (x * 300)).mean(1, keepdim=True).sqrt())
    nodes = [("Mul", "x gain", "h"), ("Mul", "h h", "squares"), ("ReduceMean", "squares", "mean", {"axes": [1]})]
    file_of(*nodes, ("Sqrt", "mean", "norm"), ("Div", "h norm", "y"), constants={"gain": np.float32(300)})
    assert check(model)[0] == 0
    reason = check(model, "--dtype=fp16")[2].reason
    assert reason.startswith("the node squares (Mul) overflows fp16") and "the cast to fp16 is to blame" in reason
    status, output, result = check(model, "--dtype=fp16", "--keep-fp32=auto", "--export=out")
    assert status == 0 and result.kept_fp32 == ["squares", "mean", "norm"]
    deploy = json.loads(Path("out/deploy.json").read_text())
    assert deploy["kept_fp32"] == result.kept_fp32 and deploy["inputs"][0]["dtype"] == "float32"
    assert [each.name for each in onnx.load("out/model.onnx").graph.output] == ["y"]
    status, output, _ = check(model, "--dtype=fp16", "--keep-fp32=sqares")
    assert status == 2 and "did you mean squares" in output


@pytest.mark.parametrize("last", [lambda x: x.flatten(1), lambda x: x.reshape([1, 8])])
def test_a_batch_that_only_the_file_has_opened_is_tried(check, last):
    """Paddle can run the first model at a batch of 2, and not the second."""
    model = network(last, (1, 8))
    for batch, status in ((-1, 0), (1, 1)):
        file_of(
            PRODUCT, BENT, ("Reshape", "bent shape", "y", {"name": "flat"}), constants={"shape": np.array([batch, 8])}
        )
        found, _, result = check(model)
        assert found == status
    assert result.reason.startswith("the node flat (Reshape) cannot run at x=2x8")


def test_an_extent_that_the_file_fixes_for_one_input_holds_for_the_other(check):
    import paddle

    specs = [paddle.static.InputSpec([None, 8], "float32", name) for name in ("x", "z")]

    def joined(x, z):
        return paddle.concat([x, z], 1)

    paddle.jit.save(paddle.jit.to_static(joined, specs, full_graph=True), "net/model")
    model = onnx.load(file_of(("Concat", "x z", "y", {"axis": 1}), y=("float32", ["n", 16])))
    model.graph.input.append(helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, [1, 8]))
    onnx.save(model, "mine.onnx")
    status, output, _ = check("net")
    assert status == 0 and "checking at x=1x8, z=1x8\n" in output


def test_an_export_with_fp32_ends_says_how_to_run_and_rebuild_it(cli):
    write("linear/inference.yml", "PreProcess:\n  transform_ops:\n    - NormalizeImage: {scale: 0.5}\n")
    assert cli("check", linear(), "--dtype=fp16", "--io-dtype=fp32", "--export=out")[0] == 0
    deploy, graph = json.loads(Path("out/deploy.json").read_text()), onnx.load("out/model.onnx").graph
    assert deploy["inputs"] == [{"name": "x", "dtype": "float32", "min": [1, 8], "opt": [1, 8], "max": [2, 8]}]
    assert [each["dtype"] for each in deploy["outputs"]] == ["float32"] and deploy["precision"] == "fp16"
    assert graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    assert deploy["preprocessing"]["steps"] == [{"step": "NormalizeImage", "settings": {"scale": 0.5}}]
    assert "--maxShapes=x:2x8" in shlex.split(deploy["build"])


@pytest.mark.gpu
def test_the_example_runs_an_export_with_nothing_of_ours(project):
    bundle = Path(__file__).parent / "stored/v3/network.zip"
    assert project.conformance("check", bundle, "--dtype=fp16", "--io-dtype=fp32", "--export=out").status == 0
    [port] = json.loads((project.path / "out/deploy.json").read_text())["inputs"]
    np.savez(project.path / "in.npz", **{port["name"]: np.ones(port["opt"])})
    assert project.python(ROOT / "docs/run_engine.py", "out", "in.npz", "out.npz").status == 0
    assert all(np.isfinite(array).all() and array.any() for array in np.load(project.path / "out.npz").values())


def test_a_plan_remembers_its_fp32_ends():
    assert Plan.unpack(Plan([], ["y"], half="float16").pack()).half == "float16"


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("HWC8", lambda n, c, h, w: (n, h, w, c)),
        ("HWC", lambda n, c, h, w: (n, h, w, c)),
        ("CHW4", lambda n, c, h, w: (n, c // 4, h, w, c % 4)),
        ("CHW32", lambda n, c, h, w: (n, c // 32, h, w, c % 32)),
    ],
)
def test_a_format_puts_each_element_where_the_headers_say(name, place):
    array = np.arange(1, 2 * 5 * 3 * 2 + 1).reshape(2, 5, 3, 2)
    stored = formats.stored(array, name)
    assert stored.shape == formats.stored_shape(array.shape, name) and stored.sum() == array.sum()
    assert stored.shape[-1] == {"HWC8": 8, "HWC": 5, "CHW4": 4, "CHW32": 32}[name]
    assert all(stored[place(*at)] == array[at] for at in np.ndindex(array.shape))
    assert np.array_equal(formats.linear(stored, array.shape, name), array)


def test_each_profile_gets_its_own_shapes_even_inside_another():
    profiles = [{"x": [(1, 8), (4, 8), (16, 8)]}, {"x": [(2, 8), (3, 8), (6, 8)]}, {"x": [(20, 8), (24, 8), (32, 8)]}]
    assert [profile_for({"x": (batch, 8)}, profiles) for batch in (1, 4, 2, 3, 6, 10, 21)] == [0, 0, 1, 1, 1, 0, 2]


_TARGET = """
from conformance.errors import Unsupported
from conformance.targets.builtin import Builtin

class Mine(Builtin):
    name = "mine"

    def convert(self, source):
        if source.precision.name == "bf16":
            raise Unsupported("no bf16")
        converted = super().convert(source)
        return converted.replace(b"Tanh", b"Atan") if source.precision.name == "fp16" else converted
"""


def test_a_target_from_a_file_gets_a_support_table_and_rules_that_excuse_just_its_failures(project, records):
    project.write("my_target.py", _TARGET)
    tensors = {name: each for name, each in records.subjects("tanh").items() if "shape_" not in name}
    cases = {each.precision.name: name for name, each in tensors.items() if name.endswith("-usual")}
    selection = "--target=my_target.py", "-m", "convert", *(f"--case={name}" for name in cases.values())
    outcome = project.pytest(*selection)
    assert outcome.status == 1 and "my_target.py" in outcome.of("convert", "tanh-fp16").replay
    table = project.conformance("ops", "--results=results.jsonl", "--format=csv").output
    heading, row = csv.reader(table.splitlines())
    assert dict(zip(heading, row, strict=True)) == {
        **{"target": "mine", "op": "tanh"},
        **{"fp32": "right on a CPU", "fp16": "wrong", "bf16": "refused"},
    }
    project.write("rules.yaml", project.conformance("known-failures", "results.jsonl").output)
    assert project.pytest(*selection, "--known-failures=rules.yaml").of("convert", "tanh-fp16").outcome == "known"
    project.edit("my_target.py", "Atan", "Cosh")
    assert project.pytest(*selection, "--known-failures=rules.yaml").of("convert", "tanh-fp16").outcome == "failed"


def test_paddle2onnx_takes_an_opset(cli):
    pytest.importorskip("paddle2onnx", reason="not-run: Paddle2ONNX is not installed")
    assert cli("check", linear(), "--target=paddle2onnx", "--opset=13", "--export=out")[0] == 0
    assert onnx.load("out/model.onnx").opset_import[0].version == 13
    assert cli("check", linear(), "--opset=13")[0] == 2
