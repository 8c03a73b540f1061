"""Records of ops that create a tensor. Each result is joined to an input, since an engine needs one."""

from typing import Any

import numpy as np

from conformance.ops import INTEGERS, ConstantOperands, F, NhwcRegion, Setup, Variant, integers, op, paddle
from conformance.ops.families import EVERY, moved, refusable_tensor

_NO_OPERANDS = [ConstantOperands, NhwcRegion]


def _numbers(case: Setup, count: int) -> np.ndarray:
    """Return different numbers that need all of the dtype: fractions, or integers that fp32 cannot hold."""
    steps = np.arange(count)
    by_dtype = {"bool": steps % 3 == 0, "int32": 2**29 + 1 - steps, "int64": -(2**45) - 1 + steps}
    return by_dtype.get(case.dtype, steps * 0.375 - 1.125)


def _before(created: Any, x: Any) -> Any:
    return paddle.concat([created, x])


@op("full", dtypes=EVERY, exact=True, without=_NO_OPERANDS)
def full(case: Setup) -> Any:
    x = moved(case, (2, 3))
    return _before(paddle.full([4, 3], _numbers(case, 1).item(), x.dtype), x)


def _folded_into_attribute(case: Setup) -> Any:
    """Compute the shifts of a roll from constants. A converter needs their values, so it must fold every step."""
    first = paddle.assign(np.array([[1.5, -2.5]], "float32")).transpose([1, 0]).astype("int64").squeeze(1)
    second = paddle.assign(paddle.full([2], 3, "int64"))
    shifts = paddle.stack([first, second], 1).unsqueeze(0).reshape([4])
    return paddle._C_ops.roll(moved(case, (4, 5, 6, 7)), shifts, [0, 1, 2, 3])


@op(
    "assign_value",
    dtypes=EVERY,
    exact=True,
    variants=[Variant("folded", call=_folded_into_attribute)],
    without=_NO_OPERANDS,
)
def assign_value(case: Setup) -> Any:
    x = moved(case, (2, 3))
    return _before(paddle.assign(_numbers(case, 12).reshape(4, 3).astype(x.dtype.name.lower())), x)


@op(
    "full_with_tensor",
    axes={"value": ["number", "tensor"]},
    dtypes=["fp32", "fp16", "int32"],
    dynamic=["nd"],
    exact=True,
    without=_NO_OPERANDS,
    variants=[refusable_tensor("value")],
)
def full_with_tensor(case: Setup) -> Any:
    x = moved(case, case.dims((2, 3)))
    value = moved(case, (1,), "value") if case.value == "tensor" else -7
    return _before(paddle.full([4, paddle.shape(x)[1]], value, x.dtype), x)


@op("share_data", dtypes=["fp32", "fp16", "int32"], exact=True, variants=[NhwcRegion(any_layout=True)])
def share_data(case: Setup) -> Any:
    x = moved(case, case.dims((2, 3, 4, 5)))
    return x if paddle.in_dynamic_mode() else paddle._C_ops.share_data_(x)


@op("full_int_array", dtypes=["int64"], exact=True, without=_NO_OPERANDS)
def full_int_array(case: Setup) -> Any:
    created = paddle._C_ops.full_int_array([3, -1, 2**40], paddle.int64, paddle.CPUPlace())
    return _before(created, moved(case, (2,)))


@op("empty", dtypes=["fp32", "int32"], dynamic=["n"], exact=True, without=_NO_OPERANDS)
def empty(case: Setup) -> Any:
    """Its elements are not defined, so only its shape is used."""
    x = moved(case, case.dims((2, 3)))
    return _before(paddle.ones_like(paddle.empty([paddle.shape(x)[0] + 1, 3], x.dtype)), x)


@op(
    "full_batch_size_like",
    axes={"source": [0, 1], "axis": [0, 1]},
    dtypes=["fp32", "fp16", "int32"],
    dynamic=["nd"],
    exact=True,
    without=_NO_OPERANDS,
)
def full_batch_size_like(case: Setup) -> Any:
    x = moved(case, case.dims((2, 5)))
    shape = [3, 3]
    shape[case.axis] = -1
    created = paddle._C_ops.full_batch_size_like(x, shape, x.dtype, -7, case.source, case.axis, paddle.CPUPlace())
    return [_before(created.flatten(), x.flatten()), paddle.shape(created)]


@op(
    "eye",
    axes={"more": [0, 2]},
    dtypes=["fp32", "fp16", "int32"],
    dynamic=["n"],
    exact=True,
    without=_NO_OPERANDS,
    variants=[refusable_tensor("num_rows", "num_columns")],
)
def eye(case: Setup) -> Any:
    x = moved(case, (3, case.extent("n", 4)))
    columns = paddle.shape(x)[1] if case.dynamic else 4
    return _before(paddle.eye(columns + case.more, columns, x.dtype), x)


@op(
    "linspace",
    axes={"count": [7, 1, 2]},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    without=_NO_OPERANDS,
    variants=[refusable_tensor("start", "stop", "number")],
)
def linspace(case: Setup) -> Any:
    x = case.input("x", (case.extent("n", case.count),))
    if not case.dynamic:
        return paddle.linspace(-1.5, 4.0, case.count, x.dtype) + x
    start, stop = case.input("start", (1,)), case.input("stop", (1,))
    return paddle.linspace(start, stop, paddle.shape(x).astype("int32"), x.dtype) + x


@op(
    "sequence_mask",
    axes={"shape": [(5,), (2, 3)], "to": ["int64", "bool", "float32"]},
    dtypes=INTEGERS,
    dynamic=["n"],
    exact=True,
    variants=[
        refusable_tensor("max_len"),
        Variant("longest", call=lambda case: F.sequence_mask(case.input("x", (5,), integers(0, 8))), may_refuse=True),
    ],
)
def sequence_mask(case: Setup) -> Any:
    return F.sequence_mask(case.input("lengths", case.dims(case.shape), integers(0, 8)), 6, case.to)
