"""Converters for ops that select elements by value. Their results are padded, as `padded.py` describes."""

import math

from conformance.convert.graph import Graph
from conformance.convert.ops.reduction import reduce
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node


def true_positions(mask: Term) -> tuple[Term, Term]:
    """Return all positions in the vector `mask`, the true ones first and in order, and the number of true ones."""
    ones = mask.to("int32")
    trues_so_far = ones.then("CumSum", 0)
    count = reduce("Sum", ones, [0], keep=False)
    positions = mask.graph.op("Range", 0, mask.then("Size"), 1).to("int32")
    places = (trues_so_far - 1).where(mask, count + positions - trues_so_far)
    # TensorRT-RTX can go wrong if the target is also the source. All of `ones` is overwritten.
    return ones.then("ScatterND", places.to("int64").reshape(-1, 1), positions), count


@converter("nonzero")
def nonzero(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    if not x.rank:
        raise Unsupported("a scalar has no positions")
    positions, graph.counts[node.outputs[0]] = true_positions(graph.cast(x, "bool").reshape(-1))
    rest = positions.to("int64").reshape(-1, 1)
    columns = []
    for extent in reversed(graph.extents(x)[1:]):
        columns.append(rest - rest // extent * extent)
        rest = rest // extent
    return graph.op("Concat", rest, *reversed(columns), axis=1)


@converter("masked_select")
def masked_select(graph: Graph, node: Node) -> Term:
    x, mask = map(graph.term, node.inputs)
    x = x.then("Expand", mask.then("Shape"))
    mask = mask.then("Expand", x.then("Shape"))
    positions, graph.counts[node.outputs[0]] = true_positions(mask.reshape(-1))
    return x.reshape(-1).then("Gather", positions)


@converter("unique")
def unique(graph: Graph, node: Node) -> list[Term]:
    """Convert unique by comparing every pair of elements. Its results are values, first places, ranks and counts."""
    if node["axis"] and node.inputs[0].rank > 1:
        raise Unsupported("only the unique elements are converted, and not the unique slices along an axis")
    x = graph.wide(node.inputs[0]).reshape(-1)
    size = math.prod(graph.extents(node.inputs[0]))
    positions = graph.range(size).to("int32")
    column = x.reshape(-1, 1)
    last = graph.term(size - 1).to("int32")
    is_first = reduce("Min", positions.where(column.equals(x), last), [1], keep=False).equals(positions)
    ranks = reduce("Sum", (is_first & (x < column)).to("int32"), [1], keep=False)
    has_rank = positions.reshape(-1, 1).equals(ranks)
    first_places = reduce("Min", positions.where(has_rank, last), [1], keep=False)
    count = reduce("Sum", is_first.to("int32"), [0], keep=False)
    graph.counts.update({node.outputs[index]: count for index in (0, 1, 3)})
    results = [
        x.then("Gather", first_places),
        first_places,
        ranks,
        reduce("Sum", has_rank.to("int32"), [1], keep=False),
    ]
    for value, dtype in zip(node.outputs, [node.inputs[0].dtype, *[node["dtype"]] * 3], strict=True):
        value.dtype = dtype  # the saved program may declare other dtypes than Paddle's kernel gives
    return results
