"""Records of ops that write elements by index. Where one update replaces another, Paddle leaves their order open."""

from typing import Any

import numpy as np

from conformance.ops import FLOATS, INTEGERS, Fill, Setup, Variant, integers, op, paddle, undefined, uniform
from conformance.ops.families import DYNAMIC, moved
from conformance.precision import Array, Shape

_DTYPES = [*FLOATS, "int32"]


def different(extent: int, axis: int = 0, negative: bool = False) -> Fill:
    """Return a fill of indices below `extent`, of which none comes twice along `axis`."""

    def fill(random: np.random.RandomState, shape: Shape) -> Array:
        full = [extent if at == axis % len(shape) else size for at, size in enumerate(shape)]
        indices = np.argsort(random.random_sample(full), axis).take(range(shape[axis]), axis)
        return indices - extent * negative * random.randint(0, 2, shape)

    return fill


@op("index_sample", axes={"index": INTEGERS}, dtypes=_DTYPES, dynamic=DYNAMIC, exact=True)
def index_sample(case: Setup) -> Any:
    rows, columns = case.dims((3, 7))
    return paddle.index_sample(
        moved(case, (rows, columns)), case.input("index", (rows, 4), integers(0, columns), dtype=case.index)
    )


@op(
    "scatter",
    error="sum",
    axes={"shape": [(5, 3), (5,), (5, 2, 3)], "overwrite": [True, False], "index": INTEGERS},
    dtypes=_DTYPES,
    dynamic=DYNAMIC,
)
def scatter(case: Setup) -> Any:
    rows, *rest = case.dims(case.shape, least=4)
    case.sums(4)
    index = case.input("index", (4,), different(rows) if case.overwrite else integers(1, 4), dtype=case.index)
    return paddle.scatter(case.input("x", (rows, *rest)), index, case.input("updates", (4, *rest)), case.overwrite)


@op(
    "scatter_nd_add",
    error="sum",
    axes={"depth": [2, 1, 3], "picks": [(9,), (2, 4)], "index": INTEGERS},
    dtypes=_DTYPES,
    dynamic=DYNAMIC,
)
def scatter_nd_add(case: Setup) -> Any:
    shape, picks = case.dims((2, 3, 4)), case.dims(case.picks)
    case.sums(int(np.prod(picks)))
    extents = np.array(shape[: case.depth])
    index = case.input(
        "index", (*picks, case.depth), lambda random, size: random.randint(-extents, extents, size), dtype=case.index
    )
    return paddle.scatter_nd_add(case.input("x", shape), index, case.input("updates", (*picks, *shape[case.depth :])))


def _put_by_masks(case: Setup) -> Any:
    """Write by a mask in the ways that need the number of its true elements."""

    def mask(name: str) -> Any:
        return case.input(name, (4,), lambda random, shape: random.permutation(4) < 2, dtype="bool")

    indices = [mask("rows")]
    if case.given != "values":
        indices.append(mask("columns") if case.given == "two_masks" else paddle.to_tensor([3, 0]))
    value = case.input("value", (2, 4) if case.given == "values" else (1,))
    return paddle.index_put(case.input("x", (4, 4)), indices, value)


def _combine_few(case: Setup) -> Any:
    index = case.input("index", (case.rows, 3), integers(0, 4), dtype="int64")
    values = case.input("values", (case.rows, 3))
    return paddle.put_along_axis(case.input("x", (4, 4)), index, values, 1, case.reduce, True, False)


@op(
    "index_put",
    error="sum",
    axes={"by": ["rows", "pairs", "grid", "mask"], "accumulate": [False, True]},
    variants=[Variant("masks", call=_put_by_masks, over={"given": ["values", "two_masks", "mixed"]}, may_refuse=True)],
    dtypes=_DTYPES,
    dynamic=DYNAMIC,
)
def index_put(case: Setup) -> Any:
    shape = case.dims((4, 5, 2), least=3)
    case.sums(6)
    x = case.input("x", shape)
    if case.by == "mask":
        return paddle.index_put(
            x, [case.input("mask", shape[:2], dtype="bool")], case.input("value", (1,)), case.accumulate
        )

    def index(axis: int, size: Shape) -> Any:
        fill = integers(-2, 2) if case.accumulate else different(shape[axis], negative=True)
        return case.input(f"index{axis}", size, fill, dtype="int64")

    if case.by == "rows":
        return paddle.index_put(x, [index(0, (3,))], case.input("value", (3, *shape[1:])), case.accumulate)
    rows = index(0, (3,) if case.by == "pairs" else (2, 1))
    return paddle.index_put(x, [rows, index(1, (3,))], case.input("value", (3, shape[2])), case.accumulate)


@op(
    "put_along_axis",
    error="sum",
    axes={"axis": [1, 0, -1], "reduce": ["assign", "add", "mul", "amax", "amin", "mean"], "own": [True, False]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    require=[undefined(lambda reduce, own: own or reduce != "assign")],
    variants=[
        Variant("few_rows", call=_combine_few, values={"rows": 1}, over={"reduce": ["assign", "add"]}, may_refuse=True),
        Variant("integers", call=_combine_few, values={"rows": 4, "dtype": "int32"}, over={"reduce": ["add", "mul"]}),
        Variant(
            "integers",
            call=_combine_few,
            values={"rows": 4, "dtype": "int32"},
            over={"reduce": ["amax", "mean"]},
            may_refuse=True,
        ),
    ],
)
def put_along_axis(case: Setup) -> Any:
    shape = case.dims((4, 4, 5), least=3)
    picks = [3 if axis == case.axis % 3 else size for axis, size in enumerate(shape)]
    case.sums(4)
    extent = shape[case.axis]
    index = case.input(
        "index", picks, different(extent, case.axis) if case.reduce == "assign" else integers(0, extent), dtype="int64"
    )
    x, values = case.input("x", shape), case.input("values", picks, uniform(-2.0, 2.0))
    return paddle.put_along_axis(x, index, values, case.axis, case.reduce, case.own, False)
