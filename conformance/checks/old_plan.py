"""The `old_plan` check: a plan from an earlier run is either still right, or refused cleanly."""

from collections.abc import Sequence

from conformance.checks import judging
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.errors import Crash, Finding
from conformance.stages.case_run import CaseRun
from conformance.stages.in_worker import Runs
from conformance.stages.plan_store import digest, is_kept
from conformance.targets.base import Feeds, Target


def old_plan(run: CaseRun, result: Result) -> None:
    run.need_gpu()
    kept = run.workers.plans.fetch(run.target.name, run.case)
    with run.workers.gpu():
        outputs = run.loader.call(run_unless_refused, run.target, kept.saved, run.feeds)
    if isinstance(outputs, str):
        if kept.maker == run.workers.machine.description:
            raise Finding("reload", f"{kept.maker} refuses a plan that it built itself: {outputs}")
        result.old_plan = "refused"
        result.reason = f"built by {kept.maker}; {outputs}"
        return
    judging.record(run, judging.compared(run, outputs), result)
    result.old_plan = "same bits" if digest(outputs) == kept.outputs else "within budget"
    result.reason = "; ".join(filter(None, [f"built by {kept.maker}", result.reason]))


def run_unless_refused(target: Target, saved: bytes, runs: Sequence[Feeds]) -> Runs | str:
    """In a worker, return the plan's outputs, or the message with which TensorRT refused to load it."""
    try:
        loaded = target.load(saved)
    except Finding as finding:
        if finding.symptom != "error" or isinstance(finding, Crash):
            raise
        return finding.message
    return [loaded.run(feeds) for feeds in runs]


CHECK = Check(
    "old_plan",
    old_plan,
    needs="gpu",
    applies=lambda target, case: "serialization" in target.checks and is_kept(case),
    option="--old-plans",
    runs_first=True,  # `accuracy` overwrites the plan if `--keep-plans` names the same folder
)
