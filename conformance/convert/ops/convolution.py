"""Converters for convolutions, pooling and unfold. The NHWC pass has already made them channels-first."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from conformance.convert.graph import Extent, Graph, fixed
from conformance.convert.ops.movement import END, cut, padded
from conformance.convert.ops.reduction import reduce
from conformance.convert.products import Factor, product
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value

Pads = list[tuple[Extent, Extent]]
"""The padding before and after each axis."""

_BATCH_AND_CHANNEL_PADS: Pads = [(0, 0), (0, 0)]


def _spatial_pads(graph: Graph, node: Node, kernel: Sequence[int]) -> Pads:
    """Return the padding of each spatial axis. SAME and VALID override the op's `paddings` attribute."""
    paddings = node["paddings"]
    rank = len(kernel)
    if node["padding_algorithm"] == "VALID":
        return [(0, 0)] * rank
    if node["padding_algorithm"] != "SAME":
        if len(paddings) == rank:
            return [(amount, amount) for amount in paddings]
        return [(paddings[2 * axis], paddings[2 * axis + 1]) for axis in range(rank)]
    pads = []
    for size, kernel_size, stride in zip(graph.extents(node.inputs[0])[2:], kernel, node["strides"], strict=True):
        total = kernel_size - 1 if stride == 1 else (size - 1) // stride * stride + kernel_size - size
        total = _non_negative(total)
        pads.append((total // 2, total - total // 2))
    return pads


def _non_negative(extent: Extent) -> Extent:
    return max(extent, 0) if isinstance(extent, int) else extent.at_least(0)


def _dilations(node: Node) -> list[int]:
    """Return the op's dilations. With SAME padding, Paddle resets them to 1."""
    return [1] * len(node["strides"]) if node["padding_algorithm"] == "SAME" else node["dilations"]


def _pads_attribute(pads: Pads) -> list[int] | None:
    """Return `pads` in the order of ONNX's `pads` attribute, or None if any amount is dynamic."""
    amounts = [before for before, _ in pads] + [after for _, after in pads]
    return amounts if all(isinstance(amount, int) for amount in amounts) else None


def _kernel_shape(weight: Value) -> Sequence[int]:
    if -1 in weight.shape:
        raise Unsupported("its filter must have a static shape")
    return weight.shape[2:]


@converter("conv2d", "depthwise_conv2d", "conv3d")
def convolution(graph: Graph, node: Node) -> Term:
    x = graph.term(node.inputs[0])
    weight = node.inputs[1]
    pads = _spatial_pads(graph, node, _kernel_shape(weight))
    static_pads = _pads_attribute(pads)
    if not static_pads:
        x = padded(x, _BATCH_AND_CHANNEL_PADS + pads)
    convolve = functools.partial(
        graph.op,
        "Conv",
        kernel_shape=weight.shape[2:],  # before 10.4, TensorRT's parser cannot infer it from a computed filter
        strides=node["strides"],
        pads=static_pads,
        dilations=_dilations(node),
        group=node["groups"],
    )
    return product(graph, convolve, x, weight)


@converter("conv2d_transpose", "depthwise_conv2d_transpose", "conv3d_transpose")
def transposed(graph: Graph, node: Node) -> Term:
    x, weight = node.inputs[:2]
    kernel = _kernel_shape(weight)
    strides = node["strides"]
    dilations = _dilations(node)
    pads = _spatial_pads(graph, node, kernel)
    output_padding = node["output_padding"] or [0] * len(kernel)
    output_size = fixed(node.inputs[2] if len(node.inputs) > 2 else node["output_size"], "output size")
    if output_size:
        if -1 in x.shape[2:]:
            raise Unsupported("with an output size, its input must have a static size")
        output_padding = []
        per_axis = zip(output_size, x.shape[2:], kernel, strides, dilations, pads, strict=True)
        for wanted_size, size, kernel_size, stride, dilation, (before, after) in per_axis:
            natural_size = (size - 1) * stride + (kernel_size - 1) * dilation + 1 - before - after
            output_padding.append(wanted_size - natural_size)
    if graph.precision.name == "bf16":
        # TensorRT-RTX cannot build a bf16 ConvTranspose, and cannot load an engine with an fp32 one between casts.
        return _transposed_as_convolution(graph, node, pads, output_padding)
    is_constant = x.constant is not None and weight.constant is not None
    if max(dilations) > 1 and (max(strides) > 1 or (is_constant and node["groups"] > 1)):
        # TensorRT-RTX takes no dilations with strides, or with groups of a constant, so the filter is dilated here.
        if weight.constant is None:
            raise Unsupported("with both strides and dilations, its filter must be constant")
        dilated_kernel = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations, strict=True)]
        dilated = np.zeros([*weight.shape[:2], *dilated_kernel], np.float32)
        dilated[tuple(slice(None, None, step) for step in (1, 1, *dilations))] = weight.constant
        weight = Value(weight.name, weight.dtype, dilated.shape, dilated)
        dilations = [1] * len(kernel)
    static_pads = _pads_attribute(pads)
    settings = {"strides": strides, "dilations": dilations, "output_padding": output_padding, "group": node["groups"]}

    def convolve(*factors: Factor) -> Term:
        result = graph.op("ConvTranspose", *factors, pads=static_pads, **settings)
        # TensorRT-RTX cannot load an fp32 one that is fused with the cast after it.
        return result.unfused() if graph.is_half and result.dtype == "float32" else result

    result = product(graph, convolve, x, weight)
    return result if static_pads else _cropped(result, pads)


