"""Paddle's modules, imported on first use, because records are also read on hosts without Paddle."""

import importlib
from typing import Any


class _Lazy:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return getattr(importlib.import_module(self._name), attribute)


paddle: Any = _Lazy("paddle")
F: Any = _Lazy("paddle.nn.functional")
