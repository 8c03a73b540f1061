"""What several checks ask of a case's dtypes and outputs, and how they record the answers."""

from collections.abc import Iterator, Mapping, Sequence

from conformance.cases.models import Model
from conformance.checks.result import Coverage, Result
from conformance.errors import Finding, NotRun
from conformance.oracle.compare import Comparison, check_dtypes, compare
from conformance.oracle.evidence import blind_outputs
from conformance.oracle.expected import KINDS
from conformance.precision import is_float
from conformance.program import keeping, quantized
from conformance.program.flow import chains_arithmetic
from conformance.reference.data import Reference
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.targets.onnx_file import OnnxFile
from conformance.targets.protocols import ReportsPrecision, supports

_MOST_COUNTS = 64
"""An integer output of up to this size may be a count for each sample, which is often rightly the same for all."""


def check_output_dtypes(run: CaseRun, dtypes: Sequence[str]) -> None:
    check_dtypes(dtypes, run.reference.points[0].outputs)


def check_precision(run: CaseRun, result: Result) -> None:
    """Raise if an fp16 or bf16 case was converted to fp32 between casts, which would hide every overflow."""
    kept_nodes = run.target.keep_fp32 if isinstance(run.target, OnnxFile) and run.precision.storage != "float32" else ()
    result.kept_fp32 = [*keeping.kept_names(run.saved.program), *kept_nodes] or None
    if run.precision.storage == "float32" or result.kept_fp32:
        return
    try:
        in_half_precision = run.once("precision", lambda: _computes_in_half_precision(run))
    except NotRun as reason:
        result.leave_unproved(str(reason))
        return
    if not in_half_precision:
        raise Finding("dtype", f"the graph computes in fp32 between casts, and not in {run.precision.name}")


def note_eight_bits(run: CaseRun, result: Result) -> None:
    """Record whether the layers of a quantized case really run in 8 bits. TensorRT may run them in floats."""
    if not quantized.formats(run.source.program):
        return
    if run.workers.machine.no_gpu:
        result.leave_unproved("whether the layers run in 8 bits, which only a GPU shows")
    elif layers := run.built.in_eight_bits:
        result.eight_bit = f"{sum(layers)} of {len(layers)} layers that multiply or pool ran in 8 bits"
    else:
        result.eight_bit = "the engine inspector shows no layer that multiplies or pools"


def check_kernel_dtypes(run: CaseRun, dtypes: Sequence[str], result: Result) -> None:
    """Record the dtypes that the plugins' kernels were compiled for, and raise unless they are the case's."""
    result.kernel_dtype = ", ".join(dtypes) or None
    if any(dtype != run.precision.storage for dtype in dtypes) and not keeping.kept_names(run.saved.program):
        raise Finding("dtype", f"a plugin's kernel is for {result.kernel_dtype}, not {run.precision.storage}")


def compared(run: CaseRun, runs: in_worker.Runs) -> Comparison:
    """Compare the engine's outputs with the reference. A wrong dtype or shape is raised."""
    check_output_dtypes(run, [output.dtype.name for output in runs[0]])
    return compare(runs, run.reference.sequence, run.arithmetic)


def record(run: CaseRun, comparison: Comparison, result: Result) -> None:
    """Write the comparison's measurements into `result`, and raise what it found wrong."""
    result.budget_used = _rounded(comparison.budget_used)
    result.bias_used = _rounded(comparison.bias_used)
    result.error_l2 = _rounded(comparison.error_l2)
    result.largest_error = _rounded(comparison.largest_error) or None
    result.sampled = comparison.sampled or None
    if comparison.unchecked:
        result.leave_unproved("the elements outside a sample, for which a bundle this old has no checksums")
    if comparison.decoded:
        same, rounds = comparison.decoded
        result.leave_unproved(f"the decoder's answer after {same} of its {rounds} rounds, where two labels nearly tie")
    if isinstance(run.case.subject, Model):
        result.inputs = list(_coverage(run.reference))
    result.error_map = comparison.error_map
    if run.reference.computed_in != "float64":
        result.reference_dtype = run.reference.computed_in
    result.expectation = ", ".join(kind for kind in KINDS if kind in comparison.kinds) or None
    result.visible_error = _worst(comparison.visible)
    result.visible_channel_error = _worst(comparison.visible_in_channel)
    result.undecided = _rounded(comparison.undecided) or None
    if comparison.finding:
        raise comparison.finding
    _weigh_evidence(run, result)


def _weigh_evidence(run: CaseRun, result: Result) -> None:
    """Make a pass inconclusive if zeros or a constant would have passed too."""
    points, subject = run.reference.points, run.case.subject
    blind = run.once("evidence", lambda: blind_outputs(points, run.arithmetic))
    if len(blind) == len(points[0].outputs) and not subject.has_constant_answer:
        names = ", ".join(tensor.name for tensor in points[0].inputs)
        remedy = f"Use --inputs to give {names} {blind[0].advice}"
        result.outcome = "inconclusive"
        result.reason = f"a wrong answer could have passed: {'; '.join(map(str, blind))}. "
        result.reason += remedy if subject.saved else f"Give the record {blind[0].advice}"
        if result.sampled:
            result.reason += ". The bundle holds only a sample of the output, so a larger --sample may be enough"
    elif subject.saved and not subject.saved.left_out:  # a part has many outputs that the model does not
        for each in blind:
            output = points[0].outputs[each.output]
            if is_float(output.dtype) or output.values.size > _MOST_COUNTS:
                result.leave_unproved(f"{subject.id}: {each}")


def _computes_in_half_precision(run: CaseRun) -> bool:
    if not chains_arithmetic(run.saved.program):
        return True
    if not supports(run.target, ReportsPrecision):
        raise NotRun(f"{run.target.name} does not show whether it computes in {run.precision.name}")
    return run.builder.call(run.target.computes_in, run.converted, run.precision.storage)


def _coverage(reference: Reference) -> Iterator[Coverage]:
    by_name = zip(*(point.inputs for point in reference.points), strict=True)
    is_drawn = any(tensor.seed for tensor in reference.points[0].inputs)
    for tensors in by_name:
        ends = [end for each in tensors for end in each.range]
        shapes = list(dict.fromkeys("x".join(map(str, each.shape)) or "scalar" for each in tensors))
        origin = (
            "inner" if reference.left_out and tensors[0].name.startswith("value_") else "drawn" if is_drawn else "real"
        )
        yield Coverage(tensors[0].name, origin, shapes, min(ends), max(ends))


def _worst(by_output: Mapping[str, float]) -> float | None:
    return _rounded(max(by_output.values())) if by_output else None


def _rounded(measure: float) -> float:
    return float(f"{measure:.4g}")