def _transposed_as_convolution(graph: Graph, node: Node, pads: Pads, output_padding: Sequence[int]) -> Term:
    """Write a transposed convolution as a plain one, by inserting zeros between the pixels and flipping the filter."""
    x = graph.term(node.inputs[0])
    weight = node.inputs[1]
    groups = node["groups"]
    dilations = _dilations(node)
    if weight.constant is None:
        raise Unsupported("in bf16, its filter must be constant")
    extents = graph.extents(node.inputs[0])
    kernel = _kernel_shape(weight)
    conv_pads = []
    crops = []
    for index, (kernel_size, stride, dilation) in enumerate(zip(kernel, node["strides"], dilations, strict=True)):
        axis = index + 2
        if stride > 1:
            # Add an axis after this one, pad it with stride - 1 zeros, and merge the two.
            zeros = [(0, 0)] * (len(extents) + 1)
            zeros[axis + 1] = (0, stride - 1)
            extents[axis] = extents[axis] * stride
            x = padded(x.then("Unsqueeze", [axis + 1]), zeros).reshape(*extents)
        pad_before = (kernel_size - 1) * dilation
        pad_after = pad_before + output_padding[index] - (stride - 1)
        conv_pads.append((pad_before, max(pad_after, 0)))
        crops.append((pads[index][0], pads[index][1] + max(-pad_after, 0)))
    # Flip the spatial axes, and swap the input and output channels within each group.
    flipped = np.flip(weight.constant, tuple(range(2, weight.rank))).reshape(groups, -1, *weight.shape[1:])
    filters = graph.constant(flipped.swapaxes(1, 2).reshape(groups * weight.shape[1], -1, *kernel), x.dtype)
    result = x.then("Conv", filters, pads=_pads_attribute(conv_pads), dilations=dilations, group=groups)
    return _cropped(result, crops)


def _cropped(x: Term, margins: Pads) -> Term:
    """Remove `margins` from both ends of each spatial axis."""
    for axis, (before, after) in enumerate(margins, 2):
        size = x.then("Shape").then("Gather", axis)
        x = cut(x, axis, before, size - after)
    return x


