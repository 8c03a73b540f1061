"""Records of further elementwise ops on two tensors: shifts, closeness and gates."""

from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import FLOATS, INTEGERS, F, NhwcRegion, ReusedValues, Setup, Variant, integers, op, paddle, uniform
from conformance.ops.families import DYNAMIC, binary, quarters, refusable_tensor, wide
from conformance.precision import Array, Shape


def _masked(case: Setup) -> list[Any]:
    """The constant's sign decides that of the result."""
    x = case.input("x", (case.extent("n", 2), 5, 9), wide(case))
    return [x & paddle.full([], 255, case.dtype), x | paddle.full([], -256, case.dtype)]


@op(
    "integer_bits",
    axes={"kind": ["and", "or", "xor"], "other": [(5, 9), (9,), ()]},
    dtypes=INTEGERS,
    dynamic=["n"],
    exact=True,
    saved_as="bitwise_and",
    variants=[Variant("masked", call=_masked, over=["dtype"])],
)
def integer_bits(case: Setup) -> Any:
    every = integers(np.iinfo(case.dtype).min, np.iinfo(case.dtype).max)
    x, y = case.input("x", (case.extent("n", 2), 5, 9), every), case.input("y", case.other, every)
    return getattr(paddle, f"bitwise_{case.kind}")(x, y)


def shift(name: str) -> Op:
    def record(case: Setup) -> Any:
        shape, width = case.dims((5, 9), least=3), np.iinfo(case.dtype).bits

        def counts(random: np.random.RandomState, size: Shape) -> Array:
            return random.choice([-1, 0, 1, 2, 7, 20, width - 2, width - 1, width], size)

        x = case.input("x", shape, wide(case))
        return getattr(paddle, name)(x, case.input("y", shape[-case.rank :], counts))

    near_zero = Variant("near_zero", fills={"x": integers(-2, 2), "y": integers(0, 2)})
    return op(name, axes={"rank": [2, 1]}, dtypes=INTEGERS, dynamic=DYNAMIC, exact=True, variants=[near_zero])(record)


bitwise_left_shift, bitwise_right_shift = shift("bitwise_left_shift"), shift("bitwise_right_shift")
fmax = binary("fmax", lambda x, y: paddle.fmax(x, y), dtypes=FLOATS, exact=True)
fmin = binary("fmin", lambda x, y: paddle.fmin(x, y), dtypes=FLOATS, exact=True)


_TOLERANCES = refusable_tensor("rtol", "atol")


def _some_odd(random: np.random.RandomState, shape: Shape) -> Array:
    return random.choice([-2, -1, 0, 0.25, 1, 1.5, 2, np.nan, np.inf], shape)


@op(
    "isclose",
    axes={"nan": [False, True]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    exact=True,
    steps=True,
    variants=[_TOLERANCES],
)
def isclose(case: Setup) -> Any:
    shape = case.dims((12, 15), least=6)
    return paddle.isclose(case.input("x", shape, _some_odd), case.input("y", shape, _some_odd), 0.43, 0.2, case.nan)


def agreement(name: str) -> Op:
    def record(case: Setup) -> Any:
        x = case.input("x", case.dims((3, 4)), quarters)
        last = case.weight("last", (1,), integers(1, 2))
        others = [x * last, paddle.concat([x[:, :-1], x[:, -1:] + last], 1)]
        others += [paddle.concat([x, x], 1)] if name == "equal_all" and not case.dynamic else []
        return [getattr(paddle, name)(x, other) for other in others]

    # Paddle declares the wrong dtype for the result of `equal_all`, so no later op can read it.
    traits: dict[str, Any] = {"constant": [lambda dynamic: bool(dynamic)], "without": [ReusedValues, NhwcRegion]}
    traits["variants"] = [_TOLERANCES] if name == "allclose" else []
    return op(name, dtypes=FLOATS, dynamic=["n"], exact=True, steps=True, **traits)(record)


allclose, equal_all = agreement("allclose"), agreement("equal_all")


@op("blend", error="sum", axes={"share": [(), (5,)]}, dtypes=FLOATS, dynamic=["n"], saved_as="lerp")
def blend(case: Setup) -> Any:
    """The manual's example of a plugin has a record by the op's own name."""
    case.sums(3)
    shape = (case.extent("n", 3), 5)
    return paddle.lerp(case.input("x", shape), case.input("y", shape), case.input("share", case.share, uniform(-1, 2)))


@op("swiglu", axes={"halves": [False, True]}, dtypes=FLOATS, dynamic=["n"], cancels=True)
def swiglu(case: Setup) -> Any:
    shape = (case.extent("n", 3), 6)
    return F.swiglu(case.input("x", shape), None if case.halves else case.input("y", shape))
