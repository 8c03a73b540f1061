"""The output shapes of a compiled plugin, as expressions of its inputs' extents. A plan stores them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

from conformance.precision import Shape
from conformance.runtime.plugin_errors import PluginRefusal

Expression = Any
"""An integer, `["extent", input, axis]`, or the name of an operation followed by its two operands."""

OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": max,
    "min": min,
    "difference": operator.sub,
    "equal": lambda a, b: int(a == b),
    "less": lambda a, b: int(a < b),
    "floor_divide": lambda a, b: a // b if b else -1,
    "ceil_divide": lambda a, b: -(-a // b) if b else -1,
}
"""In the order of TensorRT's `DimensionOperation`."""


def evaluate(outputs: Sequence[Sequence[Expression]], inputs: Sequence[Shape]) -> list[Shape]:
    def value(expression: Expression) -> int:
        if isinstance(expression, int):
            return expression
        name, first, second = expression
        return inputs[first][second] if name == "extent" else OPERATIONS[name](value(first), value(second))

    shapes = [tuple(map(value, output)) for output in outputs]
    if (least := min((extent for shape in shapes for extent in shape), default=0)) < 0:
        hint = "; getConstantValue has no value for an extent that varies" if least < -(2**60) else ""
        raise PluginRefusal(f"for inputs of shapes {list(inputs)}, the plugin's output shapes are {shapes}{hint}")
    return shapes
