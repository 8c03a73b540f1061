"""Deletes what has not been used for a while: the work of `conformance prune`."""

import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from conformance import paths
from conformance.results.records import is_generated

_CACHES = ("references", "kernels", "hosts", "timings")
"""Only these are pruned, since `CONFORMANCE_CACHE` may name a folder that holds other things too."""


def prune(days: float, runs: Path | None, dry_run: bool) -> Iterator[str]:
    """Prune the caches, and the unnamed runs in the folder `runs`. Yield a line for each place."""
    oldest = time.time() - days * 86400
    places = {paths.cache(name): list(paths.cache(name).iterdir()) for name in _CACHES}
    if runs and runs.is_dir():
        places[runs] = [path for path in runs.iterdir() if is_generated(path.name) and not path.is_symlink()]
    for place, entries in places.items():
        freed = kept = 0
        for entry in entries:
            files = [file.lstat() for file in (entry.rglob("*") if entry.is_dir() else [entry]) if not file.is_dir()]
            size = sum(file.st_size for file in files)
            if max((max(file.st_atime, file.st_mtime) for file in files), default=entry.lstat().st_mtime) > oldest:
                kept += size
                continue
            freed += size
            if dry_run:
                continue
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        yield f"{place}: {'would free' if dry_run else 'freed'} {freed / 2**20:.1f} MiB, kept {kept / 2**20:.1f} MiB"
