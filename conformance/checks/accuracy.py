"""The `accuracy` check: on the GPU, the engine's outputs are within budget."""

from conformance.checks import plan_store
from conformance.checks.base import Check
from conformance.checks.case_run import CaseRun
from conformance.results.records import Result


def accuracy(run: CaseRun, result: Result) -> None:
    ran = run.ran
    result.device_bytes = ran.device_bytes
    result.execution = run.built.execution
    result.tactics = list(run.built.tactics) or None
    run.note_eight_bits(result)
    run.check_kernel_dtypes(ran.kernel_dtypes, result)
    run.record(run.compare(ran.outputs), result)
    run.check_precision(result)
    if plan_store.is_kept(run.case):
        run.workers.plans.keep(result, run.built.saved, run.workers.machine.description, ran.outputs)


CHECK = Check(
    "accuracy", accuracy, needs="gpu", applies=lambda target, case: "accuracy" in target.checks, reproducible=True
)
