"""Why a model fails in fp16, and which ops to keep in fp32."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import conformance
from conformance.errors import BadInput
from conformance.runtime import edition

PLACES = {
    "two_norms": ["multiply number 1 in Norm overflows", "multiply number 3 in Norm overflows"],
    "unstable_softmax": ["exp number 1 overflows"],
    "harmless_and_harmful": ["multiply number 1 in Norm overflows"],
    "channels_last": ["multiply number 1 overflows"],
    "small_norm": ["multiply number 1 in Norm underflows"],
    "log_of_softmax": ["softmax number 1 underflows"],
    "offset": ["scale number 1 loses digits"],
    "variance": ["multiply number 1 loses digits", "mean number 2 loses digits"],
    "in_a_loop": ["multiply number 1, in the body of while number 1, overflows"],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("half")
    subprocess.run([sys.executable, Path(__file__).with_name("half_models.py"), folder], check=True)
    return folder


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def convert(model, **options):
    return conformance.check_model(model, dtypes=["fp16"], checks=["convert"], **options)


@pytest.mark.parametrize("name", PLACES)
def test_each_place_is_named_and_keeping_a_few_ops_in_fp32_mends_it(models, name):
    [plain], [mended] = (convert(models / name, keep_fp32=kept).results for kept in ((), "auto"))
    # Paddle numbers the layers of one class through all the models that a process makes.
    assert [re.sub(r"_\d+| (in )?fp16.*", "", line) for line in plain.diagnosis] == PLACES[name]
    assert mended.outcome == "passed" and 0 < len(mended.kept_fp32) <= 8


def test_a_model_near_the_end_of_the_range_passes_with_a_warning(models):
    [near], [sound] = (convert(models / name).results for name in ("near_the_end", "sound"))
    assert near.outcome == sound.outcome == "passed" and sound.diagnosis is None
    assert re.fullmatch(r"multiply number 1 in Norm\w* reaches .*headroom of only .*x", near.diagnosis[0])


def test_a_layer_is_kept_by_its_name_and_exported_so(models, tmp_path):
    assert convert(models / "two_norms", keep_fp32="Norm").verdict == "failed"
    options = {"dtypes": ["fp16"], "checks": ["convert", "build"], "export": tmp_path / "out"}
    assert conformance.check_model(models / "two_norms", keep_fp32=["Norm", "Norm_1"], **options).exit_status == 0
    graph = onnx.shape_inference.infer_shapes(onnx.load(tmp_path / "out/model.onnx")).graph
    types = {info.name: info.type.tensor_type.elem_type for info in graph.value_info}
    squares = [node for node in graph.node if node.op_type == "Mul" and node.input[0] == node.input[1]]
    assert [types[node.output[0]] for node in squares] == [onnx.TensorProto.FLOAT] * 2
    assert {types[node.output[0]] for node in graph.node if node.op_type == "MatMul"} == {onnx.TensorProto.FLOAT16}
    with pytest.raises(BadInput, match="Nrom"):
        convert(models / "two_norms", keep_fp32="Nrom")


class MatMul(OpRun):
    """Multiplies as TF32 does. Numbers of this size have the same digits in fp16."""

    def _run(self, *factors):
        a, b = (np.ldexp(np.float16(digits).astype("f"), power) for digits, power in map(np.frexp, factors))
        return (a @ b,)


@pytest.mark.skipif(not edition.fp32_needs_variable(), reason="only TensorRT-RTX multiplies fp32 numbers as TF32")
def test_a_product_that_is_kept_in_fp32_has_more_digits_than_tf32(models, tmp_path):
    convert(models / "products", keep_fp32=["matmul", "add"], export=tmp_path / "out")
    model, x = onnx.load(tmp_path / "out/model.onnx"), np.random.default_rng(0).normal(size=(16, 16)).astype("float16")
    [unrounded] = [node.input for node in model.graph.node if node.op_type == "Cast"][-1]
    true, tf32 = (ReferenceEvaluator(model, new_ops=ops).run([unrounded], {"x": x})[0] for ops in ([], [MatMul]))
    assert true.dtype == np.float32 and 0 < np.linalg.norm(tf32 - true) < 2**-16 * np.linalg.norm(true)


def test_a_converters_fault_is_not_put_down_to_fp16_and_no_set_helps(models, project):
    wrong = project.spoil("scale", "result * 1e5")
    checked = project.conformance(
        "check", models / "sound", wrong, "--dtype=fp16", "--checks=convert", "--keep-fp32=auto"
    )
    assert checked.status == 1 and "no set helps" in checked.output
    assert "a fault of a converter or a plugin, not of fp16" in checked.output
