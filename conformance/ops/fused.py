"""Ops that TensorRT fuses into one kernel, where it may compute them otherwise than it does alone."""

from typing import Any

from conformance.ops import FLOATS, F, Setup, normal, op, paddle


@op(
    "epilogue",
    axes={
        "function": ["relu", "sigmoid", "tanh", "gelu", "swish", "hardswish", "softplus", "elu"],
        "after": ["matmul", "conv2d"],
    },
    dtypes=FLOATS,
    deep=True,
)
def epilogue(case: Setup) -> Any:
    """A short sum, a bias and an activation."""
    if case.after == "matmul":
        y = paddle.matmul(case.input("x", (8, 16)), case.weight("weight", (16, 32), normal(0.25)))
        y = y + case.weight("bias", (32,), normal(0.3))
    else:
        filters, bias = case.weight("weight", (8, 16, 1, 1), normal(0.25)), case.weight("bias", (8,), normal(0.3))
        y = F.conv2d(case.input("x", (1, 16, 4, 8)), filters, bias)
    return getattr(F, case.function)(y)
