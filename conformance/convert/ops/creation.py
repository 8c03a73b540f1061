"""Converters for ops that make a tensor from shapes and attributes."""

import numpy as np

from conformance.convert import padding
from conformance.convert.counting import sizes_in
from conformance.convert.graph import Extent, Graph, known
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value


def _size(graph: Graph, value: Value) -> Extent:
    numbers = known(value)
    return int(numbers[0]) if numbers else graph.cast(value, "int64").reshape()


def _last_extents(graph: Graph, node: Node, sizes: list[Value]) -> list[Extent]:
    """Return the extents of the result's last axes, which have these sizes. One that depends on the data is padded."""
    if not any(graph.about(value).varies for value in sizes):
        return [_size(graph, value) for value in sizes]
    axes = [padding.with_room(graph, size) for size in sizes_in(graph, sizes, "size")]
    padding.mark(graph, node.outputs[0], [*[None] * (node.outputs[0].rank - len(axes)), *axes])
    return [axis.room.extent for axis in axes]


@converter("empty")
def empty(graph: Graph, node: Node) -> Term:
    return graph.constant(0, graph.dtype(node.outputs[0])).then("Expand", graph.ints(node.inputs[0]))


@converter("full_batch_size_like")
def full_batch_size_like(graph: Graph, node: Node) -> Term:
    extents = list(node["shape"])
    extents[node["output_dim_idx"]] = graph.extent(node.inputs[0], node["input_dim_idx"])
    return graph.constant(node["value"], graph.dtype(node.outputs[0])).then("Expand", graph.ints(extents))


@converter("eye")
def eye(graph: Graph, node: Node) -> Term:
    rows, columns = _last_extents(graph, node, node.inputs)
    return graph.range(rows).reshape(-1, 1).equals(graph.range(columns))


@converter("linspace")
def linspace(graph: Graph, node: Node) -> Term:
    """Convert a linspace that is not constant. Like Paddle, it counts its second half back from the end."""
    if "float" not in node.outputs[0].dtype:
        raise Unsupported("with integer results, its operands must be constant")
    start, stop = (graph.wide(value).to("float32").reshape() for value in node.inputs[:2])
    count = graph.term(_size(graph, node.inputs[2]))
    places = graph.op("Range", 0, *_last_extents(graph, node, node.inputs[2:]), 1)
    step = (stop - start) / (count - 1).at_least(1).to("float32")
    from_end = stop - step * (count - 1 - places).to("float32")
    return (start + step * places.to("float32")).where(places < (count // 2).at_least(1), from_end)


@converter("meshgrid")
def meshgrid(graph: Graph, node: Node) -> list[Term]:
    vectors = node.inputs[0]
    shape = graph.ints([graph.extent(value, 0) if value.rank else 1 for value in vectors])
    return [
        graph.term(value).reshape(-1, *[1] * (len(vectors) - 1 - axis)).then("Expand", shape)
        for axis, value in enumerate(vectors)
    ]


@converter("sequence_mask")
def sequence_mask(graph: Graph, node: Node) -> Term:
    lengths, longest = node.inputs
    [size] = _last_extents(graph, node, [longest])
    if isinstance(size, int) and size < 0:
        raise Unsupported("without a maximum length, the shape of its result depends on the data")
    return graph.range(size) < graph.cast(lengths, "int64").then("Unsqueeze", [lengths.rank])


@converter("anchor_generator")
def anchor_generator(graph: Graph, node: Node) -> list[Term]:
    """Return the corners of the anchors at each pixel, by ratio and then by size, and their variances."""
    height, width = graph.extents(node.inputs[0])[2:]
    stride = np.array(node["stride"])
    corners = []
    for ratio in node["aspect_ratios"]:
        base_width = np.floor(np.sqrt(stride.prod() / ratio) + 0.5)
        base = np.array([base_width, np.floor(base_width * ratio + 0.5)])
        for size in node["anchor_sizes"]:
            half = (size / stride * base - 1) / 2
            corners.append(np.tile(node["offset"] * (stride - 1), 2) + np.concatenate([-half, half]))
    across = graph.range(width).to("float32").reshape(-1, 1, 1) * graph.constant([stride[0], 0] * 2, "float32")
    down = graph.range(height).to("float32").reshape(-1, 1, 1, 1) * graph.constant([0, stride[1]] * 2, "float32")
    anchors = across + down + graph.constant(corners, "float32")
    return [anchors, graph.constant(node["variances"], "float32").then("Expand", anchors.then("Shape"))]


@converter("prior_box")
def prior_box(graph: Graph, node: Node) -> list[Term]:
    """Return the corners of SSD's boxes at each pixel, as shares of the image, and their variances."""
    ratios = [1.0]
    for ratio in node["aspect_ratios"]:
        if all(abs(ratio - each) >= 1e-6 for each in ratios):
            ratios += [ratio, 1 / ratio] if node["flip"] else [ratio]
    sides = []
    for at, least in enumerate(node["min_sizes"]):
        first, *others = [(least * ratio**0.5, least / ratio**0.5) for ratio in ratios]
        large = [((least * node["max_sizes"][at]) ** 0.5,) * 2] if node["max_sizes"] else []
        sides += [first, *large, *others] if node["min_max_aspect_ratios_order"] else [first, *others, *large]
    (height, width), image = (graph.extents(each)[2:] for each in node.inputs)
    whole = graph.ints(image[::-1] * 2).to("float32")
    steps = whole / graph.ints([width, height] * 2).to("float32")
    if node["step_w"] and node["step_h"]:
        steps = graph.constant([node["step_w"], node["step_h"]] * 2, "float32")
    across = graph.range(width).to("float32").reshape(-1, 1, 1) * graph.constant([1, 0] * 2, "float32")
    down = graph.range(height).to("float32").reshape(-1, 1, 1, 1) * graph.constant([0, 1] * 2, "float32")
    corners = graph.constant(np.tile(sides, 2) * [-0.5, -0.5, 0.5, 0.5], "float32")
    boxes = ((across + down + node["offset"]) * steps + corners) / whole
    variances = graph.constant(node["variances"], "float32").then("Expand", boxes.then("Shape"))
    return [boxes.at_least(0).at_most(1) if node["clip"] else boxes, variances]


@converter("is_empty")
def is_empty(graph: Graph, node: Node) -> Term:
    return graph.op("Size", node.inputs[0]).equals(0)


@converter("affine_grid")
def affine_grid(graph: Graph, node: Node) -> Term:
    theta, shape = node.inputs
    axes = theta.shape[1]
    sizes = known(shape) or [graph.ints(shape).then("Gather", axis) for axis in range(axes + 2)]
    if node.outputs[0].rank != axes + 2:  # with a computed shape, the saved program may declare the wrong rank
        node.outputs[0].shape = (*[-1] * (axes + 1), axes)
    matrices = graph.wide(theta).reshape(0, *[1] * axes, axes, axes + 1)
    grid = matrices.then("Gather", axes, axis=axes + 2)
    for column, size in enumerate(reversed(sizes[2:])):  # the width comes first
        count = graph.term(size).to("float32")
        steps = graph.range(size).to("float32") * 2
        places = steps / (count - 1).at_least(1) - 1 if node["align_corners"] else (steps + 1) / count - 1
        grid = grid + places.reshape(-1, *[1] * (column + 1)) * matrices.then("Gather", column, axis=axes + 2)
    return grid
