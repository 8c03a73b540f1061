"""The `paddle-trt` target: Paddle's own TensorRT integration, in an interpreter that has `paddlepaddle-gpu`."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from conformance.errors import BadInput, Crash, Finding, NotRun, Unreadable, Unsupported
from conformance.precision import Array, is_float
from conformance.program import parameters, pir
from conformance.program.flow import chains_arithmetic
from conformance.program.model import parse
from conformance.runtime.machine import Machine
from conformance.system import archive, paths
from conformance.system.folders import Folder
from conformance.targets.base import Built, Feeds, Offer, Source, Target

FORMAT = 1
_KIND = "paddle-trt model"
_NO_INTERPRETER = "name an interpreter with --paddle-python"

_IMPORT_RUNNER = """
import sys, types
sys.path = [entry for entry in sys.path if entry]
for name, path in ("conformance", sys.argv[1]), ("conformance.targets", sys.argv[1] + "/targets"):
    sys.modules[name] = types.ModuleType(name)
    sys.modules[name].__path__ = [path]
import conformance.targets.paddle_trt_runner as runner
"""
"""Imports the runner without running its parent packages, whose dependencies the user's interpreter lacks.

It also takes the working folder off the path, where a stray `tensorrt.py` would hide the real one.
"""
_WITHHELD_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "FLAGS_enable_pir_api")
"""These are meant for the suite's own Python and Paddle."""
_LOGGED_ERROR = re.compile(r"\[TRT\] \[E\]|^E\d{4} ")
"""Matches an error as TensorRT's Python logger prints it, or as Paddle's C++ does."""
_LOG_LINES = 8


class PaddleTrt(Target):
    name = "paddle-trt"
    checks = ("convert", "build", "accuracy", "serialization")
    converts_with_paddle = True
    wants_legacy = True
    wants_samples = True
    always_times_tactics = True

    def version(self) -> str | None:
        return _about(self.paddle_python)["version"] if self.paddle_python else None

    def obstacles(self, machine: Machine) -> tuple[str | None, str | None]:
        lack = _about(self.paddle_python)["lack"] if self.paddle_python else _NO_INTERPRETER
        return lack, lack

    def offers(self, folders: Sequence[Folder]) -> list[Offer]:
        """It has converters of its own, and takes only the libraries that a folder names."""
        return [Offer() for folder in folders if folder.has("compiled")]

    def convert(self, source: Source) -> bytes:
        """Pack the saved model in both of Paddle's formats. A bundle may carry it to any version of Paddle."""
        files = source.saved_model()
        if source.legacy:
            declared = {name: dtype for name, (dtype, _) in pir.parameters(source.program).items()}
            weights = {name: array.astype(declared.get(name, array.dtype)) for name, array in source.weights.items()}
            files |= {"legacy.pdmodel": source.legacy, "legacy.pdiparams": parameters.pack(weights)}
        return archive.pack(_KIND, FORMAT, {"files": files, "storage": source.precision.storage})

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        """Run that Paddle's CPU predictor. This shows that the two Paddles agree, and nothing about TensorRT."""
        model = _Model(self._python(), converted)
        if model.storage != "float32" and chains_arithmetic(model.program):
            raise Unsupported(f"Paddle's CPU predictor computes in fp32, and would hide an overflow of {model.storage}")
        model.ask("load_on_cpu")
        outputs = [model.run(feeds) for feeds in runs]
        return outputs, [output.dtype.name for output in outputs[0]]

    def build(self, converted: bytes, source: Source) -> Built:
        model = _Model(self._python(), converted)
        built = model.ask("build", precision=source.precision.name, **model.write_samples(source))
        return Built(
            model.save(),
            sum((model.folder / name).stat().st_size for name in built["engines"]),
            [source.precision.storage if is_float(dtype) else dtype for dtype in built["outputs"]],
            engine_ops=built["engine_ops"],
            fallbacks=built["fallbacks"],
        )

    def load(self, saved: bytes) -> "_Model":
        model = _Model(self._python(), saved)
        model.ask("load")
        return model

    def _python(self) -> "_Interpreter":
        if self.paddle_python is None:
            raise NotRun(_NO_INTERPRETER)
        return _interpreter(self.paddle_python)


