"""A conformance and regression suite for PaddlePaddle on TensorRT.

PYTEST_DONT_REWRITE
"""

import importlib
from typing import TYPE_CHECKING, Any

from conformance import compat

__version__ = "0.2.0"
__all__ = ["assert_conforms", "check_model"]

compat.install()

if TYPE_CHECKING:
    from conformance.api import assert_conforms, check_model
else:

    def __getattr__(name: str) -> Any:
        """Import the API on first use. Every worker imports this package, and must start quickly."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("conformance.api"), name)
