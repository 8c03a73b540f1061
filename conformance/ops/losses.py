"""Records of the elementwise losses."""

from typing import Any

import numpy as np

from conformance.ops import FLOATS, EdgeValues, F, Setup, Variant, normal, op, paddle, uniform
from conformance.ops.families import DYNAMIC
from conformance.precision import Array, Shape


def _labels(random: np.random.RandomState, shape: Shape) -> Array:
    return random.choice([0.0, 0.25, 1.0, 1.0], shape)


@op(
    "sigmoid_cross_entropy_with_logits",
    error="sum",
    axes={"weighted": [False, True], "normalize": [False, True], "ignored": [-100, 2]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    variants=[Variant("far_logits", fills={"x": normal(60.0)})],
    without=[EdgeValues],  # its loss is then infinite or NaN, as the formula is written
    cancels=True,
)
def logistic_loss(case: Setup) -> Any:
    def labels(random: np.random.RandomState, shape: Shape) -> Array:
        return random.choice([0.0, 0.25, 0.75, 2.5], shape)  # no rounding error moves one to another whole number

    shape = case.dims((3, 7))
    case.sums(3)
    weight = case.input("weight", shape, uniform(0.5, 3.0)) if case.weighted else None
    x, label = case.input("x", shape, normal(2.0)), case.input("label", shape, labels)
    return paddle._C_ops.sigmoid_cross_entropy_with_logits(x, label, weight, case.normalize, case.ignored)


@op("bce_loss", error="sum", dtypes=FLOATS, dynamic=DYNAMIC, cancels=True)
def bce_loss(case: Setup) -> Any:
    def scores(random: np.random.RandomState, shape: Shape) -> Array:
        return random.uniform(0.02, 0.9, shape) * (random.random_sample(shape) < 0.85)

    shape = case.dims((3, 7))
    case.sums(2)
    return F.binary_cross_entropy(case.input("x", shape, scores), case.input("label", shape, _labels), reduction="none")


@op("huber_loss", axes={"delta": [1.0, 0.4]}, dtypes=FLOATS, dynamic=DYNAMIC)
def huber_loss(case: Setup) -> Any:
    shape = case.dims((3, 7))
    return paddle._C_ops.huber_loss(case.input("x", shape), case.input("label", shape), case.delta)


@op(
    "label_smooth",
    axes={"shape": [(3, 7), (7,), (2, 3, 5)], "prior": [False, True], "epsilon": [0.1, 0.6]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
)
def label_smooth(case: Setup) -> Any:
    shape = case.dims(case.shape)
    prior = case.input("prior", (1, shape[-1]), uniform(0.1, 0.5)) if case.prior else None
    return F.label_smooth(case.input("label", shape, _labels), prior, case.epsilon)
