"""A saved program with inputs, as a case that the checks can run."""

import dataclasses
import hashlib
import re

from conformance.matrix.case import Config
from conformance.matrix.record import op
from conformance.matrix.setup import Setup
from conformance.precision import Precision
from conformance.reference import pir
from conformance.reference.data import Point, Reference
from conformance.reference.store import PaddleStore


@op("model", deep=True, marks=["model"])
def record(case: Setup) -> None:
    """Stands for every saved model. What it computes is told by the case's `content`."""


def config_id(name: str, precision: Precision) -> str:
    return "-".join(["model", re.sub(r"[^\w.]", "_", name), precision.name])


def config_of(case: str, reference: Reference) -> Config:
    values = {"dtype": case.rpartition("-")[2], "dynamic": "any" * (len(reference.points) > 1)}
    return Config(record, case, {**values, "content": _content(reference)}, "smoke", timed=True)


def answered(store: PaddleStore, asked: Reference, precision: Precision, seed: int) -> Reference:
    """`asked`, whose points have only inputs, with Paddle's outputs and their budgets."""
    used = pir.parameters(asked.program)
    weights = {tensor.name: tensor.array for tensor in asked.weights if tensor.name in used}
    arguments = asked.program, weights, precision, [point.feeds for point in asked.points], seed
    found = store.cached((_content(asked), precision.name, seed), lambda: store.call("deep", "answers", *arguments))
    points = [Point(p.name, p.inputs, q.outputs) for p, q in zip(asked.points, found.points, strict=True)]
    return dataclasses.replace(asked, points=points, computed_in=found.computed_in)


def _content(reference: Reference) -> str:
    total = hashlib.sha256(reference.program)
    for tensor in [*reference.weights, *(each for point in reference.points for each in point.inputs)]:
        total.update(repr((tensor.name, tensor.shape, tensor.dtype)).encode() + tensor.array.tobytes())
    return total.hexdigest()
