"""A user's working folder, in which a test runs the suite."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

from conformance.cli import main
from conformance.mutate import loading
from conformance.results import files
from conformance.suite import launch
from conformance.system.workers import Worker

ROOT = Path(__file__).parent.parent
BUNDLE = os.environ.get("CONFORMANCE_TEST_BUNDLE")
"""On a GPU host with no Paddle, a bundle of `-m dcnv2` supplies the references."""

PYTEST_PID = "int(open(f'/proc/{os.getppid()}/stat').read().rpartition(')')[2].split()[1])"
"""In a converter, this gives the process that runs the test: the parent of the worker's template."""

_SPOILED = """
def spoil(right):
    @converter({kind!r}, route={route!r})
    def wrong(graph, node):
        {before}
        result = right(graph, node)
        result, *others = result if isinstance(result, (list, tuple)) else [result]
        return [{result}, *others]
spoil(converters({route!r})[{kind!r}])
"""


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


class Project:
    """Runs commands in this process, whose workers start quickly. The folder holds a copy of the examples."""

    def __init__(self, path, capture):
        self.path, self._capture = path, capture
        self._mutated = {}
        shutil.copytree(ROOT / "docs/examples", path / "docs/examples")
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}

    def edit(self, file, old, new):
        text = (self.path / file).read_text()
        assert old in text, f"{file} no longer holds {old!r}"
        (self.path / file).write_text(text.replace(old, new))

    def write(self, file, text):
        """Write a file, with the indentation of a multi-line string removed."""
        (self.path / file).parent.mkdir(parents=True, exist_ok=True)
        (self.path / file).write_text(textwrap.dedent(text))

    def spoil(self, kind, result="result", before="pass", route="lowered"):
        """Wrap an op's converter, to run a statement first or to change its result. Return the option that uses it."""
        file = self.path / "spoiled/convert.py"
        text = file.read_text() if file.exists() else "from conformance.convert.registry import converter, converters\n"
        self.write(file, text + _SPOILED.format(kind=kind, route=route, before=before, result=result))
        return "--plugins=spoiled"

    def mutate(self, file, old, new):
        """Have the workers load a file of ours with an edit, as `conformance mutate` does."""
        text = self._mutated.get(ROOT / file) or (ROOT / file).read_text()
        assert old in text, f"{file} no longer holds {old!r}"
        self._mutated[ROOT / file] = text.replace(old, new)

    def pytest(self, *arguments):
        bundle = [f"--bundle={Path(BUNDLE).absolute()}"] if BUNDLE else []
        return self._pytest(["-q", "--results", "results.jsonl", *bundle, *map(str, arguments)])

    def conformance(self, *arguments):
        return self._call(main, list(map(str, arguments)))

    def python(self, *arguments, **options):
        command = [sys.executable, *map(str, arguments)]
        # A shell makes a background job ignore Ctrl-C, and its children inherit that.
        options.setdefault("preexec_fn", lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
        done = subprocess.run(command, cwd=self.path, env=self.environment, capture_output=True, text=True, **options)
        return self._outcome(done.returncode, done.stdout + done.stderr)

    def _pytest(self, arguments):
        return self._call(pytest.main, launch.pytest_arguments(arguments))

    def _call(self, function, arguments):
        earlier = "".join(self._capture.readouterr())
        with contextlib.chdir(self.path), mock.patch.dict(os.environ, self.environment, clear=True), self._loading():
            _forget()
            try:
                status = function(arguments)
            except SystemExit as exit:
                status = exit.code
            finally:
                _forget()
        output = "".join(self._capture.readouterr())
        print(earlier)
        return self._outcome(int(status), output)

    def _loading(self):
        start = Worker._start

        def start_with_edits(worker):
            if self._mutated and "paddle" not in worker._uses:
                worker._uses = ("onnx", "onnxruntime")  # none of our own code may be imported yet
            start(worker)
            for path, text in self._mutated.items():
                if path.suffix == ".py":
                    worker.call(loading.start, self._mutated, None)
                else:
                    worker.call(loading.substitute_kernel, loading.Change(path, text))

        return mock.patch.object(Worker, "_start", start_with_edits)

    def _outcome(self, status, output):
        print(output)
        return Outcome(status, output, self.path / "results.jsonl")


class InNewProcesses(Project):
    """For tests of signals, limits, imports and pytest-xdist."""

    def __init__(self, path, capture):
        super().__init__(path, capture)
        self.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))

    def conformance(self, *arguments, **options):
        return self.python("-m", "conformance", *arguments, **options)

    def _pytest(self, arguments):
        with contextlib.chdir(self.path):
            return self.python("-m", "pytest", *launch.pytest_arguments(arguments))


class Checkout(InNewProcesses):
    """A copy of the whole project, for tests of what an edit to the suite's own code does."""

    def __init__(self, path, capture):
        super().__init__(path, capture)
        for name in ("conformance", "plugins", "fixtures", "reports/templates"):
            shutil.copytree(ROOT / name, path / name)
        for name in ("conftest.py", "paddle_trt_pytest.py", "pyproject.toml"):
            shutil.copy(ROOT / name, path)

    def _pytest(self, arguments):
        return self.python("-m", "pytest", *arguments)


def _forget():
    """Drop what a process reads only once: plugin folders, settings from the environment, and hashes of files."""
    for name in [name for name in sys.modules if name.startswith("conformance_plugin_")]:
        if not Path(getattr(sys.modules[name], "__file__", None) or ROOT).is_relative_to(ROOT):
            package, _, part = name.rpartition(".")
            vars(sys.modules[package]).pop(part, None)
            del sys.modules[name]
    for name in ("cases.catalog", "cases.graphs.subjects", "compiled", "reference.dependencies", "runtime.edition"):
        for value in vars(sys.modules[f"conformance.{name}"]).values():
            getattr(value, "cache_clear", lambda: None)()
