"""Worker processes, so that code which aborts or hangs costs one call and not the run.

Importing Paddle or ONNX takes seconds. So a template process imports them once, and each worker is a fork of it.
"""

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import IO, Any, ParamSpec, TypeVar

from conformance.errors import Death, FatalError, Finding
from conformance.system import messages, serving

P = ParamSpec("P")
T = TypeVar("T")

_START_SECONDS = 120
_LOG_LINES = 12
_DUMP_HEADINGS = ("Fatal Python error", "Stack (most recent call first)")
_CORRUPTING_SYMPTOMS = ("cuda-error", "overrun", "out-of-memory")
"""After these the worker is replaced: a faulted CUDA context stays faulted, and stray writes may have hit anything."""
_READ_AT_START = ("LD_", "MALLOC_", "FLAGS_", "GLOG_", "PYTHON", "OMP_", "OPENBLAS_", "MKL_")
"""A worker shares its template only with those that agree in the variables which start like this."""
_KEEP_PAGES = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
"""By default, glibc maps fresh pages for each large block, which takes longer than most ops and small builds do."""


@dataclass
class Terminal:
    """Says how workers share this process's terminal."""

    attached: bool = False
    """Whether their output is shown, and `breakpoint()` in them reads the keyboard."""
    post_mortem: bool = False
    """Whether an exception in them starts the debugger."""


TERMINAL = Terminal()


