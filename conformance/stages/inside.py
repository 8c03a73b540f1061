"""Looks inside a case's engine: which ops each fused layer holds, and how far its results are from the graph's own.

TensorRT hands over the tensors between its layers as debug tensors, which leaves the fusions as they are. They are
compared with the converted graph, run on a CPU with no rounding to half precision. So this needs no Paddle.
"""

import dataclasses
import itertools
import math
import operator
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from conformance.errors import NoLoweredForm
from conformance.oracle.sketch import UNRELATED, Sketch, Sketches
from conformance.precision import Shape
from conformance.runtime.inspector import FusedLayer
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.targets import onnx_steps
from conformance.targets.base import Feeds, Kernels, Target
from conformance.targets.onnx_file import INNER
from conformance.targets.onnx_steps import Step

_LEAST_NOISE = 1e-5
"""The error that a long sum in fp32 may have. In half precision, a layer adds about two roundings."""
_PARTIAL = 0.05
"""In a layer that leaves a node unfinished, a result that is further off than this may be a part of that node."""
_JUMP = 8
"""A layer is at fault if it multiplies the error by this much. Rounding alone seldom doubles it."""


class Seen(NamedTuple):
    layer: FusedLayer
    steps: Sequence[Step]
    """Its nodes that work on data, in the graph's order."""
    error: float | None
    """The largest relative L2 error of its results, or None if the graph has no such tensor. A NaN counts as 1."""
    before: float
    """That of its inputs."""
    unseen: Sequence[Step]
    """The nodes of the layers just before it whose results are not seen. Their errors count as its own."""


def ops_of(steps: Sequence[Step]) -> list[str]:
    """Return the Paddle ops that the nodes come from, or else the nodes' own names."""
    return list(dict.fromkeys(name for step in steps for name in step.ops or [step.name]))


def plan(run: CaseRun) -> bytes:
    """Return the plan of an engine that describes its layers, and hands over their results."""

    def build() -> bytes:
        run.need_gpu()
        source = dataclasses.replace(run.source, inspect=True, debug_tensors=True)
        with run.building():
            return run.builder.call(run.target.build, run.converted, source).saved

    return run.once("inside", build)


def watch(run: CaseRun, runs: Sequence[Feeds]) -> list[list[FusedLayer]]:
    """Return the engine's layers in each run, with a sketch of their results."""
    saved, kernels = plan(run), run.ran.kernels
    with run.workers.gpu():
        return run.builder.call(_watch, run.target, saved, kernels, runs)


def compared(run: CaseRun, layers: Sequence[FusedLayer], feeds: Feeds) -> list[Seen]:
    steps, exact = _on_cpu(run, feeds, rounds=False)
    positions = {name: at for at, step in enumerate(steps) for name in (step.name, *step.results)}
    nodes = ([name for node in layer.nodes for name in (node, node.removeprefix(INNER))] for layer in layers)
    held = [[steps[at] for at in sorted({positions[name] for name in names if name in positions})] for names in nodes]
    seen: list[Seen] = []
    writers: dict[str, Seen] = {}
    for layer, own_steps, (ends, is_whole) in zip(layers, held, _ends(held, steps), strict=True):
        own = {name: exact[name] for name in (*ends, *layer.results) if name in exact}
        nearest = (min(_errors(sketch, own), default=None) for sketch in layer.sketches)
        error = max((each for each in nearest if each is not None and (is_whole or each < _PARTIAL)), default=None)
        # A view of a tensor has another name, and mostly comes from the layer before.
        sources = [writers.get(name, seen[-1]) for name in layer.reads if seen and name not in feeds]
        before = max((each.before if each.error is None else each.error for each in sources), default=0.0)
        unseen = {step.name: step for each in sources if each.error is None for step in (*each.unseen, *each.steps)}
        seen.append(Seen(layer, own_steps, error, before, list(unseen.values())))
        writers.update(dict.fromkeys(layer.results, seen[-1]))
    return seen


def at_fault(run: CaseRun) -> Seen | None:
    """Return the layer in which the error jumps most, in the first run that has a jump."""

    def find() -> Seen | None:
        for feeds, layers in zip(run.feeds, watch(run, run.feeds), strict=True):
            jumps = _jumps(run, compared(run, layers, feeds), feeds)
            size, worst = max(jumps, key=operator.itemgetter(0), default=(0, None))
            if size >= _JUMP:
                return worst
        return None

    return run.once("layer at fault", find)


