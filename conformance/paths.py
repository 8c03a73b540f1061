"""Where the suite's data and cache are, in a checkout and in an installed wheel."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PACKAGE = Path(__file__).resolve().parent
_DATA = PACKAGE.parent if (PACKAGE.parent / "fixtures" / "matrix").is_dir() else PACKAGE / "_data"
PLUGINS = _DATA / "plugins"
FIXTURES = _DATA / "fixtures"
TEMPLATES = _DATA / "reports" / "templates"


def cache(name: str) -> Path:
    """A folder in the cache, which is safe to delete at any time between runs."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = Path(os.environ.get("CONFORMANCE_CACHE") or home / "paddle-trt-conformance").absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write `path` whole or not at all: readers never see half a file, and a failure keeps the old one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        partial = Path(folder) / path.name
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
