"""Runs a search that changes a model's case before it is checked: `--keep-fp32 auto` or `--work-around`."""

from collections.abc import Callable
from dataclasses import dataclass

from conformance.cases.case import Case
from conformance.errors import Finding
from conformance.reference.store import Store
from conformance.run.select.selection import Selection
from conformance.stages.case_run import CaseRun
from conformance.stages.workers import Workers
from conformance.targets.base import Target

Search = Callable[[CaseRun, Callable[[str], None]], tuple[list[str], str]]
"""It is given the case and a function for progress messages. It returns the names that it found, and a sentence."""


@dataclass(frozen=True)
class Searcher:
    selection: Selection
    store: Store
    progress: Callable[[str], None]

    def find(self, search: Search, target: Target, case: Case) -> list[str]:
        """Return the names that the search finds. Its sentence becomes a note of the run."""
        name, time_limit = case.subject.id, self.selection.settings.running.time_limit
        workers = Workers(self.store, time_limit, targets=[target], usual_override=None)
        try:
            names, outcome = search(CaseRun(workers, target, case), lambda text: self.progress(f"{name}: {text}"))
        except Finding as finding:
            names, outcome = [], f"is checked as it is, since the search failed: {finding.gist}"
        finally:
            workers.restart()
        self.selection.notes.append(f"{name} {outcome}")
        return names
