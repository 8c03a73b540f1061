"""Finds the first bad commit or version with `git bisect run`, in a clone that the user never sees."""

import dataclasses
import os
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from conformance.errors import BadInput
from conformance.explain.bisecting.trial import Trial, Untestable
from conformance.results.history import gates
from conformance.results.history.gates import Change
from conformance.results.runs import Run
from conformance.system import paths

Say = Callable[[str], None]
_AUTHOR = ["-c", "user.name=conformance", "-c", "user.email=", "-c", "commit.gpgsign=false"]


def commits(trial: Trial, folder: Path, good: str, bad: str, say: Say) -> int:
    """Bisect the repository that holds `folder`, in a clone. Return 0 if one first bad commit was found."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    root = Path(_git(folder, "rev-parse", "--show-toplevel"))
    ends = [_git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}") for name in (good, bad)]
    if ends[0] == ends[1] or _git(root, "merge-base", *ends) != ends[0]:
        raise BadInput(f"the good commit {good} must be an ancestor of the bad one, {bad}")
    with tempfile.TemporaryDirectory(prefix="conformance-bisect-") as work:
        clone = Path(work, "clone", root.name)  # a plugin folder goes by its name
        _git(root, "clone", "--quiet", "--shared", "--no-checkout", ".", str(clone))
        return _search(dataclasses.replace(trial, root=root), clone, ends[0], ends[1], Path(work), say)


def versions(trial: Trial, listed: Sequence[str], say: Say) -> int:
    """Bisect a package's versions, oldest first, as the commits of a temporary repository."""
    if len(set(listed)) < max(len(listed), 2):
        raise BadInput("--versions needs two or more different versions, from a good one to a bad one")
    for word in (trial.package or "", *listed):
        if not re.fullmatch(r"\w[\w.+!-]*", word):
            raise BadInput(f"{word!r} is not the name or the version of a package")
    with tempfile.TemporaryDirectory(prefix="conformance-bisect-") as work:
        clone = Path(work, "versions")
        _git(Path(work), "init", "--quiet", str(clone))
        made = []
        for version in listed:
            _git(
                clone,
                *_AUTHOR,
                "commit",
                "--quiet",
                "--no-verify",
                "--allow-empty",
                "-m",
                f"{trial.package}=={version}",
            )
            made.append(_git(clone, "rev-parse", "HEAD"))
        return _search(trial, clone, made[0], made[-1], Path(work), say)


def _search(trial: Trial, clone: Path, good: str, bad: str, work: Path, say: Say) -> int:
    def describe(commit: str) -> str:
        return _git(clone, "log", "-1", "--format=%s" if trial.package else "--format=%h %s", commit)

    def run_at(commit: str) -> Run:
        _git(clone, "checkout", "--quiet", "--force", commit)
        say(f"trying {describe(commit)}")
        try:
            return trial.run(clone, work)
        except Untestable as error:
            raise BadInput(f"{describe(commit)} cannot be tested: {error}") from None

    before, after = run_at(good), run_at(bad)
    change = _worst_change(before, after)
    say(f"looking for: {':'.join(change.key)}  {change.kind}: {change.detail}")
    # The file is private to this process and its children.
    state = work / "state"
    state.write_bytes(pickle.dumps((trial, change, before.results.get(change.key), after.results[change.key])))
    _git(clone, "bisect", "start", bad, good)
    # `-P` keeps the clone, which may be an earlier release of this package, off the path.
    step = [sys.executable, "-P", "-m", Trial.__module__, str(state)]
    environment = {
        **_without_git_variables(),
        "PYTHONPATH": os.pathsep.join([str(paths.PACKAGE.parent), *trial.python_path]),
    }
    command = ["git", "bisect", "run", *step]
    with subprocess.Popen(
        command, cwd=clone, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as git:
        for line in git.stderr or ():
            say(line.rstrip())
    goods = _git(clone, "for-each-ref", "--format=^%(objectname)", "refs/bisect/good-*").split()
    suspects = _git(clone, "rev-list", "refs/bisect/bad", *goods).split()
    what = "version" if trial.package else "commit"
    if len(suspects) == 1:
        say(f"the first bad {what} is {describe(suspects[0])}")
        return 0
    say(f"the first bad {what} is one of these, of which only the first could be tested:")
    for commit in suspects:
        say(f"  {describe(commit)}")
    return 1


def _worst_change(good: Run, bad: Run) -> Change:
    """Return the regression to look for: the first new failure, or else the largest growth."""
    worse = [change for change in gates.changes(good, bad) if change.worse and change.key in bad.results]
    if not worse:
        results = ", ".join(f"{result.check} {result.outcome}" for result in bad.results.values())
        raise BadInput(f"the bad end is no worse than the good one by any gate ({results})")
    kinds = ["failure", "lost", "latency", "accuracy", "memory", "plan-size", "execution"]
    return min(worse, key=lambda change: (kinds.index(change.kind), -(change.ratio or 1)))


def _git(folder: Path, *arguments: str) -> str:
    command = ["git", "-C", str(folder), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=_without_git_variables())
    if done.returncode:
        raise BadInput(f"git {arguments[0]} {arguments[-1]} failed in {folder}: {done.stderr.strip()}")
    return done.stdout.strip()


def _without_git_variables() -> dict[str, str]:
    """In a git hook, these would point every command at the user's own repository."""
    return {
        name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
