"""What a verdict on a user's model shows, and what `--export` hands over."""

import dataclasses
import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import small_models
from onnx import TensorProto
from small_models import WEIGHT, linear, save, save_onnx

from conformance.errors import BadInput, Finding
from conformance.inputs import ranges
from conformance.onnx_tools import subgraphs
from conformance.oracle import blocks
from conformance.oracle.budget import FP32, Arithmetic
from conformance.oracle.compare import compare
from conformance.oracle.expected import Choices, Expected
from conformance.reference.bundle import Bundle
from conformance.results import files
from conformance.run.models.file_shapes import unused_profiles
from conformance.runtime import edition
from conformance.targets import onnx_cpu, onnx_precision
from conformance.targets.exported import Port, Ports

NETWORK = Path(__file__).parent / "stored/v3/network.zip"
"""A bundle of a small convolutional network, in fp32 and fp16."""


def results(check="convert"):
    return [each for each in files.read(Path("run.jsonl")).results.values() if each.check == check]


@pytest.mark.parametrize(
    "body, dtype", [(lambda x: (x + 300) * 1.5 - 450, "fp16"), (lambda x: ((x + 100).square() - 1e4) / 200, "bf16")]
)
def test_a_large_error_fails_whatever_rounding_explains(cli, body, dtype):
    words = ["check", save("lossy/model", body, (16, 64)), "--dtype", dtype, "--checks=convert", "--results=run.jsonl"]
    status, output = cli(*words)
    assert status == 1 and [each.symptom for each in results()] == ["inaccurate"]
    assert f"loses digits in {dtype}" in output and "keep these ops in fp32: --keep-fp32" in output
    assert "This needs the suite" in Path(results()[0].reproduction, "reproduce.sh").read_text()
    assert cli(*words, "--max-error=0.9")[0] == 0
    assert cli(*words, "--keep-fp32=auto")[0] == 0 and results()[0].error_l2 < 0.01


@pytest.mark.parametrize(
    "body, cause",
    [(lambda x: (x * 5).exp(), "more than fp16 can hold"), (lambda x: x.tanh() * 1e-4 * 1e-3, "too small for fp16")],
)
def test_an_output_outside_the_range_fails_with_advice_that_works(cli, body, cause):
    words = "check", save("wide/model", body, (16, 64)), "--dtype=fp16", "--checks=convert", "--results=run.jsonl"
    for more in ([], ["--keep-fp32=auto", "--io-dtype=fp32"]):
        status, output = cli(*words, *more)
        assert status == 1 and cause in output and "keep these ops" not in output
    assert cli(*shlex.split(results()[0].remedy)[1:])[0] == 0


def test_an_export_with_fp32_ends_passes_as_a_users_file(cli):
    assert cli("check", linear(), "--dtype=fp16", "--io-dtype=fp32", "--export=out")[0] == 0
    assert cli("check", "linear", "--onnx=out/model.onnx")[0] == 0


def test_auto_keeps_the_ops_that_only_some_of_the_inputs_need(cli):
    model, inputs = save("norm/model", lambda x: x / (x * x).sum(1, keepdim=True).sqrt(), (1, 64)), Path("inputs")
    inputs.mkdir()
    for number in range(8):
        drawn = np.random.default_rng(number).standard_normal((1, 64))
        np.save(inputs / f"{number}.npy", (drawn * (100 if number == 5 else 1)).astype("float32"))
    status, output = cli("check", model, "--dtype=fp16", "--inputs=inputs", "--checks=convert", "--keep-fp32=auto")
    assert status == 0 and "sum number 1 overflows fp16" in output


def test_an_answer_near_zero_is_measured_against_the_models_other_answers():
    def judge(*scales):
        values = [np.linspace(1, 2, 64) * scale for scale in scales]
        expected = [Expected((64,), "float32", each, spread=each) for each in values]
        points = [dataclasses.make_dataclass("Point", ["label", "outputs"])("opt", [each]) for each in expected]
        outputs = [[each * (1.1 if each.max() < 0.5 else 1)] for each in values]
        return compare(outputs, points, Arithmetic(FP32, max_error=0.02)).finding

    assert judge(1, 1e-6) is None
    assert judge(1, 0.1).symptom == judge(1e-6).symptom == "inaccurate"


