"""Converters for Paddle's quantize and dequantize ops, which become ONNX's QuantizeLinear and DequantizeLinear.

Paddle's scale is the value that the largest code stands for. ONNX's is the step from one code to the next.
"""

from dataclasses import dataclass

import numpy as np

from conformance.convert.graph import Graph
from conformance.convert.ops.reduction import reduce
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import InvalidProgram, Unsupported
from conformance.precision import Array
from conformance.program.model import Node, Value
from conformance.program.quantized import FP8_LARGEST

_FP8 = "float8_e4m3fn"


@dataclass(frozen=True)
class _Grid:
    """The values that a quantized tensor can take."""

    scale: Array
    """It broadcasts against the tensor."""
    axis: int | None
    largest: int
    is_symmetric: bool = False
    """Paddle's `round_type` 1: the lowest code is minus the largest, and ties go away from zero."""

    @property
    def dtype(self) -> str:
        return _FP8 if self.largest == FP8_LARGEST else "int8"

    @property
    def lowest(self) -> int:
        return -self.largest if self.is_symmetric or self.dtype == _FP8 else -self.largest - 1

    @property
    def step(self) -> Array:
        return self.scale.astype(np.float64) / self.largest

    def codes(self, weight: Array) -> Array:
        """Quantize a constant, in Paddle's own order of operations."""
        scaled = np.float32(self.largest) * (1 / self.scale.astype(np.float32)) * weight.astype(np.float32)
        scaled = np.clip(scaled, self.lowest, self.largest)
        if self.dtype == _FP8:
            return scaled.astype(_FP8)
        rounded = (
            np.trunc(scaled + np.copysign(0.5, scaled, dtype=np.float64)) if self.is_symmetric else np.rint(scaled)
        )
        return rounded.astype(np.int8)


@converter("quantize_linear")
def quantize_linear(graph: Graph, node: Node) -> Term:
    if node.attributes.get("only_observer"):
        return graph.term(node.inputs[0])
    _require_stored_scale(node)
    return _quantize(graph, node, _linear_grid(node))


