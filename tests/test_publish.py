"""`conformance publish`, and the history folder that it keeps."""

import dataclasses
import resource
import shutil
import signal
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from project import ROOT
from runs import result, run, save, timed

from conformance.results import files
from conformance.results.runs import timestamp

KILLED_AT_A_WRITE = """
import os, signal, sys
from conformance.cli import main

left = int(sys.argv.pop(1))

def count(event, arguments):
    global left
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.rename", "os.remove", "os.mkdir", "os.rmdir"):
        left -= 1
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(count)
sys.exit(main(sys.argv[1:]))
"""
PLACES = ("--history", "history", "-o", "out")


def failed(case, **fields):
    return result(case, outcome="failed", symptom="mismatch", reason="wrong", **fields)


@pytest.fixture
def publish(cli, tmp_path):
    def call(made, *options):
        return cli("publish", save(tmp_path / "new", made), *PLACES, *options)

    return call


def kept(folder):
    return {path.name: path.read_bytes() for path in (folder / "history").iterdir()}


def test_other_results_under_a_kept_name_are_refused_unless_they_are_to_replace_it(publish, cli, tmp_path):
    assert publish(run(1, timed(100)), "--first-run", "--promote")[0] == 0
    before = kept(tmp_path)
    status, said = publish(run(2, timed(300), name="day1"))
    assert status == 2 and "day1" in said and kept(tmp_path) == before
    assert publish(run(1, timed(100)), "--first-run")[0] == 0  # the same night again
    publish(run(2, timed(300), name="day1"), "--replace", "--first-run")
    [line] = cli("history", "list", "--history", "history")[1].splitlines()
    assert "2026-03-02" in line and "promoted" not in line


def test_a_kill_before_any_write_loses_nothing(publish, cli, tmp_path):
    publish(run(1, timed(100)), "--first-run")
    before, night = kept(tmp_path), save(tmp_path / "new", run(2, timed(100)))
    for writes in range(100):
        command = [sys.executable, "-B", "-c", KILLED_AT_A_WRITE, str(writes), "publish", night, *PLACES]
        status = subprocess.run(command, capture_output=True).returncode
        assert cli("publish", night, *PLACES)[0] == 0
        after = kept(tmp_path)
        [added] = after.keys() - before.keys()
        assert before.items() <= after.items() and len(files.read(tmp_path / "history" / added).results) == 1
        if status != -signal.SIGKILL:
            break
        (tmp_path / "history" / added).unlink()
    assert status == 0 and writes > 5


@pytest.mark.parametrize("room", [0, 200])
def test_a_full_disk_loses_nothing(publish, cli, tmp_path, room):
    publish(run(1, timed(100)), "--first-run")
    before, night = kept(tmp_path), save(tmp_path / "new", run(2, timed(100)))
    done = subprocess.run(
        [sys.executable, "-B", "-m", "conformance", "publish", night, *PLACES],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 2 and "Traceback" not in done.stderr and kept(tmp_path) == before
    assert cli("publish", night, *PLACES)[0] == 0


def test_a_folder_of_the_first_release_opens_whole_also_with_the_empty_file_of_a_full_disk(publish, cli, tmp_path):
    old = ROOT / "tests/released/night-1.jsonl"
    (tmp_path / "history").mkdir()
    shutil.copy(old, tmp_path / "history")
    (tmp_path / "history/night-2.jsonl").touch()
    later = dataclasses.replace(files.read(old), id="night-2", started="2030-01-01T00:00:00.000+00:00")
    status, said = publish(later)
    assert status == 0 and f"baseline {files.read(old).id}" in said and "holds nothing" in said
    assert (tmp_path / "history/night-1.jsonl").read_bytes() == old.read_bytes()


def test_with_only_new_an_old_failure_is_known_and_a_new_one_comes_first(publish, cli, tmp_path):
    publish(run(1, result("op-a"), result("op-z")), "--first-run")
    assert publish(run(2, failed("op-a"), result("op-z"), commit="b"), "--only-new", "--promote")[0] == 1
    third = run(3, failed("op-a"), result("op-z"), commit="b")
    status, said = publish(third, "--only-new")
    assert status == 0 and "Nothing is new" in said and "still failing (1) since day2, with commit a → b" in said
    assert publish(third)[0] == 1
    compared = [tmp_path / f"new/day{day}.jsonl" for day in (2, 3)]
    assert (cli("compare", *compared)[0], cli("compare", *compared, "--only-new")[0]) == (1, 0)
    status, said = publish(run(4, failed("op-a"), failed("op-z"), commit="b"), "--only-new")
    assert status == 1
    for text in (said, (tmp_path / "out/summary.md").read_text().replace("\\", "")):
        assert text.index("op-z") < text.index("op-a") and "builtin" in text


def test_a_flaky_check_shows_its_rate_also_on_a_night_when_it_passes(publish, tmp_path):
    publish(run(1, result()), "--first-run")
    publish(run(2, failed("op-fp16-a", attempts=2, failed_attempts=1)), "--only-new")
    status, said = publish(run(3, result()), "--only-new")
    assert status == 0 and "Partial: 0 regressions, 1 flaky" in said and "failed in 1 of 3 runs, last in day2" in said


def test_a_run_in_a_folder_can_be_promoted(publish, cli):
    publish(run(1, timed(100)), "--first-run")
    assert publish(run(2, timed(120)))[0] == 1
    assert cli("history", "promote", "day2", "--history", "history")[0] == 0
    status, said = publish(run(3, timed(120)))
    assert status == 0 and "baseline day2" in said


def test_thinning_keeps_steps_promoted_runs_and_a_run_of_each_week(publish, cli, tmp_path):
    for day in range(40):
        made = run(1, timed(100 if day < 10 else 80), name=f"n{day}")
        made.started = timestamp(datetime(2026, 1, 5, tzinfo=UTC) + timedelta(day))
        publish(made, "--first-run", *(["--promote"] if day in (3, 38) else []))
    steps, before = cli("history", "steps", "--history", "history")[1], kept(tmp_path)
    thin = ("history", "thin", "--history", "history", "--keep-days", 5)
    assert "would delete n1\n" in cli(*thin, "--dry-run")[1] and kept(tmp_path) == before
    cli(*thin)
    left = {int(line.split()[0][1:]) for line in cli("history", "list", "--history", "history")[1].splitlines()}
    assert left == {0, 7, 14, 21, 28} | {3} | {8, 9, 10, 11} | set(range(34, 40))
    assert steps.startswith("n10 ") and cli("history", "steps", "--history", "history")[1] == steps


def test_an_sqlite_history_and_a_folder_give_the_same_verdicts(cli, tmp_path):
    nights = [save(tmp_path, run(day, result(budget_used=used))) for day, used in enumerate((0.1, 0.1, 0.9), 1)]
    Path("folder").mkdir()
    for history in ("h.sqlite", "folder"):
        assert cli("history", "add", nights[0], "--db", history)[0] == 0
        assert [cli("publish", night, "--history", history, "-o", "out")[0] for night in nights[1:]] == [0, 1]
    assert cli("history", "--db=h.sqlite") == cli("history", "--db=folder")
