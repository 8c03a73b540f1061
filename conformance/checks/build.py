"""The `build` check: TensorRT builds the engine in the dtype asked for, and its plugins' kernels compile."""

from collections import Counter
from collections.abc import Sequence

from conformance.checks import judging
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.errors import Finding, NotRun, Unsupported
from conformance.precision import Shape
from conformance.stages.case_run import CaseRun
from conformance.targets.protocols import CompilesKernels, supports


def build(run: CaseRun, result: Result) -> None:
    built = run.built
    result.plan_bytes = built.size
    result.execution = built.execution
    result.tactics = list(built.tactics) or None
    if built.engine_ops is not None:
        result.engine_ops = built.engine_ops
        result.fallback_ops = len(built.fallbacks)
    if result.model and built.payloads:
        places = Counter(payload.name for payload in built.payloads)
        result.reason = "; ".join(
            f"the plugin {name} is in {count} place{'s' * (count > 1)}" for name, count in places.items()
        )
    judging.check_output_dtypes(run, built.output_dtypes)
    if built.execution:
        _check_shapes(run, built.output_shapes)
    judging.check_precision(run, result)
    judging.note_eight_bits(run, result)
    # With a GPU, `accuracy` compiles and runs the kernels. Full TensorRT cannot even infer shapes without one.
    if built.execution and run.workers.machine.no_gpu and not run.workers.machine.times_tactics:
        _compile_kernels(run, result)


def _check_shapes(run: CaseRun, shapes: Sequence[Shape]) -> None:
    """A plugin gives its own output shapes, which `convert` never sees."""
    outputs = next(point.outputs for point in run.reference.points if point.name == "opt")
    for index, (shape, expected) in enumerate(zip(shapes, outputs, strict=False)):
        differs = any(own not in (-1, wanted) for own, wanted in zip(shape, expected.shape, strict=False))
        if len(shape) != len(expected.shape) or (differs and not (expected.in_rows or expected.decoded)):
            problem = f"output {index} of the engine has shape {tuple(shape)}, and Paddle's has {expected.shape}"
            raise Finding("shape", f"{problem}: look at the shapes that the plugin gives its outputs")


def _compile_kernels(run: CaseRun, result: Result) -> None:
    if not supports(run.target, CompilesKernels):
        return
    try:
        dtypes = run.workers.without_gpu(run.tf32_override).call(run.target.compile_kernels, run.converted, run.source)
    except (NotRun, Unsupported) as reason:
        result.leave_unproved(str(reason))
    except Finding as finding:
        if finding.symptom != "abort":
            raise
        result.leave_unproved("no kernel could be compiled: without a GPU, the plugin's enqueue ends the process")
    else:
        judging.check_kernel_dtypes(run, dtypes, result)


CHECK = Check("build", build, needs="builder", applies=lambda target, case: "build" in target.checks, reproducible=True)
