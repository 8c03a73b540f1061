"""Records of ops that work along axes: reductions, sorting and softmax."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.cases.record import ErrorKind, Op
from conformance.cases.values import late_exception
from conformance.ops import (
    FLOATS,
    PAST_FP16,
    PAST_FP32,
    PAST_UINT16,
    ConstantOperands,
    F,
    Fill,
    Fixed,
    LongAxis,
    NhwcRegion,
    Setup,
    Variant,
    integers,
    normal,
    op,
    paddle,
    undefined,
)
from conformance.ops.families import (
    DYNAMIC,
    FINITE,
    NUMBERS,
    ORDERED,
    as_tensors,
    can_hold,
    can_vary,
    distinct,
    fits,
    quarters,
    raw,
    refusable_tensor,
)
from conformance.ops.families import values as data_values
from conformance.precision import Array, Shape

SHAPES = [(2, 3, 4, 5), (19,), (3, 37), ()]
LONG = Fixed("long", {"shape": (3, 5000), "axis": -1}, FLOATS)


def mostly(truth: bool) -> Fill:
    """Return a fill of booleans, of which 90% equal `truth`."""
    return lambda random, shape: (random.random_sample(shape) < 0.9) == truth


def _any_density(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw booleans that are all alike, or nearly so."""
    return random.random_sample(shape) < random.choice([0, 0.03, 0.97, 1])


def _long_rows(length: int) -> dict[str, Any]:
    return {"shape": (4, length) if length < PAST_FP32 else (length,), "axis": -1}


def _sum_in_dtype(case: Setup) -> Any:
    case.sums(7)
    return paddle.sum(case.input("x", (9, 7), quarters if case.dtype in FLOATS else None), -1, case.to)