class Worker:
    """Runs importable functions in a child process, which starts on first use and again after each death."""

    def __init__(
        self, time_limit: float, environment: Mapping[str, str] | None = None, uses: Sequence[str] = ()
    ) -> None:
        """`uses` are the modules that its template imports. They must not start a thread or touch the GPU."""
        self.time_limit = time_limit
        self._environment, self._uses = dict(environment or {}), tuple(uses)
        self.pid: int | None = None
        self._cancelled = False
        self.progress: Any = None
        """What the latest call last passed to `report_progress`. It outlives a worker that dies."""
        self._template: _Template
        self._pipe: Connection
        self._log: IO[bytes]

    def call(self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` in the worker and return its result. Any failure is raised as `CheckError` or `BadInput`."""
        if self.pid is None or self._pipe.poll():  # between calls, only its death makes the pipe readable
            self._start()
        if self._cancelled:
            raise FatalError("the run was interrupted")
        self.progress = None
        self._log.truncate(0)
        self._log.seek(0)  # the worker shares this offset
        with contextlib.suppress(ConnectionError):  # `_receive` reports a dead worker
            messages.send(self._pipe, (function, args, kwargs))
        value, error = self._receive()
        if TERMINAL.attached:
            sys.stderr.write(self._read_log())
        if error is None:
            return value
        if isinstance(error, Finding) and error.symptom in _CORRUPTING_SYMPTOMS:
            self.close()
        raise error

    def close(self) -> int:
        """End the process, and return its exit code."""
        if self.pid is None:
            return 0
        self._signal(signal.SIGKILL)
        pid, self.pid = self.pid, None
        self._pipe.close()
        self._log.close()
        return self._template.exit_code(pid)

    def cancel(self) -> None:
        """Make the current call and all later ones fail. Unlike `close`, this is safe from another thread."""
        self._cancelled = True
        self._signal(signal.SIGKILL)

    def _signal(self, number: int) -> None:
        if pid := self.pid:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(pid, number) if number == signal.SIGKILL else os.kill(pid, number)

    def _start(self) -> None:
        self.close()
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **_KEEP_PAGES, **self._environment}
        self._pipe, workers_end = Pipe()
        self._log = tempfile.TemporaryFile("w+b", buffering=0)  # noqa: SIM115  (lives as long as the process)
        with workers_end, Path(os.devnull).open() as nothing:
            streams = (0, 1) if TERMINAL.attached else (nothing.fileno(), self._log.fileno())
            self._template = _Template.ready(self._uses, environment)
            self.pid = self._template.fork([*streams, self._log.fileno(), workers_end.fileno()], environment)

    def _receive(self) -> Any:
        try:
            limit: float | None = self.time_limit
            while self._pipe.poll(limit):
                message = messages.receive(self._pipe)
                if isinstance(message, serving.Progress):
                    self.progress = message.state
                elif message == serving.IN_DEBUGGER:
                    limit = None
                else:
                    return message
            has_hung = True
            self._signal(serving.DUMP_AND_DIE)
            self._pipe.poll(5)
        except (EOFError, OSError):
            has_hung = False
        except BaseException:
            self.close()  # its late answer must not be taken for the next call's
            raise
        lines = [line[:300] for line in self._read_log().splitlines() if line.strip() and serving.__file__ not in line]
        code = self.close()
        if self._cancelled:
            raise FatalError("the run was interrupted")
        # The cause is printed just before Python's own dump of the stack.
        dump = next((i for i, line in enumerate(lines) if line.startswith(_DUMP_HEADINGS)), len(lines))
        log = lines[max(dump - _LOG_LINES, 0) : dump], lines[dump : dump + 5]
        if has_hung:
            raise Death("hang", f"the worker gave no answer in {self.time_limit:g} s and was stopped", *log)
        raise Death(
            "abort", f"the worker died ({signal.strsignal(-code) if code < 0 else f'exit status {code}'})", *log
        )

    def _read_log(self) -> str:
        """Return what the worker has printed during the current call."""
        self._log.seek(0)
        return self._log.read().decode(errors="replace")


class _Template:
    """A process that has imported some modules, and does nothing but fork workers and wait for them."""

    _lock = threading.Lock()

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._in_use = threading.Lock()

    @classmethod
    def ready(cls, uses: tuple[str, ...], environment: Mapping[str, str]) -> "_Template":
        at_start = frozenset(item for item in environment.items() if item[0].startswith(_READ_AT_START))
        with cls._lock:
            template = _kept_template(os.getpid(), uses, at_start)
        with template._in_use:
            if template._process is None or template._process.poll() is not None:
                template._start(uses, environment)
        return template

    def fork(self, descriptors: Sequence[int], environment: Mapping[str, str]) -> int:
        """Start a worker with this stdin, stdout, stderr and pipe, and return its process id."""
        with self._talking():
            messages.send(self._pipe, (serving.fork, (dict(environment), Path.cwd(), TERMINAL.post_mortem), {}))
            with socket.fromfd(self._pipe.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
                socket.send_fds(channel, [b"!"], descriptors)
            return int(self._answer())

    def exit_code(self, pid: int) -> int:
        with contextlib.suppress(FatalError), self._talking():
            messages.send(self._pipe, (os.waitpid, (pid, 0), {}))
            return os.waitstatus_to_exitcode(self._answer()[1])
        return -signal.SIGKILL  # a worker is killed with its template

    def _start(self, uses: Sequence[str], environment: Mapping[str, str]) -> None:
        self._pipe, its_end = Pipe()
        with its_end:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-u",
                    "-c",
                    f"import {serving.__name__} as s; s.main({its_end.fileno()})",
                    *uses,
                ],
                env=environment,
                pass_fds=[its_end.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        weakref.finalize(self, _end, self._process)

    def _answer(self) -> Any:
        if not self._pipe.poll(_START_SECONDS):
            raise EOFError
        value, error = messages.receive(self._pipe)
        if error:
            raise FatalError(f"no worker process can be started: {error}")
        return value

    @contextlib.contextmanager
    def _talking(self) -> Any:
        assert self._process
        with self._in_use:
            try:
                yield
            except (EOFError, OSError):
                _end(self._process)
                modules = ", ".join(map(str, self._process.args[5:])) or "Python"  # type: ignore[index]
                raise FatalError(f"no worker process can be started: importing {modules} ends or hangs it") from None
            except KeyboardInterrupt:
                _end(self._process)  # its late answer must not be taken for the next one
                raise


@functools.lru_cache(6)
def _kept_template(*key: object) -> _Template:
    """One that drops out of this cache ends with its last worker."""
    return _Template()


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
