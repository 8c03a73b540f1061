"""The manual says what the product does."""

import re
import shlex
import subprocess
import sys

import pytest
from project import ROOT

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]


def without_measurements(line):
    return re.sub(r"[\d.]+( s\)|%)", "N", line.rstrip())


@pytest.mark.no_gpu
def test_the_tutorial_works_and_shows_the_real_output(project):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    shown, statuses = [], []
    for kind, text in blocks:
        if kind == "python":
            project.write("save.py", text)
        elif kind == "sh":
            program, *arguments = shlex.split(text)
            outcome = getattr(project, program)(*arguments)
            statuses.append(outcome.status)
        else:
            real = iter(map(without_measurements, outcome.output.splitlines()))
            assert [line for line in text.splitlines() if without_measurements(line) not in real] == []
            shown.append(text)
    assert statuses == [0, 1, 0] and shown[0] in (ROOT / "README.md").read_text()


@pytest.mark.parametrize("name", ["commands", "reference"])
def test_a_generated_page_is_up_to_date(name):
    written = subprocess.check_output([sys.executable, ROOT / f".ci/write_{name}.py"], text=True)
    assert written == (ROOT / f"docs/{name}.md").read_text() and "|  |" not in written


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_dead(page):
    dead = []
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor and target.exists() else []
        anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
        if not target.exists() or (anchor and anchor not in anchors):
            dead.append(f"{file}#{anchor}")
    assert dead == []