@pytest.mark.parametrize(
    "body", [lambda x: (x * 3000).square().sqrt(), lambda x: x * 0], ids=["failed", "inconclusive"]
)
def test_only_a_model_that_passed_is_exported(cli, body):
    assert cli("check", small_models.linear(), "--dtype=fp16", "--export=deploy")[0] == 0
    status, output = cli("check", save("bad/model", body), "--dtype=fp16", "--export=deploy", "--checks=build")
    assert status == 1 and "nothing of model-bad-fp16 was exported" in output
    assert sorted(path.name for path in Path("deploy").glob("m*")) == ["model.engine.previous", "model.onnx.previous"]


def test_on_rtx_an_fp32_export_is_the_tf32_engine_which_must_pass_too(cli):
    small_models.linear()
    status, output = cli("check", "linear", "--export=deploy", "--write-bundle=b.zip", "--results=run.jsonl")
    assert status == 0 and "It is a TF32 engine" in output and Path("deploy/model.engine").is_file()
    assert [each.dtype for each in results()] == ["fp32", "tf32"]
    assert cli("check", "b.zip", "--checks=convert", "--results=run.jsonl")[0] == 0 and len(results()) == 1
    assert cli("check", "b.zip", "--export=again")[0] == 0
    assert Path("again/model.onnx").read_bytes() == Path("deploy/model.onnx").read_bytes()


@pytest.mark.parametrize("dtype, override", [("fp16", None), ("bf16", None), ("tf32", None), ("fp32", "0")])
def test_an_engine_for_deployment_is_built_without_our_variable(dtype, override):
    environment = edition.worker_environment(edition.tf32_override(dtype, is_deployed=True))
    assert environment.get(edition.TF32_VARIABLE) == override


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_an_exported_engine_gives_the_checked_answer_in_an_ordinary_process(cli, dtype):
    assert cli("check", NETWORK, "--dtype", dtype, "--export=deploy", "--require-gpu")[0] == 0
    point = Bundle(NETWORK).reference(f"model-network-{dtype}").points[-1]
    np.save("x.npy", point.feeds["x"])
    plain_tensorrt("run", "deploy/model.engine", "x.npy", "y.npy")
    wanted = point.outputs[0].values
    assert np.linalg.norm(np.load("y.npy").ravel() - wanted) < 0.005 * np.linalg.norm(wanted)


@pytest.mark.gpu
def test_an_engine_with_default_settings_passes_as_tf32_and_a_wrong_one_fails(cli):
    assert cli("check", NETWORK, "--dtype=fp32", "--export=deploy")[0] == 0
    model = onnx.load("deploy/model.onnx")
    largest = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    largest.raw_data = (np.frombuffer(largest.raw_data, "float32") * np.float32(1.05)).tobytes()
    onnx.save(model, "wrong.onnx")
    for source, status in (("deploy/model.onnx", 0), ("wrong.onnx", 1)):
        plain_tensorrt("build", source, "mine.engine")
        assert cli("check", NETWORK, "--engine=mine.engine", "--require-gpu", "--results=run.jsonl")[0] == status
        assert [each.dtype for each in results("accuracy")] == ["tf32"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "ends, built", [(["--io-dtype=fp32"], []), ([], ["HWC8"]), ([], ["LINEAR", "1,1,1", "2,2,2"])], ids=str
)
def test_an_engine_passes_with_fp32_ends_a_vectorized_input_or_two_profiles(cli, ends, built):
    assert cli("check", NETWORK, "--dtype=fp16", "--export=deploy", "--checks=convert", *ends)[0] == 0
    plain_tensorrt("build", "deploy/model.onnx", "mine.engine", *built)
    assert cli("check", NETWORK, "--dtype=fp16", "--engine=mine.engine", "--require-gpu")[0] == 0


@pytest.mark.gpu
def test_an_engine_that_is_wrong_only_in_its_second_profile_fails(cli):
    assert cli("check", NETWORK, "--dtype=fp16", "--export=deploy", "--checks=convert")[0] == 0
    model = onnx.load("deploy/model.onnx")
    output = model.graph.output[0].name
    subgraphs.rename(model.graph, {output: "right"})
    model.graph.output[0].name = output
    model.graph.node.extend(
        [
            onnx.helper.make_node("Shape", ["right"], ["batch"], end=1),
            onnx.helper.make_node("Cast", ["batch"], ["factor"], to=TensorProto.FLOAT16),
            onnx.helper.make_node("Mul", ["right", "factor"], [output]),
        ]
    )
    onnx.save(model, "wrong.onnx")
    plain_tensorrt("build", "wrong.onnx", "mine.engine", "LINEAR", "1,1,1", "2,2,2")
    status, said = cli("check", NETWORK, "--engine=mine.engine", "--checks=accuracy")
    assert status == 1 and "(the max shape) is off" in said and "(the min shape)" not in said


