"""Records of ops whose number of results depends on the data."""

from typing import Any

import numpy as np

from conformance.ops import PAST_UINT16, F, LongAxis, NhwcRegion, ReusedValues, Setup, Variant, integers, op, paddle
from conformance.ops.counts import CROPS, OF_SELECTIONS
from conformance.ops.families import DYNAMIC, moved, quarters
from conformance.ops.padded_forms import PADDED_FORMS
from conformance.precision import Array, Shape

NO_STACKING = [ReusedValues, NhwcRegion]
"""Those variants put ops after the result that read across its rows."""


def _zeros(random: np.random.RandomState, shape: Shape) -> Array:
    return np.zeros(shape)


def _along_columns(rows: Any) -> list[Any]:
    ranked = rows + paddle.arange(6).astype(rows.dtype) / 64  # no two are equal
    return [
        *((rows > 0).all(1), (rows > 0).any(1), rows.argmax(1), rows.argmin(1), ranked.argsort(1), rows.cumsum(1)),
        *(rows.flip(1), rows.min(1), rows.sum(1), rows[:, :2].mean(1), rows[:, :3].prod(1), rows[:, ::2]),
        *(rows.index_select(paddle.to_tensor([4, 1]), 1), rows.gather(paddle.to_tensor([3]), 1), rows.norm(1, 1)),
        *(*ranked.topk(2), *rows.split([2, 4], 1), *rows.split(2, 1), *rows[:, :2].unbind(1), *rows[:, :2].unstack(1)),
    ]


def _unique_rows(case: Setup) -> Any:
    return paddle.unique(case.input("x", (9, 2), integers(0, 2)), axis=0)


def _rows_of_mask(case: Setup) -> Any:
    """Pick rows by a mask, and put them through ops that treat each row by itself."""
    x = case.input("x", (case.extent("n", 9), 6), quarters)
    rows = x[x[:, 0] > 0]
    weight = case.weight("weight", (6, 4), integers(-2, 3))
    return {
        "plain": lambda: rows,
        "pointwise": lambda: F.relu(rows) * 2 + rows - weight[:, 0],
        "columns": lambda: paddle.concat([rows[:, 4:], rows[:, :1]], 1),
        "stacked": lambda: paddle.stack([rows[:, 1], rows[:, 0]], -1).unsqueeze(1).transpose([0, 2, 1]),
        "reshaped": lambda: rows.reshape([-1, 2, 3]).max(-1).flatten(1),
        "product": lambda: paddle.matmul(rows, weight),
        "gathered": lambda: paddle.gather(x, paddle.nonzero(x[:, 1] > 0).squeeze(1)),
        "along": lambda: _along_columns(rows),
        "looked_up": lambda: F.embedding((rows[:, 1] > 0).astype("int64"), weight),
        "selected": lambda: paddle.masked_select(x, x > 0).reshape([-1]) * weight[0, :1],
        "pooled": lambda: F.max_pool2d(rows.reshape([-1, 1, 2, 3]), 2, 1) - weight[:1, :2].reshape([1, 1, 1, 2]),
        "summed": lambda: rows.sum(0),
        "first": lambda: rows[:2],
        "last": lambda: rows[-1],
        "flat": lambda: rows.reshape([-1]),
        "turned": lambda: rows.transpose([1, 0]),
        "joined": lambda: paddle.concat([rows, x]),
        "flattened": lambda: rows.flatten(),
        "accumulated": lambda: rows.cumsum(),
        "largest": lambda: (-rows[:, :1]).argmax(),
        "multiplied": lambda: paddle.matmul(rows, rows * 0 + 1, transpose_x=True),
        "left": lambda: paddle.matmul(rows[:, :1], weight[:1], transpose_x=False).matmul(weight[:, :4], False, True)[
            ::-1
        ],
        "outer": lambda: rows[:, 0] + weight[:, :1],
        "padded": lambda: F.pad(rows, [0, 1, 0, 0]),
        "counted": lambda: paddle.shape(rows),
    }[case.then]()


_ROW_BY_ROW = ["plain", "pointwise", "columns", "stacked", "reshaped", "product", "gathered"]
_ROW_BY_ROW += ["along", "looked_up", "selected", "pooled"]
_ACROSS_ROWS = ["summed", "first", "last", "flat", "turned", "joined", "counted", "flattened", "accumulated"]
_ACROSS_ROWS += ["largest", "multiplied", "left", "outer", "padded"]


@op(
    "nonzero",
    axes={"shape": [(3, 7), (19,), (2, 3, 4, 2)]},
    dtypes=["fp32", "fp16", "bf16", "int32", "bool"],
    dynamic=DYNAMIC,
    exact=True,
    picks="set",
    variants=[
        Variant("none", fills={"x": _zeros}, constant=True),
        Variant("then", call=_rows_of_mask, over={"then": _ROW_BY_ROW, "dynamic": ["", "n"]}),
        Variant("then", call=_rows_of_mask, over={"then": _ACROSS_ROWS}, may_refuse=True),
        LongAxis(at=lambda n: {"shape": (n,)}, lengths=[PAST_UINT16], values={"dtype": "bool"}),
        *OF_SELECTIONS,
    ],
    without=NO_STACKING,
)
def nonzero(case: Setup) -> Any:
    fill = None if case.dtype == "bool" else integers(-1, 2)
    return paddle.nonzero(case.input("x", case.dims(case.shape), fill))


@op(
    "across_rows",
    axes={"then": _ACROSS_ROWS},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    require=[lambda then, dynamic: then not in ("last", "largest") or not dynamic],  # the smallest may have no row
    deep=True,
    variants=[CROPS, PADDED_FORMS],
)
def across_rows(case: Setup) -> Any:
    """Ops across rows whose number depends on the data. Unlike the same variant of `nonzero`, these are built."""
    return _rows_of_mask(case)


@op(
    "masked_select",
    axes={"broadcast": ["neither", "mask", "x"]},
    dtypes=["fp32", "fp16", "bf16", "int64"],
    dynamic=DYNAMIC,
    exact=True,
    picks="set",
    without=NO_STACKING,
)
def masked_select(case: Setup) -> Any:
    shape = case.dims((2, 3, 5))
    x = moved(case, shape[1:] if case.broadcast == "x" else shape)
    return paddle.masked_select(x, case.input("mask", shape[1:] if case.broadcast == "mask" else shape, dtype="bool"))


@op(
    "unique",
    axes={"shape": [(3, 7), (19,)], "results": ["all", "values"], "index": ["int64", "int32"]},
    dtypes=["fp32", "fp16", "int32"],
    dynamic=DYNAMIC,
    exact=True,
    picks="set",
    variants=[Variant("rows", call=_unique_rows, may_refuse=True)],
    without=NO_STACKING,
)
def unique(case: Setup) -> Any:
    wanted = [case.results == "all"] * 3
    return paddle.unique(case.input("x", case.dims(case.shape), integers(-4, 5)), *wanted, dtype=case.index)
