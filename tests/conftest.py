import os
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest

from conformance import catalog, folders
from conformance.checks.workers import Workers
from conformance.cli import main
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore
from conformance.results import files

ROOT = Path(__file__).parent.parent
BUNDLE = os.environ.get("CONFORMANCE_TEST_BUNDLE")
"""On a GPU host with no Paddle, a bundle of `-m dcnv2` supplies the references."""


@dataclass
class Outcome:
    status: int
    output: str
    results: Path

    @property
    def run(self):
        return files.read(self.results)

    def of(self, check, case=""):
        [result] = [each for each in self.run.results.values() if each.check == check and case in each.case]
        return result


class Checkout:
    """A copy of the project, to run as a user would and to inject faults into."""

    def __init__(self, path):
        self.path = path
        for name in ("conformance", "plugins", "fixtures", "reports/templates", "docs/examples"):
            shutil.copytree(ROOT / name, path / name)
        for name in ("conftest.py", "paddle_trt_pytest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, path)
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}

    def edit(self, file, old, new):
        text = (self.path / file).read_text()
        assert old in text, f"{file} no longer holds {old!r}"
        (self.path / file).write_text(text.replace(old, new))

    def write(self, file, text):
        """Write a file, with the indentation of a multi-line string removed."""
        (self.path / file).parent.mkdir(parents=True, exist_ok=True)
        (self.path / file).write_text(textwrap.dedent(text))

    def pytest(self, *arguments):
        bundle = [f"--bundle={Path(BUNDLE).absolute()}"] if BUNDLE else []
        return self.python("-m", "pytest", "-q", "--results", "results.jsonl", *bundle, *arguments)

    def conformance(self, *arguments, **options):
        return self.python("-m", "conformance", *arguments, **options)

    def python(self, *arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        # A shell makes a background job ignore Ctrl-C, and its children inherit that.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        done = subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True, **options)
        print(done.stdout, done.stderr)
        return Outcome(done.returncode, done.stdout + done.stderr, self.path / "results.jsonl")


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "check out")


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
def cli(capsys, tmp_path, monkeypatch):
    """Run a `conformance` command in this process, in an empty folder. It returns the status and the output."""
    monkeypatch.chdir(tmp_path)

    def call(*arguments):
        status = main(list(map(str, arguments)))
        return status, "".join(capsys.readouterr())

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
