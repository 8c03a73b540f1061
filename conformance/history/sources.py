"""Loads the result files, folders and histories that a user names, and exports runs as result files."""

import contextlib
import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from conformance.errors import BadInput
from conformance.history import assess
from conformance.history.accepted import Acceptance
from conformance.history.store import History, is_history
from conformance.results import files
from conformance.results.records import Run


def result_files(given: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths, with each folder replaced by the result files under it."""
    for path in given:
        if path.is_dir():
            yield from sorted(path.rglob("*.jsonl"))
        else:
            yield path


def gather(given: Sequence[Path], accepted: Sequence[Acceptance]) -> History:
    """Return a temporary history of all runs at the paths, with the gates applied to each. No file is modified."""
    databases = [path for path in given if is_history(path)]
    if len(databases) > 1:
        raise BadInput(f"{databases[0]} and {databases[1]} are both histories; give one")
    if databases:
        with contextlib.closing(History(databases[0])) as original:
            history = original.copy()
    else:
        history = History()
    for path in result_files(path for path in given if path not in databases):
        add_beside(history, files.read(path))
    assess.judge_new(history, accepted)
    return history


def recent_runs(given: Sequence[Path], count: int = 30) -> Iterator[Run]:
    """Yield the latest runs at the paths, one at a time."""
    with contextlib.closing(gather(given, [])) as history:
        yield from (history.load(run.id) for run in history.runs()[-count:])


def add_beside(history: History, part: Run) -> str:
    """Add a part to a temporary history and return its run's name. If other results have that name, it is renamed."""
    try:
        name, _ = history.add(part)
    except BadInput:
        numbered_id = f"{part.id} ({len(history.runs()) + 1})"
        name, _ = history.add(dataclasses.replace(part, id=numbered_id))
    return name


def latest(history: History, given: Sequence[Path]) -> str:
    """Return the name of the newest run. `given` is where the history came from, for the error message."""
    runs = history.runs()
    if not runs:
        raise BadInput(f"there are no results in {', '.join(map(str, given))}")
    return runs[-1].id


def export(history: History, name: str, folder: Path, assessment: assess.Assessment | None = None) -> None:
    """Write a run as result files that carry its verdict. Adding them to another history restores it.

    With an `assessment`, the files also record what its comparison found.
    """
    verdict = (assessment or assess.Assessment(history.load(name))).verdict
    stem = re.sub(r"[^\w.-]|^\.", "_", name)[:100]
    if stem != name:  # the hash keeps two names apart that differ only in what was replaced or cut off
        stem += "-" + hashlib.sha256(name.encode()).hexdigest()[:8]
    for part in history.parts(name):
        shard_suffix = "-" + part.shard.replace("/", "of") if part.shard else ""
        with contextlib.closing(files.Writer(folder / f"{stem}{shard_suffix}.jsonl")) as writer:
            writer.begin(part)
            for key in sorted(part.results):
                writer.add(part.results[key])
            if assessment:
                part.problems = assessment.all_problems
                part.unproved = assessment.all_unproved
            writer.finish(part, verdict.name)
