import shutil
import subprocess
import zipfile

import pytest
from project import ROOT
from runs import result, timed

from conformance.explain.bisecting.trial import judge
from conformance.results.history.gates import Change


def git(folder, *arguments):
    return subprocess.check_output(
        ["git", "-c", "user.name=test", "-c", "user.email=", *arguments], cwd=folder, text=True
    )


def test_it_finds_a_wrong_result_among_twenty_commits_and_leaves_the_tree_alone(cli, tmp_path):
    folder = shutil.copytree(ROOT / "docs/examples/lerp", tmp_path / "my plugins/lerp")
    right = (folder / "convert.py").read_text()
    wrong = right.replace("(end - start)", "(start - end)")
    assert wrong != right
    git(folder.parent, "init", "-q")
    for number in range(20):
        broken = "this does not load" if number == 9 else ""
        (folder / "convert.py").write_text(f"{wrong if number >= 13 else right}# {number}\n{broken}")
        git(folder, "add", "convert.py", "op.py", "plugin.py", "lerp.cu", "lerp.lock")
        git(folder, "commit", "-qm", f"Change {number}")
    (folder / "convert.py").write_text("work in progress")
    before = git(folder, "status", "--branch", "--porcelain"), git(folder, "reflog")
    case = "lerp-fp32-static-*-width8-plugin"
    status, said = cli("bisect", "--case", case, "--plugins", folder, "--good", "HEAD~19", "-m", "convert")
    assert status == 0 and said.splitlines()[-1].endswith("Change 13") and "skipped" in said
    assert (git(folder, "status", "--branch", "--porcelain"), git(folder, "reflog")) == before
    assert (folder / "convert.py").read_text() == "work in progress"
    status, said = cli("bisect", "--case", case, "--plugins", folder, "--good", "HEAD", "--bad", "HEAD~3")
    assert status == 2 and "must be an ancestor" in said


def test_it_finds_the_first_bad_version_of_a_package(cli, tmp_path, monkeypatch):
    for version in range(1, 5):
        with zipfile.ZipFile(tmp_path / f"factor-{version}-py3-none-any.whl", "w") as wheel:
            wheel.writestr("factor.py", f"FACTOR = {1 if version < 3 else 2}")
            information = f"factor-{version}.dist-info"
            wheel.writestr(f"{information}/METADATA", f"Metadata-Version: 2.1\nName: factor\nVersion: {version}\n")
            wheel.writestr(f"{information}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{information}/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    folder = shutil.copytree(ROOT / "docs/examples/lerp", tmp_path / "lerp")
    converter = (folder / "convert.py").read_text().replace("(end - start)", "(end - start) * FACTOR")
    (folder / "convert.py").write_text(f"from factor import FACTOR\n{converter}")
    chosen = ("--case", "lerp-fp32-static-*-width8-plugin", "--plugins", folder, "-m", "convert")
    status, said = cli("bisect", *chosen, "--package", "factor", "--versions", "1,2,3,4")
    assert status == 0 and said.endswith("the first bad version is factor==3\n")


@pytest.mark.parametrize(("level", "answer"), [(101, "good"), (109, "bad"), (None, "skipped")])
def test_a_commit_is_slow_if_it_is_nearer_to_the_bad_end(level, answer):
    tried = timed(level) if level else result(check="latency", outcome="failed")
    assert judge(Change(tried.key, "latency", ""), timed(100), timed(110), tried) == answer
