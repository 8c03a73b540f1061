"""Converters for ops that repeat, mask or regroup a tensor's elements."""

from conformance.convert.graph import Graph, fixed
from conformance.convert.ops.movement import padded
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import InvalidProgram
from conformance.program.model import Node


@converter("tril", "triu")
def triangle(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    rows, columns = (graph.range(extent) for extent in graph.extents(x)[-2:])
    diagonal = rows.reshape(-1, 1) + node["diagonal"]
    inside = columns <= diagonal if node.kind == "tril" else columns >= diagonal
    return graph.term(x) & inside if x.dtype == "bool" else graph.term(x).where(inside, 0)


@converter("pad")
def pad(graph: Graph, node: Node) -> Term:
    amounts = node["paddings"]
    value = fixed(node.inputs[1], "value")[0] if len(node.inputs) > 1 else node["pad_value"]
    return padded(graph.term(node.inputs[0]), list(zip(amounts[::2], amounts[1::2], strict=True)), value)


@converter("pixel_shuffle")
def pixel_shuffle(graph: Graph, node: Node) -> Term:
    _, channels, height, width = graph.extents(node.inputs[0])
    factor = node["upscale_factor"]
    blocks = graph.term(node.inputs[0]).reshape(0, channels // factor**2, factor, factor, height, width)
    return blocks.then("Transpose", perm=[0, 1, 4, 2, 5, 3]).reshape(0, 0, height * factor, width * factor)


@converter("pixel_unshuffle")
def pixel_unshuffle(graph: Graph, node: Node) -> Term:
    _, channels, height, width = graph.extents(node.inputs[0])
    factor = node["downscale_factor"]
    blocks = graph.term(node.inputs[0]).reshape(0, 0, height // factor, factor, width // factor, factor)
    moved = blocks.then("Transpose", perm=[0, 1, 3, 5, 2, 4])
    return moved.reshape(0, channels * factor**2, height // factor, width // factor)


@converter("channel_shuffle", "shuffle_channel")
def channel_shuffle(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    groups = node["groups" if node.kind == "channel_shuffle" else "group"]
    if x.shape[1] > 0 and x.shape[1] % groups:  # Paddle's shuffle_channel would leave the last channels unwritten
        raise InvalidProgram(f"{node.kind}: {x.shape[1]} channels cannot be split into {groups} groups")
    order = graph.range(graph.extent(x, 1)).reshape(groups, -1).then("Transpose").reshape(-1)
    return graph.op("Gather", x, order, axis=1)


@converter("repeat_interleave")
def repeat_interleave(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    sources = graph.range(graph.extent(x, node["axis"]) * node["repeats"]) // node["repeats"]
    return graph.op("Gather", x, sources, axis=node["axis"])


@converter("broadcast_tensors")
def broadcast_tensors(graph: Graph, node: Node) -> list[Term]:
    first, *others = map(graph.term, node.inputs[0])
    for other in others:
        first = first.then("Expand", other.then("Shape"))
    return [first, *(other.then("Expand", first.then("Shape")) for other in others)]


@converter("crop")
def crop(graph: Graph, node: Node) -> Term:
    """An extent of -1 reaches to the end."""
    x, extents, starts = graph.term(node.inputs[0]), *map(graph.ints, node.inputs[1:])
    return x.then("Slice", starts, (starts + extents).where(extents >= 0, x.then("Shape")))


@converter("maxout")
def maxout(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    axis, extents = node["axis"] % x.rank, graph.extents(x)
    grouped = graph.term(x).reshape(*extents[:axis], -1, node["groups"], *extents[axis + 1 :])
    return grouped.then("ReduceMax", [axis + 1], keepdims=0)


@converter("unpool")
def unpool(graph: Graph, node: Node) -> Term:
    """Put each maximum back where its index says that it came from."""
    x, indices, size = node.inputs
    height, width = fixed(size, "output size")
    values = graph.term(x).reshape(0, 0, -1)
    empty = values.like(0).then("Expand", graph.ints([*graph.extents(x)[:2], height * width]))
    return empty.then("ScatterElements", graph.term(indices).reshape(0, 0, -1), values, axis=2).reshape(
        0, 0, height, width
    )
