"""Records of elementwise ops on one tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    INTEGERS,
    ConstantOperands,
    Excluded,
    F,
    Fixed,
    Invalid,
    NhwcRegion,
    ReusedValues,
    Setup,
    Variant,
    families,
    op,
    paddle,
    undefined,
    uniform,
)
from conformance.ops.families import EVERY, FINITE, NUMBERS, ORDERED, as_tensors, quarters, raw, refusable_tensor
from conformance.precision import Array, Shape

POSITIVE = uniform(0.05, 9.0)
USUAL = ["usual"]
_MANY = {"shape": (400,)}
"""Enough elements for a rare value to be among them."""
_ON_MANY = [ConstantOperands(values=_MANY), ReusedValues(values=_MANY)]


def unary(*arguments: Any, variants: Sequence[Variant] = (), **more: Any) -> Op:
    """Return the record of an op that works in any layout."""
    return families.unary(*arguments, variants=[NhwcRegion(any_layout=True), *variants], **more)


def _partly_large(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw small values with a few large ones, for a function that a rounding of any large input changes entirely."""
    share = 0.3 if math.prod(shape) > 1 else 0.0
    return np.where(random.random_sample(shape) < share, families.large(random, shape), random.normal(0, 2, shape))


def _round_to_decimals(case: Setup) -> Any:
    return paddle.round(case.input("x", case.shape), decimals=1)


def _mish_with_threshold(case: Setup) -> Any:
    return raw("mish", {"X": case.input("x", case.shape, uniform(-3.0, 3.0))}, {"threshold": 1.03})


def _full_like_in_other_dtype(case: Setup) -> Any:
    x = case.input("x", case.dims(case.shape))
    return paddle.concat([paddle.full_like(x, case.value, case.to), x.astype(case.to)])


abs_ = unary("abs", lambda x: paddle.abs(x), dtypes=NUMBERS, exact=True)
acosh = unary("acosh", lambda x: paddle.acosh(x), fill=uniform(1.05, 9.0))
asinh = unary("asinh", lambda x: paddle.asinh(x))
atanh = unary("atanh", lambda x: paddle.atanh(x), fill=uniform(-0.95, 0.95), data=["usual", "nonfinite"])
cos = unary("cos", lambda x: paddle.cos(x), second_fill=_partly_large)
cosh = unary("cosh", lambda x: paddle.cosh(x), second_fill=_partly_large)
erf = unary("erf", lambda x: paddle.erf(x))
exp = unary("exp", lambda x: paddle.exp(x))
log = unary("log", lambda x: paddle.log(x), fill=POSITIVE)
pow_ = unary(
    "pow",
    lambda x, y: paddle.pow(x, y),
    {"y": [2.0, 3.0, -1.0, 0.5]},
    data=FINITE,
    variants=[
        Variant("exponents", over={"y": [1.0, 4.0, -2.0, -3.0]}),
        Variant("roots", over={"y": [2.5, -0.5, 3.25]}, fills={"x": POSITIVE}),
        Variant("integers", values={"dtype": "int32"}, over={"y": [2.0, 3.0]}),
    ],
)
reciprocal = unary("reciprocal", lambda x: paddle.reciprocal(x))
rsqrt = unary("rsqrt", lambda x: paddle.rsqrt(x), fill=POSITIVE)
sin = unary("sin", lambda x: paddle.sin(x), second_fill=_partly_large)
sinh = unary("sinh", lambda x: paddle.sinh(x), second_fill=_partly_large)
sqrt = unary("sqrt", lambda x: paddle.sqrt(x), fill=POSITIVE)
square = unary("square", lambda x: paddle.square(x))
tanh = unary("tanh", lambda x: paddle.tanh(x))

