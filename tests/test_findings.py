"""From a failure to its cause, its reproduction and a fixed case; and the findings that the docs list."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from project import ROOT
from runs import result

from conformance.cases.case import Case
from conformance.checks.registry import perform
from conformance.errors import BadInput
from conformance.explain import fixed_cases, reproduction
from conformance.explain.causes import causes
from conformance.stages.case_run import CaseRun
from conformance.system import folders, outputs
from conformance.targets.builtin import Builtin

needs_paddle2onnx = pytest.mark.skipif(
    not importlib.util.find_spec("paddle2onnx"), reason="not-run: Paddle2ONNX is not installed"
)


def reproduce(folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    script = Path(folder, reproduction.SCRIPT)
    return subprocess.run([script], env={**os.environ, "PATH": path}, capture_output=True, text=True, errors="replace")


def test_failures_are_grouped_by_the_values_that_explain_them():
    cases = [f"op-{a}-{b}-{c}" for a in ("fp32", "fp16") for b in ("k1", "k3", "k5") for c in ("nchw", "nhwc")]

    def fails(case):
        return "k5" in case or case == "op-fp16-k1-nhwc"

    results = [result(case, outcome="failed", symptom="mismatch") if fails(case) else result(case) for case in cases]
    results.insert(0, result("op-fp32-k5-nchw", "serialization", "failed", symptom="reload"))  # a case counts once
    first, second = causes(results)
    assert (first.shared, len(first.failures), first.differences) == (["k5"], 4, ["k1 for k5"])
    assert (first.first.case, first.nearest.case) == ("op-fp32-k5-nchw", "op-fp32-k1-nchw")
    assert (second.shared, len(second.failures), len(second.differences)) == (["fp16", "k1", "nhwc"], 1, 1)


@pytest.mark.parametrize("case", ["conv2d-bf16-sum4608", "slice-fp32-negative_bounds"])
def test_a_reproduction_passes_where_nothing_is_wrong(workers, records, tmp_path, case):
    case_run = CaseRun(workers, Builtin(folders.discover()), Case(records.subject(case)))
    for check in ("convert", "build"):
        as_if_failed = dataclasses.replace(perform(case_run, check), symptom="error")
        done = reproduce(outputs.write_new_folder(tmp_path / check, reproduction.files(case_run, as_if_failed)))
        assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.no_gpu
def test_a_search_with_no_gpu_is_only_partial(project):
    output = project.pytest("-m", "fuzz and roll", "--fuzz-time=0.1").output
    assert "Partial: 1 passed" in output and "the search ran without accuracy" in output


def test_the_search_shrinks_a_failure_between_the_axes_values_and_writes_a_fixed_case(project):
    # The matrix shifts by 1, -2, 0, 11 and 4, so only the search can meet this.
    wrong = project.spoil("roll", "result + int(any(4 < x < 11 for x in node.inputs[1].constant.ravel()))")
    assert project.pytest(wrong, "-m", "roll and convert").status == 0
    search = project.pytest(wrong, "-m", "fuzz and roll", "--fuzz-time=60", "--seed=1").of("fuzz")
    assert (
        search.symptom == "mismatch" and search.reason.startswith("roll-fp32-static-") and "-shift5," in search.reason
    )
    replayed = project.pytest(*shlex.split(search.replay)[1:])
    assert replayed.of("convert").symptom == "mismatch" and "FAILED roll on builtin: mismatch" in replayed.output
    assert "Difference exceeds tolerance" in reproduce(replayed.of("convert").reproduction).stdout


@pytest.mark.parametrize(
    ("text", "message"),
    [("{op: rol, values: {}}", r":3: .*did you mean 'roll'"), ("{op: roll, values: {shif: 1}}", r":3: .*'shift'")],
)
def test_a_mistake_in_a_file_of_fixed_cases_names_its_line(records, tmp_path, text, message):
    (tmp_path / "cases.yaml").write_text(f"format: 1\ncases:\n  - {text}\n")
    with pytest.raises(BadInput, match=message):
        list(fixed_cases.load([tmp_path / "cases.yaml"], records.ops))


def test_each_finding_in_paddle_is_confirmed_by_the_script():
    if not importlib.metadata.version("paddlepaddle").startswith("3.3."):
        pytest.skip("not-run: the findings are for Paddle 3.3")
    section = (ROOT / "docs/findings.md").read_text().partition("## Paddle\n")[2].partition("\n## ")[0]
    findings = section.count("\n| ") - 2 * section.count("\n| ---")
    said = subprocess.check_output([sys.executable, ROOT / "fixtures/findings/paddle_faults.py"], text=True)
    assert [line.partition(":")[0] for line in said.splitlines()] == ["WRONG"] * findings


def test_the_graphs_that_tensorrt_rtx_is_said_not_to_build_do_not_build(workers):
    if workers.machine.edition != "tensorrt-rtx" or not workers.machine.tensorrt.startswith(("1.6.", "1.7.")):
        pytest.skip("not-run: the findings are for TensorRT-RTX 1.6 and 1.7")
    said = subprocess.check_output([sys.executable, ROOT / "fixtures/findings/rtx_build_errors.py"], text=True)
    assert re.findall(r" (builds|FAILS)$", said, re.MULTILINE) == ["FAILS"] * 9


@pytest.mark.gpu
def test_the_graphs_that_tensorrt_rtx_is_said_to_get_wrong_are_wrong_and_their_controls_right(workers):
    if workers.machine.edition != "tensorrt-rtx" or not workers.machine.tensorrt.startswith("1.6."):
        pytest.skip("not-run: the findings are for TensorRT-RTX 1.6")
    said = subprocess.check_output([sys.executable, ROOT / "fixtures/findings/rtx_graphs.py"], text=True)
    answers = dict(line.split(": ")[:2] for line in said.splitlines())
    assert answers and all((answer == "right") == name.startswith("control") for name, answer in answers.items()), said


def shows(failure, done):
    """Return whether a reproduction failed with the symptom that the check had."""
    said = done.stdout + done.stderr
    if failure.symptom == "abort":
        return done.returncode == 128 + signal.SIGABRT and "[ERROR][Paddle2ONNX]" in said
    if failure.symptom != "error":
        return "FAILED | " in said
    if "Error merging shape info" in said and "FAILED | " in said:  # ONNX Runtime runs that, to a wrong shape
        return "Inferred shape and existing shape differ" in failure.reason
    if failure.reason.startswith("Paddle2ONNX gave no model"):
        return failure.reason.rpartition(") ")[2] in said
    node = re.search(r"(?:node name: |Name:')([\w.]+)", failure.reason)
    return (node[1] if node else "does not exist in the graph") in said


@needs_paddle2onnx
def test_each_finding_in_paddle2onnx_is_confirmed_by_its_reproduction(project):
    section = (ROOT / "docs/findings.md").read_text().partition("## Paddle2ONNX")[2].partition("\n## ")[0]
    cases = re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)
    run = project.pytest("--target=paddle2onnx", "-m", "convert", *(f"--case={case}" for case in cases)).run
    assert len(cases) >= 10 and run.counts() == {"failed": len(cases)}
    with ThreadPoolExecutor(2) as pool:
        confirmations = pool.map(reproduce, [each.reproduction for each in run.results.values()])
    for each, done in zip(run.results.values(), confirmations, strict=True):
        assert done.returncode and shows(each, done), (each.case, each.symptom, each.reason, done.stdout, done.stderr)


@needs_paddle2onnx
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_reproduction_of_a_paddle2onnx_mismatch_converts_the_model_itself(project, dtype):
    failure = project.pytest("--target=paddle2onnx", "-m", "convert", f"--case=cumsum-{dtype}-*reverse*").run
    folder = Path(next(each.reproduction for each in failure.results.values() if each.symptom == "mismatch"))
    (folder / "model.onnx").unlink()
    assert "FAILED | Output" in reproduce(folder).stdout


def test_the_replay_command_of_a_bundle_run_works_without_the_bundle(project):
    project.conformance("bundle", "--case=roll-fp32-past_extent", "-j1", "-o", "b.zip")
    replay = project.pytest("--bundle=b.zip", project.spoil("roll", "result + 1"), "-m", "convert").of("convert").replay
    (project.path / "b.zip").unlink()
    assert project.pytest(*shlex.split(replay)[1:]).of("convert").symptom == "mismatch"


@needs_paddle2onnx
@pytest.mark.new_process
def test_a_bundle_carries_conversions_to_a_host_with_no_paddle(project):
    chosen = (
        "--target=paddle2onnx",
        "--case=roll-fp32-past_extent",
        "--case=conv2d-fp32-nhwc",
        "--case=conv2d-fp16-sum4608",
    )
    assert project.conformance("bundle", *chosen, "-j1", "-o", "b.zip").status == 0
    (project.path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    run = project.pytest(*chosen, "--bundle=b.zip", "-m", "convert").run
    assert {each.case: each.symptom for each in run.results.values()} == {
        "roll-fp32-past_extent": "mismatch",
        "conv2d-fp32-nhwc": "abort",
        "conv2d-fp16-sum4608": None,
    }
    assert run.environment["paddle2onnx"]


@pytest.mark.new_process
def test_a_third_party_adds_a_target(project):
    (project.path / "theirs.py").write_text(
        "from conformance.targets.builtin import Builtin\nclass Theirs(Builtin):\n    name = 'theirs'\n"
    )
    (project.path / "theirs-1.dist-info").mkdir()
    (project.path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (project.path / "theirs-1.dist-info/entry_points.txt").write_text("[conformance.targets]\ntheirs = theirs:Theirs\n")
    passed = project.pytest("--target=theirs", "--case=roll-fp32-past_extent", "-m", "convert").of("convert")
    assert (passed.target, passed.outcome) == ("theirs", "passed")
