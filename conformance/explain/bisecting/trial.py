"""Runs the case at one commit or version. `git bisect run` starts this module, and reads its exit status."""

import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.checks.result import Result
from conformance.errors import BadInput
from conformance.results import files
from conformance.results.history import creep
from conformance.results.history.gates import Change
from conformance.results.runs import Run
from conformance.system import paths

_EXIT_STATUS = {"good": 0, "bad": 1, "skipped": 125}


class Untestable(Exception):
    """The case cannot be run at this commit."""


@dataclass(frozen=True)
class Trial:
    arguments: Sequence[str]
    """For `conformance run`."""
    located: Sequence[tuple[str, Path]]
    """Further options, each with a path. A path inside the repository is taken from the clone."""
    directory: Path
    python_path: Sequence[str]
    build: str | None = None
    """A shell command that builds a plugin library, in the root of the clone."""
    package: str | None = None
    is_suite: bool = False
    """Whether the repository is a checkout of this project."""
    root: Path | None = None

    def run(self, clone: Path, work: Path) -> Run:
        python_path = [str(clone if self.is_suite else paths.PACKAGE.parent), *self.python_path]
        if self.package:
            shutil.rmtree(work / "package", ignore_errors=True)
            install = [
                sys.executable,
                "-m",
                "pip",
                "install",
                "--quiet",
                "--no-deps",
                "--target",
                str(work / "package"),
            ]
            requirement = _last_commit(clone, "%s")
            _require(subprocess.run([*install, requirement], cwd=self.directory, capture_output=True), "pip failed")
            python_path.insert(0, str(work / "package"))
        if self.build:
            _require(subprocess.run(self.build, shell=True, cwd=clone, capture_output=True), "the build failed")
        results = work / "results.jsonl"
        results.unlink(missing_ok=True)
        command = [sys.executable, "-P", "-B", "-m", "conformance", "run", *self.arguments, f"--results={results}"]
        for option, path in self.located:
            is_inside = self.root is not None and path.is_relative_to(self.root)
            command.append(f"{option}={clone / path.relative_to(self.root or '') if is_inside else path}")
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(python_path)}
        done = subprocess.run(
            [*command, "-q", "-pno:cacheprovider"], cwd=self.directory, env=environment, capture_output=True
        )
        subprocess.run(["git", "reset", "--quiet", "--hard"], cwd=clone)  # a build may have changed tracked files
        try:
            return files.read(results)
        except BadInput:
            raise Untestable(_last_line(done)) from None


def judge(change: Change, good: Result | None, bad: Result, result: Result | None) -> str:
    """Return `good`, `bad`, or `skipped` if the result shows neither end's behaviour."""
    if result is None:
        return "good" if good is None else "skipped"
    if change.kind in ("failure", "lost", "execution"):
        seen, at_bad = ((each.outcome, each.symptom, each.execution) for each in (result, bad))
        compared = slice(None if change.kind == "execution" else 2)
        if seen[compared] == at_bad[compared]:
            return "bad"
        is_like_good = good is not None and (result.outcome, result.symptom) == (good.outcome, good.symptom)
        return "good" if result.outcome == "passed" or is_like_good else "skipped"
    assert good
    before, after, now = (creep.measurements(each).get(change.kind) for each in (good, bad, result))
    if before is None or after is None or now is None or result.outcome != "passed":
        return "skipped"
    return "bad" if now > (before + after) / 2 else "good"


def main(state: Path) -> int:
    trial, change, good, bad = pickle.loads(state.read_bytes())
    try:
        result = trial.run(Path.cwd(), state.parent).results.get(change.key)
        answer = judge(change, good, bad, result)
        detail = f"{result.check} {result.symptom or result.outcome}" if result else "there is no such check"
        if result and (value := creep.measurements(result).get(change.kind)) is not None:
            detail = f"{change.kind} {value:.4g}"
    except Untestable as error:
        answer, detail = "skipped", str(error)
    print(f"{answer}: {_last_commit(Path.cwd(), '%s' if trial.package else '%h %s')} ({detail})", file=sys.stderr)
    return _EXIT_STATUS[answer]


def _last_commit(clone: Path, form: str) -> str:
    command = ["git", "log", "-1", f"--format={form}"]
    return subprocess.check_output(command, cwd=clone, text=True, errors="replace").strip()


def _require(done: subprocess.CompletedProcess[bytes], what: str) -> None:
    if done.returncode:
        raise Untestable(f"{what}: {_last_line(done)}")


def _last_line(done: subprocess.CompletedProcess[bytes]) -> str:
    return (done.stderr.strip() or done.stdout.strip()).decode(errors="replace").rpartition("\n")[2]


if __name__ == "__main__":
    try:
        sys.exit(main(Path(sys.argv[1])))
    except Exception as error:  # Python's own status would count as `bad`
        print(f"the step failed: {error!r}", file=sys.stderr)
        sys.exit(255)
