"""Reads and writes a `.pdiparams` file.

The file holds no names: its tensors follow each other in the order of theirs. Each is stored as 16 zero bytes, the
length of its description in 4 bytes, the description as a protobuf message, and its elements.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, message, message_factory

from conformance.errors import BadInput
from conformance.precision import Array
from conformance.program.locating import EXPORT_ADVICE

_DTYPES = dict(enumerate(["bool", "int16", "int32", "int64", "float16", "float32", "float64"]))
_DTYPES |= dict(enumerate(["uint8", "int8", "bfloat16"], 20))
_CODES = {name: code for code, name in _DTYPES.items()}
_FIELDS: Any = [
    {"name": "dtype", "number": 1, "type": "TYPE_INT32", "label": "LABEL_REQUIRED"},
    {"name": "shape", "number": 2, "type": "TYPE_INT64", "label": "LABEL_REPEATED"},
]
_SCHEMA = descriptor_pb2.FileDescriptorProto(name="tensor", message_type=[{"name": "Tensor", "field": _FIELDS}])
_Description: Any = message_factory.GetMessages([_SCHEMA])["Tensor"]


def pack(weights: Mapping[str, Array]) -> bytes:
    pieces = []
    for _, array in sorted(weights.items()):
        description = _Description(dtype=_CODES[array.dtype.name], shape=array.shape).SerializeToString()
        pieces += [bytes(16), len(description).to_bytes(4, "little"), description, array.tobytes()]
    return b"".join(pieces)


def read(path: Path, names: Sequence[str]) -> dict[str, Array]:
    if not names:
        return {}
    if not path.is_file():
        raise BadInput(f"the parameter file {path} is missing, and the program has {len(names)} parameters")
    data = path.read_bytes()
    if data[:1] == b"\x80":
        raise BadInput(f"{path} is a pickle, as a training checkpoint is, and is not opened: {EXPORT_ADVICE}")
    weights: dict[str, Array] = {}
    offset = 0
    for name in names:
        try:
            weights[name], offset = _read_tensor(data, offset)
        except (ValueError, LookupError, OverflowError, message.DecodeError):
            position = f"parameter {len(weights) + 1} of {len(names)} ({name})"
            raise BadInput(f"the parameter file {path} is cut off or damaged at {position}") from None
    if offset != len(data):
        raise BadInput(f"the parameter file {path} holds more than the program's {len(names)} parameters")
    return weights


def _read_tensor(data: bytes, offset: int) -> tuple[Array, int]:
    """Return the tensor that starts at `offset`, and the offset just after it."""
    start = offset + 20 + int.from_bytes(data[offset + 16 : offset + 20], "little")
    described = _Description.FromString(data[offset + 20 : start])
    shape = tuple(described.shape)
    if data[offset : offset + 16] != bytes(16) or not described.IsInitialized() or min(shape, default=0) < 0:
        raise ValueError("this is not the header of a tensor")
    tensor = np.frombuffer(data, _DTYPES[described.dtype], math.prod(shape), start).reshape(shape)
    return tensor, start + tensor.nbytes
