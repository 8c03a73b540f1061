from typing import Any

from conformance.ops import F, Setup, op


@op(
    "add_relu",
    axes={"shape": [(2, 8, 5, 7), (3, 37)]},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    routes=["plugin"],
    pattern=True,
)
def add_relu(case: Setup) -> Any:
    shape = case.dims(case.shape)
    return F.relu(case.input("x", shape) + case.input("skip", shape))
