import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from xml.etree import ElementTree

import pytest
from runs import result, run, save, timed

from conformance.results.history import assess, sources
from conformance.results.history.store import History
from conformance.results.runs import fresh_id


def dump(path):
    with closing(sqlite3.connect(path)) as database:
        return list(database.iterdump())


def judged(*runs):
    history = History()
    for each in runs:
        history.add(each)
    assess.judge_new(history, [])
    return history


def test_adding_twice_changes_nothing_and_other_results_are_refused(cli, tmp_path):
    file = save(tmp_path, run(1, result(budget_used=0.1), timed(5)))
    cli("history", "add", file, "--db", "h")
    before = dump("h")
    assert "already in" in cli("history", "add", file, "--db", "h")[1]
    status, said = cli(
        "history", "add", save(tmp_path, run(2, result())), save(tmp_path, run(1, result())), "--db", "h"
    )
    assert status == 2 and "other results for the run day1" in said
    assert dump("h") == before


@pytest.mark.parametrize("names", [("night", "night"), (fresh_id(), fresh_id())], ids=["named", "unnamed"])
def test_shards_merge_into_one_run(names):
    history = History()
    name, _ = history.add(run(1, result("op-a"), shard="1/2", name=names[0]))
    assert history.load(name).gaps == ["shard 2/2 is missing"]
    history.add(run(1, result("op-b"), shard="2/2", name=names[1]))
    assert (len(history.runs()), len(history.load(name).results), history.load(name).gaps) == (1, 2, [])


def test_shards_from_different_gpus_make_no_baseline():
    history = judged(run(1, result("op-a"), shard="1/2"), run(1, result("op-b"), shard="2/2", gpu="GPU B"))
    assert "differ in gpu" in history.load("day1").gaps[0] and not history.load("day1").passed


def test_a_change_is_traced_to_its_first_run_and_the_version_that_came_with_it():
    history = judged(
        run(1, timed(100), result()),
        run(2, timed(100), result(outcome="failed"), commit="b"),
        run(3, timed(120), result(outcome="failed"), commit="b", tensorrt="1.6"),
        run(4, timed(500), gpu="GPU B"),
        run(5, timed(120), result(outcome="failed"), commit="c", tensorrt="1.6"),
    )
    found = assess.assess(history, "day5", [])
    assert found.baseline.id == "day1"
    assert {change.kind: (change.since, change.alongside) for change in found.changes} == {
        "failure": ("day2", ["commit a → b"]),
        "latency": ("day3", ["tensorrt 1.4 → 1.6"]),
    }


def test_the_baseline_is_the_promoted_run_or_the_last_good_one_of_the_same_cases():
    history = judged(*(run(day, timed(100)) for day in (1, 2)), run(3, result(), selection="-k a"), run(4, timed(100)))
    assert assess.assess(history, "day4", []).baseline.id == "day2"
    history.set_promoted("day1", "2026")
    assert assess.assess(history, "day4", []).baseline.id == "day1"


def test_export_keeps_results_verdicts_and_promotions(cli, tmp_path):
    runs = [run(1, timed(100)), run(2, timed(200), name="../a b"), run(3, timed(200), shard="1/2")]
    cli("history", "add", *(save(tmp_path, each, str(index)) for index, each in enumerate(runs)), "--db", "h")
    assert cli("history", "promote", "../a b", "--db", "h")[0] == 0
    assert cli("history", "promote", "day3", "--db", "h")[0] == 2
    cli("history", "export", "out", "--db", "h")
    original, restored = History(tmp_path / "h"), sources.gather([tmp_path / "out"], [])
    assert [restored.load(each.id) for each in runs] == [original.load(each.id) for each in runs]


def test_steps_are_listed(cli, tmp_path):
    for day in range(1, 11):
        save(tmp_path / "runs", run(day, timed(100 if day < 6 else 110), driver="1" if day < 6 else "2"))
    cli("history", "add", "runs")
    assert cli("history", "steps")[1] == "day6  op-fp16-a:builtin:latency  x1.1  driver 1 → 2\n"


