"""Tells a plugin's refusals from its crashes, and recovers the exceptions that TensorRT swallows."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from conformance.errors import BadInput, Crash, Finding, InvalidProgram, Unsupported
from conformance.system import serving

REFUSALS: tuple[type[Exception], ...] = (ValueError, RuntimeError, InvalidProgram)
"""The exceptions that count as a refusal, for a plugin or creator that has no `refusals` attribute of its own."""

NEEDS_GPU = re.compile(
    r"driver version is insufficient|no CUDA-capable device|cudaError(InsufficientDriver|NoDevice)|libcuda\.so", re.I
)
"""What a compiled plugin prints if it calls CUDA on a machine with no GPU."""

_HARMLESS = ("supports_format_combination", "log")
"""TensorRT asks about many formats, and takes an exception for a "no". `log` is the logger's, and no plugin's."""
_CUDA_ERROR = re.compile(r"CUDA_ERROR_|cudaError")
_NEVER_REFUSALS = (NotImplementedError, RecursionError)
_PRINTED_ERROR = re.compile(
    r"^\[ERROR\] Exception (?:thrown from|caught in) (?P<method>\w+)\(\):? ?(?P<text>.*(?:\n(?!\[).+)*)"
    r"(?:\n\nAt:\n(?P<stack>(?:  .*\n)+))?"
    r"|^\[ERROR\] (?P<other>Return value of .*?)$",
    re.MULTILINE,
)
"""How TensorRT's Python bindings print an exception from a plugin, before they return an error code."""


class PluginRefusal(Finding):
    """A plugin or its creator refused its input on purpose."""

    def __init__(self, message: str) -> None:
        super().__init__("error", message)
        self.args = (message,)


class NoCreator(Finding):
    """No creator has the name, the version and the namespace that a node or a payload asks for."""


@contextlib.contextmanager
def refusals_reported(owner: Any, method: str) -> Iterator[None]:
    """Raise `PluginRefusal` in place of an exception with which `owner`, a plugin or a creator, refuses input.

    `InvalidProgram` already says that it is a refusal, and is left as it is.
    """
    try:
        yield
    except (BadInput, InvalidProgram, Unsupported, *_NEVER_REFUSALS):
        raise
    except getattr(owner, "refusals", REFUSALS) as error:
        raise PluginRefusal(f"{type(owner).__name__}.{method} refused: {error}") from error


def output_shapes(plugin: Any, shapes: Sequence[Any]) -> Sequence[Any]:
    """Call the plugin's `output_shapes`, and name the commonest mistake in it."""
    returned = list(plugin.output_shapes(shapes))
    if not all(isinstance(shape, Iterable) for shape in returned):
        raise TypeError(f"{type(plugin).__name__}.output_shapes must return a list of shapes, one for each output")
    return returned


def raise_if_any(action: str) -> None:
    if finding := swallowed(action):
        raise finding


def swallowed(action: str) -> Finding | None:
    """Return the first exception that a plugin inside TensorRT has raised during the worker's current call."""
    all_printed = _PRINTED_ERROR.finditer(serving.printed_in_this_call())
    printed = next((match for match in all_printed if match["method"] not in _HARMLESS), None)
    if printed is None:
        return None
    if printed["other"]:
        return Crash(f"TensorRT could not {action}: {printed['other']}", ["TypeError"])
    frames = re.findall(r"  (.*)\((\d+)\): (.*)", printed["stack"] or "")[:2]  # the innermost comes first
    stack = [f'  File "{file}", line {line}, in {function}' for file, line, function in reversed(frames)]
    summary = f"TensorRT could not {action}: a plugin's {printed['method']} raised {printed['text']}"
    message = "\n".join([summary, *stack])
    if _CUDA_ERROR.search(printed["text"]):
        return Finding("cuda-error", message)
    type_name = printed["text"].partition(":")[0].rpartition(".")[2]
    if type_name in _subclass_names([*REFUSALS, Unsupported]) - _subclass_names(_NEVER_REFUSALS):
        return PluginRefusal(message)
    return Crash(message, [type_name])


def _subclass_names(classes: Iterable[type]) -> set[str]:
    return {name for each in classes for name in (each.__name__, *_subclass_names(each.__subclasses__()))}
