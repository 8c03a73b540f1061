"""Sorts an exception into the answer that the runner sends for it."""

from __future__ import annotations

import re
import traceback
from typing import Any

_ENFORCE_LOCATION = re.compile(r"\(at [^\n]+\.(c|cc|cpp|cu|cuh|h|hpp):\d+\)")
"""Ends each error of Paddle's C++. Their Python types are ordinary ones, such as `ValueError` and `IndexError`."""
_BUILD_FAILED = "Failed to build engine"
"""Starts the assertion with which Paddle 3.x reports that TensorRT refused a network."""
_LONGEST_MESSAGE = 1500


class Refusal(Exception):
    """Ends an action on purpose. Its arguments are `unsupported`, `unreadable` or a symptom, and a message."""


def answer_for(error: Exception) -> list[Any]:
    """Return the kind of failure, followed by its details."""
    if isinstance(error, Refusal):
        return list(error.args)
    if isinstance(error, OSError) and error.errno:
        return ["os-error", error.errno, error.strerror, error.filename]
    message = f"{type(error).__name__}: {summary(error)}"
    if not is_reported_by_paddle(error):
        stack = "".join(traceback.format_tb(error.__traceback__)[-2:]).rstrip()
        return ["crash", f"{message}\n{stack}", [base.__name__ for base in type(error).__mro__]]
    if isinstance(error, MemoryError) and "GPU" in message:
        return ["out-of-memory", message]
    if "CUDA error(" in message:
        return ["cuda-error", message]
    return ["error", message]


def is_reported_by_paddle(error: Exception) -> bool:
    """Return whether one of Paddle's own checks raised `error`."""
    if isinstance(error, AssertionError):
        return str(error).startswith(_BUILD_FAILED)
    return _ENFORCE_LOCATION.search(str(error)) is not None


def summary(error: Exception) -> str:
    """Return the error's text without the stacks that Paddle puts before it."""
    text = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
    if "In user code:" in text:  # the Python stack at the time when the op was traced
        text = text.rpartition("Error: ")[2]
    return text[:_LONGEST_MESSAGE]


def first_line(error: Exception) -> str:
    return summary(error).partition("\n")[0].strip()
