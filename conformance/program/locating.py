"""Finds a saved model's files, given a folder, a prefix, one of the files, or an archive."""

import contextlib
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from conformance import limits
from conformance.errors import BadInput

EXPORT_ADVICE = "export it for inference with paddle.jit.save"
_PROGRAM_SUFFIXES = (".json", ".pdmodel")
_CHECKPOINT_SUFFIXES = (".pdparams", ".pdopt", ".pdstates", ".pdema")
_UNPACKED_SUFFIXES = (*_PROGRAM_SUFFIXES, ".pdiparams", ".yml", ".yaml")
_ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz")
_DAMAGED_ARCHIVE = (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, RuntimeError)


def locate(given: Path) -> Path:
    """Return the program's file. A folder may hold the model itself, or a folder that does."""
    suffixes: tuple[str, ...] = _PROGRAM_SUFFIXES
    if given.is_dir():
        files = _visible(given)
        if not any(map(_is_model_file, files)):
            files += [inner for folder in files if folder.is_dir() for inner in _visible(folder)]
        prefixes = {str(file.with_suffix("")) for file in files if _is_model_file(file)}
        if len(prefixes) > 1:
            raise BadInput(f"{given} holds several models: name one of {', '.join(sorted(prefixes))}")
        checkpoint = next((file for file in files if file.suffix in _CHECKPOINT_SUFFIXES), None)
    else:
        has_model_suffix = given.suffix in (*_PROGRAM_SUFFIXES, ".pdiparams")
        prefixes = {str(given.with_suffix("") if has_model_suffix else given)}
        if given.suffix in _PROGRAM_SUFFIXES:
            suffixes = (given.suffix,)
        checkpoint = given if given.suffix in _CHECKPOINT_SUFFIXES else Path(f"{given}.pdparams")

    candidates = [Path(prefix + suffix) for prefix in prefixes for suffix in suffixes]
    for path in candidates:
        # A JSON file that the user did not name may be something other than a program.
        if path.is_file() and (path == given or path.suffix != ".json" or _is_pir(path)):
            return path
    if checkpoint and checkpoint.is_file():
        raise BadInput(f"{checkpoint} is a training checkpoint, which has weights but no program: {EXPORT_ADVICE}")
    raise BadInput(f"there is no model at {given}: expected a .json or .pdmodel file beside its .pdiparams")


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
def unpacked(path: Path) -> Iterator[Path]:
    """Yield a temporary folder with the model's files from an archive. Links and all other files are left out."""
    with tempfile.TemporaryDirectory() as temporary:
        stem = next(path.name[: -len(suffix)] for suffix in _ARCHIVE_SUFFIXES if path.name.lower().endswith(suffix))
        root = Path(temporary, stem.strip(".") or "model")
        root.mkdir()
        total = 0
        try:
            for name, size, open_member in _members(path):
                parts = PurePosixPath(name.replace("\\", "/")).parts[-2:]
                if name.endswith(_UNPACKED_SUFFIXES) and not any(part.startswith((".", "/")) for part in parts):
                    total += size
                    limits.check_bytes(f"unpacked, {path}", total, limits.MODEL_BYTES)
                    target = root.joinpath(*parts)
                    target.parent.mkdir(exist_ok=True)
                    with open_member() as source, target.open("wb") as file:
                        shutil.copyfileobj(source, file)
            yield root
        except _DAMAGED_ARCHIVE as error:
            raise BadInput(f"{path} is cut off or damaged ({' '.join(str(error).split())})") from None
        except BadInput as error:
            raise BadInput(str(error).replace(str(root), str(path))) from None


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


def _visible(folder: Path) -> list[Path]:
    """Return the folder's entries, without hidden ones such as the `._NAME` files that macOS adds."""
    return sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))


def _is_model_file(path: Path) -> bool:
    return path.is_file() and (path.suffix in (".pdiparams", ".pdmodel") or (path.suffix == ".json" and _is_pir(path)))


def _is_pir(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"base_code"' in file.read(200)
