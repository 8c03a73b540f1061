"""What records of one kind share: their shapes, their data, and the whole of a pointwise op's record."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.matrix.record import Op
from conformance.ops import FLOATS, INTEGERS, Fill, Fixed, Invalid, Setup, integers, normal, op, paddle
from conformance.precision import Array, Shape

NUMBERS = (*FLOATS, *INTEGERS)
EVERY = (*NUMBERS, "bool")
DYNAMIC = ("n", "nd")
SHAPES = [(3, 7), (), (37,), (2, 3, 4, 5), (2, 1, 3, 2, 3)]

# Which data an op is given. The answer to NaN and infinity is defined only for some.
IEEE = ("usual", "large", "nonfinite")
"""For ops that move data, and functions whose every result IEEE 754 defines."""
ORDERED = ("usual", "large", "infinite")
"""For ops that choose by comparing. Paddle's own kernels disagree on what they make of NaN."""
FINITE = ("usual", "large")
"""For formulas in which an infinity can meet a zero, depending on how they are written."""


def large(random: np.random.RandomState, shape: Shape) -> Array:
    """Up to the end of fp16's range, so that a careless intermediate overflows."""
    return random.choice([-1, 1], shape) * 10 ** random.uniform(0.5, 4.8, shape)


def distinct(random: np.random.RandomState, shape: Shape) -> Array:
    """No two alike, even in bf16, so that an order has no ties. Up to 2,048 elements."""
    ranks = random.permutation(2048)[: int(np.prod(shape))].reshape(shape)
    return (1 - ranks % 2 * 2) * (128 + ranks // 2 % 128) * 2.0 ** (ranks // 256 - 7)


def quarters(random: np.random.RandomState, shape: Shape) -> Array:
    """Few values, so that many are equal, whole, or half-way between whole."""
    return np.asarray(random.randint(-14, 15, shape) / 4)


def values(case: Setup, usual: Fill | None = None) -> Fill | None:
    """The fill that the case's `data` axis asks for."""
    if case.dtype not in FLOATS:
        return wide(case) if case.data == "large" else None
    if case.data in ("usual", "large"):
        return large if case.data == "large" else usual
    odd = [np.inf, -np.inf, 0.0, -1.0] + [np.nan] * (case.data == "nonfinite")
    base = usual or normal()
    return lambda random, shape: np.where(
        random.random_sample(shape) < 0.3, random.choice(odd, shape), base(random, shape)
    )


def wide(case: Setup) -> Fill | None:
    """Integers that neither fp32 nor a narrower integer holds."""
    return {"int32": integers(-(2**29), 2**29), "int64": integers(-(2**45), 2**45)}.get(case.dtype)


def moved(case: Setup, shape: Sequence[int], name: str = "x") -> Any:
    """An input that is only moved about."""
    return case.input(name, shape, wide(case))


def fits(shape: Shape, axis: Any) -> bool:
    """A constraint: the axis, or each of several, exists in the shape, and none is named twice."""
    axes = [] if axis is None else list(axis) if isinstance(axis, tuple) else [axis]
    return all(-len(shape) <= a < len(shape) for a in axes) and len({a % len(shape) for a in axes}) == len(axes)


def can_vary(shape: Shape, dynamic: str) -> bool:
    return bool(shape) or not dynamic


def can_hold(dtype: str, data: str) -> bool:
    return dtype in FLOATS or data == "usual" or (data == "large" and dtype != "bool")


def unary(
    name: str,
    call: Callable[..., Any],
    axes: Mapping[str, Sequence[Any]] | None = None,
    *,
    fill: Fill | None = None,
    data: Sequence[str] = IEEE,
    dtypes: Sequence[str] = FLOATS,
    require: Sequence[Callable[..., bool]] = (),
    fixed: Sequence[Fixed] = (),
    exact: bool = False,
) -> Op:
    """The record of `call(x, **axes)`, at ranks from 0 to 5."""
    names = list(axes or {})

    def record(case: Setup) -> Any:
        x = case.input("x", case.dims(case.shape), values(case, fill or normal(2.0)))
        return call(x, **{axis: getattr(case, axis) for axis in names})

    rules: list[Callable[..., bool]] = [can_vary, can_hold, *require]
    every = {"shape": SHAPES, "data": data, **(axes or {})}
    return op(name, axes=every, dtypes=dtypes, dynamic=DYNAMIC, require=rules, fixed=fixed, exact=exact)(record)


def broadcast(case: Setup) -> tuple[Shape, Shape]:
    """Two shapes that go together in the way that the case's `form` axis names."""
    a, b, c, d = case.dims((2, 3, 4, 5))
    return {
        "same": ((a, b, c), (a, b, c)),
        "trailing": ((a, b, c, d), (d,)),
        "leading": ((c, 1), (a, b, c, d)),
        "mutual": ((a, 1, c, 1), (b, 1, d)),
        "scalar": ((a, d), ()),
        "scalars": ((), ()),
        "weight": ((a, 3, c, d), (3, 1, 1)),
    }[case.form]


FORMS = ["same", "trailing", "leading", "mutual", "scalar", "scalars", "weight"]


def binary(
    name: str,
    call: Callable[[Any, Any], Any],
    *,
    fills: Callable[[Setup], tuple[Fill | None, Fill | None]] = lambda case: (values(case), values(case)),
    data: Sequence[str] = IEEE,
    dtypes: Sequence[str] = NUMBERS,
    require: Sequence[Callable[..., bool]] = (),
    exact: bool = False,
) -> Op:
    """The record of `call(x, y)`, with every form of broadcasting."""

    def record(case: Setup) -> Any:
        (left, right), (first, second) = broadcast(case), fills(case)
        x = case.input("x", left, first)
        return call(x, (case.weight if case.form == "weight" else case.input)("y", right, second))

    rules = [can_hold, lambda form, dynamic: form != "scalars" or not dynamic, *require]
    rules.append(lambda form, dtype: form != "weight" or dtype in FLOATS)
    return op(name, axes={"form": FORMS, "data": data}, dtypes=dtypes, dynamic=DYNAMIC, require=rules, exact=exact)(
        record
    )


def in_layout(case: Setup, shape: Sequence[int]) -> Shape:
    """A channels-first shape in the order of the case's `layout` axis."""
    n, channels, *rest = shape
    return (n, *rest, channels) if case.layout.endswith("C") else (n, channels, *rest)


def image(case: Setup, channels: int, size: Sequence[int], least: Sequence[int] = (1, 1, 1), batch: int = 2) -> Shape:
    """A channels-first shape whose batch varies under the letter `n`, and its size under `d`."""
    extents = (case.extent("d", each, floor) for each, floor in zip(size, least, strict=False))
    return case.extent("n", batch), channels, *extents


def raw(name: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any], result: str = "Out", old: str = "") -> Any:
    """Call an op itself, where Paddle's Python function never writes attributes that saved models hold.

    The arguments stand in the op's order, under their names in programs of 2.x. `old` is the op's own name there.
    """
    if paddle.framework.in_dynamic_or_pir_mode():
        return getattr(paddle._C_ops, name)(*inputs.values(), *attributes.values())
    helper, given = paddle.base.layer_helper.LayerHelper(name), {k: v for k, v in inputs.items() if v is not None}
    output = helper.create_variable_for_type_inference(next(iter(given.values())).dtype)
    helper.append_op(type=old or name, inputs=given, outputs={result: output}, attrs=dict(attributes))
    return output


def past_fp16(weight: str, **values: Any) -> Invalid:
    """A model in fp32 may hold a weight that an fp16 engine cannot."""
    return Invalid("weight_range", "range", {"dtype": "fp16", **values}, weights={weight: 1e5})
