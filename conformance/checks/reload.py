"""The `serialization` check: a saved plan gives the same bits in another process, twice over."""

from conformance.checks import remote
from conformance.checks.compare import check_dtypes, compare
from conformance.checks.shelf import digest
from conformance.checks.trial import Trial
from conformance.errors import Finding
from conformance.results.files import Result
from conformance.targets.base import Kernels


def serialization(trial: Trial, result: Result) -> None:
    if trial.case.route != "plugin":
        trial.need_gpu()
    if trial.built.payloads:
        trial.loader.call(trial.target.check_payloads, trial.built.payloads)
    before = trial.ran
    result.execution = trial.built.execution
    # Compiling is most of a case's cost, and the smoke tier shows that it works in a process that never builds.
    kernels = {} if trial.case.config.in_tier("smoke") else before.kernels
    if not (difference := _difference(trial, before.outputs, kernels)):
        return

    # What a plan has lost, it has lost in every process. But how RTX compiles it can depend on what ran before.
    trial.builder.close()
    trial.loader.close()
    with trial.lab.gpu():
        again = trial.builder.call(remote.run, trial.target, trial.built.saved, trial.feeds)
    if _difference(trial, again.outputs, {}):
        raise Finding("reload", f"{difference}, though within budget; so they do again in new processes")
    result.reason = f"{difference}, though within budget; in new processes they are the same"


def _difference(trial: Trial, before: remote.Runs, kernels: Kernels) -> str | None:
    """Which load changed the outputs. A change that leaves the budget is raised."""
    with trial.lab.gpu():
        loads = trial.loader.call(remote.reload_twice, trial.target, trial.built.saved, trial.feeds, kernels)
    found = None
    for turn, after in zip(("first", "second"), loads, strict=True):
        if digest(after) != digest(before):
            said = f"after the {turn} load in another process, the outputs have other bits"
            try:
                check_dtypes([output.dtype.name for output in after[0]], trial.reference.points[0].outputs)
                wrong = compare(after, trial.reference.sequence, trial.arithmetic).finding
            except Finding as finding:
                wrong = finding
            if wrong:
                raise Finding("reload", f"{said}: {wrong.message}")
            found = found or said
    return found
