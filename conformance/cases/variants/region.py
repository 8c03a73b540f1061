"""The variant that runs an op inside a region that the NHWC pass makes channels-first."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.cases.lazy import F, paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.values import generator
from conformance.cases.variants.base import Axes, AxisValues, Call, Make, Variant, listed, one_at_a_time
from conformance.precision import Shape, is_float


@dataclass(frozen=True, eq=False)
class NhwcRegion(Variant):
    """Puts a channels-last op before the op's inputs of three or more axes, and another after each result.

    In a static case, the extents from `case.dims` are made equal if the record can run so. An axis in the wrong place
    then keeps the shape.
    """

    name: str = "nhwc_region"
    any_layout: bool = field(default=False, kw_only=True)
    """Whether the op works in any layout. If so, the converted graph must have no transposes around it."""
    mark = "nhwc_pass"
    widens_in_nightly = True

    def defaults(self, axes: Axes) -> AxisValues | None:
        shapes = [shape for shape in axes.get("shape", ()) if isinstance(shape, tuple)]
        if not shapes or "shape" in self.values:
            return {}
        return next(({"shape": shape} for shape in shapes if len(shape) >= 3), None)

    def combinations(self, axes: Axes) -> list[AxisValues]:
        """Unless `over` says otherwise, return each value of the record's `axis`."""
        if self.over == () and "axis" in axes and "axis" not in self.values:
            return one_at_a_time(axes, ["axis"])
        return super().combinations(axes)

    def facts(self) -> tuple[Any, ...]:
        return (self.any_layout,)

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        region_rank = 0
        entering_transposes = 0

        def make_in_region(declared: Declared) -> Any:
            nonlocal region_rank, entering_transposes
            tensor = make(declared)
            rank = len(declared.shape)
            if not declared.is_weight and rank >= 2:
                entering_transposes += 1
            if declared.is_weight or rank < 3 or region_rank not in (0, rank):
                return tensor
            region_rank = rank
            if is_float(declared.dtype):
                return _channels_last_identity(tensor)
            return _channels_last_identity(tensor.astype("float32")).astype(declared.dtype)

        has_equal_extents = not values["dynamic"] and _runs_with_equal_extents(call, values, point)
        case = (_EqualExtents if has_equal_extents else Setup)(values, point, make_in_region)
        outputs = []
        leaving_transposes = 0
        for output in listed(call(case)):
            if len(output.shape) >= 3 and region_rank in (0, len(output.shape)):
                floats = output if paddle.is_floating_point(output) else output.astype("float32")
                output = _channels_last_identity(floats)
                leaving_transposes += 1
            outputs.append(output)
        case.most_transposes = entering_transposes + max(leaving_transposes, 1) if self.any_layout else None
        return case, outputs


class _EqualExtents(Setup):
    def dims(self, shape: Sequence[int], least: int = 1, still: Sequence[int] = ()) -> Shape:
        return tuple(1 if extent == 1 else max(shape) for extent in shape)


def _runs_with_equal_extents(call: Call, values: AxisValues, point: str) -> bool:
    """Return False if the record also has sizes that do not come from `dims`, and so no longer fit."""

    def make(declared: Declared) -> Any:
        array = np.asarray(declared.fill(generator(0), declared.shape))
        return paddle.to_tensor(array.astype("float64" if is_float(declared.dtype) else declared.dtype))

    try:
        with paddle.base.dygraph.guard():
            call(_EqualExtents(values, point, make))
    except Exception:
        return False
    return True


def _channels_last_identity(x: Any) -> Any:
    """Return `x` through PReLU with the slope 1. It changes no value, and takes a layout at any rank."""
    return F.prelu(x, paddle.ones([1], x.dtype), "NHWC")
