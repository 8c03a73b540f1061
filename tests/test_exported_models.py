"""`conformance check` on models as people export them: with NMS, control flow and RNNs, and in parts."""

import re
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

from conformance.program import parameters
from conformance.reference import saved_model
from conformance.reference.store import PaddleStore
from conformance.results import files
from conformance.run.models import checking
from conformance.run.models.preparing import PreparedModels
from conformance.run.settings import Settings

SMALL = "--shape=image=1x3x32x32"


@pytest.fixture
def check(exported_models, cli, tmp_path):
    shutil.copytree(exported_models, tmp_path, dirs_exist_ok=True)
    return lambda *arguments: cli("check", *arguments, "--results=out.jsonl")


def results(path="out.jsonl"):
    return {(each.case, each.check): each for each in files.read(Path(path)).results.values()}


@pytest.fixture
def no_references(monkeypatch):
    monkeypatch.setattr(PaddleStore, "of_program", lambda *arguments: pytest.fail("a reference was computed"))


def test_nms_rnns_loops_and_branches_pass_in_both_dtypes(check):
    names = "detector", "lstm", "gru", "loop", "old_branch"
    status, _ = check(*names, "--dtype=fp32", "--dtype=fp16", "--checks=convert,build")
    assert status == 0 and {each.outcome for each in results().values()} == {"passed"} and len(results()) == 20
    assert "rows" in results()["model-detector-fp16", "convert"].expectation


@pytest.mark.parametrize(
    ("model", "op", "fault", "named"),
    [
        ("detector", "multiclass_nms3", {"before": "node.attributes['nms_threshold'] += 0.3"}, " number 1"),
        ("lstm", "rnn", {"result": "result * 0.9"}, " number 1"),
        ("loop", "silu", {"result": "result * 1.1"}, " number 1.*, in the body of while"),
        (
            "loop",
            "while",
            {"before": "node.inputs[0] = type(node.inputs[0])('no', 'bool', (), __import__('numpy').array(False))"},
            " number 1",
        ),
        ("ramp", "linspace", None, " number 1"),
    ],
)
def test_a_fault_in_one_converter_fails_and_names_its_op(exported_models, project, model, op, fault, named):
    if fault is None:  # the op is folded into a constant
        project.mutate("conformance/convert/fold.py", "np.linspace(*", "1.5 * np.linspace(*")
    wrong = [project.spoil(op, **fault)] if fault else []
    outcome = project.conformance(
        "check", exported_models / model, *wrong, "--checks=convert", "--results=results.jsonl"
    )
    assert outcome.status == 1 and re.match(f"the first op at fault is {op}{named}", outcome.of("convert").reason)


def test_the_search_keeps_to_one_failure_and_needs_no_reference_for_a_crash(exported_models, project, monkeypatch):
    project.spoil("rnn", before="1 / 0")
    wrong = project.spoil("add", "result + 1")  # an earlier, wrong answer
    monkeypatch.delattr(PaddleStore, "of_program")
    outcome = project.conformance(
        "check", exported_models / "lstm", wrong, "--checks=convert", "--results=results.jsonl"
    )
    assert outcome.of("convert").reason.startswith("the first op at fault is rnn number 1")


def test_unsupported_ops_are_listed_before_any_reference_and_inside_loops_too(check, no_references):
    status, output = check("odd_loop")
    assert (
        status == 1
        and "digamma: there is no converter; while: lgamma: there is no converter. Pass --in-parts" in output
    )


def test_parts_are_as_large_as_they_can_be_and_name_what_is_left_out(check):
    status, output = check("gap", SMALL, "--in-parts", "--checks=convert,build", "--write-bundle=parts.zip")
    left_out = "gap was checked in parts, and 1 of its 9 ops (11.1%) are in no part: lgamma"
    assert status == 0 and "Partial" in output and left_out in output
    assert {case for case, _ in results()} == {"model-gap.part1-fp32", "model-gap.part2-fp32"}
    status, output = check("parts.zip", "--checks=convert")
    assert status == 0 and "Partial" in output and left_out in output


def test_ops_that_convert_only_apart_are_checked_apart_and_a_whole_model_stays_whole(check):
    assert "reads across the rows" in check("masked_median", "--shape=9x4")[1]
    status, output = check("masked_median", "--shape=9x4", "--in-parts", "--checks=convert")
    assert status == 0 and len(results()) == 2 and "its parts were not checked together" in output
    status, output = check("classifier", "--in-parts", "--checks=convert")
    assert status == 0 and "Passed" in output and set(results()) == {("model-classifier-fp32", "convert")}


def test_a_fault_in_a_later_part_fails(exported_models, project):
    wrong = project.spoil("add", "result + 1")
    arguments = exported_models / "gap", wrong, SMALL, "--in-parts", "--checks=convert", "--results=results.jsonl"
    outcome = project.conformance("check", *arguments)
    assert outcome.status == 1 and outcome.of("convert", "part2").symptom == "mismatch"


