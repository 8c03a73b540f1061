"""Starts the suite through pytest from any folder, to run it or only to see what it selects."""

import contextlib
import io
import os
from collections.abc import Sequence
from pathlib import Path

import pytest

from conformance.errors import BadInput
from conformance.suite.bench import LAUNCHER
from conformance.suite.plugin import SELECTION, job_of
from conformance.suite.rootdir import joined
from conformance.suite.selection import Job, Selection

_HERE = Path(__file__).parent
_OWN = [
    "-c",
    str(_HERE / "pytest.ini"),
    "--noconftest",
    "--assert=plain",
    "-p",
    "conformance.suite.plugin",
    str(_HERE / "test_cases.py"),
]


class _Watcher:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = arguments
        self.jobs: list[Job] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self.config = config
        vars(config)["conformance_arguments"] = self.arguments

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.jobs = list(filter(None, map(job_of, session.items)))


def run(arguments: Sequence[str]) -> int:
    """0 if all is well, 1 for findings or a run that was cut short, and 2 for bad usage or an empty selection."""
    os.environ[LAUNCHER] = "conformance run"
    status = pytest.main([*_OWN, *joined(arguments)], [_Watcher(arguments)])
    return 2 if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED) else min(int(status), 1)


def select(arguments: Sequence[str]) -> tuple[list[Job], Selection, pytest.Config]:
    watcher, said = _Watcher(arguments), io.StringIO()
    with contextlib.redirect_stdout(said), contextlib.redirect_stderr(said):
        status = pytest.main([*_OWN, "--collect-only", "-qq", *joined(arguments)], [watcher])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise BadInput("the arguments select no case")
    if status != pytest.ExitCode.OK:
        errors = [line.partition(": ")[2] for line in said.getvalue().splitlines() if "error: " in line.lower()]
        raise BadInput(errors[-1] if errors else said.getvalue().strip())
    return watcher.jobs, watcher.config.stash[SELECTION], watcher.config
