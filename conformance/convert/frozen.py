"""Rewrites PaddleSlim's frozen form of a quantized layer, so that TensorRT can compute it in 8 bits.

There, a convolution or a matrix product works on the codes themselves, and one op then scales its result. TensorRT
wants each operand dequantized in front of the layer. The sums of codes would also overflow fp16.
"""

import dataclasses
import math
from collections import Counter

import numpy as np

from conformance.convert.ops.quantization import checked_scale, dequantize_factors
from conformance.precision import Array
from conformance.program.model import Node, Program, Value

_WITH_STORED_SCALE = ("fake_quantize_range_abs_max", "fake_quantize_moving_average_abs_max")
_DEQUANTIZING = ("fake_dequantize_max_abs", "fake_channel_wise_dequantize_max_abs")
_LARGEST = 127


def thaw(program: Program) -> None:
    makers = {value: node for node in program.nodes for value in node.outputs}
    uses = Counter([*(value for node in program.nodes for value in node.operands), *program.outputs])
    replacements: dict[Node, list[Node]] = {}
    for node in program.nodes:
        if node.kind in _WITH_STORED_SCALE and node["is_test"]:  # it passes its scale on
            node.outputs[1].constant = node.inputs[1].constant
        layer = makers.get(node.inputs[0]) if node.kind in _DEQUANTIZING else None
        if layer and uses[node.inputs[0]] == 1 and (axes := _channel_axes(layer)):
            quantize = makers.get(layer.inputs[0])
            if quantize and quantize.kind in _WITH_STORED_SCALE and (nodes := _thawed(quantize, layer, node, *axes)):
                replacements |= {layer: [], node: nodes}
    program.nodes = [new for node in program.nodes for new in replacements.get(node, [node])]


def _channel_axes(layer: Node) -> tuple[int, int] | None:
    """Return the axis of the output channels in the layer's weight and in its result, if it is that simple."""
    if layer.kind == "matmul" and layer.inputs[1].rank == 2:
        return int(not layer["transpose_y"]), layer.outputs[0].rank - 1
    if "conv" not in layer.kind or "data_format" not in layer.attributes:
        return None
    is_transposed = layer.kind.endswith("transpose")
    if is_transposed and layer["groups"] > 1:
        return None
    return int(is_transposed), layer.outputs[0].rank - 1 if layer["data_format"].endswith("C") else 1


def _thawed(quantize: Node, layer: Node, dequantize: Node, weight_axis: int, result_axis: int) -> list[Node]:
    codes, weight = layer.inputs[:2]
    scales, axis, divisor = dequantize_factors(dequantize)
    if axis not in (None, result_axis) or any(each.constant is None for each in (weight, quantize.inputs[1], *scales)):
        return []
    factor = math.prod(checked_scale(dequantize, each, None if index else axis) for index, each in enumerate(scales))
    input_scale = checked_scale(quantize, quantize.inputs[1], None)
    weight_scale = np.ravel(factor / divisor * _LARGEST**2 / input_scale)
    nodes = [
        _dequantize(codes, input_scale, -1),
        _dequantize(weight, weight_scale, -1 if axis is None else weight_axis),
    ]
    inputs = [*(node.outputs[0] for node in nodes), *layer.inputs[2:]]
    return [*nodes, dataclasses.replace(layer, inputs=inputs, outputs=dequantize.outputs)]


def _dequantize(codes: Value, scale: Array, axis: int) -> Node:
    inputs = [codes, Value("scale", "float32", scale.shape, scale), None]
    result = Value(f"{codes.name} dequantized", "float32", codes.shape)
    return Node("dequantize_linear", inputs, [result], {"quant_axis": axis, "qmax": _LARGEST})
