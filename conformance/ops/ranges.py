"""Records of values outside fp16's range that a model may hold all the same: masks, and results of ops in fp32."""

from typing import Any

from conformance.cases.variants.kept import kept_in_fp32
from conformance.ops import F, Setup, normal, op, paddle

_MASKS = {
    "fill": lambda x, mask, low: x.masked_fill(mask, low),
    "where": lambda x, mask, low: paddle.where(mask, paddle.full_like(x, low), x),
    "bound": lambda x, mask, low: paddle.clip(x - mask.astype(x.dtype), low, 1.0),
}


@op(
    "masked_scores",
    axes={"form": list(_MASKS), "low": [-1e9, -3e38, float("-inf")]},
    dtypes=["fp16", "fp32"],
    deep=True,
    marks=["model"],  # only in a model is such a constant clamped
)
def masked_scores(case: Setup) -> Any:
    x = case.input("x", (4, 6))
    mask = case.input("mask", (4, 6), lambda random, shape: random.rand(*shape).argsort(1) < 2, dtype="bool")
    scores = _MASKS[case.form](x, mask, case.low)
    return [F.softmax(scores), scores] if case.low == float("-inf") else F.softmax(scores)


@op(
    "kept_chain",
    axes={"between": ["nothing", "reshape", "transpose"], "layout": ["NCHW", "NHWC"]},
    dtypes=["fp16"],
    deep=True,
)
def kept_chain(case: Setup) -> Any:
    """Pass values that fp16 cannot hold from one op in fp32 to the next."""
    x = case.input("x", (2, 4, 4, 4), normal(300.0))
    large, small = case.weight("large", (4, 4, 1, 1), normal(300.0)), case.weight("small", (4, 3), normal(1e-3))
    with kept_in_fp32():
        y = F.conv2d(x, large, data_format=case.layout)
        y = y.reshape([8, -1, 4]) if case.between == "reshape" else y
        y = y.transpose([0, 2, 1, 3]) if case.between == "transpose" else y
        return paddle.matmul(y, small)
