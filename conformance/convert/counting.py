"""Follows sizes, positions and conditions through the ops that compute them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

from conformance.convert.graph import Graph, known
from conformance.convert.sizes import Axis, Facts, Size, larger, smaller
from conformance.errors import Unsupported
from conformance.precision import INTEGERS
from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Program, Value

MOST_SIZES = 16
"""A longer vector of integers is data."""
_SAME = ("assign", "assign_out", "cast", "flatten", "reshape", "share_data", "squeeze", "unsqueeze")
_BINARY: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "maximum": larger,
    "minimum": smaller,
    "floor_divide": operator.floordiv,
}
_REDUCING = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_MARGINS: dict[str, Callable[[Size, Size], Size]] = {
    "less_than": lambda x, y: y - x,
    "less_equal": lambda x, y: y - x + 1,
    "greater_than": lambda x, y: x - y,
    "greater_equal": lambda x, y: x - y + 1,
}
"""For each comparison, what is above 0 just if it holds."""


def axis_of(graph: Graph, value: Value, number: int) -> Axis:
    if axis := graph.about(value).axes.get(number):
        return axis
    extent = graph.extent(value, number)
    size = Size(extent) if isinstance(extent, int) else Size.unknown(extent, False, 0, key=(value, "axis", number))
    return Axis(size, size)


def axes_of(graph: Graph, value: Value) -> list[Axis]:
    return [axis_of(graph, value, number) for number in range(value.rank)]


def sizes_of(graph: Graph, given: Any) -> list[Size] | None:
    """Return the elements of a value or of a list of values, if they are a known number of integers."""
    if isinstance(given, list):
        parts = [sizes_of(graph, each) for each in given]
        return None if any(part is None for part in parts) else [size for part in parts for size in part or ()]
    facts, count = graph.about(given), math.prod(given.shape)
    if facts.sizes is not None:
        return facts.sizes
    if -1 in given.shape or count > MOST_SIZES or not given.dtype:
        return None
    if (numbers := known(given)) is not None:
        return [Size(int(each)) for each in numbers] if all(each % 1 == 0 for each in numbers) else None
    if given.dtype not in INTEGERS:
        return None
    flat = graph.cast(given, "int64").reshape(-1)
    return [Size.unknown(flat.then("Gather", at), facts.varies, key=(given, at)) for at in range(count)]


def sizes_in(graph: Graph, given: Any, what: str) -> list[Size]:
    """Return `sizes_of` an operand, or refuse the op and call that operand `what`."""
    if isinstance(given, list):  # each is one number, whatever the saved program declares
        return [(sizes_of(graph, each) or [_scalar(graph, each)])[0] for each in given]
    if (sizes := sizes_of(graph, given)) is None:
        raise Unsupported(f"its {what} must be a known number of integers")
    return sizes


def _scalar(graph: Graph, value: Value) -> Size:
    return Size.unknown(graph.cast(value, "int64").reshape(), graph.about(value).varies, key=(value, 0))


def follow(graph: Graph, node: Node) -> None:
    """Note what is known of the node's first result, which has been converted."""
    result = node.outputs[0]
    facts = graph.about(result)
    if node.kind == "multiclass_nms3" and node.inputs[2] and len(sizes_of(graph, node.inputs[2]) or ()) == 1:
        graph.about(node.outputs[2]).sizes = [axis_of(graph, result, 0).count]  # one image has all the rows
    if result.rank > 1 or facts.padded:
        return
    if result.dtype == "bool" or (node.kind in _SAME and graph.about(node.inputs[0]).if_true):
        facts.if_true, facts.if_false = _implied(graph, node)
    if result.dtype not in INTEGERS or (sizes := _sizes(graph, node)) is None or len(sizes) > MOST_SIZES:
        return
    facts.sizes = sizes
    varies = any(size.varies for size in sizes)
    reads_padding = node.kind in SHAPE_READERS and graph.about(node.inputs[0]).padded
    if sizes and (reads_padding or (facts.varies and not varies)):
        facts.varies = varies
        term = graph.ints([graph.term(size.extent) for size in sizes]).to(result.dtype)
        graph.terms[result] = term if result.rank else term.reshape()
        graph.measures.pop(result, None)


