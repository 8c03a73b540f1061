"""The variant in which the extents of an op's inputs depend on the data, so that an engine must pad them."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.variants.base import Axes, AxisValues, Call, Given, Make, Variant, listed
from conformance.cases.variants.operands import sample_of
from conformance.precision import Array, Shape, is_float


@dataclass(frozen=True, eq=False)
class PaddedAxes(Variant):
    """Picks each input out of a larger one by masks, along the axes that the record lets vary. The rest of it is NaN.

    There is a case for each value of each attribute, and one of integers.
    """

    name: str = "padded"
    may_refuse: bool = field(default=True, kw_only=True)
    batch_only: bool = field(default=False, kw_only=True)
    """Whether just the record's first set of extents varies, in one case."""
    mark = "padded_axes"
    is_for_plugins = False

    def defaults(self, axes: Axes) -> AxisValues | None:
        return {"dynamic": axes["dynamic"][1 if self.batch_only else -1]} if axes["dynamic"][1:] else None

    def combinations(self, axes: Axes) -> list[AxisValues]:
        integers: list[AxisValues] = [{"dtype": "int32"}] if "int32" in axes["dtype"] else []
        return [{}] if self.batch_only else Variant(self.name, over=None).combinations(axes) + integers

    def points(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        return ("opt",)

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        largest: dict[str, Shape] = {}

        def make_largest(declared: Declared) -> Any:
            largest[declared.name] = declared.shape
            return sample_of(declared)

        with paddle.base.dygraph.guard():
            call(Setup(values, "max", make_largest))

        def make_padded(declared: Declared) -> Any:
            pairs = zip(declared.shape, largest[declared.name], strict=True)
            masks = [_mask(extent) if extent != most else np.ones(extent, bool) for extent, most in pairs]

            def fill(random: np.random.RandomState, shape: Shape) -> Array:
                larger = np.full(shape, np.nan if is_float(declared.dtype) and not declared.sampled else 1.0)
                larger[np.ix_(*masks)] = declared.fill(random, declared.shape)
                return larger

            if declared.shape == largest[declared.name]:
                return make(declared)
            tensor = make(dataclasses.replace(declared, shape=tuple(map(len, masks)), fill=fill))
            for axis, mask in enumerate(masks):
                if not mask.all():
                    picks = Declared(f"{declared.name}.mask{axis}", mask.shape, "bool", Given(mask), False)
                    tensor = paddle.gather(tensor, paddle.nonzero(make(picks)).squeeze(1), axis)
            return tensor

        case = Setup(values, point, make_padded)
        outputs = listed(call(case))
        case.most_transposes = None
        return case, [*outputs, outputs[0].reshape([-1])]  # which goes wrong if a converter misstates its padding


def _mask(extent: int) -> Array:
    """Return a mask that picks `extent` elements, and leaves out the first, the last and one between."""
    return np.insert(np.ones(extent, bool), [0, extent // 2, extent], False)
