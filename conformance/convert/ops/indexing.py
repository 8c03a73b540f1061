"""Converters for ops that look up elements by index."""

from conformance.convert.graph import Graph, fixed, known
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value


def wrap_negative(graph: Graph, index: Value, extents: Term) -> Term:
    """Return `index` as int64, with `extents` added to negative entries. Some TensorRT layers do not accept those."""
    indices = graph.cast(index, "int64")
    return indices.where(indices >= 0, indices + extents)


@converter("gather", "index_select", "take_along_axis")
def gather(graph: Graph, node: Node) -> Term:
    x, index = node.inputs[:2]
    axis = fixed(node.inputs[2], "axis")[0] if node.kind == "gather" else node["axis"]
    axis %= x.rank
    indices = wrap_negative(graph, index, graph.term(graph.extent(x, axis)))
    if node.kind == "take_along_axis":
        return graph.op("GatherElements", x, indices, axis=axis)
    if index.rank == 2:  # Paddle treats an index of shape (n, 1) as a vector
        indices = indices.reshape(-1)
    return graph.op("Gather", x, indices, axis=axis)


@converter("index_sample")
def index_sample(graph: Graph, node: Node) -> Term:
    return graph.op("GatherElements", *node.inputs, axis=1)


@converter("gather_nd")
def gather_nd(graph: Graph, node: Node) -> Term:
    x, index = node.inputs
    if index.shape[-1] < 0:
        raise Unsupported("the last extent of its index must be static")
    indexed_extents = graph.ints(graph.extents(x)[: index.shape[-1]])
    return graph.op("GatherND", x, wrap_negative(graph, index, indexed_extents))


@converter("embedding")
def embedding(graph: Graph, node: Node) -> Term:
    ids, table = node.inputs
    rows = graph.op("Gather", table, ids)
    if node["padding_idx"] < 0:
        return rows
    is_padding = graph.op("Unsqueeze", ids, [ids.rank]).equals(node["padding_idx"])
    return rows.where(~is_padding, 0)


@converter("one_hot")
def one_hot(graph: Graph, node: Node) -> Term:
    x, depth = node.inputs
    labels = graph.op("Unsqueeze", x, [x.rank])
    classes = graph.range((known(depth) or [graph.ints(depth).reshape()])[0]).to(x.dtype)
    return labels.equals(classes)


@converter("shard_index")
def shard_index(graph: Graph, node: Node) -> Term:
    size = -(-node["index_num"] // node["nshards"])
    within = graph.term(node.inputs[0]) - node["shard_id"] * size
    return within.where((within >= 0) & (within < size), node["ignore_value"])