def test_an_input_that_gives_a_shape_gets_a_profile(check):
    for name, size in (("a", [12, 20]), ("b", [16, 10])):
        np.savez(name, x=np.linspace(-2, 2, 128).reshape(1, 2, 8, 8), size=size)
    status, _ = check("size_input", "--inputs=a.npz", "--inputs=b.npz")
    assert status == 0 and results()["model-size_input-fp32", "build"].outcome == "passed"


def test_a_size_that_comes_from_floats_gets_a_bound_that_the_user_is_told(check):
    status, output = check("float_size", SMALL, "--checks=convert,build")
    assert status == 0 and "the engine has room for 64" in output


def test_a_model_runs_at_another_size_than_it_was_traced_at(check):
    status, output = check("traced", "--shape=x=1x3x8x12:1x3x8x20:2x3x12x33", "--checks=convert,build")
    assert status == 0 and "x=2x3x12x33" in output


def test_one_bad_model_of_several_fails_alone(check):
    Path("other/model.pdiparams").unlink()
    status, output = check("other", "classifier", "halves", "--checks=convert")
    assert status == 1 and "2 passed" in output and "report: " in output
    assert "model.pdiparams is missing" in results()["model-other-fp32", "convert"].reason


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["halves", "--shape=1x3x4x4:1x3x5x4:1x3x6x4"], "Paddle cannot run model-halves-fp32 at image=1x3x5x4: "),
        (
            ["strided", "--shape=1x3x4x4"],
            "at image=1x3x4x4: conv2d number 1 gets 4x4 pixels, too few for its 5x5 filter",
        ),
    ],
)
def test_a_shape_that_the_model_cannot_take_is_named(check, arguments, message):
    status, output = check(*arguments)
    assert status == 2 and message in output.splitlines()[-1]


def test_a_static_output_past_the_limit_is_refused_at_once(check, no_references):
    status, output = check("large_output")
    assert status == 2 and "144,000,000 elements" in output


def test_a_custom_op_is_named_in_either_format(check):
    path = Path("classifier/model.json")
    path.write_text(path.read_text().replace("1.relu", "3.my_relu"))
    path = Path("traced/model.pdmodel")
    path.write_bytes(path.read_bytes().replace(b"\x1a\x06pool2d", b"\x1a\x06mypool"))
    for model, name in (("classifier", "my_relu"), ("traced", "mypool")):
        status, output = check(model)
        assert status == 2 and f"has custom ops ({name})" in output


def test_weights_that_are_stored_as_int8_belong_to_their_program(check):
    weights = saved_model.load(Path("classifier/model"), None).weights
    stored = {name: (array * 50).astype("int8") if array.ndim == 4 else array for name, array in weights.items()}
    Path("classifier/model.pdiparams").write_bytes(parameters.pack(stored))
    loaded = saved_model.load(Path("classifier/model"), None).weights
    assert all(loaded[name].dtype == np.float32 and np.array_equal(loaded[name], stored[name]) for name in weights)


def test_a_slow_step_shows_progress(exported_models, monkeypatch, tmp_path):
    of_program, lines = PaddleStore.of_program, []

    def waiting(*arguments):
        while not any("computing" in line for line in lines):
            time.sleep(0.01)
        return of_program(*arguments)

    monkeypatch.setattr(PaddleStore, "of_program", waiting)
    monkeypatch.setattr(checking, "_FIRST_PAUSE", 0.01)
    monkeypatch.setattr(checking, "_LONGEST_PAUSE", 0.05)
    checking.check(
        Settings.of(paths=[exported_models / "classifier"], checks=["convert"]), lines.append, write_files=False
    )
    assert any(re.fullmatch(r"model-classifier-fp32: Paddle is computing the reference \(\d+ s\)", x) for x in lines)


def digest(path):
    selection = PreparedModels(Settings.of(paths=[Path(path)]))
    return selection.jobs[0].case.id, selection.jobs[0].case.subject.saved.digest


def test_a_model_is_the_same_in_an_archive_one_folder_down_or_beside_macos_files(check):
    clean = digest("classifier")
    Path("classifier/._model.pdiparams").write_bytes(b"\0\5\26\7")
    shutil.copytree("classifier", "download/classifier")
    shutil.copytree("classifier", "download/__MACOSX/classifier", ignore=shutil.ignore_patterns("model*"))
    zipped, flat = (
        shutil.make_archive("a", "zip", "download"),
        shutil.make_archive("x/classifier", "gztar", "classifier"),
    )
    assert [digest(each) for each in ("classifier", "download", zipped, flat)] == [clean] * 4


