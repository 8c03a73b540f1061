"""Judges runs that have already finished: the work of `compare`, `report` and `publish`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from conformance.errors import BadInput
from conformance.report.files import Reports
from conformance.results import files
from conformance.results.history import assess, sources
from conformance.results.history.accepted import Acceptance
from conformance.results.history.assess import Assessment
from conformance.results.history.store import is_history
from conformance.results.history.timeline import timeline
from conformance.results.runs import Run, fresh_id, timestamp
from conformance.system import outputs


def compare(old: Path, new: Sequence[Path], accepted: Sequence[Acceptance], only_new: bool = False) -> Assessment:
    """Compare the latest run in `new` with its baseline in `old`. Several paths in `new` must be shards of one run."""
    history = sources.gather([old], accepted, only_recent=True)
    with closing(history), closing(sources.gather(new, accepted)) as later:
        sources.latest(history, [old])  # refuses an empty one
        names = [run.id for run in later.runs()]
        if len(new) > 1 and len(names) > 1:
            raise BadInput(
                f"the files after {old} are of {len(names)} runs ({', '.join(names)}); "
                "compare two runs at a time, or pass them all to `conformance report`"
            )
        earlier = history.runs()
        named = history.load(earlier[0].id) if len(earlier) == 1 and not is_history(old) else None
        for part in later.parts(sources.latest(later, new)):
            name = history.add_beside(part)
        assessment = assess.assess(history, name, accepted, named)
    assessment.only_new = only_new
    if not assessment.compared_anything:
        why = ", as no check ran with the same definition in both" if assessment.baseline else ""
        assessment.without_evidence.append(f"nothing could be compared with {old}{why}")
    return assessment


def report(given: Sequence[Path], accepted: Sequence[Acceptance], reports: Reports) -> Assessment:
    """Write the reports of the latest run among the `given` files."""
    outputs.claim(reports.files, given)
    with closing(sources.gather(given, accepted)) as history:
        assessment = assess.assess(history, sources.latest(history, given), accepted)
        assessment.only_new = bool(assessment.run.excused)
        reports.write(assessment, timeline(history, assessment.run))
    return assessment


def publish(
    given: Sequence[Path],
    accepted: Sequence[Acceptance],
    kept: Path,
    output: Path,
    first_run: bool,
    promote: bool,
    only_new: bool = False,
    replace: bool = False,
) -> Assessment:
    """Merge a run's shards, compare it with the history `kept`, add it there, and write its reports."""
    reports = Reports(output / "report.html", output / "summary.md", output / "junit.xml")
    outputs.claim(outputs.with_previous(reports.files), given)
    for file in reports.files:
        outputs.set_aside(*file)
    parts, problems = _read_shards(given)
    if not kept.exists():
        kept.mkdir(parents=True, exist_ok=True)
    with sources.opened(kept) as (history, cut_off), history.writing():
        assess.judge_new(history, accepted)
        names = {history.add(part, replace)[0] for part in parts}
        if len(names) > 1:
            raise BadInput(f"the results are of several runs ({', '.join(sorted(names))}); give shards one --run-id")
        [name] = names
        assessment = assess.assess(history, name, accepted)
        assessment.only_new = only_new
        assessment.problems += problems
        assessment.notes += [f"{path} holds nothing, and can be deleted" for path in cut_off]
        if assessment.baseline is None and not first_run:
            assessment.problems.append(f"{kept} has no baseline for this GPU; if that is expected, pass --first-run")
        assess.remember(history, assessment)
        history.set_conclusion(name, assessment.all_problems, assessment.all_unproved, assessment.excused)
        if promote and not assessment.run.gaps:
            history.set_promoted(name, timestamp())
        past = timeline(history, assessment.run)
        if not assessment.run.results:
            history.remove([name])
    reports.write(assessment, past)
    for path, kind in reports.files:
        outputs.remove(outputs.previous(path), kind)
    return assessment


def _read_shards(given: Sequence[Path]) -> tuple[list[Run], list[str]]:
    """Return one run's parts, and the problems with any files that could not be read."""
    parts, problems = [], []
    for path in sources.result_files(given):
        try:
            parts.append(files.read(path))
        except BadInput as error:  # the other shards are still worth reporting
            problems.append(str(error))
    return parts or [Run(fresh_id(), timestamp(), "nightly", 0, {}, gaps=["no shard left any results"])], problems
