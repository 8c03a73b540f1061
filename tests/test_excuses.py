"""A rule, `--only-new` and "flaky" each excuse one symptom, at about the size that was recorded."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import runs
import yaml
from small_models import write

from conformance.errors import VALUE_SYMPTOMS
from conformance.results import known_failures
from conformance.results.history import gates
from conformance.stages import provenance
from conformance.system import paths

CASE = "relu-fp32-static-shape37-usual"
OTHER = runs.result("op-fp16-b", budget_used=0.1)
PASS = runs.result(budget_used=0.1)


def failure(symptom="mismatch", **fields):
    return runs.result(outcome="failed", symptom=symptom, **{"reason": "It is wrong.", **fields})


def rule_file(path="rules.yaml", **fields):
    rule = {"name": "mine", "target": "builtin", "checks": "accuracy", "symptom": "mismatch", "reason": "A fault."}
    lines = [f"{name}: {value}" for name, value in (rule | fields).items()]
    return write(path, "format: 1\nrules:\n  - " + "\n    ".join(lines) + "\n")


def nights(cli, *results):
    """Publish a night for each result, and return their exit statuses."""
    files = [runs.save(Path(), runs.run(day, result, OTHER)) for day, result in enumerate(results, 1)]
    return [cli("publish", file, "--history=kept", "-o", "out", "--only-new", "--first-run")[0] for file in files]


@pytest.mark.parametrize(
    "before, after, status",
    [
        (failure(budget_used=600), failure(budget_used=610), 0),
        (failure(budget_used=600), failure(budget_used=1e9), 1),
        (failure("bias", budget_used=0.5, bias_used=2), failure("bias", budget_used=0.9, bias_used=40), 1),
        (failure(budget_used=1e9, error_l2=0.001), failure(budget_used=1e9, error_l2=0.9), 1),
        (failure("error", reason="no tactic for conv_1"), failure("error", reason="no tactic for conv_2"), 0),
        (failure("error", reason="no tactic for conv_1"), failure("error", reason="the weights are missing"), 1),
        (PASS, failure("out-of-memory", attempts=2, failed_attempts=1), 0),
        (PASS, failure(budget_used=50, attempts=2, failed_attempts=1), 1),
        (PASS, failure("unwritten", attempts=3, failed_attempts=2), 1),
    ],
)
def test_only_new_excuses_the_same_failure_and_no_other(cli, before, after, status):
    files = [runs.save(Path(), runs.run(day, each, OTHER)) for day, each in ((1, before), (2, after))]
    assert cli("compare", *files, "--only-new")[0] == status


def test_an_excused_failure_cannot_grow_night_by_night(cli):
    assert nights(cli, *(failure(budget_used=10 * 2**night) for night in range(4)))[1:] == [0, 1, 1]


def test_a_hiccup_excuses_no_later_failure_of_another_kind(cli):
    hiccup = failure("out-of-memory", attempts=2, failed_attempts=1)
    for symptom in ("mismatch", "abort"):
        lasting = failure(symptom, attempts=3, failed_attempts=3)
        assert nights(cli, PASS, hiccup, PASS, *[lasting] * 4) == [0, 0, 0, 1, 1, 1, 1]
        for file in Path("kept").iterdir():
            file.unlink()


def test_a_flaky_failure_that_comes_to_stay_does_not_become_the_baseline(cli):
    once, lasting = (failure("hang", attempts=3, failed_attempts=count) for count in (1, 3))
    assert nights(cli, PASS, once, *[lasting] * 5) == [0, 0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    "fields, found, outcome",
    [
        ({"cases": "op-*"}, failure(dtype="fp32", budget_used=30, error_l2=1e-4), "known"),
        ({"cases": "op-*"}, failure(dtype="fp32", budget_used=1e8, error_l2=999), "failed"),
        ({"cases": "op-fp16-?"}, failure(dtype="fp16", budget_used=80, error_l2=0.01), "failed"),
        ({"cases": "op-*", "symptom": "bias"}, failure("bias", dtype="bf16", bias_used=2, error_l2=0.3), "failed"),
        ({"cases": "op-*", "most_budget": "1e8"}, failure(dtype="fp32", budget_used=1e8, error_l2=999), "known"),
        ({"cases": "op-fp16-a"}, failure(dtype="fp32", budget_used=1e8), "known"),
    ],
)
def test_a_rule_with_a_wildcard_excuses_no_gross_error_unless_it_says_so(tmp_path, fields, found, outcome):
    rules = known_failures.load([rule_file(tmp_path / "rules.yaml", **fields)], ["builtin"])
    known_failures.apply(rules, found, {})
    assert found.outcome == outcome and ("add `most_budget: " in found.reason) == (outcome == "failed")


def test_a_rule_for_nan_excuses_no_other_wrong_value(tmp_path):
    rules = known_failures.load([rule_file(tmp_path / "rules.yaml", cases="op-*", most_error=0.05)], ["builtin"])
    for error, outcome in ((0.001, "known"), (0.7, "failed")):
        known_failures.apply(rules, found := failure(budget_used=1e9, error_l2=error), {})
        assert found.outcome == outcome


def test_each_of_our_own_rules_for_wrong_values_has_a_bound():
    rules = yaml.safe_load((paths.FIXTURES / "known-failures.yaml").read_text())["rules"]
    bounds = {"most_budget", "most_error"}
    assert [rule["name"] for rule in rules if rule["symptom"] in VALUE_SYMPTOMS and not bounds & rule.keys()] == []


@pytest.mark.parametrize("text, value", [("TRUE", True), ("yes", True), ("False", False), ("off", False)])
def test_a_rule_takes_any_of_yamls_truth_values(tmp_path, text, value):
    [rule] = known_failures.load([rule_file(tmp_path / "rules.yaml", cases="op", sometimes=text)], ["builtin"])
    assert rule.sometimes is value


BROKEN = """
from conformance.convert.registry import converter

