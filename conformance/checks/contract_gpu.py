"""The `contract_gpu` check: a plugin keeps those rules of the contract kit that need a GPU."""

from conformance.checks.base import Check, has_one_plugin_op
from conformance.checks.result import Result
from conformance.errors import Finding, NotRun
from conformance.plugin.contract import broken_by_crash
from conformance.stages.case_run import CaseRun
from conformance.targets.protocols import HasPythonPlugins, supports


def contract_gpu(run: CaseRun, result: Result) -> None:
    run.need_gpu()
    target = run.target
    if not supports(target, HasPythonPlugins):
        raise NotRun(f"the plugins of {run.target.name} cannot be called from Python")
    converted = run.converted
    result.execution = "hosted"
    with run.workers.gpu():  # its engines only supply inputs, so their tactics do not matter
        try:
            broken = run.builder.call(target.broken_rules_on_gpu, converted, run.source, run.feeds)
        except Finding as finding:
            broken = broken_by_crash(run.builder.progress, finding)
    if broken:
        run.builder.close()  # a plugin that breaks the rules may have corrupted the process
        raise Finding("contract", "\n".join(broken))


CHECK = Check("contract_gpu", contract_gpu, needs="gpu", applies=has_one_plugin_op, also_marked=("contract",))
