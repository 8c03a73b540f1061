"""Finds the files that a record's reference depends on, so that an edit to one of them is never missed.

A case's definition follows only the helpers in the record's own module. A user's record can also import other modules,
read data files and load a custom-op library. The reference worker therefore watches which files it uses.
"""

import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from conformance.cases.fingerprint import source_fingerprint
from conformance.system import paths

Digests = Mapping[str, str]
"""A hash of each file. A file in site-packages is named by its absolute path, and any other by a relative one."""

BUILTIN_RECORDS = paths.PACKAGE / "ops"
_SITE_PACKAGES = tuple(str(Path(each).resolve()) for each in [*site.getsitepackages(), site.getusersitepackages()])
_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/share/")
_NATIVE_SOURCES = ("*.c", "*.cc", "*.cpp", "*.h", "*.hpp")


class Watcher:
    """Records the files that this process opens, imports or maps from now on. Create it after importing Paddle."""

    def __init__(self) -> None:
        self._opened: set[str] = set()
        self._already_loaded = _loaded_files()
        # The versions of Paddle and NumPy, and the suite's own code, are in the cache key already.
        packages = [Path(str(sys.modules[name].__file__)).resolve().parent for name in ("paddle", "numpy")]
        self._covered = tuple(f"{folder}/" for folder in (*packages, paths.PACKAGE, paths.cache("")))
        self._system = (*_SYSTEM, f"{Path(sysconfig.get_path('stdlib')).resolve()}/")
        sys.addaudithook(self._on_event)

    def files(self, folder: Path, other_folders: Iterable[Path]) -> list[str]:
        """Return the names of all files used so far, except the records of the other plugin folders.

        A module is imported once and may keep what it has read, so files used by earlier cases count too.
        """
        used = {_resolved(name) for name in (self._opened | _loaded_files()) - self._already_loaded}
        used -= {other / "op.py" for other in other_folders}
        files = {path for path in used if self._is_users_file(str(path)) and path.is_file()}
        if any(path.suffix == ".so" and not str(path).startswith(_SITE_PACKAGES) for path in files):
            # The record may compile its library when it is called, in a process that we do not watch.
            files.update(source for pattern in _NATIVE_SOURCES for source in folder.glob(pattern))
        return sorted(_name(path, folder) for path in files)

    def _on_event(self, event: str, arguments: Any) -> None:
        if event == "open" and not isinstance(arguments[0], int) and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
            self._opened.add(os.path.abspath(os.fsdecode(arguments[0])))  # noqa: PTH100  (pathlib would recurse here)

    def _is_users_file(self, path: str) -> bool:
        if path.endswith(".pyc") or path.startswith(self._covered):
            return False
        return path.startswith(_SITE_PACKAGES) or not path.startswith(self._system)


@cache
def of_builtin_records() -> list[str]:
    """Return the files under `ops/` that definitions do not cover: any data files and subpackages."""
    files = [path for path in BUILTIN_RECORDS.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    uncovered = [path for path in files if path.parent != BUILTIN_RECORDS or path.suffix != ".py"]
    return sorted(str(path.relative_to(BUILTIN_RECORDS)) for path in uncovered)


def digests(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Hash those of the named files that exist."""
    hashes = {}
    for name in names:
        if (path := folder / name).is_file():
            status = path.stat()
            hashes[name] = _digest(path, status.st_size, status.st_ctime_ns)
    return hashes


def first_changed(folder: Path, recorded: Digests, with_packages: bool) -> Path | None:
    """Return a file that differs from its recorded hash. A file that this host lacks cannot be compared."""
    names = [name for name in recorded if with_packages or not Path(name).is_absolute()]
    for name, digest in digests(folder, names).items():
        if digest != recorded[name]:
            return (folder / name).resolve()
    return None


@cache
def _digest(path: Path, size: int, changed_at: int) -> str:
    """Hash the file. `size` and `changed_at` are arguments only so that an edit misses the cache."""
    if path.suffix == ".py" and not str(path).startswith(_SITE_PACKAGES):
        try:
            return source_fingerprint(path.read_bytes())
        except (SyntaxError, ValueError):
            return "does not parse"
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _loaded_files() -> set[str]:
    """Return the files of all imported modules and mapped libraries."""
    modules = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    mappings = Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines()
    return {name for name in modules if isinstance(name, str)} | {
        line[line.index("/") :] for line in mappings if "/" in line
    }


@cache
def _resolved(name: str) -> Path:
    return Path(name).resolve()


def _name(path: Path, folder: Path) -> str:
    if str(path).startswith(_SITE_PACKAGES) and not path.is_relative_to(folder):
        return str(path)
    return os.path.relpath(path, folder)
