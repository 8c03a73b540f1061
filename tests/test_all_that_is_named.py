"""Whatever the user names is checked, or the exit status is not 0."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import runs
import small_models
from small_models import write

from conformance.results import files

CASE = "--case=relu-fp32-static-shape37-usual"
LERP = Path(__file__).parent.parent / "docs/examples/lerp"


def unsupported(prefix):
    import paddle

    return small_models.save(prefix, lambda x: paddle.lgamma(x.abs() + 1))


def checked_cases():
    return sorted({result.case for result in files.read(Path("run.jsonl")).results.values()})


@pytest.mark.parametrize("form", ["", "tar", "zip"])
def test_every_model_in_a_folder_or_an_archive_is_checked(cli, form):
    unsupported("ocr/det/export/inference")
    small_models.linear("ocr/rec/export/inference")
    small_models.linear("ocr/model")
    given = shutil.make_archive("ocr", form, "ocr") if form else "ocr"
    status, output = cli("check", given, "--checks=convert", "--results=run.jsonl")
    assert status == 1 and "does not support model-det.export-fp32" in output
    assert checked_cases() == ["model-det.export-fp32", "model-ocr-fp32", "model-rec.export-fp32"]
    assert cli("check", given, "--onnx", small_models.product("one.onnx"))[0] == 2


@pytest.mark.parametrize("fault", ["cut off", "cannot run"])
def test_a_bundle_keeps_a_model_that_failed(cli, fault):
    small_models.linear()
    if fault == "cut off":
        os.truncate(small_models.linear("broken/model") / "model.pdiparams", 100)
    else:
        small_models.save("broken/model", lambda x: x.reshape([5, -1]))
    assert cli("check", "linear", "broken", "--checks=convert", "--write-bundle=both.zip")[0] == 1
    status, output = cli("check", "both.zip", "--checks=convert")
    assert status == 1 and "model-broken-fp32: when the bundle was made" in output and "1 passed" in output


@pytest.fixture
def lerp(cli):
    """A model with the op of the docs' plugin, and a copy of that plugin's folder."""
    import paddle

    small_models.save("mixing/model", lambda x: paddle.lerp(x, x * x, 0.25), (4, 8))
    return Path(shutil.copytree(LERP, "mine"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_a_plugin_that_is_named_for_a_models_op_is_used(cli, lerp):
    status, _ = cli("check", "mixing", "--plugins=mine", "--results=run.jsonl")
    assert status == 0 and checked_cases() == ["model-mixing-fp32-plugin"]
    (lerp / "lerp.cu").unlink()
    assert cli("check", "mixing", "--plugins=mine", "--no-blame")[0] == 1


def test_a_plugin_folder_that_would_not_be_used_is_refused(cli, lerp):
    small_models.linear()
    (lerp / "op.py").unlink()
    for words, cause in (
        (["check", "linear"], "it is for lerp, and no model has such an op"),
        (["check", "mixing", "--route=lowered"], "would not be used on the lowered route"),
        (["check", "linear", "--onnx", small_models.product("one.onnx")], "no target here takes anything from it"),
        (["run", CASE], "no record of lerp takes the plugin route"),
    ):
        status, output = cli(*words, "--plugins=mine")
        assert status == 2 and cause in output


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    "arguments, cause",
    [
        ("c_float(self.settings.share))", "takes 5 arguments, and is given 4"),
        ("c_float(self.settings.share), c_void_p(count))", "argument 5 of lerp_float32 in lerp.cu takes 4 bytes"),
        ("c_float(self.settings.shear), c_int(count))", "'Settings' object has no attribute 'shear'"),
    ],
)
def test_a_launch_with_wrong_arguments_fails_the_build(cli, lerp, arguments, cause):
    edit(lerp / "plugin.py", "c_float(self.settings.share), c_int(count))", arguments)
    status, output = cli("check", "mixing", "--plugins=mine", "--checks=build", "--no-blame")
    assert status == 1 and cause in output


@pytest.mark.parametrize(
    "file, old, new, cause",
    [
        ("plugin.py", "return [shapes[0]]", "return shapes[0]", "Lerp.output_shapes must return a list of shapes"),
        ("plugin.py", 'name = "Lerp"', 'name = "LERP"', "plugin.py have: DCNv2, LERP"),
        ("convert.py", '{"share":', '{"part":', "Lerp has no field part. It has: share"),
        ("convert.py", '{"share": share}', "{}", "has the setting share, which its converter does not pass"),
        ("plugin.py", "return [shapes[0]]", "return [shapes[0][:-1]]", "the shapes that the plugin gives its outputs"),
        ("plugin.py", "share: float", "share: int", "declared as int"),
    ],
)
def test_a_mistake_in_a_plugin_is_named(cli, lerp, file, old, new, cause):
    edit(lerp / file, old, new)
    status, output = cli("check", "mixing", "--plugins=mine", "--checks=build", "--no-blame")
    assert status == 1 and cause in output


@pytest.mark.parametrize(
    "on_gpu",
    [
        [runs.result(outcome="unsupported")],
        [runs.result(outcome="not-run", gpu_lacks_precision=True)],
        [],
    ],
    ids=["unsupported", "lacks the dtype", "not selected"],
)
def test_require_gpu_needs_a_check_that_ran_on_one(cli, on_gpu):
    night = runs.run(1, runs.result(check="convert"), *on_gpu)
    night.require_gpu = True
    status, output = cli("publish", runs.save(Path(), night), "--history=kept", "-o", "out", "--first-run")
    assert status == 1 and "nothing of builtin ran on a GPU" in output


def test_a_baseline_is_compared_with_or_the_run_does_not_pass(cli):
    other = runs.save(Path(), runs.run(1, runs.result()))
    assert cli("run", CASE, "-m", "convert", "--baseline=mistyped.jsonl")[0] == 2
    assert cli("run", CASE, "--old-plans=mistyped")[0] == 2
    status, output = cli("run", CASE, "-m", "convert", "--baseline", other, "--results=run.jsonl")
    assert status == 1 and "nothing could be compared with the baseline" in output
    assert "Inconclusive" in cli("report", "run.jsonl", "-o", "page.html")[1]


def test_an_op_that_a_bundle_lacks_and_a_target_that_never_ran_are_noticed(cli):
    assert cli("bundle", CASE, "-o", "relu.zip")[0] == 0
    status, output = cli("run", "--bundle=relu.zip", "-m", "convert and (relu or tanh)")
    assert status == 2 and "holds no case of tanh" in output
    idle = runs.result(outcome="not-run")
    idle.target = "paddle2onnx"
    night = runs.save(Path(), runs.run(1, runs.result(), idle))
    assert "no check ran on paddle2onnx" in cli("report", night, "-o", "page.html")[1]


OWN_TESTS = """
import unittest
import numpy as np
import conformance