def test_a_profile_that_no_shape_uses_is_unproved_and_a_shape_that_none_takes_is_refused():
    saved = Bundle(NETWORK).reference("model-network-fp16").saved
    rest = saved.points[0].inputs[0].shape[1:]

    def unused(*profiles):
        shapes = [[(batch, *rest) for batch in profile] for profile in profiles]
        return unused_profiles(Ports([Port("x", "float16", (-1, *rest), shapes)], []), saved)

    assert not unused((1, 1, 1), (2, 2, 4))
    assert [line[:9] for line in unused((1, 1, 2), (3, 4, 8))] == ["profile 2"]
    with pytest.raises(BadInput, match="no profile of the engine takes x=2x"):
        unused((1, 1, 1))


def plain_tensorrt(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != edition.TF32_VARIABLE}
    script = Path(__file__).with_name("plain_tensorrt.py")
    subprocess.run([sys.executable, "-P", script, *arguments], env=environment, check=True)


@pytest.mark.parametrize("second", [{"dilation": 2, "padding": 2}, {"padding": 1, "stride": 2}])
def test_no_exported_plugin_node_can_be_given_anothers_body(cli, second):
    import paddle

    def body(first, other, x):
        offsets = paddle.concat([x] * 9, 1)
        stride = second.get("stride", 1)
        return first(x, offsets), other(x, offsets[:, :, ::stride, ::stride])

    layers = [paddle.vision.ops.DeformConv2D(2, 2, 3, **each) for each in ({"padding": 1}, second)]
    save("two/model", body, (1, 2, 8, 8), layers)
    assert cli("check", "two", "--dtype=fp16", "--route=plugin", "--export=deploy", "--checks=convert")[0] == 0
    model = onnx.load("deploy/model.onnx")
    assert [node.op_type for node in model.graph.node].count("DCNv2") == 2 and not model.functions


def test_drawn_indices_reach_every_row_of_a_table(cli):
    import paddle

    layer = paddle.nn.Embedding(100, 8)
    save("table/model", lambda layer, x: layer(x), (4, 16), [layer], "int64")
    for wrong_rows, status in ((slice(0, 0), 0), (slice(2, None), 1), (slice(99, None), 1)):
        table = layer.weight.numpy()
        table[wrong_rows] = 0
        ends = ("int64", [4, 16]), ("float32", [4, 16, 8])
        file = save_onnx("table.onnx", [("Gather", "table x", "y")], {"table": table}, *ends)
        assert cli("check", "table", "--onnx", file, "--checks=convert")[0] == status


def test_an_integer_input_is_drawn_as_widely_as_its_uses_allow(tmp_path):
    import paddle

    table, functional = paddle.nn.Embedding(50, 4), paddle.nn.functional
    for body, end in (
        (lambda layer, x: layer(x.reshape([-1]) + 2), 48),
        (lambda layer, x: paddle.gather(layer.weight, x.flatten(), 1), 4),
        (lambda layer, x: functional.one_hot(x, 7), 7),
        (lambda layer, x: layer(x) * (x != 0).astype("float32").unsqueeze(-1), 50),
        (lambda layer, x: layer(x * x), 2),
        (lambda layer, x: (1 - x.astype("float32")) * -1e4, 2),
        (lambda layer, x: paddle.ones([1, 1]).tile(x[0, :2]), 2),
        (lambda layer, x: x.astype("float32").square(), 8),
    ):
        program = save(tmp_path / "model", body, (2, 4), [table], "int64") / "model.json"
        assert ranges.integer_ranges(program.read_bytes()) == {"x": (0, end)}


@pytest.mark.parametrize("halvings, smallest", [(3, 32), (5, 64), (6, 128)])
def test_the_smallest_default_image_leaves_a_backbone_two_pixels(cli, halvings, smallest):
    import paddle

    layers = [paddle.nn.Conv2D(1, 1, 3, 2, 1) for _ in range(halvings - 1)] + [paddle.nn.MaxPool2D(2)]
    save("backbone/model", lambda net, x: net(x), (1, 1, None, None), [paddle.nn.Sequential(*layers)])
    assert f"checking at x=1x1x{smallest}x{smallest};" in cli("check", "backbone", "--checks=convert")[1]


