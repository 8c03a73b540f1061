"""Converts deformable_conv on the `plugin` route to one DCNv2 node, with its bias and layout transposes fused in."""

import dataclasses

import numpy as np

from conformance.convert.graph import Graph
from conformance.convert.ops.dcn import Geometry, lower
from conformance.convert.registry import converter, rewrite
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import Array
from conformance.program.model import Node, Program, Value

TO_NCHW = [0, 3, 1, 2]
TO_NHWC = [0, 2, 3, 1]


@rewrite(route="plugin", serves="deformable_conv")
def absorb_neighbours(program: Program) -> None:
    """Fuse the bias and the layout transposes around each deformable_conv into the node.

    The node gains a fifth input, which is the bias or None, and the attributes `channels_last` and
    `follows_convolution`.
    """
    for node in [node for node in program.nodes if node.kind == "deformable_conv"]:
        x, offset, weight, mask = node.inputs
        Geometry.of(node).check(x.shape, offset.shape, weight.shape, mask and mask.shape)
        node.inputs.append(_absorb_bias(program, node))
        node.attributes["channels_last"] = is_channels_last = _absorb_transposes(program, node)
        node.attributes["follows_convolution"] = not is_channels_last and _comes_from_convolution(program, x)


def _comes_from_convolution(program: Program, value: Value) -> bool:
    """Return whether `value` is a convolution's result, perhaps after a bias, a normalization or an activation."""
    while (node := program.producer(value)) and node.operands:
        if node.kind.endswith("conv2d"):
            return True
        if node.operands[0].shape != value.shape:
            break
        value = node.operands[0]
    return False


def _absorb_bias(program: Program, node: Node) -> Value | None:
    """If the node's only consumer adds a per-channel constant, remove that consumer and return the constant."""
    add = program.sole_consumer(node.outputs[0])
    if add is None or add.kind != "add":
        return None
    bias = add.inputs[1] if add.inputs[0] is node.outputs[0] else add.inputs[0]
    channels = node.inputs[2].shape[0]
    if bias.constant is None or bias.shape not in ((1, channels, 1, 1), (channels, 1, 1)):
        return None
    node.outputs = add.outputs
    program.nodes.remove(add)
    return Value(bias.name, bias.dtype, (channels,), bias.constant.reshape(channels))


def _absorb_transposes(program: Program, node: Node) -> bool:
    """Bypass the transposes around the node if x, offset, mask and the output all have one. Return whether they do.

    Paddle's op supports only NCHW, so a channels-last model wraps it in transposes. The plugin does not need them.
    """
    sources = {index: _channels_last_source(program, node.inputs[index]) for index in (0, 1, 3) if node.inputs[index]}
    consumer = program.sole_consumer(node.outputs[0])
    if None in sources.values() or consumer is None or consumer.attributes.get("perm") != TO_NHWC:
        return False
    for index, source in sources.items():
        node.inputs[index] = source
    node.outputs = consumer.outputs
    program.nodes.remove(consumer)
    return True


def _channels_last_source(program: Program, value: Value) -> Value | None:
    """Return the channels-last tensor that `value` was transposed from, or None if there is none.

    `scale` ops may lie between the transpose and `value`. They are repeated on the channels-last tensor.
    """
    node = program.producer(value)
    if node and node.kind == "transpose" and node.attributes["perm"] == TO_NCHW:
        return node.inputs[0]
    if node and node.kind == "scale" and (source := _channels_last_source(program, node.inputs[0])):
        scaled = Value(value.name, value.dtype, source.shape)
        scale_node = Node("scale", [source, node.inputs[1]], [scaled], node.attributes)
        program.nodes.insert(program.nodes.index(node), scale_node)
        return scaled
    return None


@converter("deformable_conv", route="plugin")
def deformable_conv(graph: Graph, node: Node) -> list[Term]:
    x, offset, weight, mask, bias = node.inputs
    if weight.constant is None:
        raise Unsupported("the plugin needs a constant weight; the lowered route accepts a computed one")
    geometry = Geometry.of(node)
    # In half precision, TensorRT keeps a convolution's result channels-last, so transposing it costs nothing.
    transposes = node.attributes["follows_convolution"] and np.dtype(graph.precision.storage).itemsize == 2
    channels_last = node.attributes["channels_last"] or transposes
    tf32 = graph.precision.name == "tf32"
    packed_weight = dataclasses.replace(weight, constant=_pack_weight(weight.constant, tf32))

    def lowered(body: Graph, *arguments: Term) -> Term:
        def nchw(term: Term) -> Term:
            return term.then("Transpose", perm=TO_NCHW) if channels_last else term

        body_weight = body.op("Transpose", arguments[3 if mask else 2], perm=TO_NCHW)
        body_mask = nchw(arguments[2]) if mask else None
        y = lower(body, geometry, weight.shape, nchw(arguments[0]), nchw(arguments[1]), body_weight, body_mask)
        if bias:
            y = body.op("Add", y, body.op("Reshape", arguments[-1], [-1, 1, 1]))
        return body.op("Transpose", y, perm=TO_NHWC) if channels_last else y

    fields = {
        **dataclasses.asdict(geometry),
        "mask": int(mask is not None),
        "bias": int(bias is not None),
        "channels_last": int(channels_last),
        "tf32": int(tf32),
    }
    images: list[Value | Term] = [value for value in (x, offset, mask) if value]
    constants = [value for value in (packed_weight, bias) if value]
    if not transposes:
        return graph.plugin("DCNv2", [*images, *constants], node.outputs, fields, lowered)
    images = [graph.op("Transpose", image, perm=TO_NHWC) for image in images]
    result = dataclasses.replace(node.outputs[0], shape=tuple(node.outputs[0].shape[axis] for axis in TO_NHWC))
    [y] = graph.plugin("DCNv2", [*images, *constants], [result], fields, lowered)
    return [y.then("Transpose", perm=TO_NCHW)]


def _pack_weight(weight: Array, tf32: bool) -> Array:
    """Reorder the weight to the kernel's layout at conversion time, so that no run has to.

    With `tf32`, also round it to the nearest TF32 value, because tensor cores would truncate it.
    """
    packed = weight.transpose(TO_NHWC)
    if not tf32:
        return packed
    rounded = ((packed.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32)
    return np.where(np.isfinite(packed) & np.isfinite(rounded), rounded, packed)
