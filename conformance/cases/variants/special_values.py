"""Variants with the values at which a converter may take a shortcut, or in which a careless formula goes wrong."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.values import Fill, generator
from conformance.cases.variants.base import INPUT_AXES, AxisValues, Call, Make, Variant, listed
from conformance.cases.variants.operands import call_and_list_operands, sample_of
from conformance.precision import Array, Shape, is_float

_NEAR = 2.0**-17
"""A usual tolerance takes this for no difference, and yet it is 128 roundings of fp32."""
_FOLDABLE = (0.0, 1.0, -1.0, 2.0**-28, _NEAR, 1 + _NEAR, _NEAR - 1)
_SAMPLE = 64
"""The number of draws that show which values a record's fill allows."""


def _tried(call: Call, values: AxisValues, point: str, fills: dict[str, Fill]) -> list[Array] | None:
    """Return Paddle's answer on data of a fixed seed, or None if Paddle refuses them."""

    def make(declared: Declared) -> Any:
        return sample_of(dataclasses.replace(declared, fill=fills.get(declared.name, declared.fill)))

    try:
        with paddle.base.dygraph.guard():
            return [np.array(each.numpy()) for each in listed(call(Setup(values, point, make)))]
    except Exception:
        return None


def _is_finite(answer: list[Array] | None) -> bool:
    return answer is not None and all(each.size and np.isfinite(each).all() for each in answer)


def _again(
    call: Call, values: AxisValues, point: str, make: Make, number: int, fills: dict[str, Fill], constant: bool = False
) -> list[Any]:
    """Call the record on tensors of its own, of which those in `fills` get other values."""

    def make_other(declared: Declared) -> Any:
        is_weight = declared.is_weight or (constant and declared.name in fills)
        fill = fills.get(declared.name, declared.fill)
        return make(dataclasses.replace(declared, name=f"{declared.name}.{number}", fill=fill, is_weight=is_weight))

    # Paddle drops a last op that multiplies by 1 when it saves the program, even if that op adds something too.
    return list(map(paddle.assign, listed(call(Setup(values, point, make_other)))))


@dataclass(frozen=True, eq=False)
class FoldableValues(Variant):
    """Runs the op with each of its float attributes, and each operand after the first, at and next to 0, 1 and -1.

    An operand is then a constant. It is also an identity matrix, and 0 or 1 in all but its last element. It gets only
    values within the range of its own fill. Those for which Paddle has no finite answer are left out.
    """

    name: str = "foldable"
    of_scores: bool = dataclasses.field(default=False, kw_only=True)
    """Whether the op ranks by scores and overlaps. Then operands must differ, and no attribute may be negative."""
    mark = "special_values"
    is_for_plugins = False

    def facts(self) -> tuple[Any, ...]:
        return (self.of_scores,)

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        case, outputs, operands = call_and_list_operands(call, values, point, make)
        trials: list[tuple[AxisValues, dict[str, Fill]]] = [
            ({**values, axis: number}, {})
            for axis in _float_attributes(values)
            for number in _FOLDABLE
            if number >= 0 or not self.of_scores
        ]
        trials += [
            (values, {each.name: fill}) for each in operands[1:] if not self.of_scores for fill in _foldable_fills(each)
        ]
        for number, (axes, fills) in enumerate(trials, 1):
            if _is_finite(_tried(call, axes, point, fills)):
                outputs += _again(call, axes, point, make, number, fills, constant=True)
        return case, outputs


def _float_attributes(values: AxisValues) -> list[str]:
    return [axis for axis, value in values.items() if isinstance(value, float) and axis not in INPUT_AXES]


def _foldable_fills(declared: Declared) -> Iterator[Fill]:
    if not is_float(declared.dtype):
        return
    drawn = np.array([declared.fill(generator(seed), declared.shape) for seed in range(_SAMPLE)], float)
    low, high = drawn.min(initial=np.inf), drawn.max(initial=-np.inf)
    numbers = [number for number in _FOLDABLE if low <= number <= high]
    yield from (_all_but_last(number, number) for number in numbers)
    if 0 in numbers and 1 in numbers and np.prod(declared.shape) > 1:
        yield from (_all_but_last(0, 1), _all_but_last(1, 0))
        yield from [_identity] if len(declared.shape) > 1 else []


def _all_but_last(usual: float, last: float) -> Fill:
    def fill(random: np.random.RandomState, shape: Shape) -> Array:
        array = np.full(shape, float(usual))
        array.flat[-1] = last
        return array

    return fill


def _identity(random: np.random.RandomState, shape: Shape) -> Array:
    return np.broadcast_to(np.eye(shape[-2], shape[-1]), shape)


@dataclass(frozen=True, eq=False)
class EdgeValues(Variant):
    """Puts a few infinities of one sign into each float input in turn, where Paddle's answer then has no NaN.

    With `lines`, it also makes minus infinity of a whole line along each axis, as a mask does. With `equal`, it also
    gives the op inputs that equal each of its float attributes, and their negatives.
    """

    name: str = "edges"
    infinite: bool = dataclasses.field(default=True, kw_only=True)
    lines: bool = dataclasses.field(default=False, kw_only=True)
    equal: bool = dataclasses.field(default=False, kw_only=True)
    mark = "special_values"
    is_for_plugins = False

    def facts(self) -> tuple[Any, ...]:
        return self.infinite, self.lines, self.equal

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        case, outputs, operands = call_and_list_operands(call, values, point, make)
        planted = [[np.inf], [-np.inf]] if self.infinite else []
        planted += [[values[axis], -values[axis]] for axis in _float_attributes(values)] if self.equal else []
        inputs = [each for each in operands if is_float(each.dtype) and not (each.is_weight or each.coordinate)]
        trials = [{each.name: _planting(each.fill, numbers)} for each in inputs for numbers in planted]
        trials += [{each.name: _masking_first(each.fill)} for each in inputs if self.lines and each.shape[1:]]
        for number, fills in enumerate(trials, 1):
            answer = _tried(call, values, point, fills)
            if answer is not None and not any(np.isnan(each).any() for each in answer):
                outputs += _again(call, values, point, make, number, fills)
        return case, outputs


def _planting(usual: Fill, numbers: list[float]) -> Fill:
    """The places are the same for every seed, so that one trial tells whether the answer has a NaN."""

    def fill(random: np.random.RandomState, shape: Shape) -> Array:
        array = np.array(usual(random, shape), float)
        places = generator(0).permutation(array.size)[: max(array.size // 8, len(numbers))]
        array.flat[places] = np.resize(numbers, len(places))
        return array

    return fill


def _masking_first(usual: Fill) -> Fill:
    def fill(random: np.random.RandomState, shape: Shape) -> Array:
        return np.where(np.count_nonzero(np.indices(shape), axis=0) <= 1, -np.inf, usual(random, shape))

    return fill
