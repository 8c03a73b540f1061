"""Records of normalizations, PReLU and matrix products. No parameter keeps its default initial value."""

from typing import Any

import numpy as np

from conformance.ops import (
    FLOATS,
    ComputedWeights,
    ConstantOperands,
    F,
    Fixed,
    LongAxis,
    NhwcRegion,
    ReusedValues,
    Setup,
    Variant,
    normal,
    op,
    paddle,
    undefined,
    uniform,
)
from conformance.ops.families import DYNAMIC, image, in_layout, past_fp16

SIZES = {"NCHW": (4, 5), "NHWC": (4, 5), "NCL": (7,), "NLC": (7,), "NCDHW": (2, 3, 4), "NDHWC": (2, 3, 4), "NC": ()}
AFFINE: dict[str, Any] = {"epsilon": [1e-5, 0.3], "scale": [True, False], "shift": [True, False]}
SPREADS = {"usual": normal(1.5, 0.5), "wide": normal(400.0, 100.0), "narrow": normal(0.004)}
"""Input distributions. In fp16, the squares of `wide` values overflow and those of `narrow` values underflow."""


def affine(case: Setup, size: int) -> dict[str, Any]:
    """Declare the optional scale and shift, and return them with the epsilon as a normalization's keyword arguments."""
    weight = case.weight("scale", (size,), normal(0.5, 1.0)) if case.scale else None
    return {"weight": weight, "bias": case.weight("shift", (size,)) if case.shift else None, "epsilon": case.epsilon}


def _batch_norm_in_mode(case: Setup) -> Any:
    """Call batch_norm with the two flags that together say whether it uses the batch's own statistics."""
    use_global_stats, trainable_statistics = map(bool, case.flags)
    statistics = [case.weight(name, (5,), uniform(0.5, 2.0)) for name in ("mean", "variance", "scale", "shift")]
    case.sums(24)
    settings = (True, 0.9, case.epsilon, "NCHW", use_global_stats, trainable_statistics)
    return paddle._C_ops.batch_norm(case.input("x", (2, 5, 3, 4)), *statistics, *settings)[0]


def _prelu_for_each_element(case: Setup) -> Any:
    return paddle._C_ops.prelu(case.input("x", (2, 3, 3, 3)), case.weight("slope", (1, 3, 3, 3)), "NCHW", "element")


_IN_REGION = NhwcRegion(over={"layout": ["NCHW", "NHWC"]})


@op(
    "batch_norm",
    axes={"layout": list(SIZES), **AFFINE},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    fixed=[Fixed("statistics"), Fixed("nhwc", {"layout": "NHWC"}, ["fp32"])],
    variants=[
        ComputedWeights(values={"epsilon": 0.3}, over=["scale", "shift"]),
        ComputedWeights(values={"dtype": "fp16"}, over={"layout": ["NHWC", "NC"]}),
        _IN_REGION,
        Variant("inference", call=_batch_norm_in_mode, over={"flags": [(0, 0), (1, 0), (1, 1)]}),
        Variant("training", call=_batch_norm_in_mode, values={"flags": (0, 1)}, may_refuse=True),
    ],
)
def batch_norm(case: Setup) -> Any:
    x = case.input("x", in_layout(case, image(case, 5, SIZES[case.layout])))
    mean, variance = case.weight("mean", (5,)), case.weight("variance", (5,), uniform(0.2, 3.0))
    return F.batch_norm(x, mean, variance, data_format=case.layout, **affine(case, 5))


@op(
    "layer_norm",
    error="norm",
    axes={"shape": [(2, 3, 24), (3, 9), (2, 3, 4, 5)], "axes": [1, 2], "data": list(SPREADS), **AFFINE}
    | {"epsilon": [1e-5, 9e-4]},  # Paddle rejects an epsilon above 0.001
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    require=[undefined(lambda shape, axes: len(shape) > axes)],
    fixed=[Fixed("wide_values", {"shape": (2, 3, 768), "data": "wide"})],
    variants=[
        ComputedWeights(values={"axes": 2}),
        Variant("three_axes", values={"shape": (2, 3, 4, 5), "axes": 3}),
        LongAxis(at=lambda n: {"shape": (2, n)}, values={"dtype": "fp16", "scale": False, "shift": False}),
    ],
)
def layer_norm(case: Setup) -> Any:
    normalized = case.shape[-case.axes :]
    case.sums(size := int(np.prod(normalized)))
    x = case.input("x", case.dims(case.shape, still=range(-case.axes, 0)), SPREADS[case.data])
    return F.layer_norm(x, list(normalized), **affine(case, size))


