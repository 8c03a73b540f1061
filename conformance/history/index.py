"""Lists the runs in many result files from their first and last lines, so that only some need to be read whole."""

import contextlib
from collections.abc import Collection, Iterable
from pathlib import Path

from conformance.history.flakiness import WINDOW
from conformance.history.store import History
from conformance.results import files
from conformance.results.records import Run


class Index:
    def __init__(self, paths: Iterable[Path]) -> None:
        self.parts: dict[Path, Run] = {}
        """What the ends of each file say."""
        self.cut_off: list[Path] = []
        """The files that end within their first line, and so hold nothing."""
        self._names: dict[Path, str] = {}
        with contextlib.closing(History()) as outline, outline.writing():
            for path in paths:
                if part := files.read_ends(path):
                    self.parts[path], self._names[path] = part, outline.add_beside(part)
                else:
                    self.cut_off.append(path)
            self.runs = outline.runs()

    def files_of(self, names: Collection[str]) -> list[Path]:
        return [path for path, name in self._names.items() if name in names or self.parts[path].id in names]

    def recent(self, until: str | None = None) -> set[str]:
        """Return the runs that judging a new one can need: the latest ones, the baselines, and any not yet judged."""
        runs = [run for run in self.runs if until is None or run.started <= until]
        needed = {run.id for run in runs if run.passed is None} | baselines(runs)
        for gpu in {run.gpu for run in runs}:
            needed.update([run.id for run in runs if run.gpu == gpu][-WINDOW:])
        return needed


def baselines(runs: Iterable[Run]) -> set[str]:
    """Return the run that would be chosen as the baseline, for each GPU model and selection."""
    eligible = [run for run in runs if not run.gaps and (run.passed or run.promoted)]
    eligible.sort(key=lambda run: (run.promoted or "", run.started))
    return set({(run.gpu, run.tier, run.selection): run.id for run in eligible}.values())
