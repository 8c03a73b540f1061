"""The `engine_isolation` check: a plan gives the same bits beside a copy with other weights as it gives alone."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from conformance.checks.base import Check, has_several_engines
from conformance.checks.engine_cache import convert_and_build
from conformance.checks.result import Result
from conformance.errors import Finding
from conformance.stages.case_run import CaseRun
from conformance.stages.plan_store import digest
from conformance.targets.base import Feeds, Target

_ROUNDS = 20


def engine_isolation(run: CaseRun, result: Result) -> None:
    alone = digest(run.ran.outputs)
    negated = dataclasses.replace(run.source, weights={name: -array for name, array in run.source.weights.items()})
    with run.building(same_graph=False):
        other = run.builder.call(convert_and_build, run.target, negated).saved
    with run.workers.gpu():
        run.builder.call(_run_side_by_side, run.target, [run.built.saved, other], run.feeds, alone)


def _run_side_by_side(target: Target, plans: Sequence[bytes], runs: Sequence[Feeds], alone: str) -> None:
    """In a worker, run both plans alternately and then on two threads. `alone` is the first one's own digest."""
    engines = [target.load(saved) for saved in plans]
    alternating = [[engine.run(feeds) for engine in engines] for feeds in runs]
    digests = [digest(outputs) for outputs in zip(*alternating, strict=True)]
    if digests[0] != alone:
        raise Finding("engine", "outputs differ bitwise when the plan alternates with a copy that has other weights")
    if digests[1] == alone:
        raise Finding("engine", "a copy of the plan with other weights gives identical outputs")

    def repeats_its_outputs(index: int) -> bool:
        return all(digest([engines[index].run(feeds) for feeds in runs]) == digests[index] for _ in range(_ROUNDS))

    with ThreadPoolExecutor(2) as pool:
        if not all(pool.map(repeats_its_outputs, (0, 1))):
            raise Finding("engine", "outputs differ bitwise when the plan and its copy run on two threads")


CHECK = Check("engine_isolation", engine_isolation, needs="gpu", applies=has_several_engines)
