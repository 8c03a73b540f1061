"""What a release engineer is told, night after night."""

import subprocess

from benchmarks import nights
from conformance.report import summary

FAILS_ONCE = """
import pathlib
from conformance.convert.registry import converter

@converter("softshrink")
def convert(graph, node):
    mark = pathlib.Path(__file__).with_name("has failed")
    x, limit = graph.term(node.inputs[0]), node["threshold"]
    divisor = 1 if mark.exists() else 0
    mark.touch()
    return (x - x.at_least(-limit).at_most(limit)) * (1 / divisor)
"""
LARGE_AT_FIRST = """
import pathlib
import numpy as np
from conformance.convert.registry import converter

@converter("softshrink")
def convert(graph, node):
    left = pathlib.Path(__file__).parents[1] / "large plans"
    count = int(left.read_text())
    left.write_text(str(count - 1))
    x, limit = graph.term(node.inputs[0]), node["threshold"]
    y = x - x.at_least(-limit).at_most(limit)
    return y.then("MatMul", np.eye(37, 5000)).then("MatMul", np.eye(5000, 37)) if count > 0 else y
"""
RECORD = """
from conformance.ops import F, op

@op("shrunk", dtypes=["fp32"])
def shrunk(case):
    return F.softshrink(case.input("x", (2, 37)), 0.5)
"""


def test_each_event_of_sixty_synthetic_nights_is_told_once_with_its_night_and_cause(tmp_path):
    told, alarms = {}, []
    for number, found in enumerate(nights.publish_all(tmp_path, seed=0)):
        alarms += [number] if found.verdict.exit_status and number else []
        told |= {(number, group.title): group for group in summary.groups(found) if group.is_new and number}
    [crept] = [number for number, title in told if title == "latency creep"]
    assert 1.01 ** (crept - nights.CREEP + 1) < 1.1
    assert alarms == [nights.STEP, crept, nights.UPGRADE]
    causes = {key: (group.since, group.alongside) for key, group in told.items()}
    assert causes == {
        (nights.STEP, "latency"): (f"synthetic-{nights.STEP}", ["tensorrt 1.6 → 1.7"]),
        (crept, "latency creep"): (f"synthetic-{nights.CREEP}", [f"plugin lerp c0 → c{crept - nights.CREEP + 1}"]),
        (nights.FIX, "fixed"): (f"synthetic-{nights.FIX}", ["commit aaaa → bbbb"]),
        (nights.FLAKY, "flaky check"): (f"synthetic-{nights.FLAKY}", []),
        (nights.UPGRADE, "new failure"): (f"synthetic-{nights.UPGRADE}", ["paddle2onnx 2.1.0 → 2.2.0"]),
    }


def test_a_new_failure_is_run_again_and_traced_to_the_plugin_folders_commit(project):
    def commit(converter):
        project.write("mine/convert.py", converter)
        git = ["git", "-C", project.path / "mine", "-c", "user.name=test", "-c", "user.email="]
        for command in (["init", "-q"], ["add", "op.py", "convert.py"], ["commit", "-qm", "A change"]):
            subprocess.run([*git, *command], check=True)
        return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True)[:7]

    project.write("mine/op.py", RECORD)
    chosen = ("--plugins=mine", "-m", "shrunk and convert", "--case=shrunk-fp32-static")
    commit(FAILS_ONCE.replace("else 0", "else 1"))
    project.pytest(*chosen).results.rename(project.path / "good.jsonl")

    (project.path / "mine/has failed").unlink()
    commit(FAILS_ONCE)
    flaky = project.pytest(*chosen, "--baseline=good.jsonl", "--only-new")
    assert (flaky.status, flaky.of("convert").attempts, flaky.of("convert").failed_attempts) == (0, 2, 1)
    assert "1 flaky" in flaky.output

    bad = commit(FAILS_ONCE.replace("= 1 if", "= 0 if"))
    broken = project.pytest(*chosen, "--baseline=good.jsonl", "--only-new")
    assert broken.status == 1 and "in all 3 attempts" in broken.output and f"→ {bad}" in broken.output
    broken.results.rename(project.path / "bad.jsonl")
    assert project.pytest(*chosen, "--baseline=bad.jsonl", "--only-new", "--retries=0").status == 0


def test_a_larger_plan_is_a_regression_only_if_it_repeats(project):
    def night(large_plans, *options):
        project.write("large plans", str(large_plans))
        chosen = ("--plugins=mine", "-m", "shrunk and build", "--case=shrunk-fp32-static", "--results=r.jsonl")
        project.pytest(*chosen, *options)
        return project.conformance("publish", "r.jsonl", "--history=history", "-o", "out", "--first-run", "--replace")

    project.write("mine/op.py", RECORD)
    project.write("mine/convert.py", LARGE_AT_FIRST)
    assert night(0).status == 0
    by_chance = night(2, "--baseline=history")
    assert by_chance.status == 0 and "bytes did not repeat" in by_chance.output
    for lasting in (night(99, "--baseline=history"), night(1, "--baseline=history", "--retries=0")):
        assert lasting.status == 1 and "regression: plan size" in lasting.output
    assert night(0, "--baseline=history", "--resume").status == 0


def test_a_shard_with_no_cases_leaves_the_run_complete(project):
    for shard in (1, 2):
        chosen = ("--case=roll-fp32-past_extent", "-m", "convert", f"--shard={shard}/2", "--run-id=night")
        project.pytest(*chosen, f"--results=shards/{shard}.jsonl")
    published = project.conformance("publish", "shards", "--history=history", "-o", "out", "--first-run")
    assert published.status == 0 and "1 passed" in published.output
