"""Files that each format version wrote must open, whole, for good. Never regenerate them: add a folder."""

import json
import lzma
from pathlib import Path

import pytest
from runs import case

from conformance.results import files, known_failures
from conformance.results.history import sources
from conformance.results.migration import ADDED
from conformance.runtime.plan import Plan
from conformance.stages.plan_store import PlanStore


def each_version_of(name):
    """Run the test on each folder that has this file. A folder holds only the formats that reached its version."""
    folders = sorted(path.parent for path in Path(__file__).with_name("stored").glob(f"*/{name}"))
    assert folders
    return pytest.mark.parametrize("folder", folders, ids=lambda folder: folder.name)


def unpacked(folder, name, tmp_path):
    (tmp_path / name).write_bytes(lzma.decompress((folder / f"{name}.xz").read_bytes()))
    return tmp_path / name


@each_version_of("results.jsonl.xz")
def test_results_and_history(folder, tmp_path):
    results, history = (unpacked(folder, name, tmp_path) for name in ("results.jsonl", "history.sqlite"))
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    run = files.read(results)
    opened = [each.to_json() for each in run.results.values()]
    assert [{name: each[name] for name in each.keys() - ADDED} for each in opened] == lines[1:-1] and not run.gaps
    kept = sources.gather([history], []).load("stored")
    assert (kept.results, kept.environment, kept.passed) == (run.results, run.environment, True)


@each_version_of("bundle.zip")
def test_bundle(folder, project):
    outcome = project.pytest(f"--bundle={folder / 'bundle.zip'}", "-m", "convert")
    assert outcome.status == 0 and outcome.run.counts() == {"passed": 2}


@each_version_of("known-failures.yaml")
def test_known_failures(folder):
    [rule] = known_failures.load([folder / "known-failures.yaml"], ["builtin"])
    assert (rule.symptom, rule.checks, list(rule.versions)) == ("mismatch", ("accuracy",), ["tensorrt-rtx"])


@each_version_of("plans")
def test_kept_plan(folder):
    engine, plugin = (plan := Plan.unpack(PlanStore(old=folder / "plans").fetch("builtin", case("a-case")).saved)).steps
    assert (engine.engine, plugin.workspace, plan.constants["w"].tolist()) == (b"an engine's bytes", 64, [0, 1, 2, 3])
    assert plugin.shapes == (None if folder.name == "v1" else [[["sum", ["extent", 0, 0], 1], 4]])
