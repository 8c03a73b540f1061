"""Loads the user's libraries of Paddle custom ops."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from conformance.cases.lazy import paddle
from conformance.errors import FatalError

_OPS: dict[Path, list[str]] = {}


def load(libraries: Sequence[Path]) -> None:
    for path in (path for path in libraries if path not in _OPS):
        try:
            library = ctypes.CDLL(str(path))  # Paddle's own message hides the cause
        except OSError as error:
            cause = str(error).removeprefix(f"{path}: ")
            raise FatalError(f"the custom-op library {path} does not load: {cause}") from None
        ops = (
            paddle.utils.cpp_extension.extension_utils.load_op_meta_info_and_register_op(str(path))
            if hasattr(library, "PD_GetOpMetaInfoMap")
            else []
        )
        if not ops:
            raise FatalError(f"{path} is not a library of Paddle custom ops: it registers none with PD_BUILD_OP")
        _OPS[path] = list(ops)


def names() -> list[str]:
    """Return the names of the custom ops that have been loaded."""
    return [name for ops in _OPS.values() for name in ops]
