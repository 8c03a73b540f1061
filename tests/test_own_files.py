"""The suite replaces and deletes only what it wrote."""

import lzma
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import runs
import small_models
from small_models import write

from conformance.errors import BadInput
from conformance.system import outputs
from conformance.system.outputs import kinds

CASE = "--case=relu-fp32-static-shape37-usual"
EARLIER = Path(__file__).parent / "stored" / "outputs"
OWN = {
    "README.md": "# My project\n",
    "notes.md": "## Passed: my exam\n\nRun `make` to build.\nThen go home.\n",
    "page.html": '<!doctype html>\n<html lang="en"><title>Passed: my exam</title>\n',
    "pom.xml": '<?xml version="1.0"?>\n<project/>\n',
    "settings.json": '{"format": "png", "width": 640}\n',
    "lines.jsonl": '{"format": 2, "run": 5}\n',
    "brace": "{",
    "lib.so": "\x7fELF of mine",
}
FILE_OPTIONS = [
    *(["check", "linear", option] for option in ("--results", "--report", "--junit", "--markdown", "--write-bundle")),
    *(["run", CASE, option] for option in ("--results", "--report", "--junit", "--markdown", "--junitxml")),
    ["run", CASE, "--resume", "--results"],
    ["bundle", CASE, "-o"],
    ["report", "old.jsonl", "-o"],
    ["report", "old.jsonl", "-o", "new.html", "--markdown"],
    ["report", "old.jsonl", "-o", "new.html", "--junit"],
    ["history", "add", "old.jsonl", "--history"],
    ["publish", "old.jsonl", "-o", "out", "--history"],
    ["build-plugins", "-o"],
    ["mutate", "--state"],
    ["mutate", "--resume", "--state"],
]
FOLDER_OPTIONS = [
    (["check", "linear", "--dtype=fp16", "--export"], ["model.onnx", "model.engine", "model.onnx.previous"]),
    (["publish", "old.jsonl", "--history=kept", "-o"], ["report.html", "summary.md", "junit.xml.previous"]),
    (["history", "--history=old.sqlite", "export"], ["day1.jsonl"]),
    (["reduce", "old.jsonl", "-o"], ["round.zip", "state.zip"]),
    (["run", CASE, "--keep-plans"], ["builtin/relu-fp32-static-shape37-usual.plan"]),
]


def contents(*folders):
    return {path: path.read_bytes() for folder in folders for path in Path(folder).rglob("*") if path.is_file()}


def alias(target, draw):
    """Return the path, or another one that leads to the same file."""
    link = Path(f"link{draw.getrandbits(32)}{target.suffix}")
    match draw.choice(["plain", "absolute", "dots", "symbolic", "hard"]):
        case "absolute":
            return target.absolute()
        case "dots":
            return Path("mine", "..", target)
        case "symbolic":
            link.symlink_to(target)
        case "hard":
            link.hardlink_to(target)
        case _:
            return target
    return link


@pytest.fixture
def mine(cli):
    """The user's files, in the present folder."""
    small_models.linear()
    runs.save(Path(), runs.run(1, runs.result()), "old")
    assert cli("history", "add", "old.jsonl", "--history=old.sqlite")[0] == 0
    own = [write(Path("mine", name), text) for name, text in OWN.items()]
    return [*own, small_models.product("mine/model.onnx"), *Path("linear").iterdir()]


