"""Records of elementwise ops on two or three tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    INTEGERS,
    ConstantOperands,
    Excluded,
    Fill,
    NhwcRegion,
    ReusedValues,
    Setup,
    Variant,
    families,
    integers,
    normal,
    op,
    paddle,
    undefined,
    uniform,
)
from conformance.ops.families import (
    DYNAMIC,
    EVERY,
    FINITE,
    FORMS,
    NUMBERS,
    ORDERED,
    broadcast,
    quarters,
    refusable_tensor,
    values,
)
from conformance.precision import Array, Shape

USUAL = ["usual"]
_IN_REGION = NhwcRegion(any_layout=True)
_SCALAR_CONSTANTS = ConstantOperands(over={"form": ["same", "scalar"]})
_BOOLEANS = Variant("booleans", values={"dtype": "bool"}, over={"form": ["same", "mutual"]})
_EVERY_FORM = [
    NhwcRegion(any_layout=True, over={"dynamic": ["", "nd"], "form": [*FORMS[:4], "weight"]}),
    ConstantOperands(over={"form": FORMS[:6]}),
]
"""The passes treat all these ops alike, so one op that is not commutative runs every form through them."""


def binary(name: str, call: Callable[[Any, Any], Any], variants: Sequence[Variant] = (), **more: Any) -> Op:
    """Return the record of an op that works in any layout."""
    return families.binary(name, call, variants=[_IN_REGION, *variants], **more)


def nonzero(random: np.random.RandomState, shape: Shape) -> Array:
    return random.choice([-1, 1], shape) * random.randint(1, 7, shape)


def whole_quotients(case: Setup) -> tuple[Fill | None, Fill | None]:
    """Return fills of either sign whose quotient is often an integer, and whose remainder needs no rounding."""
    if case.dtype in FLOATS:
        return quarters, lambda random, shape: nonzero(random, shape) / 4
    return values(case), nonzero


def powers(case: Setup) -> tuple[Fill | None, Fill | None]:
    """Return fills for the base and the exponent. A negative base gets only integer exponents."""
    if case.dtype not in FLOATS:
        return integers(-5, 6), integers(0, 5)
    return (uniform(0.2, 3.0), normal()) if case.data == "usual" else (nonzero, integers(-2, 4))


def products(case: Setup) -> tuple[Fill | None, Fill | None]:
    """Return fills whose integer products do not overflow, since an overflow has no defined result."""
    return values(case), values(case) if case.dtype in FLOATS else integers(-3, 4)


def often_equal(case: Setup) -> tuple[Fill | None, Fill | None]:
    """Return fills with few distinct values, so that the two operands are often equal."""
    if case.dtype not in FLOATS and case.data == "large":  # these values would all be equal if cast to fp32
        return (integers(2**29, 2**29 + 4) if case.dtype == "int32" else integers(2**45, 2**45 + 4),) * 2
    return (values(case, integers(-2, 3)),) * 2


def _neighbours(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw floats that differ only in the last bits of fp32."""
    return 1 + random.randint(0, 4, shape) * 2.0**-23


