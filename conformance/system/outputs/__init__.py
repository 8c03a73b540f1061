"""Opens, replaces and deletes every file that the suite leaves behind.

A file is replaced or deleted only if it is empty, or if the suite wrote it. `kinds.py` says how that is known.
"""

import contextlib
import dataclasses
import fcntl
import itertools
import os
import re
import stat
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from conformance.errors import BadInput, FatalError
from conformance.system.outputs import kinds, ledger
from conformance.system.outputs.kinds import Kind

_PARTIAL = ".partial-"
"""Starts the name of a folder that holds a file while it is written. A killed process leaves one behind."""


def claim(outputs: Iterable[tuple[Path | None, Kind]], inputs: Iterable[Path | None] = ()) -> None:
    """Raise `BadInput` unless each output can be written. Call it before the work starts."""
    taken = [(path, "an input") for path in inputs if path]
    for path, kind in outputs:
        if path is None or is_stream(path):
            continue
        for other, role in taken:
            if _is_same_file(path, other):
                raise BadInput(f"{path} is also {role} of this run: give each output a file of its own")
        taken.append((path, "another output"))
        _require_replaceable(path, kind)


@contextlib.contextmanager
def opened(path: Path, kind: Kind, durable: bool = False) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` atomically when the block ends. A `durable` one also survives a power cut."""
    with reporting_errors(path):
        if is_stream(path):
            with _open_stream(path) as file:
                yield file
            return
        _require_replaceable(path, kind)
        real = path.resolve()
        real.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=real.parent, prefix=_PARTIAL) as folder:
            partial = Path(folder) / real.name
            with partial.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            partial.replace(real)


def write(path: Path, kind: Kind, content: bytes | str, durable: bool = False) -> None:
    with opened(path, kind, durable) as file:
        file.write(content.encode(errors="replace") if isinstance(content, str) else content)


def write_to_cache(path: Path, content: bytes) -> None:
    try:
        write(path, kinds.CACHED, content)
    except FatalError as error:
        cause, advice = getattr(error.__cause__, "strerror", error), "CONFORMANCE_CACHE selects another folder"
        raise FatalError(f"cannot write to the cache {path.parent}: {cause}; {advice}") from error


def open_log(path: Path, kind: Kind) -> BinaryIO:
    """Open an unbuffered file that grows line by line, and lock it against other runs."""
    with reporting_errors(path):
        if is_stream(path):
            return _open_stream(path)
        _require_replaceable(path, kind)
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        raise BadInput(f"another run is writing {path}; give each run a file of its own") from None
    return file


def write_files(folder: Path, files: Mapping[str, bytes], kind: Kind) -> None:
    """Write files whose content cannot show who wrote them, and list them in the folder's ledger."""
    with reporting_errors(folder), locked(folder):
        claim((folder / name, kind) for name in files)
        write(folder / ledger.NAME, kinds.LEDGER, ledger.with_files(folder, files))
        for name, content in files.items():
            write(folder / name, dataclasses.replace(kind, test=Path.exists), content)  # it has just been claimed
            if content.startswith(b"#!"):
                (folder / name).chmod(0o755)


def write_new_folder(folder: Path, files: Mapping[str, bytes]) -> Path:
    """Write the files into `folder`, or into `folder-2` and so on if someone has edited them there. Return which."""
    for candidate in itertools.chain([folder], (Path(f"{folder}-{number}") for number in itertools.count(2))):
        is_file = candidate.exists() and not candidate.is_dir()
        if not is_file and all(may_replace(candidate / name, kinds.REPRODUCTION) for name in files):
            break
    write_files(candidate, files, kinds.REPRODUCTION)
    return candidate


def remove(path: Path, kind: Kind) -> None:
    """Delete the file, if it is one of ours."""
    if path.is_file() and not is_stream(path) and may_replace(path, kind):
        with reporting_errors(path):
            path.resolve().unlink()


def previous(path: Path) -> Path:
    """Return where `set_aside` puts the file. A stream is never set aside, and stands for itself."""
    return path if is_stream(path) else Path(f"{path.resolve()}.previous")


def with_previous(outputs: Iterable[tuple[Path | None, Kind]]) -> list[tuple[Path, Kind]]:
    """Return what to claim for outputs that will be set aside."""
    return [(each, kind) for path, kind in outputs if path for each in (path, previous(path))]


def set_aside(path: Path, kind: Kind) -> None:
    """Rename an earlier run's file, so that it cannot be taken for this run's if that fails early."""
    if path.is_file() and path.stat().st_size and not is_stream(path):
        claim(with_previous([(path, kind)]))
        with open_log(path, kind), reporting_errors(path):  # the lock shows whether another run is still writing it
            path.resolve().replace(previous(path))


def may_replace(path: Path, kind: Kind) -> bool:
    if not path.exists():
        return True
    return path.is_file() and (not path.stat().st_size or kind.holds(path.resolve()))


def is_stream(path: Path) -> bool:
    """Return whether the path is a pipe, a terminal or an open descriptor, which are written to and never replaced."""
    with contextlib.suppress(OSError):
        mode = path.stat().st_mode
        return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode) or _descriptor(path) is not None
    return False


def is_partial(folder: Path) -> bool:
    """Return whether this is the folder of a file that is being written, or was when its run was killed."""
    return re.fullmatch(re.escape(_PARTIAL) + r"\w{8}", folder.name) is not None


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder if need be, and hold it against other writers."""
    with reporting_errors(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def reporting_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FatalError(f"cannot write {path}: {error.strerror or error}") from error


def _require_replaceable(path: Path, kind: Kind) -> None:
    with reporting_errors(path):
        if path.is_dir():
            raise FatalError(f"{path} is a folder, and {kind.name} needs a file")
        if not (holder := next(filter(Path.exists, path.absolute().parents))).is_dir():
            raise FatalError(f"cannot write {path}: {holder} is not a folder")
        if not may_replace(path, kind):
            raise FatalError(
                f"{path} exists and is not {kind.name} as the suite wrote it, so it will not be overwritten. "
                "Move it, or choose another path"
            )


def _is_same_file(first: Path, second: Path) -> bool:
    if first.exists() and second.exists():
        return first.samefile(second)
    return os.path.realpath(first) == os.path.realpath(second)


def _descriptor(path: Path) -> int | None:
    """Return the descriptor of this process that a path such as /dev/stdout names."""
    place = path.absolute()
    while place.is_symlink():
        if place.parent.resolve() == Path("/proc/self/fd").resolve():
            return int(place.name)
        place = place.parent / place.readlink()
    return None


def _open_stream(path: Path) -> BinaryIO:
    """Share the descriptor's position, so that a redirected stdout keeps what is printed before and after."""
    descriptor = _descriptor(path)
    return path.open("ab", buffering=0) if descriptor is None else os.fdopen(os.dup(descriptor), "wb", buffering=0)
