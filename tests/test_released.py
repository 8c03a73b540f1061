"""The cases and the stored files of earlier releases stay as they were."""

import hashlib
import json
import lzma
import shlex
import shutil
from pathlib import Path

import pytest

from conformance.cases import catalog
from conformance.cases.record import TIERS
from conformance.results import files
from conformance.results.migration import ADDED
from conformance.system import folders

RELEASED = Path(__file__).with_name("released")


def add_examples(project):
    """Copy the examples of the first release, with the changelog's one upgrade step."""
    shutil.copytree(RELEASED / "examples", project.path / "examples")
    project.edit("examples/lerp/convert.py", "conformance.convert.program", "conformance.program.model")


def test_every_op_of_the_second_release_keeps_its_cases(records):
    """A line gives an op, the number and digest of its cases at 3e60523, and the variants that it had then."""
    packed = (RELEASED.with_name("stored") / "v2/definitions.txt.xz").read_bytes()
    for line in lzma.decompress(packed).decode().splitlines():
        op, count, digest, *variants = line.split()
        released = [each for each in records.subjects(op).values() if not each.variant or each.variant.name in variants]
        cases = sorted((each.id, each.tier, each.definition) for each in released)
        assert (len(cases), hashlib.sha256(repr(cases).encode()).hexdigest()[:12]) == (int(count), digest), op


def test_every_case_keeps_its_id_tier_routes_and_definition():
    records = catalog.load(folders.discover([RELEASED / "examples"]))
    changed = []
    for line in lzma.decompress((RELEASED / "cases.txt.xz").read_bytes()).decode().splitlines():
        case, tier, definition, *routes = line.split()
        config = records.subject(case)
        same_tier = TIERS.index(config.tier) <= TIERS.index(tier)
        if not (same_tier and config.definition.startswith(definition) and set(routes) <= set(config.op.routes)):
            changed.append(case)
    assert changed == []


@pytest.mark.parametrize(
    ("name", "verdict"),
    [("night-1", "Partial"), ("model", "Partial"), ("require-gpu", "Failed"), ("nothing-ran", "Inconclusive")],
)
def test_a_result_file_opens_whole_and_gets_a_verdict(cli, name, verdict):
    path = RELEASED / f"{name}.jsonl"
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    opened = [each.to_json() for each in files.read(path).results.values()]
    assert [{name: each[name] for name in each.keys() - ADDED} for each in opened] == lines[1:-1]
    assert cli("report", path, "-o", "r.html")[1].startswith(verdict)


@pytest.mark.no_gpu
def test_a_history_goes_on_without_a_break(project):
    add_examples(project)
    history = project.path / "history.sqlite"
    history.write_bytes(lzma.decompress((RELEASED / "history.sqlite.xz").read_bytes()))
    first = files.read(RELEASED / "night-1.jsonl")
    assert "already in" in project.conformance("history", "add", RELEASED / "night-1.jsonl", "--db", history).output
    second = project.pytest(*shlex.split(first.selection), "--plugins=examples", f"--baseline={history}")
    assert "baseline night-1" in second.output and "new definition" not in second.output
    assert second.run.selection == first.selection
    assert {key: (each.definition, each.outcome) for key, each in second.run.results.items()} == {
        key: (each.definition, each.outcome) for key, each in first.results.items()
    }
    assert project.conformance("history", "add", second.results, "--db", history).status == 0


@pytest.mark.no_gpu
def test_the_examples_run_from_paddle_and_from_their_bundle(project):
    add_examples(project)
    examples = "--plugins=examples", "-m", "lerp or softshrink"
    for arguments in ([], [f"--bundle={RELEASED / 'examples.zip'}"]):
        outcome = project.pytest(*examples, *arguments)
        passed = {(each.op, each.check) for each in outcome.run.results.values() if each.outcome == "passed"}
        assert outcome.status == 0
        assert passed >= {(op, check) for op in ("lerp", "softshrink") for check in ("build", "contract")}


def test_a_model_keeps_its_definition_and_its_bundle_opens(cli):
    released = {key: each.definition for key, each in files.read(RELEASED / "model.jsonl").results.items()}
    for arguments in ([RELEASED / "small", "--shape=image=1x3x4x8"], [RELEASED / "model.zip"]):
        assert cli("check", *arguments, "--results=r.jsonl")[0] == 0
        assert {key: each.definition for key, each in files.read(Path("r.jsonl")).results.items()} == released


@pytest.mark.new_process
def test_a_third_party_target_runs_unchanged(project):
    project.write(
        "theirs.py",
        """
        from conformance.convert import whole
        from conformance.program import model
        from conformance.targets.base import CHECKS, Target
        from conformance.targets.builtin import Builtin
        from conformance.targets.via_onnx import OnnxTarget

        class ViaOnnx(OnnxTarget):
            name = "via-onnx"

            def convert(self, source):
                parsed = model.read(source.program, source.weights)
                return whole.to_onnx(parsed, source.precision).SerializeToString()

        class Bare(Target):
            name = "bare"
            checks = CHECKS[:3]

            def convert(self, source):
                return Builtin().convert(source)

            def build(self, converted, source):
                return Builtin().build(converted, source)

            def load(self, saved):
                return Builtin().load(saved)
        """,
    )
    project.write("theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1\n")
    entry_points = "[conformance.targets]\nvia-onnx = theirs:ViaOnnx\nbare = theirs:Bare\n"
    project.write("theirs-1.dist-info/entry_points.txt", entry_points)
    outcome = project.pytest(
        "--target=via-onnx", "--target=bare", "--case=roll-fp32-past_extent", "-m", "convert or build"
    )
    assert outcome.status == 0
    assert {key[1:]: each.outcome for key, each in outcome.run.results.items()} == {
        ("via-onnx", "convert"): "passed",
        ("via-onnx", "build"): "passed",
        ("bare", "convert"): "not-run",
        ("bare", "build"): "passed",
    }