def _few_large(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw from so few values that some pairs are equal. Zero is among them, so that booleans vary too."""
    return random.choice([0, 24576, 49152, -49152], shape)


def _fractions(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw zeros, values that would be zero as integers, and one that stays true in a case of integers."""
    return random.choice([0, 0, 0.25, -0.5, 2], shape)


def _large_divisors(random: np.random.RandomState, shape: Shape) -> Array:
    return random.choice([-1, 1], shape) * random.randint(2**33, 2**34, shape)


def comparison(name: str, dtypes: Any = NUMBERS) -> Any:
    variants = [Variant("neighbours", fills={"x": _neighbours, "y": _neighbours})]
    if "bool" not in dtypes:
        variants.append(_BOOLEANS)
    return binary(
        name,
        lambda x, y: getattr(paddle, name)(x, y),
        variants,
        fills=often_equal,
        dtypes=dtypes,
        exact=True,
        second_fill=_few_large,
    )


def division(name: str) -> Any:
    rules = [undefined(lambda dtype, data: dtype not in FLOATS or data == "usual")]  # floats have only one fill
    variants = [
        Variant("large_quotients", fills={"x": integers(-(2**17), 2**17)}),
        Variant("large_divisors", values={"dtype": "int64", "data": "large"}, fills={"y": _large_divisors}),
        ConstantOperands(over={"dtype": ["fp32", "int32"]}),
        ConstantOperands(values={"form": "scalar"}, over={"dtype": ["fp32", "int32"]}, fills={"y": integers(-5, -2)}),
    ]
    return binary(
        name,
        lambda x, y: getattr(paddle, name)(x, y),
        variants,
        fills=whole_quotients,
        data=FINITE,
        require=rules,
        exact=True,
        steps=True,
    )


def _with_scalar(value: int) -> dict[str, Fill]:
    return {"x": _fractions, "y": integers(value, value + 1)}


def logic(name: str, dtypes: Any) -> Any:
    # A compiler simplifies `x and False` and `x and True` in different ways, so neither is left to the seed.
    deciding = 0 if name.endswith("_and") else 1
    variants: list[Variant] = [
        ConstantOperands(values={"form": "scalar"}, fills=_with_scalar(deciding), constant=True),
        ConstantOperands("neutral_constant", values={"form": "scalar"}, fills=_with_scalar(1 - deciding)),
    ]
    if name.startswith("logical"):
        fills = {"x": _fractions, "y": _fractions}
        variants += [ConstantOperands(fills=fills), ReusedValues(fills=fills)]
    else:
        variants += [ConstantOperands(), Variant("integers", values={"dtype": "int32"}, may_refuse=True)]
    return binary(
        name,
        lambda x, y: getattr(paddle, name)(x, y),
        variants,
        without=[Excluded],  # `ConstantOperands` has the constants of every dtype
        fills=often_equal,
        data=USUAL,
        dtypes=dtypes,
        exact=True,
        second_fill=integers(0, 2),
    )


_INTEGER_DIVISION = Variant("integers", over={"dtype": INTEGERS}, fills={"y": nonzero})

add = binary("add", lambda x, y: paddle.add(x, y), [_BOOLEANS, _SCALAR_CONSTANTS])
subtract = binary("subtract", lambda x, y: paddle.subtract(x, y), _EVERY_FORM)
multiply = binary("multiply", lambda x, y: paddle.multiply(x, y), [_BOOLEANS, _SCALAR_CONSTANTS], fills=products)
divide = binary("divide", lambda x, y: paddle.divide(x, y), [_INTEGER_DIVISION, _SCALAR_CONSTANTS], dtypes=FLOATS)
maximum = binary("maximum", lambda x, y: paddle.maximum(x, y), data=ORDERED, exact=True)
minimum = binary("minimum", lambda x, y: paddle.minimum(x, y), data=ORDERED, exact=True)
elementwise_pow = binary(
    "elementwise_pow", lambda x, y: paddle.pow(x, y), [_SCALAR_CONSTANTS], fills=powers, data=["usual", "whole"]
)
floor_divide, remainder = division("floor_divide"), division("remainder")

equal, not_equal = comparison("equal", EVERY), comparison("not_equal", EVERY)
greater_equal, greater_than = comparison("greater_equal"), comparison("greater_than")
less_equal, less_than = comparison("less_equal"), comparison("less_than")
logical_and, logical_or = logic("logical_and", EVERY), logic("logical_or", EVERY)
logical_xor = logic("logical_xor", EVERY)
bitwise_and, bitwise_or = logic("bitwise_and", ["bool"]), logic("bitwise_or", ["bool"])
bitwise_xor = logic("bitwise_xor", ["bool"])


@op(
    "where",
    axes={"form": FORMS[:5], "data": ["usual", "nonfinite"]},
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    require=[undefined(lambda dtype, data: dtype in FLOATS or data == "usual")],
    exact=True,
    variants=[
        _IN_REGION,
        NhwcRegion(over={"form": ["trailing", "mutual"]}),
        Variant("large_integers", values={"dtype": "int64"}, fills=dict.fromkeys("xy", integers(-(2**45), 2**45))),
    ],
)
def where(case: Setup) -> Any:
    left, right = broadcast(case)
    x, y = case.input("x", left, values(case)), case.input("y", right, values(case))
    return paddle.where(case.input("condition", left, dtype="bool"), x, y)


def _on_axes_and_between(case: Setup) -> tuple[Fill | None, Fill | None]:
    """Return fills with some zeros. An angle there has no rounding to absorb, and the signs still vary."""
    fill = (lambda random, shape: quarters(random, shape) + 0.0) if case.data == "usual" else values(case)
    return fill, fill


@op("atan2", axes={"data": FINITE}, dtypes=FLOATS, dynamic=DYNAMIC, variants=[_IN_REGION])
def atan2(case: Setup) -> Any:
    shape, (first, second) = case.dims((3, 8, 9)), _on_axes_and_between(case)
    return paddle.atan2(case.input("y", shape, first), case.input("x", shape, second))


@op(
    "masked_fill",
    axes={"form": FORMS[:2]},
    dtypes=NUMBERS,
    dynamic=DYNAMIC,
    exact=True,
    variants=[refusable_tensor("value")],
)
def masked_fill(case: Setup) -> Any:
    shape, of_mask = broadcast(case)
    return paddle.masked_fill(case.input("x", shape), case.input("mask", of_mask, dtype="bool"), -7)


@op("add_n", error="sum", axes={"count": [3, 2]}, dtypes=NUMBERS, dynamic=DYNAMIC)
def add_n(case: Setup) -> Any:
    case.sums(case.count)
    return paddle.add_n([case.input(f"x{index}", case.dims((2, 3, 4))) for index in range(case.count)])