def _sizes(graph: Graph, node: Node) -> list[Size] | None:
    kind = node.kind
    if kind in SHAPE_READERS:
        if node.outputs[0] in graph.round_counts and graph.can_measure:
            _settle(graph, node.inputs[0])
        counts = [axis.count for axis in axes_of(graph, node.inputs[0])]
        return [math.prod(counts, start=Size(1))] if kind == "numel" else counts
    if kind not in (*_SAME, *_BINARY, *_REDUCING, "concat", "stack", "scale", "increment", "slice", "arange"):
        return None
    if (first := sizes_of(graph, node.inputs[0])) is None or kind in (*_SAME, "concat", "stack"):
        return first
    if kind in _REDUCING:
        is_whole = first and node.inputs[0].rank <= 1
        return [functools.reduce(_BINARY[_REDUCING[kind]], first)] if is_whole else None
    if kind == "increment":
        return [size + int(node["value"]) for size in first]
    if (others := sizes_of(graph, node.inputs[1:])) is None:
        return None
    if kind == "scale":
        factor, bias = others[0], int(node["bias"])
        scaled = [each * factor + bias if node["bias_after_scale"] else (each + bias) * factor for each in first]
        return scaled if bias == node["bias"] else None
    if kind in _BINARY:
        if kind == "floor_divide" and not all(each.is_at_least(0) for each in (*first, *others)):
            return None
        return list(map(_BINARY[kind], first * len(others) if len(first) == 1 else first, others * len(first)))
    numbers: list[Any] = [size.constant for size in others]
    if kind == "slice":
        return first[slice(*numbers)] if node.inputs[0].rank == 1 and None not in numbers else None
    steps = range(first[0].number, *numbers) if None not in (first[0].constant, *numbers) else None
    return None if steps is None else list(map(Size, steps[: MOST_SIZES + 1]))


def _implied(graph: Graph, node: Node) -> tuple[list[Size], list[Size]]:
    """Return the `if_true` and `if_false` of the node's result."""
    operands: list[Facts] = [graph.about(value) for value in node.inputs if isinstance(value, Value)]
    if node.kind in _SAME:
        return operands[0].if_true, operands[0].if_false
    if node.kind in ("logical_not", "bitwise_not"):
        return operands[0].if_false, operands[0].if_true
    if node.kind in ("logical_and", "bitwise_and"):
        is_true = all(each.truth for each in operands)
        return operands[0].if_true + operands[1].if_true, [Size(0)] if is_true else []
    if node.kind in ("logical_or", "bitwise_or"):
        is_false = all(each.truth is False for each in operands)
        return [Size(0)] if is_false else [], operands[0].if_false + operands[1].if_false
    if node.kind in _MARGINS and (sizes := sizes_of(graph, node.inputs)) and len(sizes) == 2:
        margin = _MARGINS[node.kind](*sizes)
        return [margin], [Size(1) - margin]
    return [], []


def round_counts(program: Program) -> set[Value]:
    """Return the shapes that decide how often a loop goes round, as one over a batch's images does."""
    makers = {value: node for node in program.nodes for value in node.outputs}
    seen, waiting = set[Value](), [node.inputs[0] for node in program.nodes if node.kind == "while"]
    while waiting:
        value = waiting.pop()
        if value in makers and value not in seen and value.rank <= 1 and not makers[value].blocks:
            seen.add(value)
            waiting += makers[value].operands
    return {value for value in seen if makers[value].kind in SHAPE_READERS}


def _settle(graph: Graph, value: Value) -> None:
    """Note each extent that is the same from the smallest inputs to the largest."""
    if -1 in value.shape:
        seen, facts = graph.measured(graph.op("Shape", value), [value.rank]), graph.about(value)
        for number, (low, high) in enumerate(zip(seen.min(0).tolist(), seen.max(0).tolist(), strict=True)):
            if low == high and number not in facts.padded:
                facts.axes[number] = Axis(Size(low), Size(low))