@pytest.mark.parametrize("seed", range(3))
def test_no_output_option_changes_a_byte_of_the_users_files(cli, mine, seed):
    draw, before = random.Random(seed), contents("mine", "linear")
    for words in FILE_OPTIONS:
        target = alias(draw.choice([path for path in mine if path.stat().st_size]), draw)
        assert cli(*words, target)[0] == 2, (words, target)
    for number, (words, names) in enumerate(FOLDER_OPTIONS):
        for name in names:
            (taken := Path(f"folder{number}-{names.index(name)}", name)).parent.mkdir(parents=True)
            shutil.copy(draw.choice(mine[: len(OWN) + 1]), taken)
            before |= contents(taken.parts[0])
            assert cli(*words, taken.parts[0])[0] == 2, (words, name)
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize("seed", range(2))
def test_no_output_replaces_an_input_of_its_run_though_the_suite_wrote_it(cli, mine, seed):
    draw = random.Random(seed)
    assert cli("check", "linear", "--checks=convert", "--write-bundle=in/model.zip", "--export=in")[0] == 0
    shutil.copy("old.jsonl", "in/day1.jsonl")
    shutil.copy("old.jsonl", "in/run.jsonl.previous")
    before = contents("in")
    old, bundle = (alias(Path("in", name), draw) for name in ("day1.jsonl", "model.zip"))
    for words in (
        ["check", "linear", "--baseline=in/day1.jsonl", "--results", old],
        ["check", "linear", "--baseline=in/run.jsonl.previous", "--results=in/run.jsonl"],
        ["check", "linear", "--onnx", alias(Path("in/model.onnx"), draw), "--export=in"],
        ["check", "linear", "--engine=in/model.engine", "--target=builtin", "--export=in"],
        ["check", "in/model.zip", "--write-bundle", bundle],
        ["run", CASE, "--steer-by=in/day1.jsonl", "--results", old],
        ["report", "in/day1.jsonl", "-o", old],
        ["history", "export", "in", "--history=in"],
    ):
        status, output = cli(*words)
        assert status == 2 and "also an input" in output, words
        assert contents("in") == before, words


@pytest.mark.parametrize("option, name", [("--results", "run.jsonl"), ("--markdown", "summary.md")])
def test_a_users_own_previous_copy_is_refused_and_kept(cli, option, name):
    write(f"{name}.previous", "My own copy.\n")
    status, output = cli("run", CASE, option, name)
    assert status == 2 and f"{name}.previous" in output and Path(f"{name}.previous").read_text() == "My own copy.\n"


def test_a_command_runs_twice_and_over_empty_files(cli):
    small_models.linear()
    names = {"--results": "r.jsonl", "--report": "r.html", "--junit": "r.xml", "--markdown": "r.md"}
    words = [word for pair in {**names, "--write-bundle": "r.zip"}.items() for word in pair]
    for name in words[1::2]:
        Path(name).touch()
    for _ in range(2):
        assert cli("check", "linear", "--dtype=fp16", "--export=deploy", *words)[0] == 0
        assert all(Path(name).stat().st_size for name in words[1::2]) and not list(Path().rglob("*.previous"))
    with Path("r.md").open("a") as summary:
        summary.write("My thoughts on this run.\n")
    assert cli("check", "linear", *words)[0] == 2
    with Path("deploy/model.onnx").open("ab") as edited:
        edited.write(b"\x32\x04mine")  # a doc string
    assert cli("check", "linear", "--dtype=fp16", "--export=deploy")[0] == 2