@converter("relu")
def convert(graph, node):
    raise RuntimeError("my converter is broken")
"""


def test_resume_judges_by_the_present_rules(cli):
    write("mine/convert.py", BROKEN)
    rule_file(cases=CASE, checks="convert", symptom="error")
    words = ["run", "--case", CASE, "-m", "convert", "--results=run.jsonl", "--resume"]
    assert cli(*words, "--plugins=mine", "--known-failures=rules.yaml")[0] == 0
    assert cli(*words, "--plugins=mine")[0] == 1
    Path("run.jsonl").unlink()
    assert cli(*words)[0] == 0
    status, output = cli(*words, "--known-failures=rules.yaml")
    assert status == 1 and "unexpected-pass" in output


def test_a_run_from_a_bundle_resumes(cli):
    cli("bundle", "--case", CASE, "-o", "b.zip")
    words = ["run", "--bundle=b.zip", "-m", "convert or build", "--results=run.jsonl", "--resume"]
    cli(*words)
    write("run.jsonl", "".join(Path("run.jsonl").read_text().splitlines(keepends=True)[:2]))
    status, output = cli(*words)
    assert status == 0 and "2 passed" in output


def test_resume_notices_edits_that_no_commit_shows(cli, monkeypatch):
    words = ["run", "--case", CASE, "-m", "convert", "--results=run.jsonl", "--resume", "--plugins=mine"]
    write("mine/compiled.py", "")
    write("mine/tuning.json", "{}")
    assert cli(*words)[0] == 0
    write("mine/tuning.json", '{"tile": 8}')
    status, output = cli(*words)
    assert status == 2 and "plugin mine has changed" in output
    write("mine/tuning.json", "{}")
    assert cli(*words)[0] == 0
    edited = shutil.copytree(paths.PLUGINS, Path("plugins").absolute())
    write(edited / "dcnv2/tuned.json", "{}")
    monkeypatch.setattr(provenance, "paths", SimpleNamespace(PACKAGE=paths.PACKAGE, PLUGINS=edited))
    status, output = cli(*words)
    assert status == 2 and "own code has been edited" in output


def timed_run(day, samples):
    return runs.run(day, *(runs.result(f"op-{n}", "latency", latency_us=list(each)) for n, each in enumerate(samples)))


@pytest.mark.parametrize("seed", range(5))
def test_a_twofold_slowdown_is_flagged_however_it_scatters_and_one_outlier_is_not(seed):
    random = np.random.default_rng(seed)
    before, after = random.normal(100, 0.5, (2, 1000, 5))
    for case in range(20):  # the median is twofold, and the other samples lie anywhere above the old ones
        low, high = random.uniform(before[case].max() + 0.01, 200, 2), 200 * np.exp(random.exponential(2, 2))
        after[case] = random.permutation([*low, 200, *high])
    after[20:60, 0] *= random.uniform(2, 50, 40)
    before[60:100, 0] *= random.uniform(2, 50, 40)
    before[0, 0] = 500
    changes = gates.changes(timed_run(1, before.tolist()), timed_run(2, after.tolist()))
    assert sorted(change.key[0] for change in changes) == sorted(f"op-{case}" for case in range(20))


def test_a_time_that_nothing_was_compared_with_is_said_to_be_unproved(cli):
    old, new = runs.save(Path(), runs.run(1, OTHER)), runs.save(Path(), runs.run(2, OTHER, runs.timed(100)))
    assert "still unproved: the latency of 1 case" in cli("compare", old, new)[1]
    assert "1 case timed, and compared with nothing" in cli("publish", new, "--history=h", "-o", "o", "--first-run")[1]
