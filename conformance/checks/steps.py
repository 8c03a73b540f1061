"""The checks. Each writes its measurements into the result, and raises a verdict unless it passes."""

import dataclasses
from collections import Counter
from collections.abc import Callable

from conformance.checks import engines, remote
from conformance.checks.compare import check_dtypes, compare
from conformance.checks.reload import serialization
from conformance.checks.shelf import digest
from conformance.checks.trial import Trial
from conformance.contract import describe
from conformance.errors import BadInput, Finding, InvalidProgram, NotRun, Unsupported
from conformance.matrix.record import Invalid
from conformance.reference.budget import FP32, Arithmetic
from conformance.reference.data import Reference
from conformance.results.files import Result
from conformance.targets.base import ENGINE_CHECKS

REBUILDS = 5
"""Latency samples. Each comes from an engine of its own, since two builds differ more than two runs of one."""


def convert(trial: Trial, result: Result) -> None:
    if trial.case.config.invalid:
        return _refusal(trial, trial.case.config.invalid, result)
    runs, dtypes = trial.builder.call(trial.target.evaluate, trial.converted, trial.feeds)
    check_dtypes(dtypes, trial.reference.points[0].outputs)
    judge(trial, runs, dataclasses.replace(trial.arithmetic, accumulator=FP32), result)
    if (most := trial.reference.transposes) is not None:
        result.transposes = trial.builder.call(trial.target.transposes, trial.converted)
        if (result.transposes or 0) > most:
            raise Finding("transposes", f"the graph holds {result.transposes} transposes, and {most} are enough")


def build(trial: Trial, result: Result) -> None:
    result.plan_bytes, result.execution = trial.built.size, trial.built.execution
    if trial.built.engine_ops is not None:
        result.engine_ops, result.fallback_ops = trial.built.engine_ops, len(trial.built.fallbacks)
    check_dtypes(trial.built.output_dtypes, trial.reference.points[0].outputs)


def accuracy(trial: Trial, result: Result) -> None:
    runs, result.device_bytes, kernels, _ = trial.ran
    result.execution, result.kernel_dtype = trial.built.execution, ", ".join(kernels) or None
    if kernels not in ([], [trial.precision.storage]):
        raise Finding("dtype", f"a plugin ran in {result.kernel_dtype}, not {trial.precision.storage}")
    check_dtypes([output.dtype.name for output in runs[0]], trial.reference.points[0].outputs)
    judge(trial, runs, trial.arithmetic, result)
    trial.lab.shelf.keep(result, trial.built.saved, _maker(trial), runs)


def old_plan(trial: Trial, result: Result) -> None:
    """A plan from an earlier run must give the same outputs or be refused cleanly, and never anything between."""
    trial.need_gpu()
    kept = trial.lab.shelf.fetch(result)
    with trial.lab.gpu():
        runs = trial.loader.call(remote.run_unless_refused, trial.target, kept.saved, trial.feeds)
    if isinstance(runs, str):
        if kept.maker == _maker(trial):
            raise Finding("reload", f"{kept.maker} refuses a plan of its own: {runs}")
        result.old_plan, result.reason = "refused", f"built by {kept.maker}; {runs}"
        return
    check_dtypes([output.dtype.name for output in runs[0]], trial.reference.points[0].outputs)
    judge(trial, runs, trial.arithmetic, result)
    result.old_plan = "same bits" if digest(runs) == kept.outputs else "within budget"
    result.reason = f"built by {kept.maker}"


def latency(trial: Trial, result: Result) -> None:
    trial.need_gpu()
    feeds = next(point.feeds for point in trial.reference.points if point.name == "opt")
    arguments = dataclasses.replace(trial.target, engine_cache=None), trial.converted, trial.source, feeds
    with trial.lab.gpu():
        result.execution = trial.builder.call(remote.prepare_timers, *arguments, REBUILDS)
    with trial.lab.gpu(alone=True):
        result.latency_us = [round(sample, 3) for sample in trial.builder.call(remote.read_timers)]


