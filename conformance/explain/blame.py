"""Finds the op at which a model's failure begins.

The stretch of the program that fails is halved again and again. Each half runs on Paddle's own values for its inputs,
so the whole search costs about as much as two checks of the model.
"""

import bisect
import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from conformance.cases.point import FedProgram
from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.convert import fusing
from conformance.errors import Finding
from conformance.explain.halving import culprits
from conformance.explain.inner_values import at_values
from conformance.program import model, pir
from conformance.program.flow import Flow, named
from conformance.program.listing import name_of
from conformance.program.model import BOOKKEEPING, Node, Value
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun

_WRONG_ANSWERS = {"mismatch", "bias", "noise", "shape", "unwritten"}
"""A wrong value may show as any of these, depending on the ops that follow it."""
_LITERALS = ("p", "full", "full_int_array", "assign_value")


@dataclass(frozen=True)
class Blame:
    text: str
    run: CaseRun
    """The smallest part of the model that fails."""
    result: Result


def blame(whole: CaseRun, check: str, store: PaddleStore, say: Callable[[str], None]) -> Blame | None:
    """Return the op at fault, or None if no part of the model fails by itself. `say` is given progress messages."""
    failure = perform(whole, check)
    subject = whole.saved
    search = _Search(whole, check, failure, store, say)
    for point in subject.points if len(subject.points) > 1 else ():  # one shape is quicker to search than three
        static = dataclasses.replace(subject, points=[dataclasses.replace(point, name="opt")])
        if search.attempt(static):
            return search.within(static)
    return search.within(subject)


class _Search:
    def __init__(
        self, whole: CaseRun, check: str, failure: Result, store: PaddleStore, say: Callable[[str], None]
    ) -> None:
        self._whole, self._check, self._failure, self._store, self._say = whole, check, failure, store, say

    def attempt(self, subject: FedProgram) -> Blame | None:
        """Check a program. Return its failure, with no text yet, if that is of the same kind as the model's."""
        whole = self._whole
        run = whole.trial(subject)
        if whole.failed_stage and not run.fails_in(whole.failed_stage):  # so no reference is computed
            return None
        result = perform(run, self._check)
        return Blame("", run, result) if result.outcome == "failed" and _kind(result) == _kind(self._failure) else None

    def within(self, subject: FedProgram, first: int = 0) -> Blame | None:
        """Search the program's ops from position `first` on."""
        flow = Flow(subject.program)
        cuts = [first - 1, *(at for at in flow.cuts() if at >= first)]

        def stretch(start: int, end: int) -> Blame | None:
            """Check the ops between two cuts."""
            outputs = [x for x in flow.live_after(cuts[end]) if x in flow.data and flow.defined_at(x) > cuts[start]]
            outputs = [value for value in outputs if value not in flow.feeds.values()]
            return self._part(subject, flow, outputs, cuts[start]) if outputs else None

        failing: dict[range, Blame | None] = {}
        smallest = range(len(cuts) - 1)

        def fails(steps: Sequence[int]) -> bool:
            """Step `n` is the ops between the cuts `n` and `n + 1`. Only the first stretch that fails is followed."""
            nonlocal smallest
            if steps[0] not in smallest:
                return False
            self._say(f"searching {len(smallest)} ops for the one at fault")
            tried = range(steps[0], steps[-1] + 1)
            if found := failing.setdefault(tried, stretch(tried.start, tried.stop)):
                smallest = tried
            return bool(found)

        if not smallest:
            return None
        next(culprits(smallest, fails))
        low, high = smallest.start, smallest.stop
        if not (found := failing.get(smallest) or stretch(low, high)):
            return None
        if len(smallest) == 1:
            return self._one_op(subject, flow, cuts[high], found)
        # Neither half fails alone, so the fault needs ops from both. Find the first cut at which it shows.
        ends = range(low + len(smallest) // 2 + 1, high)
        high = ends.start + bisect.bisect(ends, False, key=lambda end: fails(range(low, end)))
        text = f"{_describe(flow, _maker(flow, cuts[high]))}, though only together with the ops before it"
        found = failing.get(smallest) or found
        if pattern := _pattern_ending_at(flow.nodes[_maker(flow, cuts[high])], found.run):
            text = f"the plugin for the pattern {pattern}, which ends at {name_of(flow, _maker(flow, cuts[high]))}"
        return dataclasses.replace(found, text=text)

    def _part(self, subject: FedProgram, flow: Flow, outputs: Sequence[Value], after: int) -> Blame | None:
        """Check the ops after position `after` that compute `outputs`."""
        inputs = named(flow.data_inputs(outputs, until=after))
        if not all(value.dtype or value.is_list for value in (*inputs.values(), *outputs)):
            return None  # an engine can neither take nor give a growing list, or complex numbers
        numbers = {name: value.number for name, value in inputs.items()}
        program = flow.part(outputs, inputs)
        without_data = self._whole.failed_stage == "convert" and not self._whole.target.wants_samples
        storage = self._whole.precision.storage
        return self.attempt(at_values(self._store, subject, program, numbers, storage, only_shapes=without_data))

    def _one_op(self, subject: FedProgram, flow: Flow, cut: int, failed: Blame) -> Blame:
        """Name the op before `cut`, unless the fault is in a constant that it reads, or in one of its blocks."""
        at = _maker(flow, cut)
        node = flow.nodes[at]
        data = flow.data_inputs(node.operands)
        for helper in flow.needed(node.operands, data):
            results = [value for value in helper.outputs if value.dtype]
            if (
                helper.kind not in _LITERALS
                and results
                and (found := self._part(subject, flow, [*results, *data[:1]], at - 1))
            ):
                return dataclasses.replace(found, text=_describe(flow, flow.nodes.index(helper)))
        for block in range(len(node.blocks)):
            inlined = dataclasses.replace(subject, program=flow.inlined(at, block))
            used = pir.parameters(inlined.program)
            inlined = dataclasses.replace(inlined, weights=[each for each in subject.weights if each.name in used])
            try:
                found = self.within(inlined, at)
            except Finding:  # Paddle may not be able to run the branch that these inputs do not take
                continue
            if found:
                where = f"in the {'body' if node.kind == 'while' else 'branch'} of {name_of(flow, at)}"
                return dataclasses.replace(found, text=f"{found.text}, {where}")
        return dataclasses.replace(
            self._part(subject, flow, flow.tensors_from(at), at - 1) or failed, text=_describe(flow, at)
        )


def _pattern_ending_at(last: Node, run: CaseRun) -> str | None:
    source = run.source
    program = model.read(source.program, source.weights)
    fusing.fuse(program, source.patterns)
    fused = [node for node in program.nodes if isinstance(node, fusing.Fused)]
    return next((node.kind for node in fused if any(each.saved == last.saved for each in node.body.nodes)), None)


def _kind(failure: Result) -> tuple[str | None, str]:
    """Return what two failures share if they are the same one: the symptom, and how the message starts."""
    if failure.symptom in _WRONG_ANSWERS:
        return None, ""
    return failure.symptom, (failure.signature or "")[:24]


def _maker(flow: Flow, at: int) -> int:
    """Return `at`, or if that op only unpacks a list, the position of the op that made the list."""
    return flow.defined_at(flow.nodes[at].inputs[0]) if flow.nodes[at].handles_lists else at


def _describe(flow: Flow, at: int) -> str:
    attributes = flow.nodes[at].attributes.items()
    listed = ", ".join(f"{attribute}={value}" for attribute, value in attributes if attribute not in BOOKKEEPING)
    return f"{name_of(flow, at)} ({listed[:300]})" if listed else name_of(flow, at)