class _Interpreter:
    """The user's Python, running `paddle_trt_runner`. The process starts on first use, and again after a failure."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115  (lives as long as this object)

    def ask(self, action: str, **arguments: Any) -> Any:
        """Call one of the runner's actions and return its result, or raise its failure."""
        self._log.seek(0)  # the process shares this position
        self._log.truncate()
        process = self._process or self._start()
        assert process.stdin and process.stdout
        try:
            process.stdin.write(json.dumps([action, arguments]).encode() + b"\n")
            process.stdin.flush()
            kind, *details = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            self.close()
            summary = f"Paddle's interpreter died (status {process.returncode})"
            raise Finding("abort", "\n".join([summary, *self._printed()[-_LOG_LINES:]])) from None
        if kind == "done":
            return details[0]
        if kind == "unsupported":
            raise Unsupported(details[0])
        if kind == "unreadable":
            raise Unreadable(details[0])

        # A failure can leave a faulted CUDA context, or the shapes that Paddle's converter has collected so far.
        self.close()
        if kind == "os-error":
            raise OSError(*details)
        # Paddle often says only that a build failed. The reason is in the log.
        logged = [line for line in self._printed() if _LOGGED_ERROR.search(line)]
        message = "\n".join([details[0], *logged[:_LOG_LINES]])
        raise Crash(message, details[1]) if kind == "crash" else Finding(kind, message)

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            self._process = subprocess.Popen(
                [self._path.absolute(), "-c", f"{_IMPORT_RUNNER}runner.main()", paths.PACKAGE],
                env={name: value for name, value in os.environ.items() if name not in _WITHHELD_VARIABLES},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                cwd=tempfile.gettempdir(),
            )
        except OSError as error:
            raise BadInput(f"--paddle-python: cannot run {self._path}: {error.strerror}") from None
        return self._process

    def _printed(self) -> list[str]:
        """Return the lines that the process has printed during the current call."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().splitlines()


@cache
def _interpreter(path: Path) -> _Interpreter:
    return _Interpreter(path)


@cache
def _about(path: Path) -> dict[str, Any]:
    """Return Paddle's version, and why it cannot build engines. The process is closed, so that it holds no GPU."""
    with closing(_Interpreter(path)) as python:
        try:
            version = python.ask("version")
        except Finding as finding:
            raise BadInput(f"--paddle-python: {path} does not import Paddle ({_cause(finding)})") from None
        try:
            return python.ask("about")
        except Finding as finding:
            lack = f"Paddle {version} in --paddle-python fails as it starts on the GPU ({_cause(finding)})"
            return {"version": version, "lack": f"{lack}: install the CUDA, cuDNN and TensorRT that it was built for"}


def _cause(finding: Finding) -> str:
    """Return the one line of a failure that says most. For a process that died, it is the last that it printed."""
    return finding.message.splitlines()[-1].strip() if finding.symptom == "abort" else finding.gist


class _Model:
    """A model's files, unpacked for the runner.

    Each model needs a folder of its own, because Paddle's key for a cached engine leaves out weights and shapes.
    """

    device_bytes = 0

    def __init__(self, python: _Interpreter, packed: bytes) -> None:
        content = archive.unpack(_KIND, FORMAT, packed, "the saved model")
        self.storage = content["storage"]
        self.program = content["files"]["model.json"]
        self.kernel_dtypes: set[str] = set()
        self._input_dtypes = {value.name: value.dtype for value in parse(self.program).inputs}
        self._python = python
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        for name, data in content["files"].items():
            (self.folder / Path(name).name).write_bytes(data)

    def ask(self, action: str, **arguments: Any) -> Any:
        return self._python.ask(action, folder=str(self.folder), **arguments)

    def write_samples(self, source: Source) -> dict[str, Any]:
        """Write the case's own inputs, from which Paddle collects shapes. Return the arguments that describe them."""
        samples = [self._write_feeds(f"sample{index}.npz", feeds) for index, feeds in enumerate(source.samples)]
        inputs = {name: [dtype, source.shapes[name]] for name, dtype in self._input_dtypes.items()}
        return {"inputs": inputs, "samples": samples}

    def run(self, feeds: Feeds) -> list[Array]:
        """Return the outputs in the case's dtype. Paddle's predictor keeps the program's dtypes in every precision."""
        self._write_feeds("inputs.npz", feeds)
        self.ask("run", names=list(self._input_dtypes))
        with np.load(self.folder / "outputs.npz") as outputs, np.errstate(over="ignore"):
            return [each.astype(self.storage) if is_float(each.dtype.name) else each for each in outputs.values()]

    def timer(self, feeds: Feeds) -> Callable[[], float]:
        raise NotRun("Paddle's predictor cannot be timed on the GPU alone")

    def save(self) -> bytes:
        kept = [path for path in sorted(self.folder.iterdir()) if path.is_file() and path.suffix != ".npz"]
        files = {path.name: path.read_bytes() for path in kept}
        return archive.pack(_KIND, FORMAT, {"files": files, "storage": self.storage})

    def _write_feeds(self, file: str, feeds: Feeds) -> str:
        """Write the inputs in the order and the dtypes that the program declares, and return the file's name."""
        np.savez(self.folder / file, *(feeds[name].astype(dtype) for name, dtype in self._input_dtypes.items()))
        return file