def test_a_verdict_says_which_inputs_it_covers(cli):
    small_models.linear()
    np.save("real.npy", np.linspace(-9, 9, 40, dtype="float32").reshape(5, 8))
    reports = ["--checks=convert", "--report=r.html", "--markdown=r.md", "--junit=r.xml"]
    for words, covered in (
        ([], "linear was checked only at x=1x8, 2x8, with randomly drawn values from -3.13 to 2.51"),
        (["--inputs=real.npy"], "linear was checked only at x=5x8, with your own real inputs, from -9 to 9"),
    ):
        output = cli("check", "linear", *words, *reports)[1]
        assert all(covered in text for text in (output, *(Path(f"r.{x}").read_text() for x in ("html", "md", "xml"))))


def test_a_quantized_model_in_half_precision_is_checked_in_fp32_too(cli):
    import paddle

    def body(x):
        scale, zero, unused = paddle.full([1], 3.0), paddle.zeros([1], "int32"), [paddle.zeros([]), paddle.zeros([])]
        settings = (scale, zero, *unused, -1, 8, -128, 127, 0, True, False)
        return paddle._C_ops.dequantize_linear(paddle._C_ops.quantize_linear(x, *settings)[0], *settings)[0]

    save("steps/model", body, (16, 64))
    for dtype in ("fp16", "bf16"):
        assert cli("check", "steps", "--dtype", dtype, "--checks=convert", "--results=run.jsonl")[0] == 0
        assert [each.dtype for each in results()] == [dtype, "fp32"]


def cast(source, result, to):
    return "Cast", source, result, {"to": to}


HALF = ("float16", ["n", 8])


@pytest.mark.parametrize(
    "nodes, ends, dtype",
    [
        ([("MatMul", "x w", "y")], (), "fp32"),
        ([cast("one", "wide", TensorProto.FLOAT), ("MatMul", "x w", "p"), ("Mul", "p wide", "y")], (), "fp32"),
        ([cast("x", "unused", TensorProto.FLOAT16), ("MatMul", "x w", "y")], (), "fp32"),
        ([("MatMul", "x half", "y")], (HALF, HALF), "fp16"),
        (
            [cast("x", "a", TensorProto.FLOAT16), ("MatMul", "a half", "b"), cast("b", "y", TensorProto.FLOAT)],
            (),
            "fp16",
        ),
        ([cast("x", "a", TensorProto.FLOAT16), cast("a", "b", TensorProto.FLOAT), ("MatMul", "b w", "y")], (), None),
    ],
)
def test_a_files_dtype_is_never_taken_from_one_sign(tmp_path, nodes, ends, dtype):
    weights = {"w": WEIGHT, "half": WEIGHT.astype("float16"), "one": np.float16(1)}
    assert onnx_precision.dtype_of_file(onnx.load(save_onnx(tmp_path / "a.onnx", nodes, weights, *ends)))[0] == dtype


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_checksums_cover_what_a_sample_leaves_out(dtype):
    random = np.random.default_rng(0)
    values = random.integers(1, 1000, 20_000).astype(dtype)
    spread = values * FP32.unit if dtype == "float32" else None
    ties = Choices(np.array([7]), np.array([5000.0]), np.zeros(1))
    if dtype == "float32":
        values[3] = np.inf
    sample = blocks.sampled(Expected(values.shape, dtype, values, spread, choices=ties), 64, Arithmetic(FP32))
    point = dataclasses.make_dataclass("Point", ["label", "outputs"])("opt", [sample])
    right = (
        values * (1 + random.normal(0, FP32.unit, values.size)).astype(dtype) if spread is not None else values.copy()
    )
    right[7] = 5000
    assert compare([[right]], [point], Arithmetic(FP32)).finding is None
    outside = np.setdiff1d(np.arange(1000, values.size), sample.indices)
    for places, change in ((outside[:1], lambda x: x + 1), (outside[500:600], lambda x: x[::-1])):
        wrong = right.copy()
        wrong[places] = change(wrong[places])
        assert "holds only a checksum" in compare([[wrong]], [point], Arithmetic(FP32)).finding.message
    point.outputs = [dataclasses.replace(sample, blocks=None)]
    assert compare([[right]], [point], Arithmetic(FP32)).unchecked


