"""Long-lived worker processes, so that code which aborts or hangs costs one call and not the run."""

import contextlib
import ctypes
import faulthandler
import os
import resource
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe
from typing import IO, Any, ParamSpec, TypeVar

from conformance.errors import BadInput, Finding, Verdict

P = ParamSpec("P")
T = TypeVar("T")

_START_SECONDS = 120
_LOG_LINES = 12
_PR_SET_PDEATHSIG = 1


class Worker:
    """Runs importable functions in a child process, started on first use and again after each death."""

    def __init__(self, time_limit: float, environment: Mapping[str, str] | None = None) -> None:
        self.time_limit = time_limit
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._pipe: Connection
        self._log: IO[bytes]

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """The function's result. Any way in which it goes wrong arrives as a `Verdict` or `BadInput`."""
        if self._process is None or self._process.poll() is not None:
            self._start()
        self._log.truncate(0)
        with contextlib.suppress(ConnectionError):  # a death shows in `_receive`
            self._pipe.send((function, args, kwargs))
        value, error = self._receive(self.time_limit)
        if error is None:
            return value
        if isinstance(error, Finding) and error.symptom in ("cuda-error", "overrun", "out-of-memory"):
            self.close()  # a faulted CUDA context stays faulted, and stray writes may have hit anything
        raise error

    def close(self) -> None:
        if self._process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._pipe.close()
            self._log.close()
            self._process = None

    def _start(self) -> None:
        self.close()
        self._pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115  (lives as long as the process)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **self._environment},
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._receive(_START_SECONDS)

    def _receive(self, seconds: float) -> Any:
        assert self._process is not None
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
            symptom, what = "hang", f"the worker gave no answer in {seconds:g} s and was stopped"
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            code = self._process.returncode or 0
            how = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            symptom, what = "abort", f"the worker died ({how})"
        except BaseException:
            self.close()  # its late answer must not be taken for the next call's
            raise
        self._log.seek(0)
        lines = [line[:300] for line in self._log.read().decode(errors="replace").splitlines() if line.strip()]
        self.close()
        # The cause is printed just before Python's own dump of the stack.
        dump = next((i for i, line in enumerate(lines) if line.startswith("Fatal Python error")), len(lines))
        raise Finding(symptom, "\n".join([what, *lines[max(dump - _LOG_LINES, 0) : dump + 5]]))


def _serve(pipe: Connection) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive a killed run and hold its GPU
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    pipe.send(None)
    while True:
        try:
            function, args, kwargs = pipe.recv()
            pipe.send((function(*args, **kwargs), None))
        except (Verdict, BadInput) as error:
            pipe.send((None, error))
        except (Exception, SystemExit) as error:
            where = "".join(traceback.format_tb(error.__traceback__)[-2:]).rstrip()
            pipe.send((None, Finding("error", f"{type(error).__name__}: {error}\n{where}")))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
