"""The variant in which the saved program does not know the shapes of an op's inputs."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.variants.base import AxisValues, Call, Make, Variant, listed
from conformance.cases.variants.operands import call_and_list_operands


@dataclass(frozen=True, eq=False)
class HiddenShapes(Variant):
    """Runs the op as it is, and then with every extent of each input in turn unknown to the saved program.

    A record's dynamic cases never have that for the channels, nor for one input while another is static.
    """

    name: str = "hidden_shapes"

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        case, outputs, operands = call_and_list_operands(call, values, point, make)
        inputs = [declared.name for declared in operands if declared.shape and not declared.is_weight]
        for number, name in enumerate(inputs, 1):
            outputs += listed(call(Setup(values, point, _hiding(make, name, number))))
        return case, outputs


def _hiding(make: Make, name: str, number: int) -> Make:
    def make_hidden(declared: Declared) -> Any:
        tensor = make(dataclasses.replace(declared, name=f"{declared.name}.{number}"))
        if declared.name != name:
            return tensor
        shape = paddle.shape(tensor)
        return tensor.reshape(paddle.maximum(shape, shape))  # Paddle would see through the shape itself

    return make_hidden
