"""Finds a small set of ops that, kept in fp32, makes a model right in half precision: `--keep-fp32 auto`."""

import dataclasses
import itertools
import shlex
from collections.abc import Callable, Collection, Sequence

from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.explain import half_precision
from conformance.explain.halving import culprits
from conformance.program import keeping, listing
from conformance.program.flow import Flow
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun

_MOST_TRIALS = 64


def search(run: CaseRun, store: PaddleStore, say: Callable[[str], None]) -> tuple[list[str], str]:
    """Return the names to keep, which may be none, and a sentence for the user."""
    subject, name = run.saved, run.precision.name
    flow = Flow(subject.program)
    every = listing.computing_ops(flow)

    def results(kept: Collection[int]) -> list[Result]:
        """Check the model against its first reference, which is the costly part."""
        program = keeping.marked(subject.program, keeping.flag_names(flow, kept))
        reference = dataclasses.replace(run.reference, program=program)
        trial = run.trial(dataclasses.replace(subject, program=program), reference, keeps_limit=True)
        checked = [perform(trial, check) for check in ("convert", "accuracy")]
        return [result for result in checked if result.outcome != "not-run"]

    plain = results(())
    is_right = all(result.outcome == "passed" for result in plain)
    if is_right and not any(half_precision.has_large_error(result, run.precision) for result in plain):
        return [], f"passes in {name} with nothing kept in fp32"
    diagnosis = half_precision.diagnose(run, store)
    if is_right and not diagnosis.kinds:
        return [], f"passes in {name} with nothing kept in fp32"

    def is_enough(kept: Collection[int]) -> bool:
        say(f"trying {len(kept)} of {len(every)} ops in fp32")
        for result in results(kept):
            is_inexact = "lost digits" in diagnosis.kinds and half_precision.has_large_error(result, run.precision)
            # The first reference's budget is wide where digits are lost, so it may be `inconclusive`.
            if result.outcome not in ("passed", "inconclusive") or is_inexact:
                return False
        return True

    if not diagnosis.kinds and all(result.outcome in ("passed", "inconclusive") for result in plain):
        return [], f"is not harmed by {name}, so keeping ops in fp32 would not help"
    start = next((kept for kept in (sorted(diagnosis.region), every) if kept and is_enough(kept)), None)
    if start is None:
        return (
            [],
            f"is wrong in {name} even with every op in fp32, so no set helps; its inputs and outputs stay in {name}",
        )
    kept = _fewest(start, is_enough)
    names = keeping.flag_names(flow, kept)
    flags = shlex.join(word for each in names for word in ("--keep-fp32", each))
    cause = "".join(f"{line}; " for line in diagnosis.lines)
    return names, f"needs {len(kept)} of its {len(every)} ops in fp32: {cause}use {flags}"


def _fewest(kept: list[int], is_enough: Callable[[list[int]], bool]) -> list[int]:
    """Drop each stretch of ops that the rest can do without."""
    trials = itertools.count(1)

    def is_needed(stretch: Sequence[int]) -> bool:
        nonlocal kept
        rest = [at for at in kept if at not in stretch]
        if next(trials) > _MOST_TRIALS or not (rest and is_enough(rest)):
            return True
        kept = rest
        return False

    list(culprits(kept, is_needed, evenly=True))
    return kept
