"""Records of further reductions: products, extremes, logarithms of sums, distances and losses."""

from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import FLOATS, F, Fill, NhwcRegion, Setup, Variant, integers, normal, op, paddle, uniform
from conformance.ops.families import DYNAMIC, fits, refusable_tensor

_REDUCING: dict[str, Any] = {"shape": [(2, 3, 4), (7,)], "axis": [1, None, -1, (0, -1)], "keepdim": [False, True]}


def reduction(name: str, fill: Fill, **traits: Any) -> Op:
    def record(case: Setup) -> Any:
        shape = case.dims(case.shape)
        case.sums(int(np.prod(shape if case.axis is None else np.take(shape, case.axis))))
        return getattr(paddle, name)(case.input("x", shape, fill), case.axis, keepdim=case.keepdim)

    variants = [refusable_tensor("axis")] if name == "prod" else []
    return op(name, axes=_REDUCING, dtypes=FLOATS, dynamic=DYNAMIC, require=[fits], variants=variants, **traits)(record)


amax = reduction("amax", normal(), exact=True)
amin = reduction("amin", normal(), exact=True)
prod = reduction("prod", uniform(0.7, 1.35), error="sum")
logsumexp = reduction("logsumexp", normal(3.0, 100.0), error="sum", cancels=True)  # the plain formula would overflow


@op(
    "log_softmax",
    error="sum",
    axes={"shape": [(2, 3, 4, 5), (19,)], "axis": [-1, 0, 1], "data": ["usual", "offset", "wide"]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    require=[fits],
    variants=[NhwcRegion(any_layout=True)],
    cancels=True,
)
def log_softmax(case: Setup) -> Any:
    shape = case.dims(case.shape)
    case.sums(shape[case.axis])
    fill = {"usual": normal(2.0), "offset": normal(4.0, 100.0), "wide": normal(40.0)}[case.data]
    return F.log_softmax(case.input("x", shape, fill), case.axis)


@op("dist", error="sum", axes={"p": [2.0, 1.0, 3.0, np.inf]}, dtypes=FLOATS, dynamic=DYNAMIC)
def dist(case: Setup) -> Any:
    rows, columns = case.dims((3, 5))
    case.sums(rows * columns)
    return paddle.dist(case.input("x", (rows, columns)), case.input("y", (columns,)), case.p)


@op(
    "cross_entropy_with_softmax",
    error="sum",
    axes={"label": ["hard", "ignored", "soft"], "axis": [-1, 1], "softmax": [True, False]},
    variants=[Variant("far_logits", fills={"x": normal(40.0)}, over={"label": ["hard", "soft"]})],
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    cancels=True,
)
def cross_entropy(case: Setup) -> Any:
    shape = list(case.dims((2, 4, 5), still=[case.axis]))
    case.sums(shape[case.axis])
    x = case.input("x", shape, normal(2.0) if case.softmax else uniform(0.05, 0.9))
    if case.label == "soft":
        label = case.input("label", shape, uniform(0.0, 0.5))
    else:
        shape[case.axis] = 1
        label = case.input("label", shape, integers(0, 4), dtype="int64")
    ignored = 2 if case.label == "ignored" else -100
    results = paddle._C_ops.cross_entropy_with_softmax(
        x, label, case.label == "soft", case.softmax, True, ignored, case.axis
    )
    return results if case.softmax else results[1]


@op("dot", error="sum", axes={"shape": [(3, 7), (19,)]}, dtypes=FLOATS, dynamic=DYNAMIC)
def dot(case: Setup) -> Any:
    shape = case.dims(case.shape)
    case.sums(shape[-1])
    return paddle.dot(case.input("x", shape), case.input("y", shape))


@op("mv", error="sum", dtypes=FLOATS, dynamic=["n"])
def mv(case: Setup) -> Any:
    case.sums(7)
    return paddle.mv(case.input("x", (case.extent("n", 5), 7)), case.input("vector", (7,)))


@op("addmm", error="products", axes={"addend": [(3, 5), (5,)], "alpha": [0.7, 1.0], "beta": [-2.0, 1.0]}, dtypes=FLOATS)
def addmm(case: Setup) -> Any:
    case.sums(8)
    x, y = case.input("x", (3, 7)), case.weight("y", (7, 5))
    return paddle.addmm(case.input("addend", case.addend), x, y, beta=case.beta, alpha=case.alpha)


@op("mean_all", error="sum", dtypes=FLOATS, dynamic=DYNAMIC)
def mean_all(case: Setup) -> Any:
    case.sums(60)
    return paddle._C_ops.mean_all(case.input("x", case.dims((2, 3, 4)), normal(1.0, 0.5)))


@op(
    "cumprod",
    error="sum",
    axes={"shape": [(2, 4, 5), (9,)], "axis": [-1, 0, 1]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    require=[fits],
)
def cumprod(case: Setup) -> Any:
    case.sums(20)
    return paddle.cumprod(case.input("x", case.dims(case.shape), uniform(-1.4, 1.4)), case.axis)