# These ops are discontinuous. Their inputs are already rounded to the dtype, so each has exactly one correct result.
ceil = unary("ceil", lambda x: paddle.ceil(x), fill=quarters, exact=True, steps=True)
floor = unary("floor", lambda x: paddle.floor(x), fill=quarters, exact=True, steps=True)
round_ = unary(
    "round",
    lambda x: paddle.round(x),
    fill=quarters,
    exact=True,
    steps=True,
    variants=[
        Variant("decimals", call=_round_to_decimals, may_refuse=True),
        Variant("halves", values=_MANY),
    ],
)
sign = unary("sign", lambda x: paddle.sign(x), fill=quarters, data=ORDERED, dtypes=NUMBERS, exact=True, steps=True)
isnan = unary(
    "isnan",
    lambda x: paddle.isnan(x),
    data=["nonfinite", "large"],
    constant=[lambda data: data == "large"],  # no large value may become NaN
    exact=True,
    variants=_ON_MANY,
)
logical_not = unary(
    "logical_not",
    lambda x: paddle.logical_not(x),
    fill=quarters,
    data=USUAL,
    dtypes=EVERY,
    exact=True,
    variants=_ON_MANY,
)
bitwise_not = unary("bitwise_not", lambda x: paddle.bitwise_not(x), data=FINITE, dtypes=[*INTEGERS, "bool"], exact=True)

relu = unary("relu", lambda x: F.relu(x), data=ORDERED, exact=True)
relu6 = unary("relu6", lambda x: F.relu6(x), fill=uniform(-4.0, 9.0), data=ORDERED, exact=True)
sigmoid = unary("sigmoid", lambda x: F.sigmoid(x), cancels=True)
celu = unary("celu", lambda x, alpha: F.celu(x, alpha), {"alpha": [0.7, 2.0]}, data=FINITE, cancels=True)
elu = unary("elu", lambda x, alpha: F.elu(x, alpha), {"alpha": [0.7, -1.5]}, data=ORDERED, cancels=True)
gelu = unary(
    "gelu", lambda x, approximate: F.gelu(x, approximate), {"approximate": [False, True]}, data=FINITE, cancels=True
)
hardswish = unary("hardswish", lambda x: F.hardswish(x), data=FINITE)
leaky_relu = unary("leaky_relu", lambda x, slope: F.leaky_relu(x, slope), {"slope": [0.1, 1.5, -0.3]}, data=FINITE)
logsigmoid = unary("logsigmoid", lambda x: F.log_sigmoid(x), data=FINITE, cancels=True)
mish = unary(
    "mish", lambda x: F.mish(x), data=FINITE, variants=[Variant("threshold", call=_mish_with_threshold)], cancels=True
)
silu = unary("silu", lambda x: F.silu(x), data=FINITE, cancels=True)
swish = unary("swish", lambda x: F.swish(x), data=FINITE, cancels=True)
tanh_shrink = unary("tanh_shrink", lambda x: F.tanhshrink(x), cancels=True)
hardsigmoid = unary(
    "hardsigmoid",
    lambda x, slope, offset: F.hardsigmoid(x, slope, offset),
    {"slope": [0.2, 0.35], "offset": [0.5, 0.3]},
    data=ORDERED,
)
selu = unary(
    "selu",
    lambda x, scale, alpha: F.selu(x, scale, alpha),
    {"scale": [1.25, 2.0], "alpha": [0.7, 1.75]},
    data=ORDERED,
    cancels=True,
)
softplus = unary(
    "softplus",
    lambda x, beta, threshold: F.softplus(x, beta, threshold),
    {"beta": [1.0, 2.0, 0.5], "threshold": [20.0, 1.03]},  # no input equals it: softplus is discontinuous there
    cancels=True,
    data=ORDERED,
)
stanh = unary("stanh", lambda x, a, b: paddle.stanh(x, a, b), {"a": [0.4, -1.5], "b": [1.3, 0.6]})
thresholded_relu = unary(
    "thresholded_relu",
    lambda x, threshold, value: F.thresholded_relu(x, threshold, value),
    {"threshold": [0.75, -1.0], "value": [0.0, -2.5]},
    fill=quarters,
    data=FINITE,
    fixed=[Fixed("value", {"value": -2.5}, ["fp32"]), Fixed("at_threshold", _MANY, ["fp32"])],
    exact=True,
    steps=True,
)

