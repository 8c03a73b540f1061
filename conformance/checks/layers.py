"""The `layers` check: how far each op's result is from Paddle's, when the converted graph runs on a CPU."""

import dataclasses

from conformance.cases.models import Model
from conformance.checks.base import Check
from conformance.checks.result import Layer, Result
from conformance.errors import NotRun
from conformance.oracle.sketch import Sketches
from conformance.program import keeping, listing
from conformance.program.flow import Flow
from conformance.reference.in_paddle import observing
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun
from conformance.targets import onnx_steps
from conformance.targets.via_onnx import OnnxTarget

_SAME = 0.5
"""A tensor that is nearer than this to one of Paddle's is meant to be that one. Unrelated ones are 1 or more apart."""


def layers(run: CaseRun, result: Result) -> None:
    store = run.workers.store
    if not isinstance(store, PaddleStore):
        raise NotRun("--layers needs Paddle, and the model in place of a bundle")
    point = next(point for point in run.saved.points if point.name == "opt")
    _, converted = run.builder.call(onnx_steps.sketched, run.converted, point.feeds, True)
    in_paddle = store.call(observing.sketches, *dataclasses.replace(run.saved, points=[point]).for_paddle())
    flow, index = Flow(run.saved.program), Sketches(converted)
    names = keeping.own_names(flow)
    so_far: dict[object, float] = {}
    result.layers = []
    for op in onnx_steps.ops_of(flow):
        node = flow.nodes[int(op.name)]
        sketches = [sketch for number, sketch in in_paddle.items() if number in op.results]
        distances = [min(index.distances(sketch).values(), default=1.0) for sketch in sketches]
        error = max((each for each in distances if each < _SAME), default=None)
        before = max((so_far.get(number, 0.0) for number in op.reads), default=0.0)
        so_far.update(dict.fromkeys(op.results, before if error is None else error))
        figures = (None, None) if error is None else (float(f"{error:.2g}"), float(f"{max(error - before, 0):.2g}"))
        precision = "fp32" if keeping.is_kept(node) else run.precision.name
        result.layers.append(Layer(names[node], listing.layer_of(node), precision, *figures))
    result.reason = "these errors are those of the converted graph on a CPU. TensorRT's own layers are not shown"


CHECK = Check(
    "layers",
    layers,
    needs="cpu",
    applies=lambda target, case: isinstance(target, OnnxTarget) and isinstance(case.subject, Model),
    option="--layers",
)
