"""Records of ops that count elements, rank them, or find their place among others."""

from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    ConstantOperands,
    EdgeValues,
    Fixed,
    FoldableValues,
    Setup,
    Variant,
    integers,
    op,
    paddle,
    undefined,
)
from conformance.ops.families import DYNAMIC, NUMBERS, distinct, fits, quarters, refusable_tensor
from conformance.ops.selection import NO_STACKING
from conformance.precision import Array, Shape

_FEW = integers(-3, 4)


@op(
    "searchsorted",
    axes={"rows": [(), (3,)], "right": [False, True], "int32": [False, True]},
    dtypes=NUMBERS,
    dynamic=["n"],
    exact=True,
    steps=True,
    variants=[Variant("infinite", fills={"x": lambda random, shape: random.choice([-9, 0, np.inf], shape)})],
    without=[EdgeValues, FoldableValues],  # the sequence must stay sorted, and Paddle puts minus infinity at its end
)
def searchsorted(case: Setup) -> Any:
    x = case.input("x", (3, case.extent("n", 8)), integers(-4, 5))  # a generated graph feeds the first input
    ordered = case.input("ordered", (*case.rows, 6), lambda random, shape: np.sort(_FEW(random, shape)))
    return paddle.searchsorted(ordered, x, case.int32, case.right)


@op(
    "histogram",
    axes={"bounds": [(-2, 2), (0, 0)], "bins": [4, 8], "weighted": [False, True], "density": [False, True]},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    error="sum",
    jumps=True,
    variants=[Variant("flat", values={"bounds": (0, 0), "bins": 5}, fills={"x": integers(0, 1)})],
)
def histogram(case: Setup) -> Any:
    shape = (case.extent("n", 5, least=2), 9)
    case.sums(90)
    weights = case.input("weights", shape, integers(1, 5)) if case.weighted else None
    return paddle.histogram(case.input("x", shape), case.bins, *case.bounds, weights, case.density)


@op(
    "bincount",
    axes={"weighted": [False, True], "least": [0, 12]},
    dtypes=["int32", "int64"],
    dynamic=["n"],
    exact=True,
    variants=[refusable_tensor("minlength", least=12)],
    without=[*NO_STACKING, ConstantOperands],
)
def bincount(case: Setup) -> Any:
    shape = (case.extent("n", 20, least=4),)
    weights = case.input("weights", shape, quarters, dtype="float32") if case.weighted else None
    return paddle.bincount(case.input("x", shape, integers(0, 9)), weights, case.least)


@op("mode", axes={"axis": [-1, 0, 1], "keepdim": [False, True]}, dtypes=NUMBERS, dynamic=["n"], exact=True, steps=True)
def mode(case: Setup) -> Any:
    return paddle.mode(case.input("x", (case.extent("n", 4), 5, 7), _FEW), case.axis, case.keepdim)


@op(
    "unique_consecutive",
    axes={"axis": [None, 0, 1], "results": ["all", "values"], "index": ["int64", "int32"]},
    dtypes=["fp32", "fp16", "int32"],
    dynamic=["n"],
    exact=True,
    picks="set",
    without=NO_STACKING,
)
def unique_consecutive(case: Setup) -> Any:
    shape = (case.extent("n", 14, least=4), 2)
    x, wanted = case.input("x", shape[::-1] if case.axis == 1 else shape, integers(0, 2)), case.results == "all"
    return paddle.unique_consecutive(x, wanted, wanted, case.axis, case.index)


@op(
    "repeat_interleave_with_tensor_index",
    axes={"axis": [0, -1]},
    dtypes=["fp32", "fp16", "int32"],
    dynamic=["n"],
    exact=True,
    variants=[Variant("few_repeats", fills={"repeats": lambda random, size: np.arange(size[0]) == 1}, over=["axis"])],
    without=NO_STACKING,
)
def repeat_each(case: Setup) -> Any:
    shape = (case.extent("n", 5, least=3), 6)
    repeats = case.input(
        "repeats", (shape[case.axis],), lambda random, size: random.permutation(size[0]), dtype="int32"
    )
    return paddle.repeat_interleave(case.input("x", shape), repeats, case.axis)


@op(
    "kthvalue",
    axes={"axis": [-1, 0], "k": [2, 1], "keepdim": [False, True]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    exact=True,
    picks="place",
)
def kthvalue(case: Setup) -> Any:
    return paddle.kthvalue(case.input("x", case.dims((3, 4, 5), least=2), distinct), case.k, case.axis, case.keepdim)


def _with_gaps(random: np.random.RandomState, shape: Shape) -> Array:
    return np.where(random.random_sample(shape) < 0.12, np.nan, distinct(random, shape))


def middle(name: str) -> Op:
    def record(case: Setup) -> Any:
        x = case.input("x", case.dims(case.shape, least=2), _with_gaps if case.gaps else distinct)
        result = getattr(paddle, name)(x, case.axis, keepdim=case.keepdim, mode=case.mode)
        return result[0] if case.gaps and isinstance(result, tuple) else result  # NaN has no place

    axes: dict[str, Any] = {"shape": [(3, 4, 5), (6,)], "axis": [-1, None, 1], "mode": ["avg", "min"]}
    axes |= {"keepdim": [False, True], "gaps": [False, True]}
    return op(
        name,
        axes=axes,
        dtypes=FLOATS,
        dynamic=DYNAMIC,
        require=[fits, undefined(lambda gaps, shape, axis: not gaps or (len(shape) > 1 and axis is not None))],
        jumps=True,
        picks="place",
    )(record)


median, nanmedian = middle("median"), middle("nanmedian")


@op(
    "stable_argsort",
    axes={"shape": [(3, 7), (19,), (2, 16, 2)], "axis": [-1, 0], "descending": [False, True]},
    dtypes=["fp32", "fp16", "int32", "int64"],
    dynamic=DYNAMIC,
    exact=True,
    fixed=[
        Fixed("past_top_k", {"shape": (5001,)}, ["fp32", "int32"]),
        Fixed("long_columns", {"shape": (1100, 2), "axis": 0, "descending": True}, ["fp16"]),
        Fixed("one_past_a_power", {"shape": (2, 1025, 3), "axis": 1}, ["int32"]),
    ],
    saved_as="argsort",
)
def stable_argsort(case: Setup) -> Any:
    def ties(random: np.random.RandomState, shape: Shape) -> Array:
        return np.where((random.random_sample(shape) < 0.15) & (case.dtype in FLOATS), np.nan, _FEW(random, shape))

    return paddle.argsort(case.input("x", case.dims(case.shape), ties), case.axis, case.descending, stable=True)
