"""Finds a few barriers to fusion with which TensorRT gets a model right: `--work-around`."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.errors import WRONG_ANSWERS, CheckError
from conformance.explain.halving import fewest
from conformance.stages import inside
from conformance.stages.case_run import CaseRun
from conformance.targets import onnx_steps
from conformance.targets.via_onnx import OnnxTarget

_CHECKS = ("build", "accuracy")
"""Those that TensorRT can fail though the graph is right."""
_NOT_TENSORRTS = ("unexpected-pass", "out-of-memory", "dtype", "inaccurate")
_MOST_TRIED_ALONE = 32


def may_help(run: CaseRun, failure: Result) -> bool:
    """Return whether TensorRT fails on a graph that is right on a CPU."""
    is_tensorrts = failure.check in _CHECKS and failure.symptom not in _NOT_TENSORRTS
    return is_tensorrts and isinstance(run.target, OnnxTarget) and perform(run, "convert").outcome == "passed"


def layer_at_fault(run: CaseRun, failure: Result) -> inside.Seen | None:
    """Return the engine's layer in which a wrong answer begins, if TensorRT shows that."""
    if failure.check == "accuracy" and failure.symptom in WRONG_ANSWERS and failure.symptom not in _NOT_TENSORRTS:
        with contextlib.suppress(CheckError):
            return inside.at_fault(run)
    return None


def search(run: CaseRun, say: Callable[[str], None]) -> tuple[list[str], str]:
    """Return the tensors to make barriers of, which may be none, and a sentence for the user."""
    case = run.trial(run.saved, keeps_limit=True).case  # of a user's input files, this has only the extreme ones

    def failure(barriers: Sequence[str], checks: Sequence[str] = _CHECKS) -> Result | None:
        trial = CaseRun(run.workers, dataclasses.replace(run.target, barriers=tuple(barriers)), case, run.reference)
        results = (perform(trial, check) for check in checks)
        return next((result for result in results if result.outcome in ("failed", "unsupported")), None)

    def is_enough(barriers: Sequence[str]) -> bool:
        say(f"trying {len(barriers)} barriers to fusion")
        return not failure(barriers)

    if not (plain := failure(())):
        without_gpu = ", as far as a machine with no GPU can tell" if run.workers.machine.no_gpu else ""
        return [], f"needs no work-around{without_gpu}"
    if plain.symptom == "inaccurate":
        return [], "is within what rounding explains, so TensorRT is not at fault and there is nothing to work around"
    if failure((), ["convert"]):
        return [], "fails on a CPU too, so TensorRT is not at fault and there is nothing to work around"
    places = run.builder.call(_places, run.converted)
    layer = layer_at_fault(CaseRun(run.workers, run.target, case, run.reference), plain)
    near = {name for step in (*layer.unseen, *layer.steps) for name in (*step.reads, *step.results)} if layer else set()
    # A barrier can bring on a fault of its own, so a part of them may pass where all do not.
    starts = [[each for each in places if each in near], places, places[::2], places[1::2]]
    starts += [[each] for each in places if len(places) <= _MOST_TRIED_ALONE]
    distinct = (list(each) for each in dict.fromkeys(map(tuple, starts)) if each)
    if not (start := next(filter(is_enough, distinct), None)):
        return [], f"fails {plain.check} with each set of barriers to fusion that was tried, so it has no work-around"
    kept = fewest(start, is_enough)
    return kept, (
        f"fails {plain.check} as it is, through a fault of TensorRT. It is checked with a barrier to fusion "
        f"after each of these tensors: {', '.join(kept)}"
    )


def _places(converted: bytes) -> list[str]:
    """In a worker, return the tensors that depend on the data and can be barriers, in the graph's order."""
    import onnx

    from conformance.onnx_tools import barriers

    possible = barriers.possible(onnx.load_from_string(converted))
    return [str(name) for step in onnx_steps.steps_of(converted) for name in step.results if name in possible]