X = np.random.default_rng(0).standard_normal((4, 8)).astype("float32")

def test_right():
    conformance.assert_conforms(lambda x: x.tanh(), [X])

def test_fails_later():
    conformance.assert_conforms(lambda x: x.tanh(), [X])
    assert False

def test_asks_only_for_the_conversion():
    conformance.assert_conforms(lambda x: x.tanh(), [X], checks=["convert"])

class InAClass(unittest.TestCase):
    def test_method(self):
        conformance.assert_conforms(lambda x: x.tanh(), [X])
"""


def users_pytest(folder, *arguments):
    write(folder / "pytest.ini", "[pytest]\n")
    command = [sys.executable, "-m", "pytest", "-q", "-rs", "-pno:cacheprovider", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.no_gpu
def test_a_users_test_runs_to_its_end_and_shows_as_skipped_with_no_gpu(tmp_path):
    write(tmp_path / "test_layers.py", OWN_TESTS)
    output = users_pytest(tmp_path)
    assert output.startswith("sF.s") and "TensorRT computed nothing" in output


@pytest.mark.parametrize("place", ["tests/conformance", "conformance"])
def test_a_project_may_have_a_package_of_our_name(tmp_path, place):
    write(tmp_path / place / "__init__.py", "MINE = True\n")
    write(tmp_path / place / "test_protocol.py", "from . import MINE\ndef test_mine():\n    assert MINE\n")
    assert "1 passed" in users_pytest(tmp_path)
