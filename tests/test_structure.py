"""The shared mechanisms: the API page, the one declaration of options, the halving search and the scheduler."""

import importlib
import random
import re
import time

import pytest
from project import ROOT

import conformance
from conformance.errors import BadInput
from conformance.explain.halving import culprits
from conformance.run.schedule import OutOfTime, Pool
from conformance.run.settings import OF_CHECK, OF_RUN, options_of
from conformance.system.workers import Worker

API = (ROOT / "docs/api.md").read_text()


def test_every_name_on_the_api_page_exists():
    rows = re.findall(r"^\| `(conformance[\w.]+)` \| ([^|]+) \| [^|]+ \|$", API, re.MULTILINE)
    assert len(rows) > 15
    for module, names in rows:
        missing = set(re.findall(r"`(\w+)`", names)) - set(dir(importlib.import_module(module)))
        assert not missing, module


def test_every_name_that_the_manual_imports_is_on_the_api_page():
    for path in (path for path in (ROOT / "docs").rglob("*") if path.suffix in (".md", ".py")):
        for module, names in re.findall(r"^from (conformance[\w.]+) import ([\w, ]+)", path.read_text(), re.MULTILINE):
            [row] = [line for line in API.splitlines() if line.startswith(f"| `{module}` |")]
            assert module == "conformance.ops" or all(f"`{name}`" in row for name in names.split(", ")), (path, names)


def test_every_option_is_in_the_manual():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    assert [each.name for _, each in options_of(*OF_RUN, *OF_CHECK) if each.name not in manual] == []


@pytest.mark.parametrize(("name", "value"), [("retries", -1), ("max_workspace", 0), ("time_limit", float("nan"))])
def test_the_command_line_pytest_and_python_refuse_a_value_in_the_same_words(project, name, value):
    with pytest.raises(BadInput, match="must be") as refusal:
        conformance.check_model("model", **{name: value})
    word = f"--{name.replace('_', '-')}={value}"
    for outcome in (project.conformance("check", "model", word), project.pytest(word)):
        assert outcome.status == 2 and str(refusal.value) in outcome.output


@pytest.mark.parametrize("evenly", [False, True])
def test_halving_finds_each_culprit_and_a_pair_that_needs_both_halves(evenly):
    draw = random.Random(1)
    for count in range(1, 40):
        guilty = set(draw.sample(range(count), draw.randint(1, min(count, 4))))
        found = culprits(range(count), guilty.intersection, evenly)
        assert sorted(map(list, found)) == [[each] for each in sorted(guilty)]
    assert list(culprits(range(16), {5, 6}.issubset, evenly)) == [range(4, 8)]


def test_an_error_or_the_deadline_stops_every_lane_of_a_pool():
    def work(lane, seconds):
        return lane.call(time.sleep, seconds) if seconds else 1 / 0

    with Pool([Worker(600), Worker(600)]) as pool, pytest.raises(ZeroDivisionError):
        list(pool.map(work, [600, 0, 600]))
    with Pool([Worker(600)], time.monotonic() + 0.2) as pool, pytest.raises(OutOfTime):
        list(pool.map(work, [600, 600]))
