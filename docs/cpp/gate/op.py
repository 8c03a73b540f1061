from typing import Any

from conformance.ops import Invalid, Setup, custom_op, op


@op(
    "gate",
    axes={"slope": [1.702, -0.5], "width": [8, 131]},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    invalid=[Invalid("short_gate", "shape", shapes={"gate": (2, 3, 7)})],
    routes=["plugin"],
)
def gate(case: Setup) -> Any:
    shape = (case.extent("n", 2), 3, case.width)
    return custom_op("gate", case.input("x", shape), case.input("gate", shape), case.slope)