@converter("pool2d", "pool3d")
def pool(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    is_max = node["pooling_type"] == "max"
    kernel = fixed(node.inputs[1] if len(node.inputs) > 1 else node["kernel_size"], "kernel size")
    if node["adaptive"] and is_max:
        raise Unsupported("this Paddle op does not define adaptive max pooling")
    if node["global_pooling"] or (node["adaptive"] and set(kernel) == {1}):
        if is_max:
            return reduce("Max", graph.term(x), list(range(2, x.rank)))
        # A ReduceMean between casts would trigger a TensorRT-RTX fault in a squeeze-and-excitation block.
        return graph.op("GlobalAveragePool", x)
    if node["adaptive"]:
        return _adaptive_average_pool(graph, x, kernel)

    sizes = graph.extents(x)[2:]
    op_pads = _spatial_pads(graph, node, kernel)
    pads = _pads_for_partial_windows(node, op_pads, sizes, kernel)
    static_pads = _pads_attribute(pads)
    window = {"kernel_shape": kernel, "strides": node["strides"]}
    layer_can_pad = static_pads and all(
        before == after < kernel_size for (before, after), kernel_size in zip(pads, kernel, strict=True)
    )
    if layer_can_pad and set(kernel) == {1}:  # TensorRT-RTX cannot load some means of a single element
        return graph.op("MaxPool", x, **window)
    if is_max:
        if layer_can_pad:
            return graph.op("MaxPool", x, pads=static_pads, **window)
        return padded(graph.term(x), _BATCH_AND_CHANNEL_PADS + pads, -math.inf).then("MaxPool", **window)
    if layer_can_pad:
        return graph.op("AveragePool", x, pads=static_pads, count_include_pad=int(not node["exclusive"]), **window)

    # Divide by the pooled value of a mask that is 1 wherever an element counts toward the divisor. The input always
    # counts. Without `exclusive`, so does a margin on both sides that is as wide as the padding before the input.
    margins = [0 if node["exclusive"] else before for before, _ in op_pads]
    counted_pads = [(margin, margin) for margin in margins]
    mask = graph.constant(1, "float32").then("Expand", graph.ints([1, 1, *sizes]))
    mask = padded(mask, _BATCH_AND_CHANNEL_PADS + counted_pads, 1)
    uncounted_pads = [(before - margin, after) for (before, after), margin in zip(pads, margins, strict=True)]
    mask = padded(mask, _BATCH_AND_CHANNEL_PADS + uncounted_pads)
    for axis, (size, (before, after)) in enumerate(zip(sizes, pads, strict=True), 2):
        mask = cut(mask, axis, 0, size + before + after)
    average = padded(graph.wide(x), _BATCH_AND_CHANNEL_PADS + pads).then("AveragePool", **window)
    return average / mask.then("AveragePool", **window)


def _pads_for_partial_windows(node: Node, op_pads: Pads, sizes: Sequence[Extent], kernel: Sequence[int]) -> Pads:
    """Return `op_pads` with enough extra padding at the end of each axis to complete Paddle's last window."""
    pads = list(op_pads)
    if node["ceil_mode"]:
        # A last window that is cut short still counts. Padding by stride - 1 achieves that at every input size.
        pads = [(before, after + (stride - 1)) for (before, after), stride in zip(pads, node["strides"], strict=True)]
    for axis, (size, kernel_size, stride) in enumerate(zip(sizes, kernel, node["strides"], strict=True)):
        before, after = pads[axis]
        # Paddle's division rounds toward zero, so an input slightly smaller than the window still gives one output.
        if stride > 1 and isinstance(after, int) and kernel_size > before + after + 1:
            shortfall = kernel_size - before - after - size
            pads[axis] = (before, after + _non_negative(shortfall))
    return pads


def _adaptive_average_pool(graph: Graph, x: Value, bin_counts: list[int]) -> Term:
    sizes = graph.extents(x)[2:]
    if all(isinstance(size, int) and size % count == 0 for size, count in zip(sizes, bin_counts, strict=True)):
        kernel = [size // count for size, count in zip(sizes, bin_counts, strict=True)]
        return graph.op("AveragePool", x, kernel_shape=kernel, strides=kernel)
    result = graph.wide(x)
    for axis, (size, count) in enumerate(zip(sizes, bin_counts, strict=True), 2):
        # The bins differ in length. Gather each at the greatest length, and zero the elements past its own end.
        bin_index = graph.range(count).reshape(-1, 1)
        start = bin_index * size // count
        end = ((bin_index + 1) * size + (count - 1)) // count
        indices = start + graph.range(size // count + 2)
        trailing_ones = [1] * (x.rank - 1 - axis)
        gathered = result.then("Gather", indices.at_most(end - 1), axis=axis)
        in_bin = (indices < end).reshape(count, -1, *trailing_ones)
        total = reduce("Sum", gathered.where(in_bin, 0), [axis + 1], keep=False)
        result = total / (end - start).to("float32").reshape(count, *trailing_ones)
    return result


@converter("unfold")
def unfold(graph: Graph, node: Node) -> Term:
    """Convert unfold (im2col) to one Gather along the width and one along the height."""
    x = node.inputs[0]
    top, left, bottom, right = node["paddings"]
    result = padded(graph.term(x), [*_BATCH_AND_CHANNEL_PADS, (top, bottom), (left, right)])
    batch, channels, *sizes = graph.extents(x)
    for axis, total_padding in ((1, left + right), (0, top + bottom)):
        kernel_size = node["kernel_sizes"][axis]
        stride = node["strides"][axis]
        dilation = node["dilations"][axis]
        window_count = (sizes[axis] + (total_padding - (kernel_size - 1) * dilation - 1)) // stride + 1
        starts = graph.range(window_count) * stride
        result = result.then("Gather", starts + np.arange(kernel_size).reshape(-1, 1) * dilation, axis=2 + axis)
    taps = math.prod(node["kernel_sizes"])
    return result.then("Transpose", perm=[0, 1, 2, 4, 3, 5]).reshape(batch, channels * taps, -1)


@converter("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(graph: Graph, node: Node) -> list[Term]:
    """Return each window's maximum, and the flat position of the first element that has it.

    The windows are gathered and reduced along one axis at a time, from the last.
    """
    x = node.inputs[0]
    sizes = graph.extents(x)[2:]
    values = graph.term(x)
    places = graph.range(math.prod(sizes)).to("int32").reshape(1, 1, *sizes)
    for axis in reversed(range(2, x.rank)):
        windows, is_inside = _window_indices(graph, node, axis - 2, sizes[axis - 2])
        gathered = values.then("Gather", windows, axis=axis)
        is_largest = gathered.equals(reduce("Max", gathered, [axis + 1]))
        values = reduce("Max", gathered, [axis + 1], keep=False)
        places = reduce("Min", places.then("Gather", windows, axis=axis).where(is_largest, END), [axis + 1], keep=False)
        if is_inside is not None:  # for an empty window, Paddle gives the lowest fp32 number and the position -1
            is_inside = is_inside.reshape(-1, *[1] * (x.rank - axis - 1))
            lowest = float(np.finfo(np.float32).min) if values.dtype == "float32" else -math.inf
            values, places = values.where(is_inside, lowest), places.where(is_inside, -1)
    return [values, places]


def _window_indices(graph: Graph, node: Node, axis: int, size: Extent) -> tuple[Term, Term | None]:
    """Return the indices in each window along one spatial axis. A short window repeats its first or last one.

    If a window can lie wholly in the padding, also return whether each one holds an element of the image.
    """
    kernel, stride, pad = (node[name][axis] for name in ("kernel_size", "strides", "paddings"))
    if node["global_pooling"]:
        return graph.range(size).reshape(1, -1), None
    if node["adaptive"]:
        bins = graph.range(kernel).reshape(-1, 1)
        end = ((bins + 1) * size + (kernel - 1)) // kernel
        return (bins * size // kernel + graph.range(size // kernel + 2)).at_most(end - 1), None
    rounding = stride - 1 if node.attributes.get("ceil_mode") else 0
    starts = graph.range((size + (2 * pad - kernel + rounding)) // stride + 1).reshape(-1, 1) * stride - pad
    is_inside = (starts < size).then("And", starts > -kernel) if pad + rounding >= kernel else None
    return (starts + graph.range(kernel)).at_least(0).at_most(size - 1), is_inside
