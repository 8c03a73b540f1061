"""The pytest plugin. Only `conftest.py` and `conformance run` load it, so other pytest runs never see it."""

import dataclasses
import functools
import gc
import os
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from conformance.cases.record import MARKS
from conformance.checks import registry
from conformance.errors import BadInput
from conformance.precision import DTYPES
from conformance.run.recording import Recording
from conformance.run.select.matrix import MatrixSelection
from conformance.run.select.selection import Job, Search
from conformance.run.session import Session
from conformance.run.settings import OF_RUN, add_options
from conformance.suite.options import joined, settings_from
from conformance.suite.recorder import Recorder
from conformance.system import workers

LAUNCHER = "CONFORMANCE_LAUNCHER"
"""This variable holds the command that started the run, if that was not `pytest`. pytest-xdist's workers inherit it."""

SELECTION = pytest.StashKey[MatrixSelection]()
ARGUMENTS = pytest.StashKey[Sequence[str]]()
"""The user's own arguments, where `conformance run` has added others."""
ERROR = pytest.StashKey[BadInput]()
_FOLDER = pytest.StashKey[Path]()

_MARKERS = {
    **{check: f"the {check} check" for check in registry.NAMES},
    **{name: f"cases in {name}" for name in DTYPES},
    **MARKS,
    "plugin": "cases that run through a plugin",
    "lowered": "cases that run through TensorRT's own layers, for ops that also have a plugin",
    "graph": "programs of several ops: the fixed ones, and any that `--graphs` adds",
    "nhwc": "channels-last cases",
    "dynamic": "cases with dynamic shapes",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser.getgroup("conformance", "Paddle on TensorRT").addoption, *OF_RUN)


def pytest_configure(config: pytest.Config) -> None:
    try:
        _configure(config)
    except BadInput as error:
        config.stash[ERROR] = error
        if config.option.help or config.option.markers:  # these run outside a session, which alone handles an exit
            raise pytest.UsageError(str(error)) from None
        pytest.exit(str(error), 2)


def _configure(config: pytest.Config) -> None:
    option = config.option
    arguments = config.stash.get(ARGUMENTS, config.invocation_params.args)
    settings = settings_from(option, os.environ.get(LAUNCHER, "pytest"), arguments)
    is_xdist_worker = hasattr(config, "workerinput")
    uses_xdist = bool(getattr(option, "numprocesses", None))
    only_lists = option.collectonly or option.help or option.markers
    recording = None if is_xdist_worker or only_lists else Recording(settings)

    selection = config.stash[SELECTION] = MatrixSelection(settings)
    for name, meaning in {**_MARKERS, **{op: f"cases of {op}" for op in selection.catalog.ops}}.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if hasattr(config, "workerinput"):
        config.stash[_FOLDER] = Path(config.workerinput["conformance_folder"])
    if recording is None:
        return

    if uses_xdist and getattr(option, "benchmark_json", None):
        raise BadInput("--benchmark-json stays empty under pytest-xdist; the result file has every sample")
    config.add_cleanup(recording.close)
    config.pluginmanager.register(Recorder(config, selection, recording))
    config.stash[_FOLDER] = recording.places.folder
    workers.TERMINAL.post_mortem = option.usepdb
    workers.TERMINAL.attached = option.usepdb or option.capture == "no"
    # pytest-xdist's workers parse these again, by which time the result file exists.
    config.invocation_params = dataclasses.replace(config.invocation_params, args=joined(config.invocation_params.args))


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, Any, Any]:
    """Under `--pdb`, stop capturing during our tests, because a debugger in a worker needs the real terminal."""
    capture = item.config.pluginmanager.get_plugin("capturemanager")
    if item.config.option.usepdb and capture and _parameter(item):
        capture.suspend_global_capture(in_=True)
    return (yield)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["conformance_folder"] = str(node.config.stash[_FOLDER])


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, Any, Any]:
    gc.disable()  # it would go through a night's 100,000 tests again and again, and find nothing
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance_job" in metafunc.fixturenames:
        selection = metafunc.config.stash[SELECTION]
        jobs: Sequence[Job | Search] = selection.searches
        if metafunc.function.__name__ != "test_search":
            wants_timed = metafunc.function.__name__ == "test_latency"
            jobs = [job for job in selection.jobs if registry.CHECKS[job.check].timed == wants_timed]
        mark = functools.cache(lambda name: getattr(pytest.mark, name))
        marked = [pytest.param(job, id=job.id, marks=list(map(mark, job.markers))) for job in jobs]
        metafunc.parametrize("conformance_job", marked)


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem() -> Generator[None, Any, Any]:
    """Drop the placeholder that pytest makes for a test with no parameters, before it is counted."""
    made = yield
    if not isinstance(made, list):
        return made
    return [
        item
        for item in made
        if "conformance_job" not in getattr(item, "fixturenames", ()) or isinstance(_parameter(item), Job | Search)
    ]


def _parameter(item: pytest.Item) -> object:
    return getattr(getattr(item, "callspec", None), "params", {}).get("conformance_job")


def job_of(item: pytest.Item) -> Job | None:
    """Return the job that the test runs, or None for any other test."""
    return job if isinstance(job := _parameter(item), Job) else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, Any]:
    report = yield
    if report.when == "call" and hasattr(item, "conformance"):
        report.conformance = vars(item).pop("conformance")  # pytest-xdist carries a report's attributes along
    return report


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config: pytest.Config, log: Any) -> Any:
    from conformance.suite.scheduler import ByCase

    return ByCase(config, log, config.stash[SELECTION].jobs) if config.getvalue("dist") == "load" else None


@pytest.fixture(scope="session")
def conformance_session(pytestconfig: pytest.Config) -> Iterator[Session]:
    worker_id = getattr(pytestconfig, "workerinput", {}).get("workerid", "gw0")
    session = Session(pytestconfig.stash[SELECTION], pytestconfig.stash[_FOLDER], int(worker_id.removeprefix("gw")))
    yield session
    session.close()
