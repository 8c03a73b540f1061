"""Finds a small set of ops that, kept in fp32, makes a model right in half precision: `--keep-fp32 auto`."""

import dataclasses
import heapq
import shlex
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence

from conformance.cases.models import Model
from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.explain import file_blame, half_precision
from conformance.explain.halving import fewest
from conformance.program import keeping, listing
from conformance.program.flow import Flow
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun
from conformance.targets.onnx_file import OnnxFile

_MOST_SEARCHES = 3
_MOST_SLOW_OPS = 6


def search(run: CaseRun, say: Callable[[str], None], store: PaddleStore) -> tuple[list[str], str]:
    """Return the names to keep, which may be none, and a sentence for the user.

    The search uses few of a user's input files. Its set is then tried on all, and those that fail join the next search.
    """
    has_files = isinstance(model := run.case.subject, Model) and model.data
    for _ in range(_MOST_SEARCHES):
        names, outcome = _search_once(run, say, store)
        if names is None or not has_files:
            break
        say("trying that on all the inputs")
        marked = dataclasses.replace(run.reference, program=keeping.marked(run.saved.program, names))
        on_all = CaseRun(run.workers, run.target, run.case, marked)
        if perform(on_all, "convert").outcome != "failed" or not on_all.reference.points[len(marked.points) :]:
            break
        run.add_points(on_all.reference.points[len(marked.points) :])
    return names or [], outcome


def _search_once(run: CaseRun, say: Callable[[str], None], store: PaddleStore) -> tuple[list[str] | None, str]:
    """The names are None if no set helps."""
    subject, name = run.saved, run.precision.name
    flow = Flow(subject.program)
    every = listing.computing_ops(flow)

    def keeping_ops(kept: Collection[int]) -> CaseRun:
        """Return a run of the model against its first reference, which is the costly part."""
        program = keeping.marked(subject.program, keeping.flag_names(flow, kept))
        reference = dataclasses.replace(run.reference, program=program)
        return run.trial(dataclasses.replace(subject, program=program), reference, keeps_limit=True)

    def results(kept: Collection[int]) -> list[Result]:
        trial = keeping_ops(kept)
        checked = [perform(trial, check) for check in ("convert", "accuracy")]
        return [result for result in checked if result.outcome != "not-run"]

    needs_nothing = f"passes in {name} with nothing{' more' * bool(keeping.kept_names(subject.program))} kept in fp32"
    plain = results(())
    is_right = all(result.outcome == "passed" for result in plain)
    if is_right and not any(half_precision.has_large_error(result, run.precision) for result in plain):
        return [], needs_nothing
    if not is_right and (unfit := half_precision.unfit_output(run)):
        return None, f"gains nothing from ops in fp32: {unfit}"
    diagnosis = half_precision.diagnose(run, store)
    if is_right and not diagnosis.kinds:
        return [], needs_nothing

    # A set that is only just within the limit may be past it under its own reference, or on another GPU.
    needs_digits = "lost digits" in diagnosis.kinds or any(result.symptom == "inaccurate" for result in plain)

    def is_enough(kept: Collection[int]) -> bool:
        say(f"trying it with {len(kept)} of its ops in fp32")
        for result in results(kept):
            is_inexact = needs_digits and half_precision.has_large_error(result, run.precision)
            # The first reference's budget is wide where digits are lost, so it may be `inconclusive`.
            if result.outcome not in ("passed", "inconclusive") or is_inexact:
                return False
        return True

    if not diagnosis.kinds and all(result.outcome in ("passed", "inconclusive") for result in plain):
        return [], f"is not harmed by {name}, so keeping ops in fp32 would not help"
    start = next((kept for kept in (sorted(diagnosis.region), every) if kept and is_enough(kept)), None)
    if start is None:
        return None, f"is wrong in {name} even with every op in fp32, so no set helps: its ends are rounded to {name}"
    own_names, has_gpu = keeping.own_names(flow), any(result.check == "accuracy" for result in plain)
    slow = _slowest(keeping_ops(start), {own_names[flow.nodes[at]]: at for at in start}) if has_gpu else {}
    if slow:
        say(f"first trying to do without the slowest: {', '.join(slow)}")
    kept = fewest(start, is_enough, list(slow.values()))
    names = keeping.flag_names(flow, kept)
    flags = shlex.join(word for each in names for word in ("--keep-fp32", each))
    cause = "".join(f"{line}; " for line in diagnosis.lines)
    return names, f"needs {len(kept)} of its {len(every)} ops in fp32: {cause}use {flags}"


def _slowest(run: CaseRun, ops: Mapping[str, int]) -> dict[str, int]:
    """Return those of the ops that take most of the engine's time. A layer's time is shared among its ops."""
    times: dict[str, float] = defaultdict(float)
    for layer in perform(run, "layers").engine_layers or ():
        for name in (name for name in layer.ops if name in ops):
            times[name] += layer.microseconds / len(layer.ops)
    return {name: ops[name] for name in heapq.nlargest(_MOST_SLOW_OPS, times, times.__getitem__)}


def search_file(run: CaseRun, say: Callable[[str], None], store: PaddleStore) -> tuple[list[str], str]:
    """Return the same for a user's ONNX file, with the names of its nodes."""
    file, name = run.target, run.precision.name
    assert isinstance(file, OnnxFile)
    given = [each for each in file.keep_fp32 if each != "auto"]

    def attempt(kept: Sequence[str]) -> tuple[CaseRun, Result | None]:
        trial = CaseRun(run.workers, dataclasses.replace(file, keep_fp32=(*given, *kept)), run.case, run.reference)
        results = (perform(trial, check) for check in ("convert", "accuracy"))
        return trial, next((result for result in results if result.outcome == "failed"), None)

    def is_enough(kept: Sequence[str]) -> bool:
        say(f"trying {len(kept)} nodes in fp32")
        return not attempt(kept)[1]

    plain, failure = attempt(())
    if not failure:
        return given, f"passes in {name} with nothing{' more' * bool(given)} kept in fp32"
    if plain.failed_stage or not (fault := file_blame.find(plain, failure, store)).is_the_cast:
        return given, f"is not harmed by {name} alone, so keeping nodes in fp32 would not help"
    every = file_blame.node_names(plain)
    if not (start := next((kept for kept in (fault.overflowing, every) if kept and is_enough(kept)), None)):
        return given, f"is wrong in {name} even with every node in fp32, so no set helps"
    kept = fewest(list(start), is_enough)
    flags = shlex.join(word for each in kept for word in ("--keep-fp32", each))
    return [*given, *kept], f"needs {len(kept)} of its {len(every)} nodes in fp32: use {flags}"
