"""Loads the result files, folders and histories that a user names, and exports runs as result files."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from conformance.errors import BadInput
from conformance.results import files
from conformance.results.history import assess
from conformance.results.history.accepted import Acceptance
from conformance.results.history.store import WINDOW, History, is_history
from conformance.results.runs import Run
from conformance.system import outputs
from conformance.system.outputs import kinds


def result_files(given: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths, with each folder replaced by the result files under it."""
    for path in given:
        if path.is_dir():
            found = [*path.rglob("*.jsonl"), *path.rglob(f"*.jsonl{files.COMPRESSED}")]
            yield from sorted(file for file in found if not outputs.is_partial(file.parent))
        else:
            yield path


def gather(given: Sequence[Path], accepted: Sequence[Acceptance], only_recent: bool = False) -> History:
    """Return a temporary history of the runs at the paths, with the gates applied to each. No file is modified.

    With `only_recent`, the older runs of a folder are read only when they are needed.
    """
    databases = [path for path in given if is_history(path)]
    if len(databases) > 1:
        raise BadInput(f"{databases[0]} and {databases[1]} are both histories; give one")
    if databases:
        with contextlib.closing(History(databases[0])) as original:
            history = original.copy()
    else:
        history = History()
    with history.writing():
        for path in (path for path in given if path not in databases):
            if path.is_dir():
                list(map(history.link, result_files([path])))
            else:
                history.add_beside(files.read(path))
        history.read(run.id for run in history.runs()[-WINDOW if only_recent else 0 :])
    assess.judge_new(history, accepted)
    return history


def recent_runs(given: Sequence[Path]) -> Iterator[Run]:
    """Yield the latest runs at the paths, one at a time."""
    with contextlib.closing(gather(given, [], only_recent=True)) as history:
        yield from (history.load(run.id) for run in history.runs()[-WINDOW:])


def latest(history: History, given: Sequence[Path]) -> str:
    """Return the name of the newest run. `given` is where the history came from, for the error message."""
    runs = history.runs()
    if not runs:
        raise BadInput(f"there are no results in {', '.join(map(str, given))}")
    return runs[-1].id


@contextlib.contextmanager
def opened(path: Path, compress: bool = False) -> Iterator[tuple[History, list[Path]]]:
    """Open a history to change it. Also yield the files in it that end within their first line, and so hold nothing.

    A folder is locked, and at the end the changed runs are exported into it. `compress` exports its plain files too.
    """
    if not path.is_dir():
        with contextlib.closing(History(path)) as history:
            yield history, []
        return
    with outputs.locked(path), contextlib.closing(History(name=f"the history {path}")) as history:
        for left_by_a_kill in filter(outputs.is_partial, path.iterdir()):
            with contextlib.suppress(OSError):
                for file in left_by_a_kill.glob(f"*.jsonl{files.COMPRESSED}"):
                    file.unlink()
                left_by_a_kill.rmdir()
        with history.writing():
            cut_off = [file for file in result_files([path]) if not history.link(file)]
        yield history, cut_off
        remaining = {run.id for run in history.runs()}
        for name in sorted({*history.changed, *history.files}):
            old = history.files.get(name, {})
            reusable = {shard: file for file, shard in old.items() if not compress or file.suffix == files.COMPRESSED}
            if name in history.changed or (compress and len(reusable) < len(old)):
                parts = _judged_parts(history, name) if name in remaining else []
                places = [reusable.get(part.shard) or _free_path(path / file_name(name, part)) for part, _ in parts]
                for place, (part, verdict) in zip(places, parts, strict=True):
                    files.write(place, part, verdict)
                for file in old.keys() - places:  # the run is gone, or has other shards now, or these were copies
                    outputs.remove(file, kinds.RESULTS)


def export(history: History, name: str, folder: Path) -> None:
    """Write a run as plain result files that carry its verdict. Adding them to another history restores it."""
    for part, verdict in _judged_parts(history, name):
        path = folder / file_name(name, part)
        stored = path.exists() and files.read_ends(path)
        if stored and (stored.id, stored.started) != (part.id, part.started):
            raise BadInput(f"{path} holds another run, so it will not be overwritten")
        files.write(path, part, verdict)


def _judged_parts(history: History, name: str) -> list[tuple[Run, str]]:
    verdict, parts = assess.Assessment(history.load(name)).verdict, history.parts(name)
    for part in parts:
        part.excused = [key for key in part.excused if key in part.results]
    return [(part, verdict.name) for part in parts]


def _free_path(plain: Path) -> Path:
    """Return a name for the compressed form of a file, that no file has yet."""
    path = plain.with_name(plain.name + files.COMPRESSED)
    while path.exists():
        path = path.with_name(f"_{path.name}")
    return path


def file_name(name: str, part: Run) -> str:
    stem = re.sub(r"[^\w.-]|^\.", "_", name, flags=re.ASCII)[:100]
    if stem != name:  # the hash keeps two names apart that differ only in what was replaced or cut off
        stem += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    shard_suffix = "-" + part.shard.replace("/", "of") if part.shard else ""
    return f"{stem}{shard_suffix}.jsonl"
