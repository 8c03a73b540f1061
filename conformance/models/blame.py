"""Finds the op that a model's failure begins with.

The program is cut off after some op, and all that later ops would read is checked. Halving finds the first cut that
fails. That op is then tried alone, on Paddle's own values for its inputs.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from conformance.checks.steps import perform
from conformance.checks.trial import Trial
from conformance.matrix.case import Case
from conformance.models import cases
from conformance.precision import is_float
from conformance.reference import pir
from conformance.reference.data import Point, Reference, Tensor
from conformance.reference.flow import Flow, named
from conformance.reference.store import PaddleStore
from conformance.results.files import Result


@dataclass(frozen=True)
class Blame:
    text: str
    trial: Trial
    """The smallest part of the model that fails."""
    result: Result


def blame(whole: Trial, check: str, store: PaddleStore, seed: int, say: Callable[[str], None]) -> Blame | None:
    reference, flow, precision = whole.reference, Flow(whole.reference.program), whole.precision

    def attempt(text: bytes, points: list[Point]) -> tuple[Trial, Result]:
        used = pir.parameters(text)
        asked = Reference(text, [tensor for tensor in reference.weights if tensor.name in used], points, 0)
        config = cases.config_of(whole.case.config.id, asked)
        case = Case(config, whole.case.route)
        trial = Trial(whole.lab, whole.target, case, cases.answered(store, asked, precision, seed))
        return trial, perform(trial, check)

    # One shape that fails as a static one is quicker to follow than all.
    for point in reference.points if len(reference.points) > 1 else ():
        single = dataclasses.replace(reference, points=[dataclasses.replace(point, name="opt")])
        if perform(Trial(whole.lab, whole.target, whole.case, single), check).outcome == "failed":
            reference = single
            break

    cuts, first = list(flow.cuts()), None
    low, high = 0, len(cuts)
    while low < high:
        middle = (low + high) // 2
        say(f"seeking the op at fault among {high - low}")
        pending = flow.data.intersection(flow.pending(cuts[middle])) - set(flow.feeds.values())
        tried = attempt(flow.part(sorted(pending), flow.feeds), reference.points)
        if tried[1].outcome == "failed":
            high, first = middle, tried
        else:
            low = middle + 1
    if first is None:
        return None

    at = cuts[low]
    if flow.ops[at]["#"] in ("0.split", "0.slice"):  # it only unpacks the list that the op before has made
        at = flow.maker(pir.operands_of(flow.ops[at])[0])
    sources, points = named(_sources(flow, at)), []
    before = Reference(flow.part(list(sources.values()), flow.feeds), reference.weights, reference.points, 0)
    for point in cases.answered(store, before, precision, seed).points:
        dtypes = [precision.storage if is_float(each.dtype) else each.dtype for each in point.outputs]
        arrays = [
            each.values.reshape(each.shape).astype(dtype) for each, dtype in zip(point.outputs, dtypes, strict=True)
        ]
        tensors = [Tensor.holding(name, array) for name, array in zip(sources, arrays, strict=True)]
        points.append(dataclasses.replace(point, inputs=tensors))
    alone = attempt(flow.part(flow.used_results(cuts[low]), sources), points)
    if alone[1].outcome == "failed":
        return Blame(_describe(flow, at), *alone)
    return Blame(f"{_describe(flow, at)}, though only together with the ops before it", *first)


def _sources(flow: Flow, at: int) -> list[int]:
    """The tensors that the op reads, through lists, constants and arithmetic on shapes."""
    found, waiting = set(), set(pir.operands_of(flow.ops[at])) - {0}
    while waiting:
        if (number := waiting.pop()) in flow.data and flow.type_of(number):
            found.add(number)
        else:
            waiting.update(set(pir.operands_of(flow.ops[flow.maker(number)])) - {0})
    return sorted(found)


def _describe(flow: Flow, at: int) -> str:
    op, attributes = flow.ops[at], pir.attributes_of(flow.ops[at])
    place = attributes.pop("struct_name", "").strip("/")
    nth = sum(each["#"] == op["#"] for each in flow.ops[: at + 1])
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    return f"{pir.kind_of(op)} number {nth}{f' in {place}' * bool(place)} (op {at} of the program; {listed[:300]})"
