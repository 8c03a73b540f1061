"""Converters for sorting and for what follows from it."""

import math

from conformance.convert.graph import Extent, Graph, known
from conformance.convert.ops.movement import cut
from conformance.convert.ops.reduction import reduce
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.precision import is_float
from conformance.program.model import Node

MOST_SORTED = 3840
"""The largest K of TensorRT's TopK."""
_MOST_RANKED = 1024
"""Up to this length, a stable sort compares every pair of elements."""


def _precedes(one: Term, other: Term, one_is_earlier: Term, descending: bool) -> Term:
    """Return whether `one` comes before `other`. Equal elements keep their order, and NaN counts as the largest."""
    high, low = (one, other) if descending else (other, one)
    is_before, is_after = high > low, high < low
    if is_float(one.dtype):
        high_is_nan, low_is_nan = high.then("IsNaN"), low.then("IsNaN")
        is_before, is_after = is_before | (high_is_nan & ~low_is_nan), is_after | (low_is_nan & ~high_is_nan)
    return is_before | (~is_after & one_is_earlier)


def _by_rank(x: Term, rank: int, axis: int, count: Extent, descending: bool) -> list[Term]:
    """Return what `best` does, by counting the elements that precede each one. No two of those counts are equal."""
    graph = x.graph
    positions = graph.op("Range", 0, x.then("Shape").then("Gather", axis), 1).to("int32")
    is_earlier = positions.reshape(-1, *[1] * (rank - 1 - axis)) < positions.reshape(-1, *[1] * (rank - axis))
    precedes = _precedes(x.then("Unsqueeze", [axis]), x.then("Unsqueeze", [axis + 1]), is_earlier, descending)
    ranks = reduce("Sum", precedes.to("float32"), [axis + 1], keep=False)
    origins = graph.multi("TopK", 2, ranks, graph.ints([count]), axis=axis, largest=0)[1]
    return [x.then("GatherElements", origins, axis=axis), origins]


def _by_network(x: Term, rank: int, axis: int, descending: bool) -> list[Term]:
    """Return all of `x` in order along an axis, and where each element was.

    This is a bitonic network, with one layer of comparisons in each round of a loop. The first layer of a merge pairs
    mirrored positions, so the length need not be a power of two: an element whose partner is past the end stays.
    """
    graph = x.graph
    length = x.then("Shape").then("Gather", axis)
    positions = graph.op("Range", 0, length, 1).to("int32")
    last, column = (length - 1).to("int32"), [-1, *[1] * (rank - 1 - axis)]

    def step(values: Term, origins: Term, run: Term, distance: Term) -> list[Term]:
        offsets = positions - positions // (distance * 2) * (distance * 2)
        across = distance.where(offsets < distance, -distance)
        partners = positions + (distance * 2 - 1 - offsets * 2).where(distance.equals(run), across)
        partners = partners.where(partners <= last, positions)
        # TensorRT may write a loop's state in place, so what is read from it is first copied.
        others, their_origins = (each.then("Gather", partners, axis=axis).unfused() for each in (values, origins))
        comes_first = _precedes(others, values, their_origins < origins, descending)
        stays = comes_first.then("Xor", (positions < partners).reshape(*column)).to("int32").unfused() > 0
        run = run.where(distance > 1, run * 2)
        distance = (distance // 2).where(distance > 1, run)
        return [run <= last, values.where(stays, others), origins.where(stays, their_origins), run, distance]

    origins = positions.reshape(*column).then("Expand", x.then("Shape"))
    one = graph.constant(1, "int32")
    values, origins, *_ = graph.loop(graph.constant(True, "bool"), [x, origins, one, one], step)
    return [values, origins.to("int64")]


def best(x: Term, rank: int, axis: int, count: Extent, largest: bool = True, is_stable: bool = False) -> list[Term]:
    """Return the first `count` elements of `x` in order along an axis, and their positions."""
    graph = x.graph
    if (isinstance(count, int) and count > MOST_SORTED) or (is_stable and _may_be_long(graph, count, _MOST_RANKED)):
        return [cut(each, axis, 0, count) for each in _by_network(x, rank, axis, largest)]
    if is_stable:
        return _by_rank(x, rank, axis, count, largest)
    return graph.multi("TopK", 2, x, graph.ints([count]), axis=axis, largest=int(largest))


@converter("topk")
def topk(graph: Graph, node: Node) -> list[Term]:
    x, count = node.inputs
    if not x.rank:
        return [graph.term(x), graph.term(0)]
    numbers = known(count)
    return best(graph.wide(x), x.rank, node["axis"] % x.rank, int(numbers[0]) if numbers else count, node["largest"])


@converter("argsort")
def argsort(graph: Graph, node: Node) -> list[Term]:
    """TensorRT's TopK gives equal elements in any order, and among integers there are usually some."""
    x = node.inputs[0]
    if not x.rank:
        return [graph.term(x), graph.term(0)]
    count = graph.extent(x, node["axis"])
    if not (is_float(x.dtype) or node.attributes.get("stable")):
        graph.caveats.append(
            "argsort sorts integers with stable=False, so the answer may rest on the order of equal ones, which Paddle "
            "leaves open. The engine and the reference keep their order. Pass stable=True to make Paddle do the same"
        )
    is_stable = node.attributes.get("stable") or not is_float(x.dtype) or _may_be_long(graph, count)
    return best(graph.wide(x), x.rank, node["axis"] % x.rank, count, node["descending"], is_stable)


def _may_be_long(graph: Graph, count: Extent, most: int = MOST_SORTED) -> bool:
    return (isinstance(count, int) or graph.can_measure) and graph.largest_of(count) > most


@converter("kthvalue")
def kthvalue(graph: Graph, node: Node) -> list[Term]:
    x = node.inputs[0]
    axis = node["axis"] % x.rank
    place = [node["k"] - 1] if node["keepdim"] else node["k"] - 1
    return [each.then("Gather", place, axis=axis) for each in best(graph.wide(x), x.rank, axis, node["k"], False)]


@converter("median", "nanmedian")
def median(graph: Graph, node: Node) -> list[Term]:
    """Return the median, and with the mode `min` its position. Only `nanmedian` passes over NaN."""
    x = node.inputs[0]
    axes = sorted(axis % x.rank for axis in node["axis"]) or list(range(x.rank))
    kept = [axis for axis in range(x.rank) if axis not in axes]
    extents = graph.extents(x)
    length = math.prod(extents[axis] for axis in axes)
    rows = (graph.wide(x).then("Transpose", perm=kept + axes) if x.rank else graph.wide(x)).reshape(-1, length)
    is_nan = rows.then("IsNaN") if is_float(x.dtype) else rows < rows
    numbers = reduce("Sum", (~is_nan).to("int32"), [1])
    keys = rows.where(~is_nan, math.inf) if is_float(x.dtype) else rows
    values, places = best(keys, 2, 1, length // 2 + 1, False, _may_be_long(graph, length // 2 + 1))
    lower, upper = (numbers - 1).at_least(0) // 2, numbers // 2
    result = values.then("GatherElements", lower, axis=1)
    if node["mode"] == "avg":
        result = result.to("float32") / 2 + values.then("GatherElements", upper, axis=1).to("float32") / 2
    if is_float(x.dtype):
        result = result.where(numbers > 0 if node.kind == "nanmedian" else numbers.to("int64").equals(length), math.nan)
    shape = [1 if axis in axes else extents[axis] for axis in (range(x.rank) if node["keepdim"] else kept)]
    position = [places.then("GatherElements", lower, axis=1)] if node["mode"] == "min" else []
    return [each.reshape(*shape) for each in (result, *position)]
