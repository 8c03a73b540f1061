"""Converters for ops that count elements, or find their place among others, by comparing every pair."""

from conformance.convert import padding
from conformance.convert.counting import axes_of, axis_of, sizes_in
from conformance.convert.graph import Graph, known
from conformance.convert.ops.reduction import reduce
from conformance.convert.ops.selection import true_positions
from conformance.convert.padded_moves import merged
from conformance.convert.registry import converter
from conformance.convert.sizes import Axis, Size, larger
from conformance.convert.term import Term
from conformance.program.model import Node, Value


def _tally(graph: Graph, is_in: Term, weights: Value | None) -> Term:
    """Return the number or the weight of the elements in each bin. `is_in` has a row for each bin."""
    return reduce("Sum", graph.wide(weights).reshape(-1).where(is_in, 0) if weights else is_in.to("int32"), [1], False)


@converter("searchsorted")
def searchsorted(graph: Graph, node: Node) -> Term:
    """As in Paddle, NaN goes to the end."""
    ordered, values = node.inputs
    rows = graph.wide(ordered).then("Unsqueeze", [ordered.rank - 1]) if ordered.rank > 1 else graph.wide(ordered)
    column = graph.wide(values).then("Unsqueeze", [values.rank]).to(rows.dtype)
    return reduce("Sum", (~(rows > column if node["right"] else rows >= column)).to("int32"), [-1], keep=False)


@converter("histogram")
def histogram(graph: Graph, node: Node) -> Term:
    """With equal bounds, the data's own are taken. If those are equal too, they move apart by 1 each."""
    x, bins = graph.wide(node.inputs[0]).to("float32").reshape(-1), node["bins"]
    low, high = x.like(node["min"]), x.like(node["max"])
    if node["min"] == node["max"]:
        low, high = reduce("Min", x, [0], keep=False), reduce("Max", x, [0], keep=False)
        margin = low.equals(high).to("float32")
        low, high = low - margin, high + margin
    places = ((x - low) * bins / (high - low)).then("Floor").at_most(bins - 1)
    is_in = places.equals(graph.range(bins).to("float32").reshape(-1, 1)) & (x <= high)
    counts = _tally(graph, is_in, node.inputs[1])
    if not node["density"]:
        return counts
    return counts.to("float32") / reduce("Sum", counts.to("float32"), [0]) / ((high - low) / bins)


@converter("bincount")
def bincount(graph: Graph, node: Node) -> Term:
    x, weights, least = node.inputs
    numbers = graph.cast(x, "int64")
    length = Size.unknown(reduce("Max", numbers, [0], keep=False) + 1, True, 0)
    axis = padding.with_room(graph, larger(length, sizes_in(graph, [least], "minlength")[0]))
    padding.mark(graph, node.outputs[0], [axis])
    return _tally(graph, padding.along(graph, axis.room, 0, 2).equals(numbers), weights)


@converter("mode")
def mode(graph: Graph, node: Node) -> list[Term]:
    """Return the least of the most frequent values, and the last place that has it."""
    x = node.inputs[0]
    axis, values = node["axis"] % x.rank, graph.wide(x)
    is_same = values.then("Unsqueeze", [axis]).equals(values.then("Unsqueeze", [axis + 1]))
    counts = reduce("Sum", is_same.to("int32"), [axis], keep=False)
    is_frequent = counts.equals(reduce("Max", counts, [axis]))
    least = reduce("Min", values.where(is_frequent, reduce("Max", values, [axis])), [axis])
    places = graph.range(graph.extent(x, axis)).to("int32").reshape(-1, *[1] * (x.rank - 1 - axis))
    results = [least, reduce("Max", places.where(values.equals(least), 0), [axis])]
    return results if node["keepdim"] else [each.then("Squeeze", [axis]) for each in results]


@converter("unique_consecutive")
def unique_consecutive(graph: Graph, node: Node) -> list[Term]:
    """Return the first of each run of equal elements or slices, the run of each, and the length of each run."""
    x = node.inputs[0]
    whole, axis = (graph.wide(x), node["axis"][0] % x.rank) if node["axis"] else (graph.wide(x).reshape(-1), 0)
    rank = x.rank if node["axis"] else 1
    places = graph.range(whole.then("Shape").then("Gather", axis))
    differs = ~whole.equals(whole.then("Gather", (places - 1).at_least(0), axis=axis))
    others = [each for each in range(rank) if each != axis]
    is_first = (reduce("Max", differs.to("int32"), others, keep=False) > 0) | places.equals(0)
    firsts, count = true_positions(is_first)
    runs = is_first.to("int32").then("CumSum", 0) - 1
    room = axis_of(graph, x, axis).room if node["axis"] else merged(axes_of(graph, x)).room
    kept = Axis(Size.unknown(count.to("int64"), True, 0, room), room)
    padding.mark(graph, node.outputs[0], [kept if each == axis else None for each in range(rank)])
    padding.mark(graph, node.outputs[2], [kept])
    for value in node.outputs[1:]:
        value.dtype, value.shape = node["dtype"], (-1,)
    lengths = _tally(graph, places.to("int32").reshape(-1, 1).equals(runs), None)
    return [whole.then("Gather", firsts, axis=axis), runs, lengths]


@converter("repeat_interleave_with_tensor_index")
def repeat_each(graph: Graph, node: Node) -> Term:
    """Each place of the result takes the first element whose copies end after it."""
    x, repeats = node.inputs
    number, counts = node["axis"] % x.rank, known(repeats)
    ends = graph.cast(repeats, "int64").then("CumSum", 0)
    axis = padding.with_room(graph, Size(sum(counts)) if counts else Size.unknown(ends.then("Gather", -1), True, 0))
    padding.mark(graph, node.outputs[0], [axis if each == number else None for each in range(x.rank)])
    sources = _tally(graph, ends <= padding.along(graph, axis.room, 0, 2), None).to("int64")
    return padding.taken(graph.term(x), number, sources, axis_of(graph, x, number).count)
