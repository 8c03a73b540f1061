"""Tries `--work-around` on each graph that TensorRT got silently wrong in a run. It needs a GPU.

python -m benchmarks.work_around RESULTS BUNDLE
"""

import sys
import tempfile
from pathlib import Path

from conformance.errors import WRONG_ANSWERS
from conformance.explain import work_around
from conformance.results import files
from conformance.run.select.selection import Job
from conformance.run.session import Session, sessions, silent
from conformance.run.settings import usual_jobs
from conformance.suite import launch


def search(session: Session, job: Job) -> bool:
    barriers, outcome = work_around.search(session.case_run(job), silent)
    print(f"{job.case.id} {outcome}", flush=True)
    return bool(barriers)


def main(results: Path, bundle: Path) -> None:
    wrong = [each for each in files.read(results).results.values() if each.symptom in WRONG_ANSWERS]
    cases = [f"--case={each.case}" for each in wrong if each.check == "accuracy"]
    jobs, selection, _ = launch.select([f"--bundle={bundle}", "-m", "accuracy", *cases])
    selection.settings = selection.settings.but(jobs=usual_jobs())
    with tempfile.TemporaryDirectory() as folder, sessions(selection, Path(folder), len(jobs)) as pool:
        print(f"{sum(pool.map(search, jobs))} of {len(jobs)} are mended")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
