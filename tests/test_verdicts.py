"""Every place that shows a run's verdict shows the same one, and none is green without evidence."""

import json
import re
from xml.etree import ElementTree

import pytest
from project import PYTEST_PID
from runs import result, run, save

ROLL = "--case=roll-fp32-past_extent"
STATUS = {"passed": 0, "partial": 0, "inconclusive": 1, "failed": 1, "incomplete": 1}
HEADING = "|".join(name.capitalize() for name in STATUS)
WRONG_ROLL = """
    from conformance.convert.registry import converter

    @converter("roll")
    def roll(graph, node):
        {}
"""


def in_terminal(output):
    return re.search(rf"^({HEADING}): ", output, re.MULTILINE)[1].lower()


def in_page(path):
    return re.search(r"<h1>(\w+)", path.read_text())[1].lower()


def in_result_file(path):
    return json.loads(path.read_text().splitlines()[-1]).get("verdict")


def in_junit(path):
    root = ElementTree.parse(path).getroot()
    verdict = root.find(".//property[@name='verdict']").get("value")
    suite = next(root.iter("testsuite"))
    assert (int(suite.get("failures")) > 0) == bool(STATUS[verdict])
    return verdict


def in_markdown(path):
    return re.match(r"## (\w+)", path.read_text())[1].lower()


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("verdict", "arguments", "converter"),
    [
        ("passed", ["-m", "convert"], None),
        ("partial", [], None),
        ("inconclusive", ["-m", "accuracy"], None),
        ("failed", ["-m", "convert"], "return graph.term(node.inputs[0])"),
        pytest.param(
            "incomplete",
            [],
            f"import os, time; os.kill({PYTEST_PID}, 2); time.sleep(60)",
            marks=pytest.mark.new_process,
        ),
    ],
)
def test_all_outputs_agree(project, verdict, arguments, converter):
    if converter:
        project.write("mine/convert.py", WRONG_ROLL.format(converter))
        arguments = [*arguments, "--plugins=mine"]
    outcome = project.pytest(ROLL, *arguments, "--junit=ours.xml", "--junitxml=pytests.xml", "--markdown=run.md")
    again = project.conformance(
        "report", "results.jsonl", "-o", "again.html", "--junit=again.xml", "--markdown=again.md"
    )
    shown = [
        *map(in_terminal, (outcome.output, again.output)),
        in_result_file(outcome.results),
        *(in_page(project.path / name) for name in ("results.html", "again.html")),
        *(in_junit(project.path / name) for name in ("ours.xml", "pytests.xml", "again.xml")),
        *(in_markdown(project.path / name) for name in ("run.md", "again.md")),
    ]
    assert set(shown) == {verdict} and outcome.status == STATUS[verdict]
    assert ("still unproved: accuracy of 1 case, serialization of 1 case" in outcome.output) == (verdict == "partial")


def test_a_model_of_which_nothing_could_be_checked_is_inconclusive(cli, saved_models, tmp_path):
    status, output = cli("check", saved_models / "deep", "--target=paddle-trt", "--checks=build", "--results=r.jsonl")
    assert (status, in_terminal(output), in_page(tmp_path / "r.html")) == (1, "inconclusive", "inconclusive")


def test_a_model_that_passes_does_not_answer_for_an_unsupported_one(cli, saved_models, tmp_path):
    models = saved_models / "模型 one", saved_models / "odd"
    status, output = cli("check", *models, "--shape=image=1x3x2x8", "--results=r.jsonl")
    assert (status, in_page(tmp_path / "r.html")) == (1, "inconclusive")
    assert "builtin does not support model-odd-fp32" in output


@pytest.mark.parametrize("results", [[], [result(outcome="not-run")], [result(outcome="unsupported")]])
def test_a_first_run_in_which_nothing_ran_is_no_pass_and_no_baseline(cli, tmp_path, results):
    status, output = cli("publish", save(tmp_path, run(1, *results)), "--history=h", "-o", "out", "--first-run")
    assert (status, in_terminal(output)) == (1, "inconclusive")
    assert "no baseline" in cli("publish", save(tmp_path, run(2, result())), "--history=h", "-o", "out")[1]


def test_our_converter_that_refuses_a_valid_case_fails(project):
    refusing = project.spoil("roll", before="from conformance.errors import Unsupported; raise Unsupported('no')")
    outcome = project.pytest(ROLL, refusing, "-m", "convert")
    assert (outcome.status, outcome.of("convert").symptom) == (1, "refused")


