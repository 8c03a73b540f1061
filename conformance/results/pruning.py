"""Deletes what has not been used for a while: the work of `conformance prune`."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from conformance.results.runs import is_generated
from conformance.system import outputs, paths
from conformance.system.outputs import kinds, ledger
from conformance.system.outputs.kinds import Kind

_CACHES = {
    "references": (kinds.packed("reference"), kinds.FILE_LIST),
    "kernels": (kinds.KERNEL,),
    "hosts": (kinds.HOST,),
    "timings": (kinds.packed("timing cache"),),
}
"""What each folder holds of ours. `CONFORMANCE_CACHE` may name a folder that holds other things too."""
_IN_A_RUN = (kinds.RESULTS, kinds.PAGE, kinds.REPRODUCTION, kinds.LEDGER)

Entry = dict[Path, Kind]
"""Files of ours that are kept or deleted together."""


def prune(days: float, runs: Path | None, dry_run: bool) -> Iterator[str]:
    """Prune the caches, and the unnamed runs in the folder `runs`. Yield a line for each place."""
    oldest = time.time() - days * 86400
    places = {paths.cache(name): _cache_entries(paths.cache(name), held) for name, held in _CACHES.items()}
    if runs and runs.is_dir():
        places[runs] = _runs(runs)
    for place, entries in places.items():
        freed = kept = 0
        for entry, last_used in entries:
            size = sum(file.stat().st_size for file in entry)
            if last_used > oldest:
                kept += size
                continue
            freed += size
            if not dry_run:
                _delete(entry, place)
        yield f"{place}: {'would free' if dry_run else 'freed'} {freed / 2**20:.1f} MiB, kept {kept / 2**20:.1f} MiB"


def _cache_entries(folder: Path, held: Sequence[Kind]) -> Iterator[tuple[Entry, float]]:
    for path in sorted(folder.iterdir()):
        if outputs.is_partial(path) and path.is_dir():
            yield _entry(list(path.iterdir()), [kinds.CACHED])
        elif kinds.CACHED.holds(path):
            yield _entry([path], held)


def _runs(folder: Path) -> Iterator[tuple[Entry, float]]:
    for run in sorted(folder.iterdir()):
        if is_generated(run.name) and not run.is_symlink():
            # The other files of a folder are known by its ledger or its script, so those go last.
            yield _entry(sorted(run.rglob("*"), key=lambda file: file.name in (ledger.NAME, "reproduce.sh")), _IN_A_RUN)


def _entry(candidates: Sequence[Path], held: Sequence[Kind]) -> tuple[Entry, float]:
    """Return those of the files that are ours, and when one was last used."""
    entry, last_used = {}, 0.0
    states = {file: file.stat() for file in candidates if file.is_file() and not file.is_symlink()}
    for file, before in states.items():
        if kind := next((kind for kind in held if kind.holds(file)), None):
            entry[file], last_used = kind, max(last_used, before.st_atime, before.st_mtime)
    for file in entry:  # looking into a file was no use of it
        os.utime(file, ns=(states[file].st_atime_ns, states[file].st_mtime_ns))
    return entry, last_used


def _delete(entry: Entry, place: Path) -> None:
    for file, kind in entry.items():
        outputs.remove(file, kind)
        with contextlib.suppress(OSError):  # a folder that still holds something stays
            for folder in file.relative_to(place).parents[:-1]:
                (place / folder).rmdir()