@pytest.mark.parametrize("release", ["60b324f", "3e60523"])
def test_the_outputs_of_earlier_releases_are_known_as_ours(tmp_path, release):
    known = {"html": kinds.PAGE, "md": kinds.SUMMARY, "xml": kinds.JUNIT, "onnx": kinds.EXPORT}
    stored = list((EARLIER / release).iterdir())
    assert len(stored) >= 3
    for packed in stored:
        (path := tmp_path / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
        assert [kind for kind in known.values() if kind.holds(path)] == [known[path.suffix[1:]]]
    for version in ("v1", "v2"):
        packed = EARLIER.parent / version / "results.jsonl.xz"
        (path := tmp_path / packed.stem).write_bytes(lzma.decompress(packed.read_bytes()))
        assert kinds.RESULTS.holds(path)
        assert kinds.BUNDLE.holds(EARLIER.parent / version / "bundle.zip")


def test_a_stream_is_written_to_and_keeps_what_it_held(tmp_path):
    runs.save(tmp_path, runs.run(1, runs.result()), "old")
    command = [sys.executable, "-m", "conformance", "report", "old.jsonl", "-o", "/dev/null", "--markdown=/dev/stdout"]
    with (tmp_path / "log").open("w") as log:
        print("before", file=log, flush=True)
        subprocess.run(command, cwd=tmp_path, stdout=log, check=True)
    lines = (tmp_path / "log").read_text().splitlines()
    assert lines[:2] == ["before", "## Passed: 1 passed"] and lines[-1].startswith("report: ")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", "old.jsonl"]


def test_results_can_go_to_a_pipe(cli):
    reading, writing = os.pipe()
    assert cli("run", CASE, "-m", "convert", f"--results=/dev/fd/{writing}")[0] == 0
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert '"verdict": "passed"' in pipe.read().splitlines()[-1]


def test_an_edited_reproduction_is_left_and_the_new_one_goes_beside_it(tmp_path):
    files = {"reproduce.sh": b"#!/bin/sh\n", "known-failures.yaml": b"reason: Say here what is wrong\n"}
    assert [outputs.write_new_folder(tmp_path / "cause", files).name for _ in range(2)] == ["cause", "cause"]
    write(tmp_path / "cause/known-failures.yaml", "reason: My own words\n")
    assert outputs.write_new_folder(tmp_path / "cause", files).name == "cause-2"
    assert "My own" in (tmp_path / "cause/known-failures.yaml").read_text()


def test_prune_deletes_only_what_the_suite_wrote_and_has_not_used(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("CONFORMANCE_CACHE", str(tmp_path / "cache"))
    small_models.linear()
    assert cli("check", "linear", "--checks=convert", "--onnx", small_models.product("wrong.onnx", 2))[0] == 1
    [run] = Path(".conformance").iterdir()
    [reproduction] = (run / "reproductions").iterdir()
    cached, kept = set(contents("cache/references")), set(contents(run))
    names = ["cache/references/thesis.bib", f"cache/references/{'0' * 32}", "cache/kernels/mine/blur.cu"]
    own = {write(name, "My own work.\n") for name in (*names, run / "notes.txt", reproduction / "inputs.json")}

    def left(*options):
        assert cli("prune", *options)[0] == 0
        return {path for path in cached | kept | own if path.exists()}

    assert cached and left("--runs") == cached | kept | own
    for path in cached | kept | own:
        os.utime(path, (time.time() - 40 * 86400,) * 2)
    assert left("--runs", "--dry-run") == cached | kept | own
    assert left() == kept | own
    assert left("--runs") == own


def test_a_history_folder_keeps_the_users_files(cli):
    own = [write(name, "Mine.\n") for name in ("kept/.partial-notes/a.txt", "kept/.partial-abcdefgh/a.txt")]
    runs.save(Path(), runs.run(1, runs.result()), "old")
    assert cli("publish", "old.jsonl", "--history=kept", "-o", "out", "--first-run")[0] == 0
    assert all(path.exists() for path in own)


def test_a_file_that_turns_up_after_the_claim_is_still_safe(tmp_path):
    outputs.claim([(tmp_path / "page.html", kinds.PAGE)])
    write(tmp_path / "page.html", "Mine.\n")
    with pytest.raises(BadInput, match="will not be overwritten"):
        outputs.write(tmp_path / "page.html", kinds.PAGE, "ours")


@pytest.mark.parametrize(
    "words",
    [
        ["run", CASE, "--known-failures"],
        ["run", CASE, "--regressions"],
        ["run", CASE, "--baseline"],
        ["check", "model", "--onnx"],
        ["report", "-o", "page.html"],
    ],
    ids=lambda words: words[-1],
)
def test_a_huge_file_is_refused_by_its_size(cli, words):
    with Path("huge").open("wb") as file:
        file.truncate(3 * 2**30)
    status, output = cli(*words, "huge")
    assert status == 2 and "3.00 GiB, and the limit is" in output
