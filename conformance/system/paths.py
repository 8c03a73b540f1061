"""Locates the suite's data and cache, in a checkout and in an installed wheel."""

import hashlib
import os
from pathlib import Path

from platformdirs import user_cache_path

from conformance.errors import FatalError

PACKAGE = Path(__file__).resolve().parents[1]
_DATA = PACKAGE.parent if (PACKAGE.parent / "fixtures" / "matrix").is_dir() else PACKAGE / "_data"
PLUGINS = _DATA / "plugins"
FIXTURES = _DATA / "fixtures"
TEMPLATES = _DATA / "reports" / "templates"

_LONGEST_NAME = 200
"""In bytes. File systems allow 255, and callers add a suffix."""


def cache(name: str) -> Path:
    """Return a folder in the cache, creating it if needed. The cache is safe to delete between runs."""
    folder = Path(os.environ.get("CONFORMANCE_CACHE") or user_cache_path("paddle-trt-conformance")).absolute() / name
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        advice = "CONFORMANCE_CACHE selects another folder"
        raise FatalError(f"cannot write to the cache {folder}: {error.strerror}; {advice}") from error
    return folder


def file_name(text: str) -> str:
    """Return `text`, shortened with a hash if it is too long to be the name of a file."""
    encoded = text.encode(errors="replace")
    if len(encoded) <= _LONGEST_NAME:
        return text
    start = encoded[: _LONGEST_NAME - 20].decode(errors="ignore")
    return f"{start}-{hashlib.sha256(encoded).hexdigest()[:12]}"
