"""The container format of references and plans: a zip of one JSON document and the raw bytes that it points to.

Every member has a CRC, the document names its kind and format version, and nothing is pickled.
"""

import dataclasses
import io
import json
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes  # noqa: F401  (registers the dtype name "bfloat16" with NumPy)
import msgspec
import numpy as np

from conformance.errors import BadInput
from conformance.system import limits

T = TypeVar("T")
_DOCUMENT = "document.json"


def check_format(found: object, newest: int, what: str) -> None:
    """Raise unless the format version `found` is from 1 to `newest`. A later release's file could be misread."""
    if type(found) is not int or found < 1:
        raise BadInput(f"{what} has no valid format version (found {found!r})")
    if found > newest:
        raise BadInput(f"{what} has format {found}, and this release reads up to {newest}: upgrade the suite")


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Turn any error from reading a damaged zip file into `BadInput`. `what` names the file in the message."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"{what} cannot be read: {error.strerror or error}") from error
    except (
        zipfile.BadZipFile,
        zlib.error,
        EOFError,
        KeyError,
        ValueError,
        TypeError,
        RuntimeError,
        msgspec.ValidationError,
    ) as error:
        raise BadInput(f"{what} is corrupt or cut off ({error})") from error


def pack(kind: str, version: int, content: Any, compress: bool = False) -> bytes:
    """Serialize JSON data that may also hold dataclasses, bytes and arrays. The output is deterministic."""
    blobs: list[bytes] = []

    def store_blob(value: object) -> dict[str, Any]:
        if dataclasses.is_dataclass(value):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        if isinstance(value, np.ndarray):
            return {"dtype": value.dtype.name, "shape": value.shape, **store_blob(value.tobytes())}
        if not isinstance(value, bytes):
            raise TypeError(f"cannot store a {type(value).__name__}")
        blobs.append(value)
        return {"$blob": len(blobs) - 1}

    document = json.dumps({"kind": kind, "format": version, "content": content}, default=store_blob)
    compression = zipfile.ZIP_DEFLATED if compress else zipfile.ZIP_STORED
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as file:
        file.writestr(zipfile.ZipInfo(_DOCUMENT), document.encode(), compression)
        for index, blob in enumerate(blobs):
            file.writestr(zipfile.ZipInfo(str(index)), blob, compression)
    return buffer.getvalue()


def unpack(kind: str, newest: int, data: bytes, what: str) -> Any:
    """Return the content that `pack` serialized. `what` names the file in error messages."""
    with reading(what), zipfile.ZipFile(io.BytesIO(data)) as file:

        def load_blob(value: dict[str, Any]) -> Any:
            if "$blob" not in value:
                return value
            blob = file.read(str(value["$blob"]))
            if "dtype" in value:
                return np.frombuffer(blob, value["dtype"]).reshape(value["shape"])
            return blob

        document = json.loads(file.read(_DOCUMENT), object_hook=load_blob)
        if document["kind"] != kind:
            raise BadInput(f"{what} holds a {document['kind']}, not a {kind}")
        check_format(document["format"], newest, what)
        return document["content"]


def convert(content: Any, kind: type[T]) -> T:
    """Return unpacked content as the dataclass that it was packed from. Call it under `reading`."""
    return msgspec.convert(content, kind, builtin_types=[bytes])


def read(kind: str, newest: int, path: Path) -> Any:
    """Return the content of a file that holds what `pack` serialized."""
    with reading(str(path)):
        zipfile.ZipFile(path).close()  # refuses a file of another kind from its last bytes
    return unpack(kind, newest, limits.read(path, limits.BUNDLE_ENTRY_BYTES), str(path))
