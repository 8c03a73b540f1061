"""Files that each format version wrote must open, whole, for good. Never regenerate them: add a folder."""

import json
from pathlib import Path

import pytest
from runs import result

from conformance.checks.plan_store import PlanStore
from conformance.history import sources
from conformance.results import files
from conformance.runtime.plan import Plan
from conformance.session import known_failures


def each_version_of(name):
    """Run the test on each folder that has this file. A folder holds only the formats that reached its version."""
    folders = sorted(path.parent for path in Path(__file__).with_name("stored").glob(f"*/{name}"))
    assert folders
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


@each_version_of("results.jsonl")
def test_results_and_history(folder):
    lines = [json.loads(line) for line in (folder / "results.jsonl").read_text().splitlines()]
    run = files.read(folder / "results.jsonl")
    assert [each.to_json() for each in run.results.values()] == lines[1:-1] and not run.gaps
    kept = sources.gather([folder / "history.sqlite"], []).load("stored")
    assert (kept.results, kept.environment, kept.passed) == (run.results, run.environment, True)


@each_version_of("bundle.zip")
def test_bundle(folder, checkout):
    outcome = checkout.pytest(f"--bundle={folder / 'bundle.zip'}", "-m", "convert")
    assert outcome.status == 0 and outcome.run.counts() == {"passed": 2}


@each_version_of("known-failures.yaml")
def test_known_failures(folder):
    [rule] = known_failures.load([folder / "known-failures.yaml"], ["builtin"])
    assert (rule.symptom, rule.checks, list(rule.versions)) == ("mismatch", ("accuracy",), ["tensorrt-rtx"])


@each_version_of("plans")
def test_kept_plan(folder):
    engine, plugin = (plan := Plan.unpack(PlanStore(old=folder / "plans").fetch(result("a-case")).saved)).steps
    assert (engine.engine, plugin.workspace, plan.constants["w"].tolist()) == (b"an engine's bytes", 64, [0, 1, 2, 3])
    assert plugin.shapes == (None if folder.name == "v1" else [[["sum", ["extent", 0, 0], 1], 4]])
