"""The `layers` check: the error at each op on a CPU, and the ops, time and error of each layer of the engine."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from conformance.cases.models import Model
from conformance.cases.point import Point
from conformance.checks.base import Check
from conformance.checks.result import EngineLayer, Layer, Result
from conformance.errors import NotRun
from conformance.oracle.sketch import UNRELATED, Sketches
from conformance.program import keeping, listing
from conformance.program.flow import Flow
from conformance.reference.in_paddle import observing
from conformance.reference.store import PaddleStore
from conformance.runtime.inspector import FusedLayer
from conformance.stages import in_worker, inside
from conformance.stages.case_run import CaseRun
from conformance.targets import onnx_steps
from conformance.targets.base import Feeds, Kernels, Target
from conformance.targets.engine_file import EngineFile
from conformance.targets.onnx_file import INNER
from conformance.targets.via_onnx import OnnxTarget

_ADDS_UP = 0.15
"""The layers' times explain the engine's if their sum is within this share of it."""

OpsByNode = Mapping[Hashable, Sequence[str]]
"""For each ONNX node, by its name and by those of its results, the Paddle ops that it comes from."""


def layers(run: CaseRun, result: Result) -> None:
    point = next(point for point in run.saved.points if point.name == "opt")
    ops: OpsByNode = {}
    remarks = []
    try:
        ops = _measure_ops(run, point, result)
        remarks += ["the errors of ops are those of the converted graph on a CPU"] * bool(result.layers)
    except NotRun as lack:
        remarks.append(f"no op's error is shown, since {lack}")
    try:
        remarks += _measure_engine(run, point, ops, result)
    except NotRun as lack:
        if not result.layers:
            raise
        remarks.append(f"TensorRT's own layers are not shown: {lack}")
    result.reason = "; ".join(remarks)


def _measure_ops(run: CaseRun, point: Point, result: Result) -> OpsByNode:
    store = run.workers.store
    if not (isinstance(run.target, OnnxTarget) and isinstance(store, PaddleStore)):
        return {}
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
        matches = {tensor: distance for tensor, distance in nearest if distance < UNRELATED}
        error = max(matches.values(), default=None)
        before = max((so_far.get(number, 0.0) for number in op.reads), default=0.0)
        so_far.update(dict.fromkeys(op.results, before if error is None else error))
        precision = "fp32" if keeping.is_kept(node) else run.precision.name
        result.layers.append(Layer(names[node], listing.layer_of(node), precision, *_figures(error, before)))
        # An op whose result is not seen shares its nodes with the next one that is.
        together = [*(name for number in op.reads for name in unseen.pop(number, ())), names[node]]
        unseen.update({} if matches else dict.fromkeys(op.results, together))
        waiting = list(matches)
        while waiting:
            if (tensor := waiting.pop()) in makers and tensor not in ops:
                ops.update(dict.fromkeys([makers[tensor].name, *makers[tensor].results], together))
                waiting += makers[tensor].reads
    return ops


def _measure_engine(run: CaseRun, point: Point, ops: OpsByNode, result: Result) -> list[str]:
    """Return what should be said about the figures. `ops` serves a graph that does not name its own."""
    plans, kernels = (inside.plan(run), run.built.saved), run.ran.kernels
    with run.workers.gpu(alone=True):
        whole, timed, watched, keeps_bits = run.builder.call(_profile, run.target, *plans, kernels, point.feeds)
    if not timed:
        raise NotRun("its profiler reported none")
    total = sum(layer.microseconds for layer in timed)
    remarks = [f"the layers take {total:,.1f} µs in all, and the engine {whole:,.1f} µs"]
    if abs(total - whole) > _ADDS_UP * whole:
        remarks[0] += ", since the profiler launches and times each layer alone, which takes some µs for each"
    seen: dict[str, inside.Seen] = {}
    try:
        if isinstance(watched, NotRun):
            raise watched
        seen = {each.layer.name: each for each in inside.compared(run, watched, point.feeds)}
        if not keeps_bits:
            remarks.append("the outputs changed when the layers were watched, so the errors may be another engine's")
    except NotRun as lack:
        remarks.append(f"no layer's error is shown, since {lack}")
    steps = run.builder.call(onnx_steps.steps_of, run.converted) if isinstance(run.target, OnnxTarget) else []
    ops = {name: step.ops for step in steps for name in (step.name, *step.results) if step.ops} or ops
    order = {op: at for at, op in enumerate(_op_names(run))}
    result.engine_layers = []
    for layer in timed:
        nodes = [node.removeprefix(INNER) for node in layer.nodes]
        named = {op for node in nodes for op in ops.get(node, ops.get(INNER + node, ()))}
        held = sorted(named & order.keys(), key=order.__getitem__) if ops else nodes
        figures = _figures(seen[layer.name].error, seen[layer.name].before) if layer.name in seen else ()
        result.engine_layers.append(
            EngineLayer(layer.name, held, layer.precision, round(layer.microseconds, 2), *figures)
        )
    in_layers = {op for layer in result.engine_layers for op in layer.ops}
    result.folded_ops = [op for op in order if op not in in_layers] if ops else None
    return remarks


def _op_names(run: CaseRun) -> list[str]:
    flow = Flow(run.saved.program)
    names = keeping.own_names(flow)
    return [names[flow.nodes[at]] for at in listing.computing_ops(flow)]


def _figures(error: float | None, before: float) -> tuple[float | None, float | None]:
    """Return the error so far and the error added."""
    return (None, None) if error is None else (float(f"{error:.2g}"), float(f"{max(error - before, 0):.2g}"))


class _Profile(NamedTuple):
    microseconds: float
    timed: list[FusedLayer]
    watched: list[FusedLayer] | NotRun
    keeps_bits: bool = True


def _profile(target: Target, detailed: bytes, plain: bytes, kernels: Kernels, feeds: Feeds) -> _Profile:
    """In a worker, time the engine that was checked, and then look into the one that tells more."""
    checked = in_worker.load(target, plain, kernels)
    loaded: Any = checked if detailed == plain else in_worker.load(target, detailed, kernels)
    whole = checked.timer(feeds)()
    try:
        watched, outputs = loaded.watched(feeds)
    except NotRun as lack:
        return _Profile(whole, loaded.layers(feeds), lack)
    keeps_bits = [each.tobytes() for each in outputs] == [each.tobytes() for each in checked.run(feeds)]
    return _Profile(whole, loaded.layers(feeds), watched, keeps_bits)


CHECK = Check(
    "layers",
    layers,
    needs="cpu",
    applies=lambda target, case: isinstance(target, OnnxTarget | EngineFile) and isinstance(case.subject, Model),
    option="--layers",
)
