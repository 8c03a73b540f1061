"""The `convert` check: the converted graph gives Paddle's answer on a CPU, and an invalid program is refused."""

import dataclasses
import functools

import yaml

from conformance.cases.models import Model
from conformance.cases.ops import OpSubject
from conformance.cases.record import Invalid
from conformance.cases.variants import UnknownExtents
from conformance.checks import agreement, judging
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.errors import Crash, Finding, InvalidProgram, NotRun, Unreadable, Unsupported
from conformance.oracle.budget import FP32
from conformance.oracle.compare import compare
from conformance.stages.case_run import CaseRun
from conformance.system import paths
from conformance.targets.builtin import Builtin
from conformance.targets.protocols import CountsTransposes, HasCaveats, RunsOnCpu, StartsPlugins, supports


def convert(run: CaseRun, result: Result) -> None:
    if run.case.subject.invalid:
        _expect_refusal(run, run.case.subject.invalid, result)
        return
    if run.case.subject.may_refuse and not _is_claimed(run) and _is_refused(run, result):
        return
    target, converted = run.target, run.converted
    if not supports(target, RunsOnCpu):
        raise NotRun(f"{run.target.name} has no graph that runs on a CPU")
    if isinstance(run.case.subject, Model) and supports(run.target, HasCaveats):
        result.diagnosis = run.builder.call(run.target.caveats, converted) or None
    with agreement.judged(run, result, on_gpu=False) as outputs:
        outputs[:], dtypes = run.builder.call(target.evaluate, converted, run.feeds)
        judging.check_output_dtypes(run, dtypes)
        arithmetic = dataclasses.replace(run.arithmetic, accumulator=FP32)  # as on a CPU
        judging.record(run, compare(outputs, run.reference.sequence, arithmetic), result)
    judging.check_precision(run, result)
    _count_transposes(run, result)


def _is_claimed(run: CaseRun) -> bool:
    """Return whether our own converters are tried on a case that they take, though a target need not."""
    subject, target = run.case.subject, run.target
    if not (isinstance(subject, OpSubject) and subject.variant):
        return False
    are_ours = target.name == Builtin.name and not any(folder.is_users for folder in target.folders)
    claims = _our_claims().get(subject.variant.name, [])
    return are_ours and (subject.name not in claims["all_but"] if isinstance(claims, dict) else subject.name in claims)


@functools.cache
def _our_claims() -> dict[str, list[str] | dict[str, list[str]]]:
    return yaml.safe_load((paths.FIXTURES / "claims.yaml").read_bytes())


def _is_refused(run: CaseRun, result: Result) -> bool:
    """Return whether the target refuses a case that it need not support."""
    try:
        run.converted  # noqa: B018  (reading it runs the stage)
    except (InvalidProgram, Unsupported) as refusal:
        result.reason = f"refused: {refusal}"
        return True
    except Finding as finding:
        if finding.symptom == "reference" and run.case.subject.is_excluded:
            raise NotRun("Paddle rejects what a `require` rule excludes: wrap the rule in `undefined`") from None
        if finding.symptom == "reference" and isinstance(getattr(run.case.subject, "variant", None), UnknownExtents):
            raise NotRun("Paddle cannot run it with unknown extents: list `UnknownExtents` in `without`") from None
        raise
    return False


def _count_transposes(run: CaseRun, result: Result) -> None:
    allowed = run.reference.transposes
    if allowed is not None and supports(run.target, CountsTransposes):
        result.transposes = run.builder.call(run.target.transposes, run.converted)
        if (result.transposes or 0) > allowed:
            raise Finding("transposes", f"the graph holds {result.transposes} transposes, and {allowed} are enough")


def _expect_refusal(run: CaseRun, invalid: Invalid, result: Result) -> None:
    """Require a refusal from the converter or from TensorRT. It must have a declared type, and name the mistake."""
    try:
        run.converted, run.built  # noqa: B018  (reading them runs the stages)
        if run.has_compiled_plugins and supports(target := run.target, StartsPlugins):
            run.builder.call(target.start_plugins, run.converted, run.source)
    except (InvalidProgram, Unsupported, Finding) as error:
        if isinstance(error, Unreadable) or (isinstance(error, Finding) and error.symptom != "error"):
            raise
        if not invalid.is_refusal(error):
            how = "crashed" if isinstance(error, Crash) else f"raised {type(error).__name__}"
            raise Finding("accepted", f"the target {how}, which is not a declared way to refuse: {error}") from None
        without_stack = error.summary if isinstance(error, Finding) else str(error)
        # A C++ plugin refuses with a status, which has no text.
        is_status = run.has_compiled_plugins and isinstance(error, Finding) and run.failed_stage != "convert"
        if invalid.mentions.lower() not in without_stack.lower() and not is_status:
            raise Finding("accepted", f"the refusal does not mention {invalid.mentions!r}: {error}") from None
        result.reason = f"refused: {error}"
    else:
        raise Finding("accepted", f"an engine was built, though the program's {invalid.mentions} is invalid")


CHECK = Check(
    "convert",
    convert,
    needs="cpu",
    applies=lambda target, case: "convert" in target.checks,
    applies_to_invalid=lambda target, case: True,
    reproducible=True,
)
