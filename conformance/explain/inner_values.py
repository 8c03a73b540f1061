"""Asks Paddle what happens inside a model at its inputs."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from conformance.cases.point import FedProgram, Point, Tensor
from conformance.precision import Array, Shape, is_float
from conformance.program import pir
from conformance.program.flow import Flow


class Observer(Protocol):
    """Runs a saved program. That is Paddle, or on a host without it a stand-in."""

    def outputs(
        self, program: bytes, weights: Mapping[str, Array], runs: Sequence[Mapping[str, Array]]
    ) -> list[list[Array]]: ...

    def shapes(
        self, program: bytes, weights: Mapping[str, Array], runs: Sequence[Mapping[str, Array]]
    ) -> dict[int, list[Shape]]: ...


def shapes(store: Observer, subject: FedProgram) -> dict[int, list[Shape]]:
    """Return the shape of each value at each of the subject's points, by the value's number."""
    return store.shapes(*subject.for_paddle())


def at_first_point(store: Observer, subject: FedProgram) -> bytes:
    """Return the program with the static shapes that its values have at the subject's first point."""
    first = FedProgram(subject.program, subject.weights, subject.points[:1])
    return pir.with_shapes(subject.program, shapes(store, first), "all")


def is_finite(store: Observer, subject: FedProgram) -> bool:
    """Return whether no value that an op reads, and no output, holds NaN or an infinity."""
    flow = Flow(subject.program)
    read = dict.fromkeys([*(value for node in flow.nodes for value in node.operands), *flow.fetches])
    program = flow.part([value for value in read if flow.is_float_data(value)] or flow.fetches, flow.feeds)
    runs = store.outputs(*subject.for_paddle(program))
    return all(np.isfinite(array).all() for arrays in runs for array in arrays)


def at_values(
    store: Observer,
    model: FedProgram,
    part: bytes,
    inputs: Mapping[str, int],
    storage: str,
    only_shapes: bool = False,
) -> FedProgram:
    """Return a part of the model as a subject of its own. `inputs` says which of the model's values it is fed.

    With `only_shapes`, Paddle does not run if the saved program has all their shapes. The inputs are then zeros.
    """
    flow = Flow(model.program)
    values = [flow.value(number) for number in inputs.values()]
    runs: list[list[Array]]
    if only_shapes and all(-1 not in value.shape for value in values):
        runs = [[np.zeros(value.shape, value.dtype) for value in values] for _ in model.points]
    elif all(value in flow.feeds.values() for value in values):
        runs = [[point.feeds[value.name] for value in values] for point in model.points]
    else:
        program = flow.part(values, flow.feeds)
        runs = store.outputs(*model.for_paddle(program))
    points = []
    for point, arrays in zip(model.points, runs, strict=True):
        with np.errstate(over="ignore"):  # the engine would hold an infinity there too
            rounded = [array.astype(storage) if is_float(array.dtype.name) else array for array in arrays]
        points.append(Point(point.name, [Tensor.holding(*each) for each in zip(inputs, rounded, strict=True)], []))
    used = pir.parameters(part)
    return FedProgram(part, [tensor for tensor in model.weights if tensor.name in used], points)


def answer_varies(store: Observer, subject: FedProgram) -> bool:
    """Return whether some output of the program has two different elements."""
    runs = store.outputs(*subject.for_paddle())
    joined = (np.concatenate([array.ravel() for array in arrays]) for arrays in zip(*runs, strict=True))
    return any(values.size == 1 or (values != values[:1]).any() for values in joined)


def too_small_for_a_filter(
    store: Observer, subject: FedProgram, seen: Mapping[int, list[Shape]] | None = None
) -> tuple[Point, str] | None:
    """Return a point at which a convolution's input is smaller than its filter, and a sentence that says so.

    Paddle then computes something all the same, but no other runtime does. `seen` is the result of `shapes`, if known.
    """
    flow = Flow(subject.program)
    convolutions = [node for node in flow.nodes if node.kind.endswith(("conv2d", "conv3d"))]
    seen = seen or (shapes(store, subject) if convolutions else {})
    for number, node in enumerate(convolutions, 1):
        kernel, pads = node.inputs[1].shape[2:], node["paddings"]
        totals = [2 * pad for pad in pads] if len(pads) == len(kernel) else np.reshape(pads, (-1, 2)).sum(1).tolist()
        if node["padding_algorithm"] != "EXPLICIT":
            totals = [math.inf if node["padding_algorithm"] == "SAME" else 0] * len(kernel)
        for point, shape in zip(subject.points, seen.get(node.inputs[0].number, ()), strict=False):
            size = shape[1:-1] if node["data_format"].endswith("C") else shape[2:]
            per_axis = zip(size, totals, kernel, node["dilations"], strict=False)
            if any(extent + padding <= (taps - 1) * dilation for extent, padding, taps, dilation in per_axis):
                given, needed = ("x".join(map(str, each)) for each in (size, kernel))
                return point, f"{node.kind} number {number} gets {given} pixels, too few for its {needed} filter"
    return None