assign = unary("assign", lambda x: paddle.assign(x), dtypes=EVERY, exact=True)
cast = unary(
    "cast",
    lambda x, to: x.astype(to),
    {"to": ["int32", "int64", "bool", "float32"]},
    fill=quarters,
    data=FINITE,
    dtypes=EVERY,
    require=[
        lambda dtype, to: dtype != to and not (dtype in FLOATS and to == "float32"),
        undefined(lambda dtype, to, data: (dtype, to, data) != ("int64", "int32", "large")),
    ],
    variants=[
        ConstantOperands(
            values=_MANY, over={"dtype": ["fp32", "int32", "bool"], "to": ["int32", "int64", "bool", "float32"]}
        ),
        ConstantOperands(values={"dtype": "int32", "data": "large", "to": "int64"}),
    ],
    constant=[lambda data, to: (data, to) == ("large", "bool")],  # no large value may become False
    exact=True,
)
clip = unary(
    "clip",
    lambda x, low, high: paddle.clip(x, low, high),
    {"low": [-1, 2, None], "high": [3, None]},  # with float bounds, Paddle casts integers to float
    data=FINITE,
    dtypes=NUMBERS,
    # Paddle replaces an omitted bound with the limit of int32, even for int64.
    require=[lambda dtype, low, high: dtype != "int64" or None not in (low, high)],
    fixed=[
        Fixed("fractions", {"low": -0.3, "high": 0.7}, FLOATS),
        Fixed("negative_bounds", {"low": -3, "high": -1}, ["fp32", "int32"]),
        Fixed("zero_bound", {"low": 0, "high": None}, ["fp32"]),
        Fixed("large_bounds", {"low": -8192, "high": 16384, "data": "large", "shape": (200,)}, FLOATS),
        Fixed("bounds_past_fp16", {"low": -1e5, "high": 1e5, "data": "large"}, ["fp16"]),
        Fixed("bounds_past_fp32", {"low": -(2**28), "high": 2**27, "data": "large"}, ["int32"]),
        Fixed("bounds_past_int32", {"low": -(2**43), "high": 2**44, "data": "large"}, ["int64"]),
    ],
    variants=[
        as_tensors("min", "max"),
        as_tensors("min", "max", dtype="int32", over={"low": [-1, None], "high": [3, None]}),
        as_tensors("min", name="tensor_min", over={"dtype": ["fp16"]}),
        as_tensors("max", name="tensor_max", over={"dtype": ["fp16"]}),
    ],
    exact=True,
)
dropout = unary(
    "dropout",
    lambda x, p, mode: F.dropout(x, p, training=False, mode=mode),
    {"p": [0.3, 0.75], "mode": ["downscale_in_infer", "upscale_in_train"]},
    require=[undefined(lambda shape, mode: len(shape) > 1 or mode == "upscale_in_train")],
    variants=[refusable_tensor("p")],
    invalid=[Invalid("training", "training", attributes={"is_test": False})],  # no engine can draw Paddle's mask
)
full_like = unary(
    "full_like",
    lambda x, value: paddle.full_like(x, value),
    {"value": [7, -3]},
    data=USUAL,
    dtypes=NUMBERS,
    exact=True,
    constant=[lambda: True],
    variants=[
        as_tensors("value", over={"dtype": ["fp32", "int32"]}),
        Variant(
            "other_dtype",
            call=_full_like_in_other_dtype,
            over={"value": [0, 1, -2.75], "to": ["float32", "int32"]},
        ),
    ],
)
scale = unary(
    "scale",
    lambda x, factor, bias, after: paddle.scale(x, factor, bias, after),
    {"factor": [-3.0, 2.0, 0.3], "bias": [2.0, 0.0], "after": [True, False]},
    dtypes=NUMBERS,
    require=[lambda dtype, factor: dtype in FLOATS or factor != 0.3],
    without=[Excluded],  # as an integer, that factor is 0
    fixed=[
        Fixed("last_op_adds", {"factor": 1.0}, ["fp32"]),  # Paddle drops such an op when it saves a program
        Fixed("large_integers", {"data": "large"}, ["int32"]),
    ],
    variants=[
        as_tensors("scale"),
        as_tensors("scale", over={"dtype": ["fp16", "int32"], "after": [True, False]}),
        ConstantOperands(over=["after"]),
        Variant("fractions", values={"dtype": "int32", "factor": 2.6, "bias": -1.7}, over=["after"]),
        Variant(
            "fractions",
            values={"dtype": "fp16"},
            over={"factor": [0.5, -1.0], "bias": [0.0, -0.3], "after": [True, False]},
        ),
        Variant(
            "factor_past_fp16", values={"dtype": "fp16", "factor": 1e5, "bias": 0.0}, fills={"x": uniform(-0.5, 0.5)}
        ),
        Variant("factor_below_fp16", values={"dtype": "fp16", "factor": 1e-7, "bias": 0.0, "data": "large"}),
        Variant("sum_past_fp16", values={"dtype": "fp16", "factor": 0.5, "bias": 6e4, "after": False, "data": "large"}),
    ],
)

