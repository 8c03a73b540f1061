"""Finds the node at fault in a user's ONNX file, and says whether the exporter, the cast or TensorRT is to blame.

Names do not survive an export, so the file's tensors are matched to Paddle's by value. Many have no counterpart, since
ops are fused and split. So a tensor counts as right if it matches, or if all that is computed from it is right.
"""

import dataclasses
import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from conformance.cases.point import Point
from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.errors import Finding
from conformance.explain import half_precision
from conformance.oracle.budget import FP32
from conformance.oracle.compare import compare
from conformance.oracle.sketch import Sketches
from conformance.precision import Array
from conformance.program import listing
from conformance.program.flow import Flow
from conformance.reference.in_paddle import observing
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun
from conformance.targets import onnx_steps
from conformance.targets.base import Feeds
from conformance.targets.onnx_steps import Step

_INNER_ROUNDINGS = 4
"""About how far a right inner tensor is from Paddle's, in rounding errors."""
_LARGEST_FAULT = 0.05
_NEAR = 0.5
"""A wrong tensor that is nearer than this to one of Paddle's is meant to be that one."""
_MOST_NAMED = 8


class Fault(NamedTuple):
    lines: list[str]
    is_the_cast: bool = False
    overflowing: Sequence[str] = ()
    """The nodes that give or read a value outside the dtype's range."""


def find(run: CaseRun, failure: Result, store: PaddleStore) -> Fault:
    """Explain wrong values from a file."""
    if failure.check != "convert" and perform(run, "convert").outcome == "passed":
        return Fault(["TensorRT is to blame: ONNX Runtime gives Paddle's answer for the same file"])
    is_half = run.precision.storage != "float32"
    arithmetic = dataclasses.replace(run.arithmetic, accumulator=FP32, max_error=math.inf)

    def wrong_point(rounds: bool) -> tuple[Point, float] | None:
        """Return the first point at which the file is wrong, and its relative error there."""
        points = run.reference.points
        runs = run.builder.call(_outputs, run.converted, [point.feeds for point in points], rounds)
        for point, outputs in zip(points, runs, strict=True):
            try:
                if (comparison := compare([outputs], [point], arithmetic)).finding:
                    return point, comparison.error_l2 or _LARGEST_FAULT
            except Finding:
                return point, _LARGEST_FAULT
        return None

    if wrong := wrong_point(rounds=False):
        lines = _first_wrong(run, store, *wrong, rounds=False)
        return Fault(
            [*lines, "the export is to blame: the file is wrong in ONNX Runtime too" + ", even in fp32" * is_half]
        )
    if not is_half:
        return Fault([])
    point, error = wrong_point(rounds=True) or (run.reference.points[0], failure.error_l2 or _LARGEST_FAULT)
    steps, sketches = run.builder.call(onnx_steps.sketched, run.converted, point.feeds, True)
    _, unrounded = run.builder.call(onnx_steps.sketched, run.converted, point.feeds, False)
    past = {name for name, sketch in unrounded.items() if run.precision.largest < sketch.largest < math.inf}
    harmed = [step for step in steps if past.intersection((*step.reads, *step.results)) and step.kind != "Cast"]
    name, lines = run.precision.name, half_precision.diagnose(run, store).lines
    first = next((step for step in harmed if any(sketches[each].largest == math.inf for each in step.results)), None)
    start = [f"the node {first.name} ({first.kind}) overflows {name}"] if first else []
    start = start or _first_wrong(run, store, point, error, rounds=True)
    blame = f"the cast to {name} is to blame: the file is right when it is computed in fp32"
    return Fault([*start, *(f"in the model, {line}" for line in lines), blame], True, [step.name for step in harmed])


def node_names(run: CaseRun) -> list[str]:
    return [step.name for step in run.builder.call(onnx_steps.steps_of, run.converted) if step.kind != "Cast"]


