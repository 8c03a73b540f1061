"""The exceptions that end a check or a run. Each maps to one outcome or exit status."""

import errno
import sysconfig
import traceback
from collections.abc import Sequence
from pathlib import Path

_STORAGE_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS)
_LIBRARY_FOLDERS = ("<", f"{Path(__file__).parent}/", sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))

SYMPTOMS = {
    "mismatch": "an element is outside its budget",
    "bias": "the output as a whole, or one slice of it, is scaled or shifted",
    "noise": "a model's errors are each within budget, but together larger than rounding explains",
    "inaccurate": "rounding explains a model's error, but it is larger than --max-error allows",
    "unwritten": "part of an output was never written",
    "overrun": "memory outside an output or the workspace was written",
    "shape": "the number or the shapes of the outputs are wrong",
    "dtype": "an input or output does not have the dtype asked for",
    "transposes": "the converted graph holds more transposes than the case allows",
    "reload": "a saved plan or payload does not come back the same",
    "engine": "engines that must differ are shared, or their cache serves a wrong one or none",
    "leak": "GPU memory grows with each load of a plan",
    "contract": "a plugin breaks a rule of its contract",
    "refused": "a valid case was refused",
    "accepted": "an invalid case was not refused clearly",
    "error": "a converter, plugin or TensorRT reported an error",
    "abort": "the worker process died",
    "hang": "the worker process passed its time limit",
    "cuda-error": "CUDA reported a fault",
    "out-of-memory": "the GPU ran out of memory, possibly because of other processes",
    "reference": "Paddle's own answer is missing or wrong",
}
VALUE_SYMPTOMS = ("mismatch", "bias", "noise", "inaccurate")
"""The failures that have a size."""
WRONG_ANSWERS = (*VALUE_SYMPTOMS, "unwritten", "overrun", "shape", "dtype", "reload", "engine", "contract")
"""No busy machine causes these. One that comes and goes is a race, and is never excused as flaky."""


class BadInput(Exception):
    """The user gave a file, option or record that cannot be used. The message names the cause."""


class FatalError(BadInput):
    """The whole run must stop, for a cause that is not the thing under test, such as a full disk."""


class CheckError(Exception):
    """Ends one check. When a worker process raises one, its caller receives the same exception."""


class Finding(CheckError):
    """The thing under test is wrong. `symptom` is a key of `SYMPTOMS`."""

    def __init__(self, symptom: str, summary: str, detail: str = "") -> None:
        """`detail` is a stack or a log."""
        super().__init__(symptom, summary, detail)
        self.symptom, self.summary = symptom, summary
        self.message = f"{summary}\n{detail}" if detail else summary

    @property
    def gist(self) -> str:
        """Return the summary on one line."""
        return gist_of(self.summary)

    def __str__(self) -> str:
        return self.message


class Death(Finding):
    """A worker process aborted, or was stopped at its time limit."""

    def __init__(self, symptom: str, cause: str, last_words: Sequence[str], stack: Sequence[str]) -> None:
        super().__init__(symptom, "\n".join([cause, *last_words]), "\n".join(stack))
        self.args = (symptom, cause, last_words, stack)
        self.last_words = last_words


class Crash(Finding):
    """The code under test raised an ordinary Python exception, such as an `IndexError`."""

    def __init__(self, summary: str, type_names: Sequence[str], stack: str = "") -> None:
        """`type_names` are the names of the exception's class and of its base classes."""
        super().__init__("error", summary, stack)
        self.args = (summary, list(type_names), stack)
        self.type_names = list(type_names)

    @classmethod
    def from_exception(cls, error: BaseException) -> "Crash":
        """Describe `error` by its last two stack frames, and by the last frame in the user's own code."""
        frames = traceback.extract_tb(error.__traceback__)
        shown = frames[-2:]
        users_frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_FOLDERS)]
        if users_frames and users_frames[-1] not in shown:
            shown.insert(0, users_frames[-1])
        stack = "".join(traceback.format_list(shown)).rstrip()
        return cls(f"{type(error).__name__}: {error}", [base.__name__ for base in type(error).__mro__], stack)


class Unsupported(CheckError):
    """The target says that it cannot handle a valid program."""


class Unreadable(Unsupported):
    """The target has no form of the program that it can read, so it has not judged whether the program is valid."""


class InvalidProgram(CheckError):
    """The target says that the program itself is invalid."""


class NotRun(CheckError):
    """The check cannot run here, because the machine or the target lacks something that it needs."""


class NoLoweredForm(NotRun):
    """A plugin node has nothing in standard ONNX that can stand in for it on a CPU."""


class GpuLacksPrecision(NotRun):
    """The GPU works, but cannot compute in the case's precision. `--require-gpu` does not demand such a check."""


def gist_of(message: str) -> str:
    """Return an error's text on one line, without the stack traces that Paddle prints around it."""
    after_native_stack = message.rpartition("Error Message Summary:")[2]
    return " ".join(after_native_stack.partition('\n  File "')[0].split()).strip("- ")[:300]


def fatal_if_storage(error: BaseException) -> FatalError | None:
    """Return a `FatalError` if `error` says that a disk is full or read-only, and None otherwise."""
    if isinstance(error, OSError) and error.errno in _STORAGE_ERRORS:
        return FatalError(f"cannot write {error.filename or 'a temporary file'}: {error.strerror}")
    return None


def exception_has_type(error: BaseException, types: Sequence[type[BaseException]]) -> bool:
    """Return whether `error` has one of `types`. A `Crash` stands for the exception that it describes."""
    if isinstance(error, Crash):
        return any(wanted.__name__ in error.type_names for wanted in types)
    return isinstance(error, tuple(types))
