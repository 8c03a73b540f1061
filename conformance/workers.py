"""Long-lived worker processes, so that code which aborts or hangs costs one call and not the run."""

import contextlib
import ctypes
import faulthandler
import importlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from conformance.errors import BadInput, CheckError, Crash, FatalError, Finding, fatal_if_storage

P = ParamSpec("P")
T = TypeVar("T")

_START_SECONDS = 120
_LOG_LINES = 12
_PR_SET_PDEATHSIG = 1
_DUMP_AND_DIE = signal.SIGUSR1
"""A worker that hangs gets this, so that its failure says where it was."""
_DUMP_HEADINGS = ("Fatal Python error", "Stack (most recent call first)")
_WORKER_PID = "CONFORMANCE_WORKER_PID"
_IN_DEBUGGER = "in debugger"
"""A worker sends this in place of an answer to ask that its time limit be lifted."""
_TO_PARENT: list[Connection] = []
"""In a worker, its end of the pipe."""
_CORRUPTING_SYMPTOMS = ("cuda-error", "overrun", "out-of-memory")
"""After these the worker is replaced: a faulted CUDA context stays faulted, and stray writes may have hit anything."""


@dataclass
class Terminal:
    """Says how workers share this process's terminal."""

    attached: bool = False
    """Whether their output is shown, and `breakpoint()` in them reads the keyboard."""
    post_mortem: bool = False
    """Whether an exception in them starts the debugger."""


@dataclass
class _Progress:
    state: Any


TERMINAL = Terminal()
_LIVE_WORKERS: "weakref.WeakSet[Worker]" = weakref.WeakSet()


class Worker:
    """Runs importable functions in a child process, which starts on first use and again after each death."""

    def __init__(self, time_limit: float, environment: Mapping[str, str] | None = None) -> None:
        self.time_limit = time_limit
        self._environment = dict(environment or {})
        self._process: subprocess.Popen[bytes] | None = None
        self._cancelled = False
        self.progress: Any = None
        """What the latest call last passed to `report_progress`. It outlives a worker that dies."""
        self._pipe: Connection
        self._log: IO[bytes]
        _LIVE_WORKERS.add(self)

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` in the worker and return its result. Any failure is raised as `CheckError` or `BadInput`."""
        if self._cancelled:
            raise FatalError("the run was interrupted")
        if self._process is None or self._process.poll() is not None:
            self._start()
        self.progress = None
        self._log.truncate(0)
        self._log.seek(0)  # the worker shares this offset
        with contextlib.suppress(ConnectionError):  # `_receive` reports a dead worker
            self._pipe.send((function, args, kwargs))
        value, error = self._receive(self.time_limit)
        if TERMINAL.attached:
            sys.stderr.write(self._read_log())
        if error is None:
            return value
        if isinstance(error, Finding) and error.symptom in _CORRUPTING_SYMPTOMS:
            self.close()
        raise error

    def close(self) -> None:
        if self._process is not None:
            self._kill()
            self._process.wait()
            self._pipe.close()
            self._log.close()
            self._process = None

    def cancel(self) -> None:
        """Make the current call and all later ones fail. Unlike `close`, this is safe from another thread."""
        self._cancelled = True
        self._kill()

    def _kill(self) -> None:
        if process := self._process:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _start(self) -> None:
        self.close()
        self._pipe, workers_end = Pipe()
        self._log = tempfile.TemporaryFile("w+b", buffering=0)  # noqa: SIM115  (lives as long as the process)
        command = [sys.executable, "-P", "-u", "-m", __name__, str(workers_end.fileno())]
        if TERMINAL.post_mortem:
            command.append("--pdb")
        with workers_end:
            self._process = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **self._environment},
                pass_fds=[workers_end.fileno()],
                stdin=None if TERMINAL.attached else subprocess.DEVNULL,
                stdout=None if TERMINAL.attached else self._log,
                stderr=self._log,
                start_new_session=True,
            )
        self._receive(_START_SECONDS)

    def _receive(self, seconds: float) -> Any:
        assert self._process is not None
        try:
            limit: float | None = seconds
            while self._pipe.poll(limit):
                message = self._pipe.recv()
                if isinstance(message, _Progress):
                    self.progress = message.state
                elif message == _IN_DEBUGGER:
                    limit = None
                else:
                    return message
            symptom, summary = "hang", f"the worker gave no answer in {seconds:g} s and was stopped"
            self._process.send_signal(_DUMP_AND_DIE)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        except (EOFError, OSError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
            code = self._process.returncode or 0
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            symptom, summary = "abort", f"the worker died ({cause})"
        except BaseException:
            self.close()  # its late answer must not be taken for the next call's
            raise
        lines = [line[:300] for line in self._read_log().splitlines() if line.strip()]
        self.close()
        if self._cancelled:
            raise FatalError("the run was interrupted")
        # The cause is printed just before Python's own dump of the stack.
        dump = next((i for i, line in enumerate(lines) if line.startswith(_DUMP_HEADINGS)), len(lines))
        raise Finding(symptom, "\n".join([summary, *lines[max(dump - _LOG_LINES, 0) : dump + 5]]))

    def _read_log(self) -> str:
        """Return what the worker has printed during the current call."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


def printed_in_this_call(start: int = 0) -> str:
    """Return what native code has written to stderr during the current call. Outside a worker, return nothing.

    `start` is an earlier result of `printed_so_far`.
    """
    size = printed_so_far()
    return os.pread(2, size - start, start).decode(errors="replace") if size > start else ""


def printed_so_far() -> int:
    """Return the number of bytes that have been written to stderr during the current call."""
    return os.fstat(2).st_size if os.environ.get(_WORKER_PID) == str(os.getpid()) else 0


def report_progress(state: Any) -> None:
    """Tell the caller how far the current call has come, in case it aborts or hangs next."""
    for pipe in _TO_PARENT:
        pipe.send(_Progress(state))


def cancel_all() -> None:
    """Cancel every worker of this process, so that the threads which wait for them return."""
    for worker in list(_LIVE_WORKERS):
        worker.cancel()


def _serve(pipe: Connection, post_mortem: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive a killed run and hold its GPU
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    faulthandler.enable(all_threads=False)
    faulthandler.register(_DUMP_AND_DIE, all_threads=False, chain=True)
    os.environ[_WORKER_PID] = str(os.getpid())

    def lift_time_limit(event: str, arguments: Any) -> None:
        if event == "pdb.Pdb":
            pipe.send(_IN_DEBUGGER)

    if not os.path.samestat(os.fstat(0), Path(os.devnull).stat()):  # only then can someone type into a debugger
        sys.addaudithook(lift_time_limit)
    importlib.import_module("conformance.workers")._TO_PARENT.append(pipe)  # this module runs as `__main__`
    pipe.send(None)
    while True:
        try:
            function, args, kwargs = pipe.recv()
            pipe.send((function(*args, **kwargs), None))
        except (CheckError, BadInput) as error:
            pipe.send((None, error))
        except (Exception, SystemExit) as error:
            if post_mortem:
                importlib.import_module("pdb").post_mortem(error.__traceback__)
            pipe.send((None, fatal_if_storage(error) or Crash.from_exception(error)))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), "--pdb" in sys.argv)