@pytest.mark.no_gpu
def test_an_unmet_require_gpu_stays_failed_in_every_later_report(project):
    assert project.pytest(ROLL, "--require-gpu").status == 1
    project.conformance("history", "add", "results.jsonl", "--db=h.sqlite")
    for source in ("results.jsonl", "h.sqlite"):
        assert in_terminal(project.conformance("report", source, "-o", "r.html").output) == "failed"


def test_a_regression_stays_failed_in_a_report_without_the_baseline(project):
    first = project.pytest(ROLL, "-m", "build")
    size = first.of("build").plan_bytes
    project.write("old.jsonl", first.results.read_text().replace(f'"plan_bytes": {size}', '"plan_bytes": 9'))
    gated = project.pytest(ROLL, "-m", "build", "--baseline=old.jsonl")
    assert (gated.status, in_result_file(gated.results)) == (1, "failed")
    assert "1 regression against" in project.conformance("report", "results.jsonl", "-o", "r.html").output


@pytest.mark.new_process
def test_a_killed_xdist_process_makes_the_run_incomplete(project):
    kill_once = (
        f"import os; os.path.exists('k') or (open('k', 'w'), os.kill({PYTEST_PID}, 9)); return ours(graph, node)"
    )
    ours = "    from conformance.convert.ops.movement import roll as ours\n"
    project.write("mine/convert.py", ours + WRONG_ROLL.format(kill_once))
    outcome = project.pytest(ROLL, "-m", "convert", "--plugins=mine", "-n1")
    assert (outcome.status, in_page(project.path / "results.html")) == (1, "incomplete")
    assert "a pytest process died" in outcome.output


def test_stopping_at_the_first_failure_is_failed_and_no_baseline(project):
    project.write("mine/convert.py", WRONG_ROLL.format("return graph.term(node.inputs[0])"))
    outcome = project.pytest(ROLL, "--plugins=mine", "-x")
    assert (outcome.status, in_result_file(outcome.results)) == (1, "failed") and outcome.run.gaps


@pytest.mark.parametrize(
    ("new", "verdict"),
    [
        (run(2, result(), result("op-b", outcome="failed")), "failed"),  # as it did in the baseline
        (run(2, result(), gpu="GPU B"), "inconclusive"),
        (run(2, result("op-other"), selection="-k other"), "inconclusive"),
        (run(2, result(definition="edited"), selection="-k a"), "inconclusive"),
        (run(2, result(), selection="-k a"), "passed"),
    ],
)
def test_compare_exits_as_its_verdict_says(cli, tmp_path, new, verdict):
    old = run(1, result(), result("op-b", outcome="failed"))
    status, output = cli("compare", save(tmp_path, old), save(tmp_path, new))
    assert (status, in_terminal(output)) == (STATUS[verdict], verdict)


def test_compare_refuses_three_runs_and_takes_shards(cli, tmp_path):
    files = [save(tmp_path, run(day, result())) for day in (1, 2, 3)]
    status, output = cli("compare", *files)
    assert status == 2 and "2 runs (day2, day3)" in output
    shards = [save(tmp_path, run(4, result(case), shard=f"{i}/2"), case) for i, case in ((1, "op-fp16-a"), (2, "op-b"))]
    assert cli("compare", files[0], *shards)[0] == 0


def test_a_finished_run_is_not_resumed_under_other_versions(project):
    finished = project.pytest(ROLL, "-m", "convert")
    text = re.sub(r'"tensorrt": "[^"]*"', '"tensorrt": "0.1"', finished.results.read_text())
    finished.results.write_text(text)
    outcome = project.pytest(ROLL, "-m", "convert", "--resume")
    [line] = outcome.output.splitlines()
    assert outcome.status == 2 and "its tensorrt has changed from 0.1" in line and finished.results.read_text() == text


def test_an_earlier_green_result_is_moved_aside_and_not_lost(project):
    green = project.pytest(ROLL, "-m", "convert").results.read_text()
    project.environment["CONFORMANCE_TENSORRT"] = "trt"
    outcome = project.pytest(ROLL, "-m", "convert")
    assert not outcome.results.exists() and not (project.path / "results.html").exists()
    assert (project.path / "results.jsonl.previous").read_text() == green
    del project.environment["CONFORMANCE_TENSORRT"]
    assert project.pytest(ROLL, "-m", "convert").status == 0 and not list(project.path.glob("*.previous"))
