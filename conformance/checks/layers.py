"""The `layers` check: how far each op's result is from Paddle's on a CPU, and the time of each layer of the engine."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

from conformance.cases.models import Model
from conformance.cases.point import Point
from conformance.checks.base import Check
from conformance.checks.result import EngineLayer, Layer, Result
from conformance.errors import NotRun
from conformance.oracle.sketch import Sketches
from conformance.program import keeping, listing
from conformance.program.flow import Flow
from conformance.reference.in_paddle import observing
from conformance.reference.store import PaddleStore
from conformance.runtime.inspector import TimedLayer
from conformance.stages.case_run import CaseRun
from conformance.targets import onnx_steps
from conformance.targets.base import Feeds, Target
from conformance.targets.engine_file import EngineFile
from conformance.targets.onnx_file import INNER
from conformance.targets.via_onnx import OnnxTarget

_SAME = 0.5
"""A tensor that is nearer than this to one of Paddle's is meant to be that one. Unrelated ones are 1 or more apart."""
_ADDS_UP = 0.15
"""The layers' times explain the engine's if their sum is within this share of it."""

OpsByNode = Mapping[Hashable, Sequence[str]]
"""For each ONNX node, by its name and by those of its results, the Paddle ops that it comes from."""


def layers(run: CaseRun, result: Result) -> None:
    point = next(point for point in run.saved.points if point.name == "opt")
    ops: OpsByNode = {}
    lacks = []
    try:
        ops = _measure_errors(run, point, result)
    except NotRun as lack:
        lacks.append(f"no error is shown, since {lack}")
    try:
        _measure_times(run, point, ops, result)
    except NotRun as lack:
        lacks.append(f"TensorRT's own layers are not shown: {lack}")
    if not (result.layers or result.engine_layers):
        raise NotRun("; ".join(lacks))
    of_errors = result.layers and "the errors are those of the converted graph on a CPU"
    result.reason = "; ".join(filter(None, [of_errors or None, result.reason, *lacks]))


def _measure_errors(run: CaseRun, point: Point, result: Result) -> OpsByNode:
    store = run.workers.store
    if not isinstance(run.target, OnnxTarget):
        raise NotRun("an engine keeps its inner tensors to itself")
    if not isinstance(store, PaddleStore):
        raise NotRun("that needs Paddle, and the model in place of a bundle")
    steps, converted = run.builder.call(onnx_steps.sketched, run.converted, point.feeds, True)
    in_paddle = store.call(observing.sketches, *dataclasses.replace(run.saved, points=[point]).for_paddle())
    flow, index = Flow(run.saved.program), Sketches(converted)
    names = keeping.own_names(flow)
    so_far: dict[Hashable, float] = {}
    unseen: dict[Hashable, list[str]] = {}
    makers = {name: step for step in steps for name in step.results}
    ops: dict[Hashable, Sequence[str]] = {}
    result.layers = []
    for op in onnx_steps.ops_of(flow):
        node = flow.nodes[int(op.name)]
        distances = [index.distances(in_paddle[number]) for number in op.results if number in in_paddle]
        nearest = [min(each.items(), key=lambda pair: (pair[1], pair[0] in ops)) for each in distances if each]
        matches = {tensor: distance for tensor, distance in nearest if distance < _SAME}
        error = max(matches.values(), default=None)
        before = max((so_far.get(number, 0.0) for number in op.reads), default=0.0)
        so_far.update(dict.fromkeys(op.results, before if error is None else error))
        figures = (None, None) if error is None else (float(f"{error:.2g}"), float(f"{max(error - before, 0):.2g}"))
        precision = "fp32" if keeping.is_kept(node) else run.precision.name
        result.layers.append(Layer(names[node], listing.layer_of(node), precision, *figures))
        # An op whose result is not seen shares its nodes with the next one that is.
        together = [*(name for number in op.reads for name in unseen.pop(number, ())), names[node]]
        unseen.update({} if matches else dict.fromkeys(op.results, together))
        waiting = list(matches)
        while waiting:
            if (tensor := waiting.pop()) in makers and tensor not in ops:
                ops.update(dict.fromkeys([makers[tensor].name, *makers[tensor].results], together))
                waiting += makers[tensor].reads
    return ops


def _measure_times(run: CaseRun, point: Point, ops: OpsByNode, result: Result) -> None:
    run.need_gpu()
    with run.building():
        built = run.builder.call(run.target.build, run.converted, dataclasses.replace(run.source, inspect=True))
    with run.workers.gpu(alone=True):
        whole, timed = run.builder.call(_profile, run.target, built.saved, point.feeds)
    if not timed:
        raise NotRun("its profiler reported none")
    result.engine_layers = []
    for layer in timed:
        nodes = [node.removeprefix(INNER) for node in layer.nodes]
        held = dict.fromkeys(op for node in nodes for op in ops.get(node, ops.get(INNER + node, ()))) if ops else nodes
        result.engine_layers.append(EngineLayer(layer.name, list(held), layer.precision, round(layer.microseconds, 2)))
    total = sum(layer.microseconds for layer in timed)
    result.reason = f"the layers take {total:,.1f} µs in all, and the engine {whole:,.1f} µs"
    if abs(total - whole) > _ADDS_UP * whole:
        result.reason += ", since a profiled layer is launched alone and not in one CUDA graph with the others"


def _profile(target: Target, saved: bytes, feeds: Feeds) -> tuple[float, list[TimedLayer]]:
    """In a worker, return the engine's own time, and then its layers'."""
    loaded: Any = target.load(saved)
    return loaded.timer(feeds)(), loaded.layers(feeds)


CHECK = Check(
    "layers",
    layers,
    needs="cpu",
    applies=lambda target, case: isinstance(target, OnnxTarget | EngineFile) and isinstance(case.subject, Model),
    option="--layers",
)
