"""From a failure to its cause, its reproduction and a fixed case; and the findings that the docs list."""

import dataclasses
import importlib.metadata
import importlib.util
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from runs import result

from conformance import folders, outputs
from conformance.checks.case_run import CaseRun
from conformance.checks.registry import perform
from conformance.diagnose import reproduction
from conformance.diagnose.causes import causes
from conformance.errors import BadInput
from conformance.matrix.case import Case
from conformance.session import fixed_cases
from conformance.targets.builtin import Builtin
from conftest import ROOT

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
    case_run = CaseRun(workers, Builtin(folders.discover()), Case(records.config(case)))
    for check in ("convert", "build"):
        as_if_failed = dataclasses.replace(perform(case_run, check), symptom="error")
        done = reproduce(outputs.write_new_folder(tmp_path / check, reproduction.files(case_run, as_if_failed)))
        assert done.returncode == 0, done.stdout + done.stderr


def test_the_search_shrinks_a_failure_between_the_axes_values_and_writes_a_fixed_case(checkout):
    # The matrix shifts by 1, -2, 0, 11 and 4, so only the search can meet this.
    checkout.edit(
        "conformance/convert/ops/movement.py",
        "graph.range(size) + offset",
        "graph.range(size) + offset + (4 < shift < 11)",
    )
    assert checkout.pytest("-m", "roll and convert").status == 0
    search = checkout.pytest("-m", "fuzz and roll", "--fuzz-time=60", "--seed=1").of("fuzz")
    assert (
        search.symptom == "mismatch" and search.reason.startswith("roll-fp32-static-") and "-shift5," in search.reason
    )
    replayed = checkout.pytest(*shlex.split(search.replay)[1:])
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


@needs_paddle2onnx
def test_each_finding_in_paddle2onnx_is_confirmed_by_its_reproduction(checkout):
    section = (ROOT / "docs/findings.md").read_text().partition("## Paddle2ONNX")[2].partition("\n## ")[0]
    cases = re.findall(r"^\| `([^`]+)` \|", section, re.MULTILINE)
    run = checkout.pytest("--target=paddle2onnx", "-m", "convert", *(f"--case={case}" for case in cases)).run
    assert len(cases) >= 10 and run.counts() == {"failed": len(cases)}
    with ThreadPoolExecutor(2) as pool:
        confirmations = pool.map(reproduce, [each.reproduction for each in run.results.values()])
    for each, done in zip(run.results.values(), confirmations, strict=True):
        assert done.returncode not in (0, 126, 127), each.case
        assert each.symptom != "mismatch" or "FAILED | Output" in done.stdout, each.case


@needs_paddle2onnx
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
def test_the_reproduction_of_a_paddle2onnx_mismatch_converts_the_model_itself(checkout, dtype):
    failure = checkout.pytest("--target=paddle2onnx", "-m", "convert", f"--case=cumsum-{dtype}-*reverse*").run
    folder = Path(next(each.reproduction for each in failure.results.values() if each.symptom == "mismatch"))
    (folder / "model.onnx").unlink()
    assert "FAILED | Output" in reproduce(folder).stdout


def test_the_replay_command_of_a_bundle_run_works_without_the_bundle(checkout):
    checkout.edit("conformance/convert/ops/movement.py", "graph.range(size) + offset", "graph.range(size)")
    checkout.conformance("bundle", "--case=roll-fp32-past_extent", "-j1", "-o", "b.zip")
    replay = checkout.pytest("--bundle=b.zip", "-m", "convert").of("convert").replay
    (checkout.path / "b.zip").unlink()
    assert checkout.pytest(*shlex.split(replay)[1:]).of("convert").symptom == "mismatch"


@needs_paddle2onnx
def test_a_bundle_carries_conversions_to_a_host_with_no_paddle(checkout):
    chosen = (
        "--target=paddle2onnx",
        "--case=roll-fp32-past_extent",
        "--case=conv2d-fp32-nhwc",
        "--case=conv2d-fp16-sum4608",
    )
    assert checkout.conformance("bundle", *chosen, "-j1", "-o", "b.zip").status == 0
    (checkout.path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    run = checkout.pytest(*chosen, "--bundle=b.zip", "-m", "convert").run
    assert {each.case: each.symptom for each in run.results.values()} == {
        "roll-fp32-past_extent": "mismatch",
        "conv2d-fp32-nhwc": "abort",
        "conv2d-fp16-sum4608": None,
    }
    assert run.environment["paddle2onnx"]


def test_a_third_party_adds_a_target(checkout):
    (checkout.path / "theirs.py").write_text(
        "from conformance.targets.builtin import Builtin\nclass Theirs(Builtin):\n    name = 'theirs'\n"
    )
    (checkout.path / "theirs-1.dist-info").mkdir()
    (checkout.path / "theirs-1.dist-info/METADATA").write_text("Name: theirs\nVersion: 1\n")
    (checkout.path / "theirs-1.dist-info/entry_points.txt").write_text(
        "[conformance.targets]\ntheirs = theirs:Theirs\n"
    )
    passed = checkout.pytest("--target=theirs", "--case=roll-fp32-past_extent", "-m", "convert").of("convert")
    assert (passed.target, passed.outcome) == ("theirs", "passed")
