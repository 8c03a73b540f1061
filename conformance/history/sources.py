"""Loads the result files, folders and histories that a user names, and exports runs as result files."""

import contextlib
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from conformance import outputs
from conformance.errors import BadInput
from conformance.history import assess
from conformance.history.accepted import Acceptance
from conformance.history.flakiness import WINDOW
from conformance.history.index import Index
from conformance.history.store import History, is_history
from conformance.outputs import kinds
from conformance.results import files
from conformance.results.records import Run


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

    With `only_recent`, a folder gives only the runs that are needed to judge a new one.
    """
    databases = [path for path in given if is_history(path)]
    if len(databases) > 1:
        raise BadInput(f"{databases[0]} and {databases[1]} are both histories; give one")
    if databases:
        with contextlib.closing(History(databases[0])) as original:
            history = original.copy()
    else:
        history = History()
    for path in (path for path in given if path not in databases):
        chosen = [path]
        if path.is_dir():
            index = Index(result_files([path]))
            chosen = index.files_of(index.recent()) if only_recent else list(index.parts)
        for file in chosen:
            history.add_beside(files.read(file))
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


def export(history: History, name: str, folder: Path, assessment: assess.Assessment | None = None) -> None:
    """Write a run as plain result files that carry its verdict. Adding them to another history restores it."""
    for part, verdict in judged_parts(history, name, assessment):
        path = folder / file_name(name, part)
        outputs.claim([(path, kinds.RESULTS)])
        if (
            path.exists()
            and (stored := files.read_ends(path))
            and (stored.id, stored.started) != (part.id, part.started)
        ):
            raise BadInput(f"{path} holds another run, so it will not be overwritten")
        files.write(path, part, verdict)


def judged_parts(history: History, name: str, assessment: assess.Assessment | None) -> Iterator[tuple[Run, str]]:
    """Yield each part of a run with the run's verdict. With an `assessment`, a part records what that found."""
    verdict = (assessment or assess.Assessment(history.load(name))).verdict
    for part in history.parts(name):
        if assessment:
            part.problems, part.unproved = assessment.all_problems, assessment.all_unproved
            part.excused = sorted(assessment.excused & part.results.keys())
        yield part, verdict.name


def file_name(name: str, part: Run) -> str:
    stem = re.sub(r"[^\w.-]|^\.", "_", name, flags=re.ASCII)[:100]
    if stem != name:  # the hash keeps two names apart that differ only in what was replaced or cut off
        stem += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    shard_suffix = "-" + part.shard.replace("/", "of") if part.shard else ""
    return f"{stem}{shard_suffix}.jsonl"