_WITHIN_ONE: dict[str, Any] = {"fill": uniform(-0.95, 0.95), "data": ["usual", "nonfinite"]}
acos = unary("acos", lambda x: paddle.acos(x), **_WITHIN_ONE)
asin = unary("asin", lambda x: paddle.asin(x), **_WITHIN_ONE)
atan = unary("atan", lambda x: paddle.atan(x))
tan = unary("tan", lambda x: paddle.tan(x), fill=uniform(-4.5, 4.5), data=["usual", "nonfinite"])
log2 = unary("log2", lambda x: paddle.log2(x), fill=POSITIVE)
log10 = unary("log10", lambda x: paddle.log10(x), fill=POSITIVE)
_NEAR_ZERO = [Variant("near_zero", values=_MANY, fills={"x": uniform(-0.05, 0.05)})]
log1p = unary("log1p", lambda x: paddle.log1p(x), fill=uniform(-0.9, 9.0), variants=_NEAR_ZERO)
expm1 = unary("expm1", lambda x: paddle.expm1(x), variants=_NEAR_ZERO)
softsign = unary("softsign", lambda x: F.softsign(x), data=FINITE)
softshrink = unary("softshrink", lambda x, limit: F.softshrink(x, limit), {"limit": [0.75, 2.0]}, data=FINITE)
trunc = unary("trunc", lambda x: paddle.trunc(x), fill=quarters, exact=True, steps=True)
hardshrink = unary(
    "hardshrink",
    lambda x, limit: F.hardshrink(x, limit),
    {"limit": [0.75, 2.0]},
    fill=quarters,
    data=FINITE,
    fixed=[Fixed("at_threshold", _MANY, ["fp32"])],
    exact=True,
    steps=True,
)
hardtanh = unary(
    "hardtanh",
    lambda x, low, high: F.hardtanh(x, low, high),
    {"low": [-1.5, 0.25], "high": [2.0]},
    data=ORDERED,
    exact=True,
)
_CLASSIFYING: dict[str, Any] = {
    "data": ["nonfinite", "large"],
    "constant": [lambda data: data == "large"],  # no large value may become infinite
    "exact": True,
    "variants": _ON_MANY,
}
isfinite = unary("isfinite", lambda x: paddle.isfinite(x), **_CLASSIFYING)
isinf = unary("isinf", lambda x: paddle.isinf(x), **_CLASSIFYING)


@op("increment", axes={"value": [1.0, -3.0]}, dtypes=["fp32", "fp16", "int64"])
def increment(case: Setup) -> Any:
    return paddle._C_ops.increment(case.input("x", (1,)), case.value)
