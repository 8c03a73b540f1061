"""The `accuracy` check: on the GPU, the engine's outputs are within budget."""

from conformance.checks import agreement, judging
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.stages import plan_store
from conformance.stages.case_run import CaseRun


def accuracy(run: CaseRun, result: Result) -> None:
    run.need_gpu()
    with agreement.judged(run, result, on_gpu=True) as outputs:
        ran = run.ran
        outputs[:] = ran.outputs
        result.device_bytes = ran.device_bytes
        result.execution = run.built.execution
        result.tactics = list(run.built.tactics) or None
        judging.note_eight_bits(run, result)
        judging.check_kernel_dtypes(run, ran.kernel_dtypes, result)
        judging.record(run, judging.compared(run, ran.outputs), result)
    judging.check_precision(run, result)
    if plan_store.is_kept(run.case):
        run.workers.plans.keep(run.target.name, run.case, run.built.saved, run.workers.machine.description, ran.outputs)


CHECK = Check(
    "accuracy", accuracy, needs="gpu", applies=lambda target, case: "accuracy" in target.checks, reproducible=True
)
