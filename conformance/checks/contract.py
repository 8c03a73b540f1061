"""The `contract` check: a plugin keeps those rules of the contract kit that need no GPU."""

from conformance.cases.case import Case
from conformance.checks.base import Check, has_one_plugin_op
from conformance.checks.result import Result
from conformance.errors import Finding, NotRun
from conformance.plugin.contract import NothingToTry, broken_by_crash, describe
from conformance.reference.data import Reference
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Target
from conformance.targets.protocols import HasPythonPlugins, supports


def contract(run: CaseRun, result: Result) -> None:
    run.need_builder()
    target, invalid = run.target, run.case.subject.invalid
    if not supports(target, HasPythonPlugins):
        raise NotRun(f"the plugins of {run.target.name} cannot be called from Python")
    if run.reference.unspoiled:  # the converter would refuse the invalid program before the plugin saw it
        valid = Reference.unpack(run.reference.unspoiled, "the reference")
        run = CaseRun(run.workers, run.target, run.case, valid)

    broken: list[str] = []
    try:
        broken = run.builder.call(target.broken_rules, run.converted, run.source, invalid.shapes if invalid else {})
    except NothingToTry as reason:
        if invalid:  # it has no other rule
            raise
        result.leave_unproved(str(reason))
    except Finding as finding:
        if len(broken := broken_by_crash(run.builder.progress, finding)) == 1:
            run.excuse(finding)
    if not (broken or invalid):
        payloads = run.built.payloads
        try:
            run.loader.call(target.check_payloads, payloads)
        except Finding as finding:
            run.excuse(finding)
            broken = [describe("new-process", finding)]
    if broken:
        if run.has_compiled_plugins:
            run.builder.close()  # it may have corrupted the process
        raise Finding("contract", "\n".join(broken))


def _has_invalid_shapes(target: Target, case: Case) -> bool:
    return case.route == "plugin" and bool(case.subject.invalid and case.subject.invalid.shapes)


CHECK = Check("contract", contract, needs="builder", applies=has_one_plugin_op, applies_to_invalid=_has_invalid_shapes)
