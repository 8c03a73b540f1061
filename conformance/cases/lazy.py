"""Paddle's modules, imported on first use, because records are also read on hosts without Paddle."""

import importlib
from typing import Any

from conformance.errors import FatalError


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


paddle: Any = _Lazy("paddle")
F: Any = _Lazy("paddle.nn.functional")


def custom_op(name: str, *arguments: Any) -> Any:
    """Call a Paddle custom op with its inputs and then its attributes. Return its output, or a list of several."""
    if name not in importlib.import_module("conformance.reference.in_paddle.custom_ops").names():
        raise FatalError(f"the custom op {name} is not loaded: name its library with --custom-ops, or in CUSTOM_OPS")
    outputs = paddle._C_ops._run_custom_op(name, *arguments)
    return outputs[0] if len(outputs) == 1 else outputs