def contract(trial: Trial, result: Result) -> None:
    trial.need_builder()
    invalid = trial.case.config.invalid
    if trial.reference.unspoiled:  # the converter would refuse the invalid program before the plugin saw it
        trial = Trial(trial.lab, trial.target, trial.case, Reference.unpack(trial.reference.unspoiled, "the reference"))
    broken = trial.builder.call(
        trial.target.broken_rules, trial.converted, trial.source, invalid.shapes if invalid else {}
    )
    if not (broken or invalid):
        payloads = trial.built.payloads
        try:
            trial.loader.call(trial.target.check_payloads, payloads)
        except Finding as finding:
            broken = [describe("new-process", finding)]
    if broken:
        raise Finding("contract", "\n".join(broken))


def contract_gpu(trial: Trial, result: Result) -> None:
    trial.need_gpu()
    arguments, result.execution = (trial.converted, trial.source, trial.feeds), "hosted"
    with trial.lab.gpu():
        broken = trial.builder.call(trial.target.broken_rules_on_gpu, *arguments)
    if broken:
        trial.builder.close()  # such a plugin may have left anything behind
        raise Finding("contract", "\n".join(broken))


STEPS: dict[str, Callable[[Trial, Result], None]] = {
    **{
        step.__name__: step
        for step in (convert, build, accuracy, serialization, latency, contract, contract_gpu, old_plan)
    },
    **{name: getattr(engines, name) for name in ENGINE_CHECKS},
}


def perform(trial: Trial, check: str) -> Result:
    case, config = trial.case, trial.case.config
    result = Result(case.id, config.definition, config.op.name, trial.target.name, check, "passed")
    result.dtype, result.route = config.values["dtype"], case.route
    if (spelled := config.op.id_of(config.values)) != config.id:
        result.axes = "-".join(filter(None, [spelled.partition("-")[2], case.route]))
    try:
        STEPS[check](trial, result)
        if check != "convert" and (fallbacks := Counter(trial.fallbacks)):
            listed = ", ".join(kind + f" ({count})" * (count > 1) for kind, count in fallbacks.items())
            raise Unsupported(f"nothing is wrong, but these ops fell back to Paddle: {listed}")
    except Finding as finding:
        result.outcome, result.symptom, result.reason = "failed", finding.symptom, finding.message
    except BadInput as error:  # such as a user's plugin that does not import
        result.outcome, result.symptom, result.reason = "failed", "error", str(error)
    except InvalidProgram as refusal:
        result.outcome, result.symptom, result.reason = "failed", "refused", f"a valid case was refused: {refusal}"
    except Unsupported as refusal:
        result.outcome, result.reason = "unsupported", str(refusal)
    except NotRun as lack:
        result.outcome, result.reason = "not-run", str(lack)
    return result


def judge(trial: Trial, runs: remote.Runs, arithmetic: Arithmetic, result: Result) -> None:
    found = compare(runs, trial.reference.sequence, arithmetic)
    measures = (float(f"{each:.4g}") for each in (found.budget_used, found.bias_used, found.error_l2))
    result.budget_used, result.bias_used, result.error_l2 = measures
    if trial.reference.computed_in != "float64":
        result.reference_dtype = trial.reference.computed_in
    result.sampled, result.error_map = found.sampled or None, found.error_map
    if found.finding:
        raise found.finding


def _refusal(trial: Trial, invalid: Invalid, result: Result) -> None:
    """A refusal may come from the converter or from TensorRT, but it must name what is wrong."""
    try:
        trial.converted, trial.built  # noqa: B018
    except (InvalidProgram, Unsupported, Finding) as refusal:
        if isinstance(refusal, Finding) and refusal.symptom != "error":
            raise
        result.reason = f"refused: {refusal}"
        if invalid.mentions.lower() not in str(refusal).partition('\n  File "')[0].lower():
            raise Finding("accepted", f"the refusal does not mention {invalid.mentions!r}: {refusal}") from None
    else:
        raise Finding("accepted", f"an engine was built, though the program's {invalid.mentions} is invalid")


def _maker(trial: Trial) -> str:
    machine = trial.lab.machine
    return f"{machine.edition} {machine.tensorrt} on {machine.gpu}"
