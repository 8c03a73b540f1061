"""Variants that change where an op's operands come from, and where its results go."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.values import generator
from conformance.cases.variants.base import Axes, AxisValues, Call, Make, Variant, listed
from conformance.precision import is_float


@dataclass(frozen=True, eq=False)
class ConstantOperands(Variant):
    """Runs the op as it is, then with each input in turn as a constant, and then with all of them constant."""

    name: str = "constants"
    mark = "constant_operands"
    widens_in_nightly = True

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        case, outputs, operands = call_and_list_operands(call, values, point, make)
        inputs = [declared.name for declared in operands if not declared.is_weight]
        choices = [[name] for name in inputs]
        if len(inputs) > 1:
            choices.append(inputs)
        for number, names in enumerate(choices, 1):
            outputs += _call_with_swapped_kinds(call, values, point, make, names, number)
        return case, outputs


@dataclass(frozen=True, eq=False)
class ComputedWeights(Variant):
    """Runs the op as it is, and then with each weight in turn as an input of the engine."""

    name: str = "computed_weights"
    mark = "constant_operands"

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        case, outputs, operands = call_and_list_operands(call, values, point, make)
        weights = [declared.name for declared in operands if declared.is_weight]
        for number, name in enumerate(weights, 1):
            outputs += _call_with_swapped_kinds(call, values, point, make, [name], number)
        return case, outputs


@dataclass(frozen=True, eq=False)
class ReusedValues(Variant):
    """Returns the op's first result twice and also uses it, and returns its first input.

    An op that has weights runs a second time, with other inputs and the same weights.
    """

    name: str = "reused"
    mark = "reused_values"
    widens_in_nightly = True

    def defaults(self, axes: Axes) -> AxisValues:
        return {"dtype": "fp16"} if "fp16" in axes["dtype"] else {}

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        inputs: list[Any] = []
        weights: dict[str, Any] = {}

        def make_first(declared: Declared) -> Any:
            tensor = make(declared)
            if declared.is_weight:
                weights[declared.name] = tensor
            else:
                inputs.append(paddle.assign(tensor))  # a copy, since the op may overwrite its input
            return tensor

        def make_second(declared: Declared) -> Any:
            if declared.is_weight:
                return weights[declared.name]
            return make(dataclasses.replace(declared, name=f"{declared.name}.1"))

        case = Setup(values, point, make_first)
        outputs = listed(call(case))
        outputs += [outputs[0], paddle.stack([outputs[0], outputs[0]]), *inputs[:1]]
        if weights:
            outputs += listed(call(Setup(values, point, make_second)))
        return case, outputs


def call_and_list_operands(
    call: Call, values: AxisValues, point: str, make: Make
) -> tuple[Setup, list[Any], list[Declared]]:
    """Call the record as it is. Return its `Setup`, its outputs, and the tensors that it declared."""
    operands = []

    def make_and_list(declared: Declared) -> Any:
        operands.append(declared)
        return make(declared)

    case = Setup(values, point, make_and_list)
    outputs = listed(call(case))
    case.most_transposes = None  # the limit is for one call
    return case, outputs, operands


def _call_with_swapped_kinds(
    call: Call, values: AxisValues, point: str, make: Make, names: Collection[str], number: int
) -> list[Any]:
    """Call the record on tensors of its own. Of those in `names`, an input becomes a weight, and a weight an input."""

    def make_swapped(declared: Declared) -> Any:
        is_weight = declared.is_weight != (declared.name in names)
        return make(dataclasses.replace(declared, name=f"{declared.name}.{number}", is_weight=is_weight))

    return listed(call(Setup(values, point, make_swapped)))


def sample_of(declared: Declared) -> Any:
    """Return an eager tensor of a fixed seed, with which a variant can try a call out."""
    array = np.asarray(declared.fill(generator(0), declared.shape))
    return paddle.to_tensor(array.astype("float64" if is_float(declared.dtype) else declared.dtype))
