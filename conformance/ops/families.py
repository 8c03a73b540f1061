"""Helpers that op records share: shapes, input data, and complete records for elementwise ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from conformance.cases.fingerprint import AxisNames
from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    INTEGERS,
    Fill,
    Fixed,
    Invalid,
    Setup,
    TensorAttributes,
    Variant,
    integers,
    normal,
    op,
    paddle,
    undefined,
)
from conformance.precision import Array, Shape

NUMBERS = (*FLOATS, *INTEGERS)
EVERY = (*NUMBERS, "bool")
DYNAMIC = ("n", "nd")
SHAPES = [(3, 7), (), (37,), (2, 3, 4, 5), (2, 1, 3, 2, 3)]

# The values of the `data` axis. Only some ops have a defined result for NaN and infinity.
IEEE = ("usual", "large", "nonfinite")
"""For ops that move data, and for functions whose results are all defined by IEEE 754."""
ORDERED = ("usual", "large", "infinite")
"""For ops that select by comparison. NaN is left out, because Paddle's own kernels disagree about it."""
FINITE = ("usual", "large")
"""For formulas that may combine an infinity with a zero, depending on how they are written."""


def large(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw values up to the limit of fp16's range, so that a careless intermediate result overflows."""
    return random.choice([-1, 1], shape) * 10 ** random.uniform(0.5, 4.8, shape)


def distinct(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw up to 2,048 values that are all different even in bf16, so that sorting them has no ties."""
    ranks = random.permutation(2048)[: int(np.prod(shape))].reshape(shape)
    return (1 - ranks % 2 * 2) * (128 + ranks // 2 % 128) * 2.0 ** (ranks // 256 - 7)


def quarters(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw from a few multiples of 0.25, so that many values are equal, integers, or halfway between integers."""
    return np.asarray(random.randint(-14, 15, shape) / 4)


def values(case: Setup, usual: Fill | None = None) -> Fill | None:
    """Return the fill that the case's `data` axis names. `usual` is the fill for ordinary floats."""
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
    """Return a fill of integers that neither fp32 nor a narrower integer type can hold, or None for other dtypes."""
    return {"int32": integers(-(2**29), 2**29), "int64": integers(-(2**45), 2**45)}.get(case.dtype)


def moved(case: Setup, shape: Sequence[int], name: str = "x") -> Any:
    """Declare an input whose elements the op only moves or copies, so that its integers can be large."""
    return case.input(name, shape, wide(case))


@undefined
def fits(shape: Shape, axis: Any) -> bool:
    """Return whether `axis`, or each axis in a tuple, exists in `shape` with none named twice. For `require`."""
    axes = [] if axis is None else list(axis) if isinstance(axis, tuple) else [axis]
    return all(-len(shape) <= a < len(shape) for a in axes) and len({a % len(shape) for a in axes}) == len(axes)


@undefined
def can_vary(shape: Shape, dynamic: str) -> bool:
    """Return False for a dynamic scalar, which has no extent to vary. For `require`."""
    return bool(shape) or not dynamic


@undefined
def can_hold(dtype: str, data: str) -> bool:
    """Return whether `dtype` can represent the kind of data that `data` names. For `require`."""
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
    **more: Any,
) -> Op:
    """Return the record of the elementwise op `call(x, **axes)`, tested at ranks from 0 to 5. `more` goes to `op`."""
    names = AxisNames(axes or {})

    def record(case: Setup) -> Any:
        x = case.input("x", case.dims(case.shape), values(case, fill or normal(2.0)))
        return call(x, **{axis: getattr(case, axis) for axis in names})

    rules: list[Callable[..., bool]] = [can_vary, can_hold, *require]
    every = {"shape": SHAPES, "data": data, **(axes or {})}
    return op(name, axes=every, dtypes=dtypes, dynamic=DYNAMIC, require=rules, fixed=fixed, exact=exact, **more)(record)


def broadcast(case: Setup) -> tuple[Shape, Shape]:
    """Return two shapes that broadcast together in the way that the case's `form` axis names."""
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
    **more: Any,
) -> Op:
    """Return the record of the elementwise op `call(x, y)` in every form of broadcasting. `more` goes to `op`."""

    def record(case: Setup) -> Any:
        (left, right), (first, second) = broadcast(case), fills(case)
        x = case.input("x", left, first)
        return call(x, (case.weight if case.form == "weight" else case.input)("y", right, second))

    rules = [can_hold, undefined(lambda form, dynamic: form != "scalars" or not dynamic), *require]
    rules.append(lambda form, dtype: form != "weight" or dtype in FLOATS)
    axes = {"form": FORMS, "data": data}
    return op(name, axes=axes, dtypes=dtypes, dynamic=DYNAMIC, require=rules, exact=exact, **more)(record)


def in_layout(case: Setup, shape: Sequence[int]) -> Shape:
    """Reorder a channels-first shape to the layout that the case's `layout` axis names."""
    n, channels, *rest = shape
    return (n, *rest, channels) if case.layout.endswith("C") else (n, channels, *rest)


def image(case: Setup, channels: int, size: Sequence[int], least: Sequence[int] = (1, 1, 1), batch: int = 2) -> Shape:
    """Return a channels-first shape. Its batch varies with the `dynamic` letter `n`, and its size with `d`."""
    extents = (case.extent("d", each, floor) for each, floor in zip(size, least, strict=False))
    return case.extent("n", batch), channels, *extents


def raw(name: str, inputs: Mapping[str, Any], attributes: Mapping[str, Any], result: str = "Out", old: str = "") -> Any:
    """Call a Paddle op directly, to set attributes that saved models hold but Paddle's Python function never writes.

    `inputs` and `attributes` must be in the op's argument order, and use the names of Paddle 2.x programs. `result` is
    the name of the output in those programs, and `old` is the op's name there if it differs.
    """
    if paddle.framework.in_dynamic_or_pir_mode():
        return getattr(paddle._C_ops, name)(*inputs.values(), *attributes.values())
    helper, given = paddle.base.layer_helper.LayerHelper(name), {k: v for k, v in inputs.items() if v is not None}
    output = helper.create_variable_for_type_inference(next(iter(given.values())).dtype)
    helper.append_op(type=old or name, inputs=given, outputs={result: output}, attrs=dict(attributes))
    return output


def as_tensors(*operands: str, name: str = "tensor_attributes", over: Any = None, **values: Any) -> Variant:
    """Return cases in which these attributes are tensors, and all extents are dynamic."""
    return TensorAttributes(name, operands=operands, over=over, values={"dynamic": "nd", **values})


def refusable_tensor(*operands: str, **values: Any) -> Variant:
    """Return one case in which these attributes are tensors. A target may need them constant, and refuse it."""
    return TensorAttributes(f"tensor_{operands[0]}", operands=operands, over=(), values=values, may_refuse=True)


def past_fp16(weight: str, **values: Any) -> Invalid:
    """Return an invalid case with a weight that an fp32 model can hold but an fp16 engine cannot."""
    return Invalid("weight_range", "range", {"dtype": "fp16", **values}, weights={weight: 1e5})
