"""A hidden file that lists the hash of each file which the suite wrote into its folder."""

import contextlib
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path

NAME = ".conformance-files"
START = b'{"kind": "written files"'
FORMAT = 1
_KEPT = 3
"""Earlier hashes still count: a write may have been cut short, and `NAME.previous` has the one before."""


def lists(path: Path) -> bool:
    """Return whether the suite wrote the file, and nobody has changed it since."""
    digests = _read(path.parent).get(path.name.removesuffix(".previous"))
    if not digests:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() in digests


def with_files(folder: Path, files: Mapping[str, bytes]) -> str:
    """Return the content of the folder's ledger, with these files added."""
    listed = _read(folder)
    for name, content in files.items():
        listed[name] = list(dict.fromkeys([hashlib.sha256(content).hexdigest(), *listed.get(name, ())]))[:_KEPT]
    return json.dumps({"kind": "written files", "format": FORMAT, "sha256": listed})


def _read(folder: Path) -> dict[str, list[str]]:
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return dict(json.loads((folder / NAME).read_bytes())["sha256"])
    return {}