@op(
    "group_norm",
    error="norm",
    axes={"layout": list(SIZES)[:6], "groups": [2, 1, 6], "data": list(SPREADS), **AFFINE},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    variants=[ComputedWeights(), _IN_REGION],
)
def group_norm(case: Setup) -> Any:
    shape = image(case, 6, SIZES[case.layout], least=(4, 3, 2))
    case.sums(int(np.prod(shape[1:])) // case.groups)
    x = case.input("x", in_layout(case, shape), SPREADS[case.data])
    return F.group_norm(x, case.groups, data_format=case.layout, **affine(case, 6))


@op(
    "instance_norm",
    error="norm",
    axes={"layout": ["NCHW", "NCL", "NCDHW"], "data": list(SPREADS), **AFFINE},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    variants=[ComputedWeights()],
)
def instance_norm(case: Setup) -> Any:
    shape, given = image(case, 3, SIZES[case.layout], least=(4, 3, 2)), affine(case, 3)
    case.sums(int(np.prod(shape[2:])))
    return F.instance_norm(case.input("x", shape, SPREADS[case.data]), eps=given.pop("epsilon"), **given)


@op(
    "prelu",
    axes={"layout": list(SIZES), "slopes": [5, 1]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    variants=[ComputedWeights(), _IN_REGION, Variant("element", call=_prelu_for_each_element, may_refuse=True)],
)
def prelu(case: Setup) -> Any:
    x = case.input("x", in_layout(case, image(case, 5, SIZES[case.layout])))
    return F.prelu(x, case.weight("slope", (case.slopes,)), case.layout)


@op(
    "matmul",
    error="products",
    axes={
        "ranks": [(2, 2), (1, 1), (1, 2), (3, 1), (3, 2), (2, 4), (4, 3)],
        "transpose_x": [False, True],
        "transpose_y": [False, True],
        "depth": [7, 64],
        "constant": [False, True],
    },
    dynamic=DYNAMIC,
    fixed=[Fixed("sum4608", {"depth": 4608})],
    invalid=[past_fp16("y", constant=True)],
    variants=[
        Variant(
            "vector", over={"ranks": [(1, 3), (1, 4), (4, 1)], "transpose_y": [False, True], "dynamic": ["", "nd"]}
        ),
        ConstantOperands(
            over={"ranks": [(2, 2), (4, 3), (1, 2)], "transpose_x": [False, True], "transpose_y": [False, True]}
        ),
        ReusedValues(values={"constant": True, "transpose_y": True}),
        NhwcRegion(values={"ranks": (4, 3)}),
    ],
)
def matmul(case: Setup) -> Any:
    def operand(rank: int, outer: int, first: bool, batch: tuple[int, ...]) -> tuple[int, ...]:
        return (terms,) if rank == 1 else (*batch[4 - rank :], *((terms, outer) if first else (outer, terms)))

    terms = case.depth if case.constant else case.extent("d", case.depth)
    case.sums(terms)
    x = case.input("x", operand(case.ranks[0], case.extent("n", 3), case.transpose_x, (2, 3)))
    shape = operand(case.ranks[1], 5, not case.transpose_y, (2, 1))
    y = (case.weight if case.constant else case.input)("y", shape)
    return paddle.matmul(x, y, case.transpose_x, case.transpose_y)


@op("bmm", error="products", axes={"sizes": [(3, 7, 5), (1, 64, 1), (16, 1, 8)]}, dynamic=DYNAMIC)
def bmm(case: Setup) -> Any:
    n, rows, terms, columns = case.dims((2, *case.sizes))
    case.sums(terms)
    return paddle.bmm(case.input("x", (n, rows, terms)), case.input("y", (n, terms, columns)))


EQUATIONS = {
    "product": "ik,kj->ij",
    "attention": "nhik,nhjk->nhij",
    "outer": "i,j->ij",
    "dot": "nk,nk->n",
    "permute": "nik->kni",
    "total": "nik->i",
    "ellipsis": "...k,kj->...j",
}


@op(
    "einsum",
    error="products",
    axes={"equation": list(EQUATIONS)},
    dynamic=DYNAMIC,
    variants=[NhwcRegion(values={"equation": "attention"})],
)
def einsum(case: Setup) -> Any:
    sizes = dict(zip("nhijk", case.dims((2, 2, 3, 4, 9)), strict=True))
    operands = EQUATIONS[case.equation].partition("->")[0].replace("...", "ni").split(",")
    case.sums(sizes["k"] * sizes["n"])
    inputs = [case.input(f"x{i}", [sizes[letter] for letter in each]) for i, each in enumerate(operands)]
    return paddle.einsum(EQUATIONS[case.equation], *inputs)
