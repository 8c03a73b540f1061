"""The variant in which a half-precision engine computes the op in fp32, as `--keep-fp32` asks."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.variants.base import Axes, AxisValues, Call, Make, Variant, listed

LAYER = "KeptInFp32"
"""Paddle saves no mark of ours. So the ops are put into a layer of this name, which is kept once they are saved."""


@contextlib.contextmanager
def kept_in_fp32() -> Iterator[None]:
    """Keep the ops that are traced meanwhile. The older format of programs has no layers."""
    block = paddle.static.default_main_program().global_block() if paddle.framework.in_pir_mode() else None
    before = len(block.ops) if block is not None else 0
    yield
    for op in block.ops[before:] if block is not None else ():
        if op.name().startswith("pd_op.") and op.name() != "pd_op.data":
            op.set_str_attr("struct_name", f"/{LAYER}/")


@dataclass(frozen=True, eq=False)
class KeptInFp32(Variant):
    """Runs the op in fp32 inside an fp16 engine, and then in fp16 on the same tensors."""

    name: str = "kept"
    mark = "surroundings"
    is_for_plugins = False

    def defaults(self, axes: Axes) -> AxisValues | None:
        return {"dtype": "fp16"} if "fp16" in axes["dtype"] else None

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        tensors: dict[str, Any] = {}

        def make_once(declared: Declared) -> Any:
            if declared.name not in tensors:
                tensors[declared.name] = make(declared)
            return tensors[declared.name] if declared.is_weight else paddle.assign(tensors[declared.name])

        case = Setup(values, point, make_once)
        with kept_in_fp32():
            outputs = listed(call(case))
        case.most_transposes = None
        return case, [*outputs, *listed(call(Setup(values, point, make_once)))]