def test_writers_at_once_lose_nothing(tmp_path):
    files = [save(tmp_path, run(day, *(result(f"op-{i}") for i in range(500)))) for day in range(1, 13)]
    command = [sys.executable, "-m", "conformance", "history", "add", "--db", tmp_path / "h"]
    writers = [subprocess.Popen([*command[:5], *files[start::4], *command[5:]]) for start in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    history = History(tmp_path / "h")
    assert [len(history.load(each.id).results) for each in history.runs()] == [500] * 12


@pytest.mark.new_process
def test_a_killed_run_is_read_and_marked_incomplete_and_its_file_is_never_shared(project, cli):
    path = project.path / "killed.jsonl"
    command = [sys.executable, "-m", "conformance", "run", "-m", "dcnv2", "--results", path.name]
    with subprocess.Popen(command, cwd=project.path, env=project.environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (path.exists() and path.read_text().count("\n") > 5):
            time.sleep(0.1)
        process.send_signal(signal.SIGSTOP)
        second = project.conformance("run", "--results", path)
        process.kill()
    assert second.status == 2 and "another run is writing" in second.output
    path.write_bytes(path.read_bytes()[:-20])
    status, said = cli("compare", path, path)
    assert status == 1 and "Incomplete: " in said and "the run did not finish" in said
    assert cli("report", path, "-o", "r.html")[1].startswith("Incomplete")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"format": 2', '"format": 99', "day1.jsonl has format 99"),
        ('"passed"', '"fine"', "day1.jsonl:2: Invalid enum value 'fine' - at `$.outcome`"),
        ('"check": "accuracy", ', "", "day1.jsonl:2: Object missing required field `check`"),
        ("0.25", "NaN", "day1.jsonl:2: Expected `float` >= 0.0 - at `$.budget_used`"),
        ('{"case"', '"case"', "day1.jsonl:2: the line is not a JSON object"),
        ('"format"', '"other"', "day1.jsonl:1: this is not a result file"),
    ],
)
def test_a_bad_result_file_is_refused_by_name(cli, tmp_path, old, new, message):
    file = save(tmp_path, run(1, result(budget_used=0.25)))
    file.write_text(file.read_text().replace(old, new))
    for arguments in (["compare", file, file], ["report", file, "-o", "r.html"], ["history", "add", file]):
        status, said = cli(*arguments)
        assert status == 2 and message in said


def test_a_newer_or_foreign_database_is_refused(cli, tmp_path):
    History(tmp_path / "newer").close()
    for name, statement, message in (
        ("newer", "PRAGMA user_version = 9", "format 9"),
        ("foreign", "CREATE TABLE t (x)", "other program"),
    ):
        with closing(sqlite3.connect(name)) as database:
            database.execute(statement)
        status, said = cli("history", "--db", name)
        assert status == 2 and name in said and message in said


def test_compare_exits_1_on_a_regression_only(cli, tmp_path):
    old, new = save(tmp_path, run(1, timed(100))), save(tmp_path, run(2, timed(110), tensorrt="1.6"))
    status, said = cli("compare", old, new)
    assert status == 1 and "+10.0%" in said and "tensorrt 1.4 → 1.6" in said
    assert cli("compare", new, old)[0] == cli("compare", old, old)[0] == 0


def test_the_baseline_option_gates_a_pytest_run(project):
    case = "--case=dcnv2-fp16-groups2-lowered"
    first = project.pytest(case)
    text = first.results.read_text()
    (project.path / "old.jsonl").write_text(text)
    assert project.pytest(case, "--baseline=old.jsonl").status == 0
    (project.path / "old.jsonl").write_text(
        text.replace(f'"plan_bytes": {first.of("build").plan_bytes}', '"plan_bytes": 9')
    )
    gated = project.pytest(case, "--baseline=old.jsonl")
    assert gated.status == 1 and "regression: plan size (1)" in gated.output


def test_publish_fails_on_what_is_missing_and_always_reports(cli, tmp_path):
    def night(day, *shards, flags=(), outcome="passed"):
        for index in shards:
            save(tmp_path / str(day), run(day, result(f"op-{index}", outcome=outcome), shard=f"{index}/2"), str(index))
        status, _ = cli("publish", day, "--history", f"history{day == 1}", "-o", f"out{day}", *flags)
        failures = int(ElementTree.parse(f"out{day}/junit.xml").getroot().get("failures"))
        assert (tmp_path / f"out{day}/report.html").exists() and bool(failures) == bool(status)
        return status, (tmp_path / f"out{day}/summary.md").read_text()

    for (status, summary), (wanted, words) in [
        (night(1, 1, 2), (1, "no baseline for this GPU")),
        (night(2, 1, 2, flags=["--first-run"]), (0, "## Passed")),
        (night(3, 1), (1, "shard 2/2 is missing")),
        (night(4), (1, "no shard left any results")),
        (night(5, 1, 2, outcome="failed"), (1, "new failure (2)")),
        (night(6, 1, 2), (0, "Against `day2`")),
    ]:
        assert status == wanted and words in summary
