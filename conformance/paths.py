"""Locates the suite's data and cache, in a checkout and in an installed wheel, and writes files atomically."""

import hashlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from conformance.errors import FatalError

PACKAGE = Path(__file__).resolve().parent
_DATA = PACKAGE.parent if (PACKAGE.parent / "fixtures" / "matrix").is_dir() else PACKAGE / "_data"
PLUGINS = _DATA / "plugins"
FIXTURES = _DATA / "fixtures"
TEMPLATES = _DATA / "reports" / "templates"

PARTIAL = ".partial-"
"""Starts the name of a folder that holds a file while it is written. A killed process leaves one behind."""
_LONGEST_NAME = 200
"""In bytes. File systems allow 255, and callers add a suffix."""


def cache(name: str) -> Path:
    """Return a folder in the cache, creating it if needed. The cache is safe to delete between runs."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("CONFORMANCE_CACHE") or home / "paddle-trt-conformance").absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _cache_error(folder, error) from error
    return folder


def write_to_cache(path: Path, data: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise _cache_error(path.parent, error) from error


def write(path: Path, data: bytes, durable: bool = False) -> None:
    """Write `path` atomically, or else stop the run with the cause. A `durable` file also survives a power cut."""
    try:
        with replacing(path) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror}") from error


def file_name(text: str) -> str:
    """Return `text`, shortened with a hash if it is too long to be the name of a file."""
    encoded = text.encode(errors="replace")
    if len(encoded) <= _LONGEST_NAME:
        return text
    start = encoded[: _LONGEST_NAME - 20].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(encoded).hexdigest()[:12]}"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a file that atomically replaces `path` on success. On failure, the old file stays as it was."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL) as folder:
        partial = Path(folder) / path.name
        with partial.open("wb") as file:
            yield file
        partial.replace(path)


def _cache_error(folder: Path, error: OSError) -> FatalError:
    return FatalError(f"cannot write to the cache {folder}: {error.strerror}; CONFORMANCE_CACHE selects another folder")