def _sparse(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw values of which most are zero, as are all in the first row."""
    array = random.normal(size=shape) * (random.random_sample(shape) < 0.4)
    array[0] = 0
    return array


def _close_integers(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw different integers that would all be equal in fp32."""
    return 2**29 + random.permutation(int(np.prod(shape))).reshape(shape) - 8


def _reduction_variants(name: str) -> list[Variant]:
    if name in ("all", "any"):
        return [
            NhwcRegion(values={"keepdim": True}, over={"axis": [1, -1]}),
            LongAxis(at=_long_rows, fills={"x": late_exception(name == "all")}),
            Variant("floats", values={"dtype": "fp32", "shape": (30, 2)}, fills={"x": _sparse}),
        ]
    every_axis = [0, 1, 2, 3, -1, -2, -3, (1, 2), (0, -1), None]
    variants = [
        NhwcRegion(any_layout=True, values={"keepdim": True}, over={"axis": every_axis if name == "sum" else [1, -1]}),
        NhwcRegion(over={"axis": [1, -1, (1, 2)] if name == "sum" else [2]}),
        LongAxis(at=_long_rows, over={"dtype": ["fp32", "fp16"]}),
        ConstantOperands(values={"keepdim": True}),
        Variant("unsorted_axes", values={"axis": (3, -4, 1)}),
        refusable_tensor("axis"),
    ]
    if name == "sum":
        variants += [
            Variant(
                "to_dtype", call=_sum_in_dtype, over={"dtype": ["fp32", "int32", "bool"], "to": ["float32", "int32"]}
            ),
            LongAxis(at=_long_rows, values={"dtype": "bool"}),
        ]
    if name == "max":
        variants.append(LongAxis(at=_long_rows, lengths=[PAST_FP32]))
    return variants


def reduction(name: str, dtypes: Sequence[str], data: Sequence[str], error: ErrorKind, fill: Fill | None = None) -> Op:
    def record(case: Setup) -> Any:
        shape = case.dims(case.shape)
        x = case.input("x", shape, fill or data_values(case, normal(1.0, 0.3)))
        case.sums(int(np.prod(shape if case.axis is None else np.take(shape, case.axis))))
        return getattr(paddle, name)(x, axis=case.axis, keepdim=case.keepdim)

    axes: dict[str, Any] = {
        "shape": SHAPES,
        "axis": [1, None, 0, -1, (0, -2), (2, 3)],
        "keepdim": [False, True],
        "data": data,
    }
    rules: list[Callable[..., bool]] = [fits, can_vary, can_hold]
    fixed = [LONG] * ("fp16" in dtypes)
    fixed += [Fixed("past_int32", {"shape": (2, 5000), "data": "large"}, ["int32"])] * (name == "sum")
    more: dict[str, Any] = {"fixed": fixed, "error": error, "variants": _reduction_variants(name)}
    if name in ("all", "any"):
        more["second_fill"] = _any_density
    return op(name, axes=axes, dtypes=dtypes, dynamic=DYNAMIC, require=rules, **more)(record)


sum_ = reduction("sum", (*NUMBERS, "bool"), [*FINITE, "nonfinite"], "sum")
mean = reduction("mean", FLOATS, [*FINITE, "nonfinite"], "sum")
max_ = reduction("max", NUMBERS, ORDERED, "exact")
min_ = reduction("min", NUMBERS, ORDERED, "exact")
all_ = reduction("all", ["bool"], ["usual"], "exact", fill=mostly(True))
any_ = reduction("any", ["bool"], ["usual"], "exact", fill=mostly(False))

ALONG: dict[str, Any] = {"shape": SHAPES[:3], "axis": [-1, 0, 1, -3]}
_IN_REGION = NhwcRegion(over={"axis": [1, -1]})


def _norm_of_all_elements(case: Setup) -> Any:
    case.sums(12)
    return paddle._C_ops.p_norm(case.input("x", (3, 4)), case.p, -1, 1e-12, case.keepdim, True)


@op(
    "p_norm",
    error="norm",
    axes={**ALONG, "p": [2.0, 1.0, 3.0, 0.0, np.inf, -np.inf], "keepdim": [False, True], "data": FINITE},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    require=[fits],
    fixed=[Fixed("infinity", {"shape": (3,), "p": np.inf}, ["fp32"])],
    matters=[lambda p: p != 0],  # with no zeros in the data, that norm is one constant
    second_fill=_sparse,
    variants=[
        NhwcRegion(values={"keepdim": True, "axis": 1}),
        Variant("as_vector", call=_norm_of_all_elements, over={"p": [2.0, 3.0], "keepdim": [False, True]}),
        Variant("orders", over={"p": [0.5, 1.5, -0.5, -2.5], "data": FINITE}),
        Variant("high_order", values={"data": "large"}, over={"p": [12.0, -12.0]}),
        Variant("zeros", over={"p": [0.0, 2.0, 3.0]}, fills={"x": _sparse}),
        LongAxis(at=_long_rows, values={"dtype": "fp16"}, over={"p": [2.0, 3.0]}),
    ],
)
def p_norm(case: Setup) -> Any:
    shape = case.dims(case.shape)
    case.sums(shape[case.axis])
    return paddle.linalg.vector_norm(case.input("x", shape, data_values(case)), case.p, case.axis, case.keepdim)


def _softmax_of_scalar(case: Setup) -> Any:
    x = case.input("x", ())
    return F.softmax(x) * x


def _cumsum_of_scalar(case: Setup) -> Any:
    return paddle.cumsum(case.input("x", ()), -1)


@op(
    "softmax",
    error="sum",
    axes={**ALONG, "data": ["usual", "offset", "masked"]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    require=[fits],
    fixed=[LONG, Fixed("vector", {"shape": (3,)}, ["fp32"])],
    variants=[
        NhwcRegion(any_layout=True, over={"axis": [0, 1, 2, 3, -1, -2, -3]}),
        NhwcRegion(any_layout=True, over={"shape": [(2, 3, 4), (2, 3, 2, 3, 2)], "axis": [1, -1]}),
        Variant("scalar", call=_softmax_of_scalar),
        LongAxis(at=_long_rows),
    ],
)
def softmax(case: Setup) -> Any:
    def masked(random: np.random.RandomState, shape: Shape) -> Array:
        hidden = (random.random_sample(shape) < 0.4) & (np.indices(shape)[case.axis] > 0)
        return np.where(hidden, -np.inf, random.normal(size=shape))

    shape = case.dims(case.shape)
    case.sums(shape[case.axis])
    fills: dict[str, Fill] = {"usual": normal(2.0), "offset": normal(2.0, 100.0), "masked": masked}
    return F.softmax(case.input("x", shape, fills[case.data]), case.axis)


@op(
    "cumsum",
    error="running_sum",
    axes={**ALONG, "flatten": [False, True], "exclusive": [False, True], "reverse": [False, True]},
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    require=[fits, undefined(lambda axis, flatten: axis == -1 or not flatten)],
    constant=[lambda shape, exclusive: exclusive and math.prod(shape) == 1],
    fixed=[
        Fixed("exclusive_one_element", {"shape": (1,), "exclusive": True}, ["fp32"]),
        Fixed("reverse", {"shape": (3,), "reverse": True}, ["fp32"]),
    ],
    variants=[
        NhwcRegion(values={"exclusive": False}, over={"axis": [1, -1]}),
        LongAxis(at=_long_rows, lengths=[PAST_FP16], over={"dtype": ["fp16", "int32"]}),
        Variant("large_integers", values={"dtype": "int64"}, fills={"x": integers(-(2**45), 2**45)}),
        Variant("scalar", call=_cumsum_of_scalar),
        refusable_tensor("axis"),
    ],
)
def cumsum(case: Setup) -> Any:
    shape = case.dims(case.shape, least=2)
    case.sums(int(np.prod(shape)) if case.flatten else shape[case.axis])
    given = {name: getattr(case, name) for name in ("axis", "flatten", "exclusive", "reverse")}
    y = raw("cumsum", {"X": case.input("x", shape)}, given)
    if case.exclusive and shape == (1,) and paddle.in_dynamic_mode() and y.item():
        raise ValueError(f"the sum of no elements is {y.item():g}")
    return y


def unequal(case: Setup) -> Fill:
    """Return a fill whose values are all different in the case's dtype."""
    return distinct if case.dtype in FLOATS else lambda random, shape: distinct(random, shape) * 128


_CLOSE_INTEGERS = Variant("close_integers", values={"dtype": "int32", "shape": (6, 4)}, fills={"x": _close_integers})


def position(name: str) -> Op:
    """Return the record of argmax or argmin. Among equal elements, the first one must be chosen."""

    def record(case: Setup) -> Any:
        x = case.input("x", case.dims(case.shape), quarters if case.ties else unequal(case))
        return getattr(paddle, name)(x, case.axis, case.keepdim, case.index)

    def of_scalar(case: Setup) -> Any:
        x = case.input("x", ())
        return getattr(paddle, name)(x, 0).astype(x.dtype) + x

    axes: dict[str, Any] = {**ALONG, "axis": [-1, 0, 1, -3, None], "keepdim": [False, True], "ties": [False, True]}
    axes["index"] = ["int64", "int32"]
    variants = [
        NhwcRegion(values={"keepdim": True}, over={"axis": [1, -1]}),
        LongAxis(at=_long_rows, lengths=[PAST_FP16, PAST_UINT16], values={"dtype": "fp16"}),
        LongAxis(at=_long_rows, lengths=[PAST_UINT16, PAST_FP32]),
        Variant("scalar", call=of_scalar),
        _CLOSE_INTEGERS,
        refusable_tensor("axis"),
    ]
    more: dict[str, Any] = {"exact": True, "picks": "label", "variants": variants}
    return op(name, axes=axes, dtypes=NUMBERS, dynamic=DYNAMIC, require=[fits], **more)(record)


argmax, argmin = position("argmax"), position("argmin")


def _sorted_values(case: Setup) -> Any:
    return paddle.sort(case.input("x", case.dims(case.shape), unequal(case)), case.axis, case.descending)


# Paddle does not specify how argsort and topk order equal elements, so their inputs have no ties.
@op(
    "argsort",
    axes={**ALONG, "descending": [False, True]},
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    require=[fits],
    exact=True,
    picks="rows",
    fixed=[Fixed("long", {"shape": (2047,)}, ["fp16"])],
    variants=[_IN_REGION, _CLOSE_INTEGERS, Variant("values", call=_sorted_values, over=["descending"])],
)
def argsort(case: Setup) -> Any:
    return paddle.argsort(case.input("x", case.dims(case.shape), unequal(case)), case.axis, case.descending)


@op(
    "topk",
    axes={**ALONG, "k": [2, 1], "largest": [True, False]},
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    require=[fits],
    exact=True,
    picks="rows",
    fixed=[Fixed("whole_axis", {"k": 5}, ["fp32"]), Fixed("many", {"shape": (2047,), "k": 1100}, ["fp16"])],
    variants=[
        _IN_REGION,
        as_tensors("k", over=["k", "largest"]),
        Variant("scalar", call=lambda case: paddle.topk(case.input("x", ()), 1)),
        LongAxis(at=_long_rows, over={"dtype": ["fp32", "fp16"], "largest": [True, False]}),
        _CLOSE_INTEGERS,
    ],
)
def topk(case: Setup) -> Any:
    x = case.input("x", case.dims(case.shape, least=case.k), unequal(case))
    return paddle.topk(x, case.k, case.axis, case.largest)
