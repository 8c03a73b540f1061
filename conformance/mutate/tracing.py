"""Runs in a worker: records which lines of the mutable files a call executes, and which kernels it launches."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from conformance.mutate import loading

Line = tuple[str, int]
"""A file's path, and a line number."""


@dataclass
class Trace:
    lines: set[Line] = field(default_factory=set)
    """Only lines inside functions. The others are executed by importing."""
    launch_lines: set[Line] = field(default_factory=set)
    """The lines that ran within a plugin's `enqueue`. They are in `lines` only if they ran outside it too."""
    kernels: set[Any] = field(default_factory=set)


_trace = Trace()


def traced(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call `function`, and add what it executes to the trace that `take` returns."""
    sys.settrace(_on_call)
    try:
        return function(*arguments, **keywords)
    finally:
        sys.settrace(None)


def take() -> Trace:
    """Return the trace so far, and start a new one."""
    global _trace
    finished, _trace = _trace, Trace()
    if kernels := sys.modules.get("conformance.plugin.kernels"):
        finished.kernels.update(kernels.LAUNCHED)
        kernels.LAUNCHED.clear()
    for module in loading.mutable_modules():  # or only the first case would be seen to need a cached function
        for value in vars(module).values():
            if hasattr(type(value), "cache_clear"):
                value.cache_clear()
    return finished


def _on_call(frame: FrameType, event: str, argument: Any) -> Any:
    if frame.f_code.co_filename not in loading.mutable_files() or frame.f_code.co_name == "<module>":
        return None
    lines = _trace.launch_lines if _is_within_enqueue(frame) else _trace.lines

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        if event == "line":
            lines.add((frame.f_code.co_filename, frame.f_lineno))
        return on_line

    return on_line


def _is_within_enqueue(frame: FrameType | None) -> bool:
    while frame and frame.f_code.co_name != "enqueue":
        frame = frame.f_back
    return frame is not None