def _jumps(run: CaseRun, layers: Sequence[Seen], feeds: Feeds) -> Iterator[tuple[float, Seen]]:
    """Yield each layer's error as a multiple of what it inherits, and of what rounding does there on a CPU.

    So a top-k that half precision tips, in any engine, is not taken for a fault of TensorRT.
    """
    on_cpu: dict[Any, float] = {}
    if run.precision.storage != "float32":
        exact, rounded = (_on_cpu(run, feeds, rounds)[1] for rounds in (False, True))
        on_cpu = {
            name: Sketches({0: exact[name]}).distances(rounded[name]).get(0, 1) for name in exact.keys() & rounded
        }
    for seen in layers:
        usual = max((on_cpu.get(name, 0) for step in seen.steps for name in step.results), default=0)
        yield (seen.error or 0) / (max(seen.before, usual) + max(2 * run.precision.unit, _LEAST_NOISE)), seen


def _on_cpu(run: CaseRun, feeds: Feeds, rounds: bool) -> tuple[list[Step], dict[Any, Sketch]]:
    """Return the graph's nodes and their results. A compiled plugin's are those of the ops that it replaces."""
    try:
        return run.builder.call(onnx_steps.sketched, run.converted, feeds, rounds)
    except NoLoweredForm:
        lowered = CaseRun(run.workers, run.target, dataclasses.replace(run.case, route=None), run.reference)
        twins, sketches = run.builder.call(onnx_steps.sketched, lowered.converted, feeds, rounds)
    steps = run.builder.call(onnx_steps.steps_of, run.converted)
    exact: dict[Any, Sketch] = {}
    of_op = _by_last_op(twins)
    for op, own in _by_last_op(steps).items():
        theirs = of_op.get(op, [])
        if theirs and [step.kind for step in own] != [step.kind for step in theirs]:
            plugin = max((at for at, step in enumerate(own) if step.kind not in ("Reshape", "Cast")), default=0)
            own, theirs = own[plugin:], theirs[-1:] * len(own)
        pairs = ((step.results[0], twin.results[0]) for step, twin in zip(own, theirs, strict=False))
        exact |= {name: sketches[twin] for name, twin in pairs if twin in sketches}
    return steps, exact


def _by_last_op(steps: Sequence[Step]) -> dict[str, list[Step]]:
    groups: dict[str, list[Step]] = {}
    for step in filter(lambda step: step.ops, steps):
        groups.setdefault(step.ops[-1], []).append(step)
    return groups


def _watch(target: Target, saved: bytes, kernels: Kernels, runs: Sequence[Feeds]) -> list[list[FusedLayer]]:
    loaded: Any = in_worker.load(target, saved, kernels)
    return [loaded.watched(feeds)[0] for feeds in runs]


def _ends(held: Sequence[Sequence[Step]], steps: Sequence[Step]) -> Iterator[tuple[list[Hashable], bool]]:
    """Yield the tensors that may leave each layer, and whether it finishes all of its nodes.

    A result that equals a tensor further in has lost the ops after that. TensorRT may spread a node over several
    layers, as it does the sum and the division of a softmax.
    """
    reads = Counter(name for step in steps for name in step.reads)
    homes = {step.name: number for number, own in enumerate(held) for step in own}
    counts = Counter(step.name for own in held for step in own)
    for number, own in enumerate(held):
        inner = Counter(name for step in own if counts[step.name] == 1 for name in step.reads)
        ends = [name for step in own for name in step.results if not inner[name] or inner[name] < reads[name]]
        yield ends, all(homes[step.name] == number for step in own)


def _errors(sketch: Sketch, candidates: Mapping[Any, Sketch]) -> Iterator[float]:
    """Yield the distance to each candidate. One that is far is left out if it may only be in another layout."""
    for name, distance in Sketches(candidates).distances(sketch).items():
        other = candidates[name]
        error = 1.0 if sketch.largest == math.inf > other.largest else min(float(distance), 1.0)
        if error < UNRELATED or (_is_reshaped(sketch.shape, other.shape) and not sketch.may_be_rearranged(other)):
            yield error


def _is_reshaped(first: Shape, second: Shape) -> bool:
    """Return whether one shape comes from the other by merging axes."""
    one, other = ({1, *itertools.accumulate(shape, operator.mul)} for shape in (first, second))
    return one <= other or other <= one