@pytest.mark.parametrize("factor, is_alone", [(2, True), (1.000004, False)], ids=["gross", "barely"])
def test_a_reproduction_fails_as_the_check_did(cli, factor, is_alone):
    file = small_models.product("wrong.onnx", factor)
    assert cli("check", small_models.linear(), "--onnx", file, "--checks=convert", "--results=run.jsonl")[0] == 1
    script = Path(results()[0].reproduction, "reproduce.sh")
    assert ("polygraphy run" in script.read_text()) == is_alone
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    assert subprocess.run([script], env={**os.environ, "PATH": path}, capture_output=True).returncode == 1


def test_paddles_saved_program_may_round_a_tie_the_other_way(cli):
    from conformance.reference.in_paddle.compute import _check_saved

    case = "fp8_quantize-fp16-dyn_nd-shape6x40-tensor-saturating-dequantize"
    assert cli("run", "--case", case, "-m", "convert", "--seed=4242")[0] == 0
    eager = np.arange(100.0)
    expected = Expected(eager.shape, "float32", eager, choices=Choices(np.array([40]), np.array([41.0]), np.zeros(1)))
    _check_saved([np.where(eager == 40, 41, eager)], [eager], [expected])
    with pytest.raises(Finding, match=r"is 51.0 at \[50\], but eagerly 50.0"):
        _check_saved([np.where(eager == 50, 51, eager)], [eager], [expected])


def test_paddles_saved_program_is_not_blamed_for_rounding_a_large_integer(cli):
    assert cli("run", "--case", "integer_bits-nhwc_region-int32-static-other_", "-m", "convert", "--seed=40067")[0] == 0


def put_ones_at_one_place(count):
    import paddle

    return paddle.index_put(paddle.zeros([1]), [paddle.zeros([count], "int64")], paddle.ones([count]), True).item()


def test_a_reference_loses_no_term_to_a_race_between_paddles_threads(workers):
    assert [workers.store.call(put_ones_at_one_place, 10**6) for _ in range(3)] == [10**6] * 3


def test_the_sign_of_an_int64_does_not_rest_on_onnx_runtimes_kernel(tmp_path):
    ends = ("int64", [4]), ("int64", [4])
    converted = save_onnx(tmp_path / "sign.onnx", [("Sign", "x", "y")], {}, *ends).read_bytes()
    assert [node.op_type for node in onnx_cpu.runnable(converted)[0].graph.node] == ["Cast", "Sign", "Cast"]
    [[signs]], _ = onnx_cpu.evaluate(converted, [{"x": np.array([2**62 + 2**31, -(2**40), 2**32, 0])}])
    assert signs.tolist() == [1, -1, 1, 0]


def test_circular_padding_does_not_rest_on_onnx_runtimes_kernel():
    text = """<ir_version: 9, opset_import: ["": 19]> pad (float[N, 2] x) => (float[M, 10] y)
        <int64[4] pads = {1, 5, 0, 3}> { y = Pad <mode = "wrap"> (x, pads) }"""
    converted, x = onnx.parser.parse_model(text).SerializeToString(), np.arange(6, dtype="float32").reshape(3, 2)
    assert "Pad" not in [node.op_type for node in onnx_cpu.runnable(converted)[0].graph.node]
    np.testing.assert_array_equal(
        onnx_cpu.evaluate(converted, [{"x": x}])[0][0][0], np.pad(x, [(1, 0), (5, 3)], "wrap")
    )


def test_a_small_sigmoid_keeps_its_digits_on_a_cpu(tmp_path):
    ends, x = (("float32", [4]), ("float32", [4])), np.array([-33.6, -80, -np.inf, np.inf], "float32")
    converted = save_onnx(tmp_path / "sigmoid.onnx", [("Sigmoid", "x", "y")], {}, *ends).read_bytes()
    [[found]], _ = onnx_cpu.evaluate(converted, [{"x": x}])
    np.testing.assert_allclose(found, [*np.exp(x[:2].astype(float)), 0, 1], rtol=1e-7)


@pytest.mark.parametrize(
    ("body", "status"),
    [(lambda x: (x - 16).sigmoid(), 0), (lambda x: (x - 16).exp(), 1), (lambda x: ((x + 300) * 9 - 2700).sigmoid(), 1)],
)
def test_a_probability_that_is_nearly_zero_everywhere_is_not_judged_on_its_digits(cli, body, status):
    words = ["check", save("m/model", body, (16, 64)), "--dtype=fp16", "--checks=convert", "--results=run.jsonl"]
    cli(*words)
    assert (results()[0].symptom == "inaccurate") == bool(status)
