"""The pytest plugin. Only `conftest.py` and `conformance run` load it, so other pytest runs never see it."""

import dataclasses
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path
from typing import Any

import pytest

from conformance.errors import BadInput
from conformance.matrix.record import MARKS
from conformance.precision import DTYPES
from conformance.suite.bench import Bench
from conformance.suite.options import add_options
from conformance.suite.recorder import Recorder
from conformance.suite.rootdir import joined
from conformance.suite.selection import Job, Search, Selection
from conformance.targets.base import ALL_CHECKS

SELECTION = pytest.StashKey[Selection]()
_FOLDER = pytest.StashKey[Path]()

_MARKERS = {
    **{check: f"the {check} check" for check in ALL_CHECKS},
    **{name: f"cases in {name}" for name in DTYPES},
    **MARKS,
    "plugin": "cases that run through a plugin",
    "lowered": "cases that run through TensorRT's own layers, for ops that also have a plugin",
    "nhwc": "channels-last cases",
    "dynamic": "cases with dynamic shapes",
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    try:
        selection = config.stash[SELECTION] = Selection(config.option)
        for name, meaning in {**_MARKERS, **{op: f"cases of {op}" for op in selection.catalog.ops}}.items():
            config.addinivalue_line("markers", f"{name}: {meaning}")
        if hasattr(config, "workerinput"):
            config.stash[_FOLDER] = Path(config.workerinput["conformance_folder"])
        if hasattr(config, "workerinput") or config.option.collectonly or config.option.help:
            return
        if selection.bundle:
            selection.bundle.verify()
        if getattr(config.option, "numprocesses", None) and getattr(config.option, "benchmark_json", None):
            raise BadInput("--benchmark-json stays empty under pytest-xdist; the result file has every sample")
        config.pluginmanager.register(recorder := Recorder(config, selection))
        config.stash[_FOLDER] = recorder.folder
        # pytest-xdist's workers parse these again, by which time the result file exists.
        config.invocation_params = dataclasses.replace(
            config.invocation_params, args=joined(config.invocation_params.args)
        )
    except BadInput as error:
        raise pytest.UsageError(str(error)) from None


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    node.workerinput["conformance_folder"] = str(node.config.stash[_FOLDER])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "conformance_job" in metafunc.fixturenames:
        selection, name = metafunc.config.stash[SELECTION], metafunc.function.__name__
        timed = [job for job in selection.jobs if (job.check == "latency") == (name == "test_latency")]
        jobs: Sequence[Job | Search] = selection.searches if name == "test_search" else timed
        marked = [pytest.param(job, id=job.id, marks=[getattr(pytest.mark, m) for m in job.markers]) for job in jobs]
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
def conformance_bench(pytestconfig: pytest.Config) -> Iterator[Bench]:
    bench = Bench(pytestconfig, pytestconfig.stash[SELECTION], pytestconfig.stash[_FOLDER])
    yield bench
    bench.lab.close()
