"""Names the versions of the code under test, so that a change in the results can be put down to one of them."""

import contextlib
import hashlib
import importlib.metadata
import os
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path

from conformance.system import paths
from conformance.system.folders import Folder

_SOURCES = (".py", ".cu", ".cuh", ".cc", ".cpp", ".h", ".hpp", ".c", ".cxx", ".hh", ".inl", ".ptx", ".json", ".lock")


def own_commit() -> str | None:
    """Return the suite's own commit, if it runs from a checkout."""
    commit = _commit(paths.PACKAGE) if (paths.PACKAGE.parent / ".git").exists() else None
    return commit or os.environ.get("CONFORMANCE_COMMIT")


def own_files() -> str:
    """Return a hash of the suite's own code. A commit's name does not show uncommitted edits."""
    return _digest(paths.PACKAGE, paths.PLUGINS)


def of_packages() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("onnx", "onnxruntime"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def of_plugins(folders: Iterable[Folder], libraries: Iterable[Path]) -> dict[str, str]:
    """Return the commit of each of the user's plugin folders, and a hash of each library."""
    users = {f"plugin {folder.path.name}": _folder_version(folder.path) for folder in folders if folder.is_users}
    return users | of_libraries(libraries)


def of_libraries(libraries: Iterable[Path]) -> dict[str, str]:
    versions = {}
    for library in libraries:
        with library.open("rb") as file:
            versions[f"library {library.name}"] = hashlib.file_digest(file, "sha256").hexdigest()[:12]
    return versions


def _folder_version(folder: Path) -> str:
    """Return the last commit that changed the folder. If git does not have its present files, add a hash of them."""
    commit = _git(folder, "log", "-1", "--format=%h", "--abbrev=12", "--", ".")
    if commit and not _git(folder, "status", "--porcelain", "--ignored", "--", *(f"*{suffix}" for suffix in _SOURCES)):
        return commit
    digest = _digest(folder)
    return f"{commit}+files-{digest}" if commit else f"files-{digest}"


def _digest(*folders: Path) -> str:
    """Hash the source files, but not the hidden folders and the reproductions that a run may leave among them."""
    hasher = hashlib.sha256()
    for folder in folders:
        for file in sorted(file for file in folder.rglob("*") if file.suffix in _SOURCES and file.is_file()):
            if not any(part.startswith(".") or part == "reproductions" for part in file.relative_to(folder).parts):
                hasher.update(file.read_bytes())
    return hasher.hexdigest()[:12]


def _commit(folder: Path) -> str | None:
    return _git(folder, "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*")


def _git(folder: Path, *arguments: str) -> str | None:
    """Return git's output, or None if there is no git or no repository."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "--no-optional-locks", "-C", str(folder), *arguments]
        return subprocess.check_output(command, text=True, errors="replace", stderr=subprocess.DEVNULL).strip()
    return None