def _first_wrong(run: CaseRun, store: PaddleStore, point: Point, error: float, rounds: bool) -> list[str]:
    flow, at_point = Flow(run.saved.program), dataclasses.replace(run.saved, points=[point])
    nodes, in_file = run.builder.call(onnx_steps.sketched, run.converted, point.feeds, rounds)
    in_paddle = store.call(observing.sketches, *at_point.for_paddle())
    ops = onnx_steps.ops_of(flow)
    # Halfway, on a scale of logarithms, between a right tensor's error and the fault's.
    limit = math.sqrt(_INNER_ROUNDINGS * run.precision.unit * min(error, _LARGEST_FAULT))
    index = Sketches(in_paddle)
    distances = {name: index.distances(sketch) for name, sketch in in_file.items()}
    same: dict[Any, set[int]] = {
        name: {key for key, far in each.items() if far <= limit} for name, each in distances.items()
    }
    wrong_nodes = _wrong(nodes, {name for name, numbers in same.items() if numbers})
    wrong_ops = _wrong(ops, set().union(*same.values()))
    starts = [(node, op) for node in sorted(_first(wrong_nodes), key=_only_moves) for op in _first(wrong_ops)]
    sharing = [(node, op) for node, op in starts if any(same.get(name, set()) & {*op.reads} for name in node.reads)]
    if not (sharing or starts):
        return ["no node was blamed: each inner tensor is near one of Paddle's"]
    node, op = (sharing or starts)[0]
    group, far = _until_result(node, wrong_nodes, distances, _fused(op, wrong_ops))
    others = f", or one of those after it: {', '.join(step.name for step in group[1:])}" if group[1:] else ""
    size = f". Its result is off by {100 * far:.2g}%" if far < 0.995 else ""
    origin = listing.name_of(flow, int(op.name))
    return [f"the first node at fault is {node.name} ({node.kind}), which comes from {origin}{others}{size}"]


def _wrong(steps: Sequence[Step], matched: Collection[Hashable]) -> list[Step]:
    """Return the steps that have a result which neither matches, nor leads only to right ones."""
    read = {name for step in steps for name in step.reads}
    is_last = [read.isdisjoint(step.results) for step in steps]
    wanted: set[Hashable] = set()
    wrong = []
    for step, last in zip(steps[::-1], is_last[::-1], strict=True):
        if any(name not in matched and (last or name in wanted) for name in step.results):
            wanted.update(step.reads)
            wrong.append(step)
    return wrong[::-1]


def _first(wrong: Sequence[Step]) -> list[Step]:
    results = {name for step in wrong for name in step.results}
    return [step for step in wrong if results.isdisjoint(step.reads)]


def _only_moves(node: Step) -> bool:
    """Such a node often has no counterpart and is right all the same, as the Transpose before a MatMul is."""
    return node.kind in ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def _fused(op: Step, wrong: Sequence[Step]) -> list[Hashable]:
    """Return the op's results, and those of the next two ops, with which an exporter may have fused it."""
    results = list(op.results)
    for _ in range(2):
        results += [name for step in wrong if {*step.reads} & {*results} for name in step.results]
    return results


def _until_result(
    first: Step, wrong: Sequence[Step], distances: Mapping[Any, Mapping[Any, float]], results: Sequence[Hashable]
) -> tuple[list[Step], float]:
    """Return the nodes from `first` to the earliest that gives about one of `results`, and its distance from that."""
    group, reached = [], {*first.results}
    for step in wrong:
        if step is first or reached.intersection(step.reads):
            group.append(step)
            reached.update(step.results)
            far = min(distances.get(name, {}).get(result, math.inf) for name in step.results for result in results)
            if far < _NEAR:
                return group, far
            if len(group) == _MOST_NAMED:
                break
    return [first], math.inf


# In a worker.


def _outputs(converted: bytes, runs: Sequence[Feeds], rounds: bool) -> list[list[Array]]:
    from conformance.targets import onnx_cpu

    return list(map(onnx_cpu.opened(converted, rounds)[0], runs))
