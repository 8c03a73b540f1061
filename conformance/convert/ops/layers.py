"""Converters for normalizations, PReLU and matrix products."""

import functools

import numpy as np

from conformance.convert.graph import Graph
from conformance.convert.ops.reduction import reduce
from conformance.convert.products import Factor, product
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value


def _per_channel_shape(x: Value) -> list[int]:
    """Return the shape that broadcasts a vector along the channel axis of the channels-first `x`."""
    return [-1] + [1] * (x.rank - 2)


def _normalized(x: Term, axes: list[int], epsilon: float) -> Term:
    """Normalize `x` to zero mean and unit variance. Pass it in fp32: squares of ordinary activations overflow fp16."""
    centred = x - reduce("Mean", x, axes)
    variance = reduce("Mean", centred * centred, axes)
    return centred / (variance + epsilon).then("Sqrt")


def _affine(graph: Graph, x: Term, scale: Value | None, shift: Value | None, shape: list[int]) -> Term:
    """Apply the optional `scale` and `shift`, each reshaped to `shape`."""
    if scale:
        x = x * graph.wide(scale).reshape(*shape)
    if shift:
        x = x + graph.wide(shift).reshape(*shape)
    return x


@converter("batch_norm")
def batch_norm(graph: Graph, node: Node) -> Term:
    x, mean, variance, scale, shift = node.inputs
    if not (node["use_global_stats"] or (node["is_test"] and not node["trainable_statistics"])):
        raise Unsupported("it is in training mode")
    shape = _per_channel_shape(x)
    if any(value.constant is None for value in node.operands[1:]):
        deviation = (graph.wide(variance) + node["epsilon"]).then("Sqrt").reshape(*shape)
        centred = graph.wide(x) - graph.wide(mean).reshape(*shape)
        return _affine(graph, centred / deviation, scale, shift, shape)
    # Reduce the op to one Mul and one Add, which TensorRT folds into the preceding convolution.
    gamma = 1 if scale is None else scale.constant.astype(np.float64)
    beta = 0 if shift is None else shift.constant.astype(np.float64)
    factor = gamma / np.sqrt(variance.constant.astype(np.float64) + node["epsilon"])
    offset = beta - mean.constant.astype(np.float64) * factor
    multiplier = graph.constant(factor.reshape(shape), graph.dtype(x))
    addend = graph.constant(offset.reshape(shape), graph.dtype(x))
    return graph.term(x) * multiplier + addend


@converter("layer_norm")
def layer_norm(graph: Graph, node: Node) -> Term:
    x, scale, shift = node.inputs
    first_axis = node["begin_norm_axis"] % x.rank
    axes = list(range(first_axis, x.rank))
    result = _normalized(graph.wide(x), axes, node["epsilon"])
    return _affine(graph, result, scale, shift, graph.extents(x)[first_axis:])


@converter("group_norm", "instance_norm")
def group_norm(graph: Graph, node: Node) -> Term:
    x, scale, shift = node.inputs
    # instance_norm has no `groups`. An extent of 0 then keeps the channel axis, which makes each channel a group.
    grouped = graph.wide(x).reshape(0, node.attributes.get("groups", 0), -1)
    result = _normalized(grouped, [2], node["epsilon"]).reshape(*graph.extents(x))
    return _affine(graph, result, scale, shift, _per_channel_shape(x))


@converter("prelu")
def prelu(graph: Graph, node: Node) -> Term:
    x, slope = node.inputs
    if node["mode"] == "element":
        return graph.op("PRelu", x, graph.term(slope).reshape(*graph.extents(x)[1:]))
    return graph.op("PRelu", x, graph.term(slope).reshape(*_per_channel_shape(x)))


@converter("affine_channel")
def affine_channel(graph: Graph, node: Node) -> Term:
    x, scale, shift = node.inputs
    shape = [-1] if node["data_layout"] == "NHWC" else _per_channel_shape(x)
    return _affine(graph, graph.wide(x), scale, shift, shape)


@converter("dot")
def dot(graph: Graph, node: Node) -> Term:
    x, y = map(graph.wide, node.inputs)
    return reduce("Sum", x * y, [node.inputs[0].rank - 1], keep=False)


def _matrix_product(graph: Graph, x: Factor, y: Factor) -> Term:
    return product(graph, functools.partial(graph.op, "MatMul"), x, y)


@converter("addmm")
def addmm(graph: Graph, node: Node) -> Term:
    addend, x, y = node.inputs
    return _matrix_product(graph, x, y).to("float32") * node["alpha"] + graph.wide(addend) * node["beta"]


@converter("matmul", "bmm", "mv")
def matmul(graph: Graph, node: Node) -> Term:
    def operand(value: Value, transpose_attribute: str) -> Factor:
        if value.rank < 2 or not node.attributes.get(transpose_attribute):
            return value
        if value.constant is not None:  # transpose a copy, since another op may share the weight
            copy = value.constant.swapaxes(-1, -2)
            return Value(value.name, value.dtype, copy.shape, copy)
        return graph.op("Transpose", value, perm=[*range(value.rank - 2), value.rank - 1, value.rank - 2])

    x, y = operand(node.inputs[0], "transpose_x"), operand(node.inputs[1], "transpose_y")
    if node.inputs[0].rank == 1 and node.inputs[1].rank > 2:  # TensorRT's parser would drop the batch, not the row
        return _matrix_product(graph, graph.op("Unsqueeze", x, [0]), y).then("Squeeze", [-2])
    result, rows = _matrix_product(graph, x, y), node.outputs[0].shape[-2:-1]
    is_one_row = rows == (1,) or (rows == (-1,) and graph.depth > 0)  # a loop's open extents are fixed in the engine
    if is_one_row and node.inputs[0].rank == node.inputs[1].rank == 3:
        return result.unfused()  # TensorRT-RTX can get later samples wrong if it fuses arithmetic into it
    return result


@converter("einsum")
def einsum(graph: Graph, node: Node) -> Term:
    as_term = graph.wide if graph.precision.name == "bf16" else graph.term  # ONNX's Einsum does not accept bf16
    operands = [as_term(value) for value in node.inputs[0]]
    contract = functools.partial(graph.op, "Einsum", equation=node["equation"])
    return product(graph, contract, *operands) if len(operands) == 2 else contract(*operands)
