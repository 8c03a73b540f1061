"""A conformance and regression suite for PaddlePaddle on TensorRT."""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"
__all__ = ["assert_conforms", "check_model"]

if TYPE_CHECKING:
    from conformance.api import assert_conforms, check_model
else:

    def __getattr__(name: str) -> Any:
        """Import the API on first use. Every worker imports this package, and must start quickly."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("conformance.api"), name)
