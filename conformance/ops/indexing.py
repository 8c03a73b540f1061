"""Records of ops that look up elements by index."""

from typing import Any

import numpy as np

from conformance.ops import (
    FLOATS,
    INTEGERS,
    PAST_FP16,
    PAST_FP32,
    ComputedWeights,
    ConstantOperands,
    F,
    Fixed,
    LongAxis,
    NhwcRegion,
    Setup,
    Variant,
    integers,
    op,
    paddle,
)
from conformance.ops.families import DYNAMIC, NUMBERS, as_tensors, fits, moved, refusable_tensor
from conformance.precision import Array, Shape

LOOKUP: dict[str, Any] = {
    "shape": [(2, 3, 4, 5), (7,), (3, 6)],
    "axis": [1, 0, -1, -3],
    "index": INTEGERS,
    "negative": [False, True],
}
_LOOKUP_VARIANTS = [
    ConstantOperands(over={"axis": [1, -1], "negative": [False, True]}),
    NhwcRegion(over={"axis": [1, -1]}),
    LongAxis(at=lambda n: {"shape": (2, n), "axis": -1}, values={"dtype": "fp16"}, over=["negative"]),
    LongAxis(at=lambda n: {"shape": (n,), "axis": 0}, lengths=[PAST_FP32], values={"negative": True}),
]


def indices(case: Setup, shape: Shape, extent: int) -> Any:
    """Declare an input of indices into an axis of size `extent`. They may be negative if the case says so."""
    return case.input("index", shape, integers(-extent * case.negative, extent), dtype=case.index)


@op(
    "gather",
    axes={**LOOKUP, "picks": [(4,), (), (3, 1)]},
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    require=[fits],
    exact=True,
    variants=[*_LOOKUP_VARIANTS, refusable_tensor("axis")],
)
def gather(case: Setup) -> Any:
    shape = case.dims(case.shape)
    return paddle.gather(moved(case, shape), indices(case, case.dims(case.picks), shape[case.axis]), case.axis)


@op("index_select", axes=LOOKUP, dtypes=NUMBERS, dynamic=DYNAMIC, require=[fits], exact=True, variants=_LOOKUP_VARIANTS)
def index_select(case: Setup) -> Any:
    shape = case.dims(case.shape)
    return paddle.index_select(moved(case, shape), indices(case, case.dims((4,)), shape[case.axis]), case.axis)


@op(
    "take_along_axis",
    axes=LOOKUP,
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    require=[fits],
    exact=True,
    variants=_LOOKUP_VARIANTS,
)
def take_along_axis(case: Setup) -> Any:
    shape = case.dims(case.shape)
    picks = tuple(2 if axis == case.axis % len(shape) else size for axis, size in enumerate(shape))
    return paddle.take_along_axis(moved(case, shape), indices(case, picks, shape[case.axis]), case.axis, False)


@op(
    "gather_nd",
    axes={
        "depth": [2, 1, 3],
        "picks": [(4,), (), (2, 3)],
        "index": INTEGERS,
        "negative": [False, True],
        "shape": [(3, 4, 5)],
    },
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    fixed=[Fixed("negative", {"negative": True}, ["fp32"])],
    routes=["lowered", "plugin"],
    marks=["generic_plugin"],
    exact=True,
    variants=[
        ConstantOperands(over=["negative"]),
        Variant("deep_index", values={"shape": (2, 3, 4, 5, 3, 2), "depth": 5, "negative": True, "picks": (40,)}),
        LongAxis(at=lambda n: {"shape": (2, n)}, values={"picks": (500,), "negative": True}),
        LongAxis(at=lambda n: {"shape": (n,)}, lengths=[PAST_FP32], values={"depth": 1, "picks": (500,)}),
        LongAxis(
            at=lambda n: {"shape": (3, n // 32)},
            lengths=[PAST_FP32],
            values={"dtype": "fp16", "depth": 1, "picks": (32,)},
            routes=["plugin"],
        ),
    ],
)
def gather_nd(case: Setup) -> Any:
    shape = case.dims(case.shape)

    def places(random: np.random.RandomState, size: Shape) -> Array:
        extents = np.array(shape[: case.depth])
        return random.randint(-extents * case.negative, extents, size)

    index = case.input("index", (*case.dims(case.picks), case.depth), places, dtype=case.index)
    return paddle.gather_nd(case.input("x", shape) * 2.0, index) * -0.5


@op(
    "embedding",
    axes={"shape": [(2, 9), (17,), (2, 3, 4)], "index": INTEGERS, "padding": [None, 0, 3, -2], "rows": [6]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    exact=True,
    variants=[
        ComputedWeights(values={"padding": 3}),
        ConstantOperands(values={"padding": 3}),
        LongAxis(at=lambda n: {"rows": n}, values={"dtype": "fp16", "shape": (400,), "padding": -2}),
    ],
)
def embedding(case: Setup) -> Any:
    ids = case.input("ids", case.dims(case.shape), integers(0, case.rows), dtype=case.index)
    return F.embedding(ids, case.weight("table", (case.rows, 5)), case.padding)


@op(
    "one_hot",
    axes={"shape": [(2, 3), (7,), (2, 3, 1)], "classes": [5, 1, 33]},
    constant=[lambda classes: classes == 1],
    dtypes=INTEGERS,
    dynamic=DYNAMIC,
    exact=True,
    variants=[
        LongAxis(at=lambda n: {"classes": n}, lengths=[PAST_FP16], values={"shape": (3,)}),
        refusable_tensor("num_classes"),
        as_tensors("num_classes", over=["classes"]),
    ],
)
def one_hot(case: Setup) -> Any:
    return F.one_hot(case.input("x", case.dims(case.shape), integers(0, case.classes)), case.classes)
