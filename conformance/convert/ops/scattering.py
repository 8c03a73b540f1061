"""Converters for ops that write elements by index.

TensorRT-RTX builds no scatter that reduces. So where updates add up, each place is compared with each index.
"""

import math

from conformance.convert.graph import Graph
from conformance.convert.ops.indexing import wrap_negative
from conformance.convert.ops.reduction import reduce
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value

_REDUCTIONS = {
    "add": ("Sum", "Add", 0),
    "mean": ("Sum", "Add", 0),
    "mul": ("Prod", "Mul", 1),
    "multiply": ("Prod", "Mul", 1),
    "amax": ("Max", "Max", -math.inf),
    "amin": ("Min", "Min", math.inf),
}
"""For each way to combine updates: ONNX's reduction, its binary op, and the value that changes nothing."""


def _summed_updates(graph: Graph, x: Value, indices: list[Term], updates: Term) -> tuple[Term, Term]:
    """Return the sum of the updates for each element of `x`, and whether it has any.

    `indices` has the positions along each of the first axes of `x`.
    """
    extents = graph.extents(x)
    leading, trailing = extents[: len(indices)], extents[len(indices) :]
    flat = sum(index * math.prod(leading[axis + 1 :]) for axis, index in enumerate(indices))
    assert isinstance(flat, Term)
    hits = graph.range(math.prod(leading)).reshape(-1, 1, 1).equals(flat.reshape(-1, 1))
    sums = reduce("Sum", updates.reshape(1, -1, math.prod(trailing)).where(hits, 0), [1])
    has_any = reduce("Max", hits.to("int32"), [1]) > 0
    return sums.reshape(*extents), has_any.reshape(*leading, *[1] * len(trailing))


@converter("scatter")
def scatter(graph: Graph, node: Node) -> Term:
    x, index, updates = node.inputs
    rows = wrap_negative(graph, index, graph.term(graph.extent(x, 0)))
    if node["overwrite"]:
        return graph.op("ScatterND", x, rows.reshape(-1, 1), graph.term(updates).reshape(-1, *graph.extents(x)[1:]))
    sums, has_any = _summed_updates(graph, x, [rows], graph.wide(updates))
    return sums.where(has_any, graph.wide(x))


@converter("scatter_nd_add")
def scatter_nd_add(graph: Graph, node: Node) -> Term:
    x, index, updates = node.inputs
    depth = index.shape[-1]
    if depth < 1:
        raise Unsupported("the length of its indices must be static")
    places = wrap_negative(graph, index, graph.ints(graph.extents(x)[:depth]))
    indices = [places.then("Gather", axis, axis=index.rank - 1) for axis in range(depth)]
    return graph.wide(x) + _summed_updates(graph, x, indices, graph.wide(updates))[0]


@converter("index_put")
def index_put(graph: Graph, node: Node) -> Term:
    x, given, value = node.inputs
    if any(index.dtype == "bool" for index in given):
        if len(given) > 1 or math.prod(value.shape) != 1 or -1 in value.shape:
            raise Unsupported("with a mask, it must write one value")
        mask = graph.term(given[0]).reshape(*[0] * given[0].rank, *[1] * (x.rank - given[0].rank))
        written = graph.wide(value).reshape()
        return (graph.wide(x) + written if node["accumulate"] else written).where(mask, graph.wide(x))
    indices = [wrap_negative(graph, index, graph.term(graph.extent(x, axis))) for axis, index in enumerate(given)]
    common_shape = graph.op("Shape", sum(indices))
    shape = graph.ints([common_shape, *graph.extents(x)[len(given) :]])
    if node["accumulate"]:
        return graph.wide(x) + _summed_updates(graph, x, indices, graph.wide(value).then("Expand", shape))[0]
    places = graph.op("Concat", *(index.then("Expand", common_shape).reshape(-1, 1) for index in indices), axis=1)
    updates = graph.op("Expand", value, shape).reshape(-1, *graph.extents(x)[len(given) :])
    return graph.op("ScatterND", x, places, updates)


@converter("put_along_axis")
def put_along_axis(graph: Graph, node: Node) -> Term:
    x, index, values = node.inputs
    axis = node["axis"] % x.rank
    indices = wrap_negative(graph, index, graph.term(graph.extent(x, axis)))
    if node["reduce"] == "assign":
        return graph.op("ScatterElements", x, indices, values, axis=axis)
    pairs = [pair for other, pair in enumerate(zip(x.shape, index.shape, strict=True)) if other != axis]
    if any(own != given and -1 not in (own, given) for own, given in pairs):
        raise Unsupported("to combine updates, its indices must span the other axes")
    reduction, combine, neutral = _REDUCTIONS[node["reduce"]]
    own = graph.wide(x)
    if own.dtype != "float32" and (math.isinf(neutral) or node["reduce"] == "mean"):
        raise Unsupported(f"{node['reduce']} is converted only for floats")
    places = graph.range(graph.extent(x, axis)).reshape(-1, *[1] * (x.rank - axis))
    hits = places.equals(indices.then("Unsqueeze", [axis]))
    updates = graph.wide(values).then("Unsqueeze", [axis]).where(hits, neutral)
    combined = reduce(reduction, updates, [axis + 1], keep=False)
    counts = reduce("Sum", hits.to("float32"), [axis + 1], keep=False)
    if node["include_self"]:
        combined = combined.then(combine, own)
    if node["reduce"] == "mean":
        combined = combined / (counts + int(node["include_self"]))
    return combined.where(counts > 0, own)
