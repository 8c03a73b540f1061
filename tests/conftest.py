import os
import subprocess
import sys
from pathlib import Path

import pytest
from project import BUNDLE, Checkout, InNewProcesses, Project

from conformance.cases import catalog
from conformance.cli import main
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore
from conformance.stages.workers import Workers
from conformance.system import folders


@pytest.fixture
def project(request, tmp_path, capfd):
    kind = InNewProcesses if request.node.get_closest_marker("new_process") else Project
    return kind(tmp_path / "my project", capfd)


@pytest.fixture
def checkout(tmp_path, capfd):
    return Checkout(tmp_path / "check out", capfd)


@pytest.fixture(scope="session")
def saved_models(tmp_path_factory):
    """The folder of the models that saved_models.py writes, in both of Paddle's formats."""
    return save_in_both_formats("saved_models.py", tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="session")
def exported_models(tmp_path_factory):
    """The folder of the models that exported_models.py writes."""
    return save_in_both_formats("exported_models.py", tmp_path_factory.mktemp("exported"))


def save_in_both_formats(name, folder):
    script = [sys.executable, Path(__file__).with_name(name), folder]
    savers = [subprocess.Popen(script, env={**os.environ, "FLAGS_enable_pir_api": flag}) for flag in "01"]
    assert [each.wait() for each in savers] == [0, 0]
    return folder


@pytest.fixture
def cli(capfd, tmp_path, monkeypatch):
    """Run a `conformance` command in this process, in an empty folder. It returns the status and the output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capfd.readouterr())

    return call


@pytest.fixture(scope="session")
def records():
    return catalog.load(folders.discover())


@pytest.fixture(scope="session")
def workers():
    made = Workers(Bundle(Path(BUNDLE)) if BUNDLE else PaddleStore(folders.discover(), 0, 300), 300)
    yield made
    made.close()


@pytest.fixture(autouse=True)
def _hardware(request):
    if request.node.get_closest_marker("gpu") and (reason := request.getfixturevalue("workers").machine.no_gpu):
        pytest.skip(f"not-run: {reason}")
    if request.node.get_closest_marker("no_gpu") and request.getfixturevalue("workers").machine.gpu:
        pytest.skip("not-run: this machine has a GPU")
