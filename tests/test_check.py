"""`conformance check` on models saved as users save theirs."""

import importlib.util
import json
import os
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from conformance.cli import main
from conformance.program import locating, pir
from conformance.results import files
from conformance.system import limits

SMALL = "模型 one"


@pytest.fixture
def check(saved_models, tmp_path, monkeypatch, capfd):
    shutil.copytree(saved_models, tmp_path / "models")
    monkeypatch.chdir(tmp_path / "models")

    def run(*arguments):
        status = main(["check", *arguments, "--results", "out.jsonl"])
        return status, "".join(capfd.readouterr())

    return run


def results():
    return {(each.case, each.check): each for each in files.read(Path("out.jsonl")).results.values()}


@pytest.mark.parametrize("given", ["", "/inference", "/inference.json", "/inference.pdiparams"])
def test_a_model_is_found_by_its_folder_prefix_or_either_file(saved_models, given):
    (saved_models / SMALL / "config.json").write_text("{}")
    with locating.models_at(Path(f"{saved_models / SMALL}{given}")) as [place]:
        assert (place.name, locating.locate(place.path)) == (SMALL, saved_models / SMALL / "inference.json")


@pytest.mark.new_process
def test_both_formats_pass_with_dynamic_shapes_and_again_from_a_bundle_with_no_paddle(check, project):
    status, output = check(
        SMALL, "old", "--dtype=fp16", "--shape=image=1x3x4x8:2x3x5x8:3x3x9x8", "--write-bundle=b.zip"
    )
    passed = {key for key, each in results().items() if each.outcome == "passed"}
    assert status == 0 and Path("out.html").is_file() and "image=3x3x9x8" in output
    assert {(f"model-{name}-fp16", c) for name in ("模型_one", "old") for c in ("convert", "build")} <= passed
    (project.path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    elsewhere = project.conformance("check", Path("b.zip").absolute(), "--results=results.jsonl")
    assert elsewhere.status == 0
    assert {(r.case, r.definition) for r in elsewhere.run.results.values()} == {
        (r.case, r.definition) for r in results().values()
    }


def test_the_users_inputs_and_the_engine_cache(check):
    for name, rows in (("a", 5), ("b", 7)):
        np.savez(f"{name}.npz", image=np.linspace(-2, 2, 3 * rows * 8).reshape(1, 3, rows, 8))
    assert check(SMALL, "--inputs=a.npz", "--inputs=b.npz", "--engine-cache=engines")[0] == 0
    assert results()["model-模型_one-fp32", "build"].outcome == "passed" and len([*Path("engines").iterdir()]) == 1


def test_a_branch_on_the_data_passes(check):
    assert check("branching", "--dtype=fp32", "--dtype=fp16", "--checks=convert,build")[0] == 0


def test_all_unsupported_ops_are_listed_at_once(check):
    status, output = check("odd", "--shape=image=1x3x2x8")
    assert status == 1 and "lgamma: there is no converter; digamma: there is no converter" in output


def blamed(result):
    first = result.reason.splitlines()[0]
    alone = {pir.kind_of(op) for op in pir.ops_of(json.loads(Path(result.reproduction, "model.json").read_text()))}
    return first.removeprefix("the first op at fault is ").partition(" (")[0], alone - {"p", "data", "fetch"}


@pytest.mark.skipif(not importlib.util.find_spec("paddle2onnx"), reason="not-run: Paddle2ONNX is not installed")
def test_paddle2onnxs_pad3d_is_blamed_in_a_deep_model(check):
    assert sum(op["#"].startswith("1.") for op in pir.ops_of(json.loads(Path("deep/model.json").read_text()))) >= 50
    status, _ = check("deep", "--shape=image=1x3x6x8", "--target=builtin", "--target=paddle2onnx")
    run = files.read(Path("out.jsonl")).results
    assert status == 1 and run["model-deep-fp32", "builtin", "convert"].outcome == "passed"
    name, alone = blamed(run["model-deep-fp32", "paddle2onnx", "convert"])
    assert name.startswith("pad3d number 1") and alone == {"pad3d", "full_int_array"}


def test_one_layer_that_is_slightly_wrong_is_blamed_in_fp16(saved_models, project):
    wrong = project.spoil("batch_norm", 'result + 0.02 * node.inputs[1].name.startswith("batch_norm2d_11.")')
    outcome = project.conformance(
        "check", wrong, saved_models / "deep", "--dtype=fp16", "--shape=image=1x3x6x8", "--results=results.jsonl"
    )
    name, alone = blamed(outcome.of("convert"))
    assert outcome.status == 1 and name.startswith("batch_norm_ number 11") and alone == {"batch_norm_"}


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:-30])


