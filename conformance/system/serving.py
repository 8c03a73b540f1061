"""What runs inside a worker process, and inside the template that it is forked from."""

import contextlib
import ctypes
import faulthandler
import gc
import importlib
import os
import resource
import signal
import socket
import sys
import time
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from conformance.errors import BadInput, CheckError, Crash, fatal_if_storage
from conformance.system import messages

DUMP_AND_DIE = signal.SIGUSR1
"""A worker that hangs gets this, so that its failure says where it was."""
IN_DEBUGGER = "in debugger"
"""A worker sends this in place of an answer to ask that its time limit be lifted."""
_PR_SET_PDEATHSIG = 1
_LONG_CALL_SECONDS = 1.0
"""After a call this long, a worker gives its free memory back. After a short one, that costs more than it is worth."""

_to_caller: dict[int, Connection] = {}
"""The pipe of this process, by its id."""


@dataclass
class Progress:
    state: Any


def printed_in_this_call(start: int = 0) -> str:
    """Return what native code has written to stderr during the current call. Outside a worker, return nothing.

    `start` is an earlier result of `printed_so_far`.
    """
    size = printed_so_far()
    return os.pread(2, size - start, start).decode(errors="replace") if size > start else ""


def printed_so_far() -> int:
    """Return the number of bytes that have been written to stderr during the current call."""
    return os.fstat(2).st_size if os.getpid() in _to_caller else 0


def report_progress(state: Any) -> None:
    """Tell the caller how far the current call has come, in case it aborts or hangs next."""
    if pipe := _to_caller.get(os.getpid()):
        messages.send(pipe, Progress(state))


def main(descriptor: int) -> None:
    """Run a template. Its arguments are the modules to import."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    for name in sys.argv[1:]:
        with contextlib.suppress(Exception, SystemExit):  # the worker that needs it will say what is wrong
            importlib.import_module(name)
    gc.freeze()  # or each worker's collector would go through all that was imported, again and again
    _serve(Connection(descriptor))


def fork(environment: dict[str, str], folder: Path, post_mortem: bool) -> int:
    """In a template, start a worker. Its stdin, stdout, stderr and pipe come next on the template's own pipe."""
    own = _to_caller[os.getpid()]
    with socket.fromfd(own.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as channel:
        _, descriptors, *_ = socket.recv_fds(channel, 1, 4)
    if pid := os.fork():
        os.setpgid(pid, pid)
        for descriptor in descriptors:
            os.close(descriptor)
        return pid
    try:
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # never outlive a killed run and hold its GPU
        own.close()
        for stream, descriptor in enumerate(descriptors[:3]):
            os.dup2(descriptor, stream)
            os.close(descriptor)
        os.set_inheritable(descriptors[3], False)
        sys.stdin = os.fdopen(0)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        importlib.invalidate_caches()
        _be_a_worker(Connection(descriptors[3]), post_mortem)
    finally:
        os._exit(1)


def _be_a_worker(pipe: Connection, post_mortem: bool) -> NoReturn:
    faulthandler.enable(all_threads=False)
    faulthandler.register(DUMP_AND_DIE, all_threads=False, chain=True)

    def lift_time_limit(event: str, arguments: Any) -> None:
        if event == "pdb.Pdb":
            messages.send(pipe, IN_DEBUGGER)

    if not os.path.samestat(os.fstat(0), Path(os.devnull).stat()):  # only then can someone type into a debugger
        sys.addaudithook(lift_time_limit)
    _serve(pipe, post_mortem)


def _serve(pipe: Connection, post_mortem: bool = False) -> NoReturn:
    _to_caller[os.getpid()] = pipe
    while True:
        try:
            _answer(pipe)
        except (CheckError, BadInput) as error:
            messages.send(pipe, (None, error))
        except (Exception, SystemExit) as error:  # once the caller has gone, this cannot be sent, and the process ends
            if post_mortem:
                importlib.import_module("pdb").post_mortem(error.__traceback__)
            messages.send(pipe, (None, fatal_if_storage(error) or Crash.from_exception(error)))


def _answer(pipe: Connection) -> None:
    function, args, kwargs = messages.receive(pipe)
    started = time.process_time()
    messages.send(pipe, (function(*args, **kwargs), None))
    if time.process_time() > started + _LONG_CALL_SECONDS:
        del args, kwargs
        ctypes.CDLL(None).malloc_trim(0)
