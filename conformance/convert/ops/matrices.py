"""Converters for diagonals, for products other than `matmul`, and for norms of slices."""

import math

from conformance.convert.graph import Extent, Graph, Operand
from conformance.convert.ops.reduction import reduce
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value

_FIRST_OF_THREE = 9
"""The `axis` with which Paddle's `cross` takes the first one that has three elements."""


def _diagonal(x: Term, value: Value, offset: int, first: int, second: int) -> Term:
    """Return the diagonal of two axes as the last axis."""
    graph, pair = x.graph, [first % value.rank, second % value.rank]
    others = [axis for axis in range(value.rank) if axis not in pair]
    rows, columns = (graph.extent(value, axis) for axis in pair)
    top, left = max(-offset, 0), max(offset, 0)
    length = graph.term(rows - top).at_most(graph.term(columns - left)).at_least(0)
    places = graph.range(length) * (columns + 1) + (top * columns + left)
    flat = x.then("Transpose", perm=others + pair).reshape(*[0] * len(others), -1)
    return flat.then("Gather", places, axis=len(others))


def _on_diagonal(x: Term, rank: int, length: Extent, offset: int, fill: float) -> Term:
    """Return square matrices that have the last axis of `x` on a diagonal."""
    columns = x.graph.range(length + abs(offset))
    rows = columns.reshape(-1, 1)
    sources = rows.at_most(columns).at_most(length - 1)
    return x.then("Gather", sources, axis=rank - 1).where((columns - rows).equals(offset), fill)


@converter("diagonal", "trace")
def diagonal(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    if node.kind == "diagonal":
        return _diagonal(graph.term(x), x, node["offset"], node["axis1"], node["axis2"])
    return reduce("Sum", _diagonal(graph.wide(x), x, node["offset"], node["axis1"], node["axis2"]), [-1], keep=False)


@converter("diag")
def diag(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    if x.rank == 2:
        return _diagonal(graph.term(x), x, node["offset"], 0, 1)
    length = math.prod(graph.extents(x))
    return _on_diagonal(graph.term(x).reshape(-1), 1, length, node["offset"], node["padding_value"])


@converter("diag_embed")
def diag_embed(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    places = {node["dim1"] % (x.rank + 1): x.rank - 1, node["dim2"] % (x.rank + 1): x.rank}
    others = iter(range(x.rank))
    order = [places[axis] if axis in places else next(others) for axis in range(x.rank + 1)]
    return _on_diagonal(graph.term(x), x.rank, graph.extent(x, -1), node["offset"], 0).then("Transpose", perm=order)


@converter("kron")
def kron(graph: Graph, node: Node) -> Term:
    x, y = node.inputs
    rank = max(x.rank, y.rank)
    outer, inner = ([1] * (rank - each.rank) + graph.extents(each) for each in (x, y))
    blocks = graph.term(x).reshape(*(extent for each in outer for extent in (each, 1)))
    within = graph.term(y).reshape(*(extent for each in inner for extent in (1, each)))
    return (blocks * within).reshape(*(one * other for one, other in zip(outer, inner, strict=True)))


@converter("cross")
def cross(graph: Graph, node: Node) -> Term:
    """With no axis given, Paddle takes the first of three elements, so each dynamic one is tried at run time."""
    x = node.inputs[0]

    def along(axis: int, following: Operand, preceding: Operand) -> Term:
        (x1, x2), (y1, y2) = (
            [graph.wide(each).then("Gather", order, axis=axis) for order in (following, preceding)]
            for each in node.inputs
        )
        return x1 * y2 - x2 * y1

    if node["axis"] != _FIRST_OF_THREE:
        return along(node["axis"], [1, 2, 0], [2, 0, 1])
    if 3 not in x.shape:
        raise Unsupported("the saved program does not show which axis has three elements: give it an axis")
    result = along(x.shape.index(3), [1, 2, 0], [2, 0, 1])
    for axis in reversed(range(x.shape.index(3))):
        if isinstance(extent := graph.extent(x, axis), Term):
            orders = ((graph.range(extent) + step).then("Mod", extent) for step in (1, 2))
            result = along(axis, *orders).where(extent.equals(3), result)
    return result


@converter("bilinear")
def bilinear(graph: Graph, node: Node) -> Term:
    x, y, weight, bias = node.inputs
    products = graph.op("MatMul", x, weight).to("float32") * graph.wide(y)
    result = reduce("Sum", products, [2], keep=False).then("Transpose")
    return result + graph.wide(bias) if bias else result


@converter("spectral_norm")
def spectral_norm(graph: Graph, node: Node) -> Term:
    """Divide the weight by its largest singular value, which power iteration finds from the saved vectors."""
    weight, u, v = map(graph.wide, node.inputs)
    rank = node.inputs[0].rank
    first = node["dim"] % rank
    matrix = weight.then("Transpose", perm=[first, *(axis for axis in range(rank) if axis != first)]).reshape(0, -1)

    def unit(vector: Term) -> Term:
        return vector / (reduce("Sum", vector * vector, [0, 1]).then("Sqrt") + node["eps"])

    u, v = u.reshape(-1, 1), v.reshape(1, -1)
    for _ in range(node["power_iters"]):
        v = unit(reduce("Sum", matrix * u, [0]))
        u = unit(reduce("Sum", matrix * v, [1]))
    return weight / reduce("Sum", u * matrix * v, [0, 1], keep=False)


@converter("renorm")
def renorm(graph: Graph, node: Node) -> Term:
    x, rank = graph.wide(node.inputs[0]), node.inputs[0].rank
    others = [axis for axis in range(rank) if axis != node["axis"] % rank]
    norms = reduce("Sum", x.then("Abs").then("Pow", x.like(node["p"])), others).then("Pow", x.like(1 / node["p"]))
    return (x * (node["max_norm"] / norms)).where(norms > node["max_norm"], x)