def with_op(kind):
    path = Path(SMALL, "inference.json")
    path.write_text(path.read_text().replace("1.hardswish", f"1.{kind}"))


PARAMETERS = f"{SMALL}/inference.pdiparams"
BAD = {
    "parameter file .* is missing": (Path(PARAMETERS).unlink, [SMALL]),
    "parameter file .* is cut off": (lambda: cut(PARAMETERS), [SMALL]),
    "holds more than": (lambda: shutil.copy("deep/model.pdiparams", PARAMETERS), [SMALL]),
    "is a pickle": (lambda: Path(PARAMETERS).write_bytes(pickle.dumps(Trap())), [SMALL]),
    "inference.json is cut off": (lambda: cut(f"{SMALL}/inference.json"), [SMALL]),
    "inference.pdmodel is cut off": (lambda: cut("old/inference.pdmodel"), ["old"]),
    "training checkpoint": (lambda: Path("training/last.pdparams").write_bytes(pickle.dumps(Trap())), ["training"]),
    "last.pdparams is a training": (None, ["training/last.pdparams"]),
    r"reach outside the model \(save_combine\)": (lambda: with_op("save_combine"), [SMALL]),
    "no model at nothing": (None, ["nothing"]),
    "names 'x', but the model's inputs are image": (None, [SMALL, "--shape=x=1x3x8x8"]),
    r"shape 1x4x8x8: the model takes \?x3x\?x8": (None, [SMALL, "--shape=image=1x4x8x8"]),
    "must grow": (None, [SMALL, "--shape=image=2x3x8x8:1x3x8x8:3x3x8x8"]),
    "the limit is": (None, [SMALL, "--shape=image=9999x3x9999x8"]),
    "lacks the input 'image'": (lambda: np.savez("in.npz"), [SMALL, "--inputs=in.npz"]),
    "plain arrays": (lambda: np.savez("in.npz", image=np.array([Trap()])), [SMALL, "--inputs=in.npz"]),
    "float16 cannot hold": (
        lambda: np.savez("in.npz", image=np.full((1, 3, 2, 8), 1e6)),
        [SMALL, "--inputs=in.npz", "--dtype=fp16"],
    ),
    r"takes 2\.00 GiB": (lambda: os.truncate(PARAMETERS, limits.MODEL_BYTES + 2**27), [SMALL]),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input_gets_one_line(check, message):
    prepare, arguments = BAD[message]
    (prepare or int)()
    status, output = check(*arguments)
    [line] = output.splitlines()
    assert status == 2 and re.search(message, line)
    assert not Path("sprung").exists() and not Path("out.jsonl").exists()


def test_a_model_takes_the_options_of_the_matrix(check):
    small = SMALL, "--shape=image=1x3x4x8"
    assert check(*small, "--dtype=fp32", "--dtype=fp16", "--checks=build", "-j2")[0] == 0
    assert set(results()) == {(f"model-模型_one-{dtype}", "build") for dtype in ("fp32", "fp16")}

    size = results()["model-模型_one-fp32", "build"].plan_bytes
    Path("old.jsonl").write_text(Path("out.jsonl").read_text().replace(f'"plan_bytes": {size}', '"plan_bytes": 9'))
    status, output = check(*small, "--checks=build", "--baseline=old.jsonl")
    assert status == 1 and "regression: plan size (1)" in output

    overflow = "overflow", "--dtype=fp16", "--checks=convert", "--shape=image=1x3x4x8"
    assert check(*overflow)[0] == 1
    assert results()["model-overflow-fp16", "convert"].reason.startswith("multiply number 1 overflows fp16")
    rule = {
        "name": "r",
        "cases": "model-overflow-fp16",
        "target": "builtin",
        "checks": "convert",
        "symptom": "mismatch",
    }
    Path("rules.yaml").write_text(json.dumps({"format": 1, "rules": [{**rule, "reason": "It overflows."}]}))
    assert check(*overflow, "--known-failures=rules.yaml")[0] == 0
    assert results()["model-overflow-fp16", "convert"].outcome == "known"
