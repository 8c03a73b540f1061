"""Size limits. The suite refuses anything larger at once, so that it does not run out of memory later."""

import math
from pathlib import Path

from conformance.errors import BadInput
from conformance.precision import Shape

TENSOR_ELEMENTS = 2**27
MODEL_BYTES = 2**31 - 2**27
"""An ONNX model must fit into 2 GiB."""
TEXT_BYTES = 2**24
"""Of a file that people write, such as rules."""
RESULTS_BYTES = 2**31
BUNDLE_BYTES = 2**35
BUNDLE_ENTRY_BYTES = 2**32


def check_tensor(name: str, shape: Shape) -> None:
    if (count := math.prod(shape)) > TENSOR_ELEMENTS:
        raise BadInput(f"{name} of shape {shape} has {count:,} elements, and the limit is {TENSOR_ELEMENTS:,}")


def check_bytes(what: str, size: int, limit: int) -> None:
    if size > limit:
        raise BadInput(f"{what} takes {_size(size)}, and the limit is {_size(limit)}")


def read(path: Path, limit: int) -> bytes:
    """Return the file's content. One that is too large is refused before it is read, and a pipe once it is."""
    try:
        check_bytes(str(path), size := path.stat().st_size, limit)
        with path.open("rb") as file:
            content = file.read() if size else file.read(min(limit, TEXT_BYTES) + 1)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error
    if not size and len(content) > min(limit, TEXT_BYTES):
        raise BadInput(f"{path} is a stream of more than {_size(min(limit, TEXT_BYTES))}: save it as a file")
    return content


def _size(count: int) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
