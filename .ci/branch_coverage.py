"""Converts the `pr` tier, and fails if its cases take too few of the converters' branches. It lists the others."""

import contextlib
import sys
import tempfile
from pathlib import Path

import coverage

from conformance.errors import CheckError
from conformance.mutate import sources
from conformance.run.select.matrix import MatrixSelection
from conformance.run.session import Session, sessions
from conformance.run.settings import Settings
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Source

LEAST_PERCENT = 95
"""Of statements and branches together."""


def main() -> int:
    selection = MatrixSelection(Settings.of(markers="not model", checks=["build", "convert"], jobs=2))
    [target], cases = selection.targets, list(dict.fromkeys(job.case for job in selection.jobs))

    def source_of(session: Session, index: int) -> Source | None:
        with contextlib.suppress(CheckError):  # Paddle rejects some of the cases, as it should
            return CaseRun(session.workers, target, cases[index]).source_with_samples
        return None

    files = [file.path for file in sources.builtin() if file.kind == "converter"]
    measured = coverage.Coverage(
        None, branch=True, include=[str(path) for path in files if path not in sources.FOR_USERS_FOLDERS]
    )
    with tempfile.TemporaryDirectory() as folder, sessions(selection, Path(folder), len(cases)) as pool:
        given = list(filter(None, pool.map(source_of, range(len(cases)))))
    with measured.collect():
        for source in given:
            with contextlib.suppress(CheckError):  # a refusal is a branch too
                target.convert(source)
    return int(measured.report(show_missing=True, skip_covered=True, precision=1) < LEAST_PERCENT)


if __name__ == "__main__":
    sys.exit(main())