def test_an_archive_writes_nothing_outside_and_a_damaged_one_is_named(check, tmp_path):
    with tarfile.open("bad.tar", "w") as archive:
        archive.add("classifier/model.json", f"../../../../../../../../{tmp_path}/escaped/model.json")
    status, output = check("bad.tar")
    assert (
        status == 2
        and re.search("bad.tar/.*/escaped/model.pdiparams is missing", output)
        and not Path("escaped").exists()
    )
    Path("cut.tar.gz").write_bytes(Path(shutil.make_archive("whole", "gztar", "classifier")).read_bytes()[:300])
    status, output = check("cut.tar.gz")
    assert status == 2 and "cut.tar.gz is cut off or damaged" in output


# The user's own ONNX files and engines.


def test_what_is_exported_passes_as_the_users_file_and_loads_in_polygraphy(check):
    status, output = check("detector", SMALL, "--dtype=fp16", "--checks=convert,build", "--export=out")
    assert status == 0 and "exported out/model.onnx and out/model.engine" in output
    names = [each.name for each in onnx.load("out/model.onnx").graph.output]
    assert names == ["fetch_name_0", "fetch_name_1", "fetch_name_0/count"]
    assert Path("out/model.engine").stat().st_size == results()["model-detector-fp16", "build"].plan_bytes
    polygraphy = [sys.executable, Path(sys.executable).with_name("polygraphy"), "inspect", "model", "out/model.onnx"]
    assert "fetch_name_0/count" in subprocess.run(polygraphy, capture_output=True, text=True, check=True).stdout

    assert check("detector", SMALL, "--onnx=out/model.onnx", "--checks=convert,build")[0] == 0
    assert {(each.case, each.target) for each in results().values()} == {("model-detector-fp16", "onnx-file")}


def test_an_onnx_file_is_matched_by_order_and_shape_and_sets_the_shapes(check):
    check("gru", "--checks=build", "--export=out")
    model = onnx.compose.add_prefix(onnx.load("out/model.onnx"), "other_")
    model.graph.output.reverse()
    for dimension, extent in zip(model.graph.input[0].type.tensor_type.shape.dim, (3, 7, 4), strict=True):
        dimension.dim_value = extent
    for output, shape in zip(model.graph.output, [(1, 3, 5), (3, 7, 5)], strict=True):
        output.type.CopyFrom(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape))
    onnx.save(model, "renamed.onnx", save_as_external_data=True, size_threshold=0)
    status, output = check("gru", "--onnx=renamed.onnx", "--checks=convert")
    assert status == 0 and "checking at x=3x7x4\n" in output


def test_the_file_of_another_model_fails_and_an_unreadable_one_is_refused(check):
    check("classifier", "--checks=build", "--export=out")
    assert check("other", "--onnx=out/model.onnx")[0] == 1
    assert results()["model-other-fp32", "convert"].symptom == "mismatch"
    status, output = check("loop", "--onnx=out/model.onnx")
    assert status == 1 and "out/model.onnx belongs to another model: its inputs are float32[?x3x8x8]" in output
    Path("cut.onnx").write_bytes(Path("out/model.onnx").read_bytes()[:200])
    Path("empty.onnx").touch()
    for option, name in [
        ("onnx", "cut.onnx"),
        ("onnx", "empty.onnx"),
        ("onnx", "none.onnx"),
        ("engine", "none.engine"),
    ]:
        status, output = check("classifier", f"--{option}={name}")
        assert status == 2 and name in output and len(output.splitlines()) == 1


@pytest.mark.no_gpu
def test_without_a_gpu_an_engine_is_not_run(check):
    Path("some.engine").write_bytes(b"plan")
    status, output = check("classifier", "--engine=some.engine")
    assert status == 1 and "Inconclusive" in output and {each.outcome for each in results().values()} == {"not-run"}


@pytest.mark.gpu
def test_an_engine_is_checked_against_its_model(cli, tmp_path):
    bundle = Path(__file__).with_name("released") / "model.zip"
    assert cli("check", bundle, "--dtype=fp32", "--checks=accuracy", "--export=out")[0] == 0
    assert cli("check", bundle, "--dtype=fp32", "--engine=out/model.engine", "--results=out.jsonl")[0] == 0
    assert {(each.target, each.outcome) for each in results().values()} == {("engine-file", "passed")}

    model = onnx.load("out/model.onnx")
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * np.float32(1.5)).tobytes()
    onnx.save(model, "wrong.onnx")
    assert cli("check", bundle, "--dtype=fp32", "--onnx=wrong.onnx", "--checks=build", "--export=wrong")[0] == 0
    assert cli("check", bundle, "--dtype=fp32", "--engine=wrong/model.engine", "--results=out.jsonl")[0] == 1
    assert [each.symptom for each in results().values()] == ["mismatch", None]

    Path("cut.engine").write_bytes(Path("out/model.engine").read_bytes()[:-100])
    status, output = cli("check", bundle, "--engine=cut.engine")
    assert status == 2 and "cut.engine is damaged, or a plan of another TensorRT" in output
