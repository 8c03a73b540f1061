"""The `serialization` check: a plan gives the same bits when another process loads it, saves it and loads it again."""

from collections.abc import Sequence

from conformance.checks import judging
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.errors import FatalError, Finding
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.stages.plan_store import digest
from conformance.targets.base import Feeds, Kernels, Target
from conformance.targets.protocols import HasPythonPlugins, supports


def serialization(run: CaseRun, result: Result) -> None:
    if run.case.route != "plugin":  # a plugin's payload can be tried without a GPU
        run.need_gpu()
    if run.built.payloads and supports(run.target, HasPythonPlugins):
        run.loader.call(run.target.check_payloads, run.built.payloads)
    before = run.ran
    result.execution = run.built.execution
    # JIT compilation is most of a case's cost. The smoke tier shows that it works in a process that never builds.
    kernels = {} if run.case.subject.in_tier("smoke") else before.kernels
    load = _first_load_that_differs(run, before.outputs, kernels)
    if load is None:
        return

    # A plan that has lost something differs in every process. But how RTX compiles one can depend on what ran before.
    difference = f"Outputs differ bitwise after the {load} load in another process (within tolerance)."
    run.builder.close()
    run.loader.close()
    with run.workers.gpu():
        again = run.builder.call(in_worker.run, run.target, run.built.saved, run.feeds)
    _require_within_budget(run, again.outputs, "Outputs are wrong when a fresh process loads the plan")
    if _first_load_that_differs(run, again.outputs, {}):
        raise Finding("reload", f"{difference} A retry in fresh processes differed too.")
    result.reason = f"{difference} A retry in fresh processes gave identical outputs."


def _first_load_that_differs(run: CaseRun, before: in_worker.Runs, kernels: Kernels) -> str | None:
    """Return `first` or `second` if that load changed the outputs. A change that leaves the budget is raised."""
    with run.workers.gpu():
        loads = run.loader.call(reload_twice, run.target, run.built.saved, run.feeds, kernels)
    differing = None
    for load, after in zip(("first", "second"), loads, strict=True):
        if digest(after) != digest(before):
            _require_within_budget(run, after, f"Outputs are wrong after the {load} load in another process")
            differing = differing or load
    return differing


def _require_within_budget(run: CaseRun, outputs: in_worker.Runs, otherwise: str) -> None:
    try:
        wrong = judging.compared(run, outputs).finding
    except Finding as finding:
        wrong = finding
    if wrong:
        raise Finding("reload", f"{otherwise}: {wrong.message}")


def reload_twice(target: Target, saved: bytes, runs: Sequence[Feeds], kernels: Kernels) -> list[in_worker.Runs]:
    """In a worker, load the plan, save it and load that. Return the outputs after each load."""
    results = []
    for load in ("first", "second"):
        try:
            loaded = in_worker.load(target, saved, kernels)
            results.append([loaded.run(feeds) for feeds in runs])
            if load == "first":
                saved, kernels = loaded.save(), kernels or in_worker.compiled(target, loaded)
        except Exception as error:
            if isinstance(error, FatalError) or (isinstance(error, Finding) and error.symptom != "error"):
                raise
            raise Finding("reload", f"the {load} load in another process failed: {error}") from error
    return results


CHECK = Check(
    "serialization", serialization, needs="gpu", applies=lambda target, case: "serialization" in target.checks
)
