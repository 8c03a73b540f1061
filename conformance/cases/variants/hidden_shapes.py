"""The variants in which the saved program does not know the shapes of an op's inputs."""

import contextlib
import dataclasses
from dataclasses import dataclass, field
from typing import Any

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.variants.base import Axes, AxisValues, Call, Make, Variant, listed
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


@dataclass(frozen=True, eq=False)
class UnknownExtents(Variant):
    """Hides as many extents of the inputs as Paddle allows, and then one fewer. The second results are used further.

    Paddle may multiply the -1 of unknown extents, so that what it declares is wrong only for an even number of them.
    """

    name: str = "unknown_extents"
    may_refuse: bool = field(default=True, kw_only=True)
    mark = "unknown_extents"
    is_for_plugins = False

    def defaults(self, axes: Axes) -> AxisValues:
        return {"dynamic": axes["dynamic"][:2][-1]}

    def points(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        return ("opt",)

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        tensors: dict[str, Any] = {}
        extents: list[tuple[str, int]] = []

        def results(unknown: list[tuple[str, int]]) -> tuple[Setup, list[Any]]:
            def make_unknown(declared: Declared) -> Any:
                name = declared.name
                if name not in tensors:
                    tensors[name] = make(declared)
                    extents.extend((name, axis) for axis in range(len(declared.shape)) if not declared.is_weight)
                axes = [axis for owner, axis in unknown if owner == name]
                return tensors[name] if declared.is_weight else _with_unknown(tensors[name], axes)

            case = Setup(values, point, make_unknown)
            return case, listed(call(case))

        case, _ = results([])  # Paddle leaves a call out of the program if nothing uses its results
        case.most_transposes = None
        unknown: list[tuple[str, int]] = []
        for extent in extents:
            with contextlib.suppress(Exception):  # Paddle needs to know this one
                results([*unknown, extent])
                unknown.append(extent)
        return case, [*results(unknown)[1], *map(paddle.assign, results(unknown[:-1])[1])]


def _with_unknown(tensor: Any, axes: list[int]) -> Any:
    ends = paddle.assign(paddle.full([len(axes)], 2**30, "int64"))  # Paddle would see through the constant itself
    return paddle.slice(tensor, axes, [0] * len(axes), ends) if axes else paddle.assign(tensor)
