"""Finds a saved model's files, given a folder, a prefix, one of the files, or an archive."""

import contextlib
import os
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from conformance.errors import BadInput
from conformance.system import limits

EXPORT_ADVICE = "export it for inference with paddle.jit.save"
_PROGRAM_SUFFIXES = (".json", ".pdmodel")
_MODEL_SUFFIXES = (*_PROGRAM_SUFFIXES, ".pdiparams")
_MOST_FOLDERS = 10_000
_CHECKPOINT_SUFFIXES = (".pdparams", ".pdopt", ".pdstates", ".pdema")
_UNPACKED_SUFFIXES = (*_MODEL_SUFFIXES, ".yml", ".yaml")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_DAMAGED_ARCHIVE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)


@dataclass(frozen=True)
class Place:
    """One model among those that a path names."""

    name: str
    path: Path
    unpacked_as: tuple[Path, Path] | None = None
    """For a model from an archive: the temporary folder, and the archive."""

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """Put the archive's name in place of the temporary folder's, in any `BadInput`."""
        try:
            yield
        except BadInput as error:
            if self.unpacked_as is None:
                raise
            folder, archive = self.unpacked_as
            raise type(error)(str(error).replace(str(folder), str(archive))) from None


@contextlib.contextmanager
def models_at(given: Path) -> Iterator[list[Place]]:
    """Yield every model in a folder or an archive, at any depth, or else the one that `given` names."""
    with _unpacked(given) if is_archive(given) else contextlib.nullcontext(given) as root:
        prefixes = (_prefixes(root, given) if root.is_dir() else []) or [root]
        names = [_model_name(prefix) for prefix in prefixes]
        if prefixes[1:]:  # det/export and rec/export differ only further up
            above = (prefix.parent.relative_to(root).parts for prefix in prefixes)
            names = [".".join(dict.fromkeys([*parts, name])) for parts, name in zip(above, names, strict=True)]
        unpacked_as = None if root is given else (root, given)
        yield [Place(name, prefix, unpacked_as) for name, prefix in zip(names, prefixes, strict=True)]


def locate(given: Path) -> Path:
    """Return the program's file, given the model's prefix or one of its files."""
    suffixes = (given.suffix,) if given.suffix in _PROGRAM_SUFFIXES else _PROGRAM_SUFFIXES
    prefix = given.with_suffix("") if given.suffix in _MODEL_SUFFIXES else given
    for path in (Path(f"{prefix}{suffix}") for suffix in suffixes):
        # A JSON file that the user did not name may be something other than a program.
        if path.is_file() and (path == given or path.suffix != ".json" or _is_pir(path)):
            return path
    candidates = [*given.glob("*"), *given.glob("*/*")] if given.is_dir() else [given, Path(f"{given}.pdparams")]
    if checkpoint := next((file for file in candidates if file.suffix in _CHECKPOINT_SUFFIXES and file.exists()), None):
        raise BadInput(f"{checkpoint} is a training checkpoint, which has weights but no program: {EXPORT_ADVICE}")
    raise BadInput(f"there is no model at {given}: expected a .json or .pdmodel file beside its .pdiparams")


def _prefixes(root: Path, given: Path) -> list[Path]:
    """Return a path for each model under the folder. Hidden entries and the suite's reproductions are passed over."""
    found: set[Path] = set()
    visited: set[Path] = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        real = Path(folder).resolve()
        is_skipped = real in visited or (folder != str(root) and "reproduce.sh" in names)
        visited.add(real)
        if len(visited) > _MOST_FOLDERS:
            raise BadInput(f"{given} holds more than {_MOST_FOLDERS:,} folders: name the model's own")
        subfolders[:] = [] if is_skipped else sorted(name for name in subfolders if not name.startswith("."))
        files = [Path(folder, name) for name in names if name.endswith(_MODEL_SUFFIXES) and not name.startswith(".")]
        found.update(file.with_suffix(".pdiparams") for file in files if not is_skipped and _is_model_file(file))
    return sorted(found)


def _model_name(path: Path) -> str:
    stem = path.stem if path.suffix in _MODEL_SUFFIXES else path.absolute().name
    if stem in ("model", "inference") and not path.is_dir():  # the folder's name says more than these usual ones
        return path.absolute().parent.name or stem
    return stem


def is_archive(path: Path) -> bool:
    """Return whether the file is an archive of a model's own files."""
    if not (path.is_file() and path.name.lower().endswith(_ARCHIVE_SUFFIXES)):
        return False
    if path.suffix.lower() != ".zip":
        return True
    with contextlib.suppress(*_DAMAGED_ARCHIVE), zipfile.ZipFile(path) as archive:
        return any(name.endswith((".pdiparams", ".pdmodel")) for name in archive.namelist())
    return False


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[Path]:
    """Yield a temporary folder with the model's files from an archive. Links and all other files are left out."""
    with tempfile.TemporaryDirectory() as temporary:
        stem = next(path.name[: -len(suffix)] for suffix in _ARCHIVE_SUFFIXES if path.name.lower().endswith(suffix))
        root = Path(temporary, stem.strip(".") or "model")
        root.mkdir()
        total = 0
        try:
            for name, size, open_member in _members(path):
                parts = PurePosixPath(name.replace("\\", "/")).parts
                parts = tuple(part for part in parts if part.strip("/") not in ("", ".."))
                if name.endswith(_UNPACKED_SUFFIXES) and not any(part.startswith(".") for part in parts):
                    total += size
                    limits.check_bytes(f"unpacked, {path}", total, limits.MODEL_BYTES)
                    target = root.joinpath(*parts)
                    if target.exists():
                        raise BadInput(f"{path} holds {'/'.join(parts)} twice")
                    target.parent.mkdir(parents=True, exist_ok=True)
                    with open_member() as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
        except _DAMAGED_ARCHIVE as error:
            raise BadInput(f"{path} is cut off or damaged ({' '.join(str(error).split())})") from None
        yield root


def _members(path: Path) -> Iterator[tuple[str, int, Callable[[], Any]]]:
    """Yield the name and size of each plain file in the archive, and a function that opens it."""
    if path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as zipped:
            for entry in zipped.infolist():
                yield entry.filename, entry.file_size, partial(zipped.open, entry)
    else:
        with tarfile.open(path) as tar:
            for member in (member for member in tar if member.isfile()):
                yield member.name, member.size, partial(tar.extractfile, member)


def _is_model_file(path: Path) -> bool:
    return path.is_file() and (path.suffix in (".pdiparams", ".pdmodel") or (path.suffix == ".json" and _is_pir(path)))


def _is_pir(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"base_code"' in file.read(200)
