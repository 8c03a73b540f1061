"""Starts pytest on the suite from any folder, either to run it or only to see what it selects."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest

from conformance.errors import BadInput
from conformance.run.select.matrix import MatrixSelection
from conformance.run.select.selection import Job
from conformance.suite.options import TEST_FILE, joined
from conformance.suite.plugin import ARGUMENTS, ERROR, LAUNCHER, SELECTION, job_of

_HERE = Path(__file__).parent
_OWN_OPTIONS = ["-c", str(_HERE / "pytest.ini"), "--noconftest", "--assert=plain", "--import-mode=importlib"]
_OWN_OPTIONS += ["-p", "conformance.suite.plugin"]
_EMPTY_SELECTION = "the arguments select no case"


class _Watcher:
    """A pytest plugin that keeps the configuration and the selected jobs for the caller."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = arguments
        self.config: pytest.Config | None = None
        self.jobs: list[Job] = []

    @pytest.hookimpl(tryfirst=True)
    def pytest_configure(self, config: pytest.Config) -> None:
        self.config = config
        config.stash[ARGUMENTS] = self._arguments

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.jobs = list(filter(None, map(job_of, session.items)))


def run(arguments: Sequence[str]) -> int:
    """Run the suite. Return the verdict's exit status, or 2 for bad usage or an empty selection."""
    with _launched_as("conformance run"):
        status = pytest.main(pytest_arguments(arguments), [_Watcher(arguments)])
    if status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        return int(status)
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        print(_EMPTY_SELECTION, file=sys.stderr)
    return 1 if status == pytest.ExitCode.INTERNAL_ERROR else 2


def select(arguments: Sequence[str]) -> tuple[list[Job], MatrixSelection, pytest.Config]:
    """Return the jobs that `run` would run, with their selection and pytest's configuration."""
    watcher = _Watcher(arguments)
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = pytest.main(pytest_arguments(["--collect-only", "-qq", "-pno:cacheprovider", *arguments]), [watcher])
    if watcher.config and ERROR in watcher.config.stash:
        raise watcher.config.stash[ERROR]
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise BadInput(_EMPTY_SELECTION)
    if status != pytest.ExitCode.OK or watcher.config is None:
        errors = [line.partition(": ")[2] for line in output.getvalue().splitlines() if "error: " in line.lower()]
        raise BadInput(errors[-1] if errors else output.getvalue().strip())
    return watcher.jobs, watcher.config.stash[SELECTION], watcher.config


def pytest_arguments(arguments: Sequence[str]) -> list[str]:
    """Add our configuration, and point node ids at the installed test file, however their path was printed."""
    words: list[str] = []
    has_node_ids = False
    for word in joined(arguments):
        path, separator, test = word.partition("::")
        if separator and Path(path).name == TEST_FILE and not word.startswith("-") and words[-1:] != ["--deselect"]:
            word = f"{_HERE / TEST_FILE}::{test}"
            has_node_ids = True
        words.append(word)
    # `--lf` and `--sw` remember failures here, and not inside the installed package.
    cache = ["-o", f"cache_dir={Path('.conformance', 'pytest').absolute()}"]
    if any(word.endswith("no:cacheprovider") for word in words):
        cache = []
    return [*_OWN_OPTIONS, *cache, *([] if has_node_ids else [str(_HERE / TEST_FILE)]), *words]


@contextlib.contextmanager
def _launched_as(command: str) -> Iterator[None]:
    os.environ[LAUNCHER] = command
    try:
        yield
    finally:
        del os.environ[LAUNCHER]