@converter("dequantize_linear")
def dequantize_linear(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    if node.attributes.get("only_observer"):
        return graph.term(x)
    grid = _linear_grid(node)
    codes = graph.quantized.get(x)
    if codes is None and x.constant is not None:
        with np.errstate(invalid="ignore"):
            narrow = x.constant.astype(grid.dtype)
        codes = graph.term(narrow) if np.array_equal(narrow.astype(np.float32), x.constant) else None
    if codes is None or (grid.axis is not None and x.constant is None and x not in graph.constant_codes):
        return graph.cast(x, "float32") * graph.constant(grid.step, "float32")
    return _dequantized(graph, codes, grid)


@converter("fake_quantize_range_abs_max", "fake_quantize_moving_average_abs_max")
def fake_quantize(graph: Graph, node: Node) -> list[Term]:
    _require_stored_scale(node)
    return [_quantize(graph, node, _grid(node, node.inputs[1], None)), graph.term(node.inputs[1])]


@converter("fake_quantize_dequantize_moving_average_abs_max")
def fake_quantize_dequantize(graph: Graph, node: Node) -> list[Term]:
    _require_stored_scale(node)
    grid = _grid(node, node.inputs[1], None)
    return [_dequantized(graph, _codes(graph, node.inputs[0], grid), grid), graph.term(node.inputs[1])]


@converter(
    "fake_quantize_abs_max",
    "fake_quantize_dequantize_abs_max",
    "fake_channel_wise_quantize_abs_max",
    "fake_channel_wise_quantize_dequantize_abs_max",
)
def fake_quantize_by_own_maximum(graph: Graph, node: Node) -> list[Term]:
    """The scale is the tensor's largest magnitude. Q/DQ needs a constant scale, so only a weight becomes 8-bit."""
    x, largest = node.inputs[0], _largest_code(node)
    axis = node["quant_axis"] if "channel_wise" in node.kind else None
    others = [each for each in range(x.rank) if each != axis]
    if x.constant is not None:
        maximum = np.abs(x.constant).max(tuple(others), keepdims=True)
        grid = _Grid(np.where(maximum > 0, maximum, 1), axis, largest, node["round_type"] == 1)
        scale = graph.constant(maximum.ravel(), "float32")
        if "dequantize" in node.kind:
            return [_dequantized(graph, _codes(graph, x, grid), grid), scale]
        return [_quantize(graph, node, grid), scale]
    scale = reduce("Max", graph.wide(x).then("Abs"), others, True)
    step = (scale / largest).at_least(np.finfo(np.float32).tiny.item())
    codes = (graph.wide(x) / step).then("Round")
    return [codes * step if "dequantize" in node.kind else codes, scale.reshape(-1)]


@converter("fake_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs")
def fake_dequantize(graph: Graph, node: Node) -> Term:
    """Convert one that `convert.frozen` could not move in front of its convolution or matrix product."""
    x = node.inputs[0]
    scales, axis, divisor = dequantize_factors(node)
    result = graph.wide(x)
    for index, scale in enumerate(scales):
        along = None if index else axis
        if scale.constant is not None:
            result = result * graph.constant(checked_scale(node, scale, along), "float32")
        else:
            result = result * graph.wide(scale).reshape(*([1] if along is None else [-1, *[1] * (x.rank - 1 - along)]))
    return result / divisor


@converter("moving_average_abs_max_scale")
def observer(graph: Graph, node: Node) -> Term:
    return graph.term(node.inputs[0])


def dequantize_factors(node: Node) -> tuple[list[Value], int | None, float]:
    """Return the scales that a fake dequantize op multiplies by, the axis of the first, and what it divides by."""
    if node.kind == "fake_dequantize_max_abs":
        return [node.inputs[1]], None, float(node["max_range"])
    scales = node.inputs[1]
    divisor = float(np.prod([2 ** (bits - 1) - 1 for bits in node["quant_bits"][: len(scales)]]))
    return scales, node["quant_axis"] if len(scales) == 1 else node["x_num_col_dims"], divisor


def checked_scale(node: Node, scale: Value, axis: int | None) -> Array:
    """Return the scale, in a shape that broadcasts against the op's input."""
    x, name = node.inputs[0], f"{node.kind}: the scale {scale.name!r}"
    if scale.constant is None:
        raise Unsupported("its scale must be constant")
    values = scale.constant.astype(np.float64).ravel()
    if axis is not None and not 0 <= axis < x.rank:
        raise InvalidProgram(f"{name} is for axis {axis}, but the input has {x.rank} axes")
    wanted = 1 if axis is None else x.shape[axis]
    if wanted not in (values.size, -1):
        along = "a scale per tensor has 1" if axis is None else f"axis {axis} of the input has {wanted}"
        raise InvalidProgram(f"{name} has {values.size} elements, but {along}")
    if (bad := np.flatnonzero(~((values > 0) & np.isfinite(values)))).size:
        raise InvalidProgram(f"{name} must be positive and finite, but element {bad[0]} is {values[bad[0]]:g}")
    return values.reshape(() if axis is None else (-1, *[1] * (x.rank - 1 - axis)))


def _linear_grid(node: Node) -> _Grid:
    zero_point = node.inputs[2]
    if zero_point and zero_point.constant is not None and zero_point.constant.any():
        raise Unsupported(
            f"its zero point {zero_point.name!r} is not 0, which Paddle's kernel ignores and TensorRT refuses"
        )
    return _grid(node, node.inputs[1], node["quant_axis"] if node["quant_axis"] >= 0 else None)


def _grid(node: Node, scale: Value, axis: int | None) -> _Grid:
    return _Grid(checked_scale(node, scale, axis), axis, _largest_code(node), node.attributes.get("round_type") == 1)


def _largest_code(node: Node) -> int:
    largest = node.attributes.get("qmax") or 2 ** (node["bit_length"] - 1) - 1
    if largest > 127 and largest != FP8_LARGEST:
        raise Unsupported(f"its codes go up to {largest}, and TensorRT has only INT8 and FP8 (E4M3)")
    return largest


def _require_stored_scale(node: Node) -> None:
    if not node.attributes.get("is_test", True):
        raise Unsupported("it was saved for training, and so updates its scale as it runs")


def _quantize(graph: Graph, node: Node, grid: _Grid) -> Term:
    """Return the codes as floats, as Paddle has them. A dequantize op that follows reads the 8-bit tensor itself."""
    x, result = node.inputs[0], node.outputs[0]
    if x.constant is not None:
        graph.constant_codes.add(result)
    elif grid.axis is not None:  # TensorRT quantizes only a weight per channel
        scaled = graph.wide(x) / graph.constant(grid.step, "float32")
        x, grid = scaled, _Grid(np.array(grid.largest), None, grid.largest, grid.is_symmetric)
    codes = graph.quantized[result] = _codes(graph, x, grid)
    return _dequantized(graph, codes, _Grid(np.array(grid.largest), None, grid.largest))


def _codes(graph: Graph, x: Value | Term, grid: _Grid) -> Term:
    if isinstance(x, Value) and x.constant is not None:
        return graph.term(grid.codes(x.constant))
    term = graph.term(x)
    step = _step(graph, grid, term.dtype)
    term = term.to(step.dtype)
    if grid.dtype == "int8" and grid.lowest > -128:
        term = term.at_least(float(grid.step * grid.lowest))
    if grid.dtype == "int8" and grid.largest < 127:
        term = term.at_most(float(grid.step * grid.largest))
    return term.then("QuantizeLinear", step, np.zeros((), grid.dtype))


def _dequantized(graph: Graph, codes: Term, grid: _Grid) -> Term:
    step = _step(graph, grid, graph.precision.storage)
    zero_point = np.zeros(() if grid.axis is None else grid.step.size, codes.dtype)
    return codes.then("DequantizeLinear", step, zero_point, axis=grid.axis)


def _step(graph: Graph, grid: _Grid, dtype: str) -> Term:
    """Return ONNX's scale in `dtype`, or in fp32 if it is too small for half precision to hold its digits."""
    steps = grid.step.reshape(() if grid.axis is None else -1)
    return graph.constant(steps, dtype if steps.min() >= graph.precision.smallest else "float32")
