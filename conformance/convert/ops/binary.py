"""Converters for elementwise ops on two or three tensors. Paddle and ONNX have the same broadcasting rules."""

import math

from conformance.convert.graph import Graph
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.precision import is_float
from conformance.program.model import Node

_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min"}
_COMPARISONS = {
    "equal": "Equal",
    "not_equal": "Equal",
    "greater_equal": "GreaterOrEqual",
    "greater_than": "Greater",
    "less_equal": "LessOrEqual",
    "less_than": "Less",
}


@converter(*_ARITHMETIC)
def arithmetic(graph: Graph, node: Node) -> Term:
    dtype = graph.dtype(node.outputs[0])
    x, y = (graph.cast(value, dtype) for value in node.inputs)
    if dtype == "bool" and node.kind == "add":
        return x | y
    if dtype == "bool" and node.kind == "multiply":
        return x & y
    return x.then(_ARITHMETIC[node.kind], y)


@converter(*_COMPARISONS)
def comparison(graph: Graph, node: Node) -> Term:
    x, y = map(graph.term, node.inputs)
    if x.dtype == "bool":  # TensorRT compares no booleans
        x = x.to("int32")
    result = x.then(_COMPARISONS[node.kind], y.to(x.dtype))
    return ~result if node.kind == "not_equal" else result


def _all(holds: Term) -> Term:
    return holds.to("int32").reshape(-1).then("ReduceMin").reshape() > 0


@converter("isclose", "allclose")
def closeness(graph: Graph, node: Node) -> Term:
    x, y = (graph.wide(value).to("float32") for value in node.inputs[:2])
    relative, absolute = (graph.wide(value).to("float32").reshape() for value in node.inputs[2:])
    agrees = x.equals(y) | ((x - y).then("Abs") <= absolute + relative * y.then("Abs"))
    if node["equal_nan"]:
        agrees |= x.then("IsNaN") & y.then("IsNaN")
    return agrees if node.kind == "isclose" else _all(agrees)


@converter("equal_all")
def equal_all(graph: Graph, node: Node) -> Term:
    node.outputs[0].dtype, node.outputs[0].shape = "bool", ()  # the saved program declares those of `x`
    x, y = (term.to("int32") if term.dtype == "bool" else term for term in map(graph.wide, node.inputs))
    one, other = (value.shape for value in node.inputs)
    if -1 not in (*one, *other) or len(one) != len(other):
        return _all(x.equals(y)) if one == other else graph.constant(False, "bool")
    first, second, starts = x.then("Shape"), y.then("Shape"), [0] * len(one)
    return _all(first.equals(second)) & _all(x.then("Slice", starts, second).equals(y.then("Slice", starts, first)))


@converter("fmax", "fmin")
def extreme_number(graph: Graph, node: Node) -> Term:
    """Unlike `maximum` and `minimum`, these pass over NaN."""
    x, y = map(graph.term, node.inputs)
    takes_x = x >= y if node.kind == "fmax" else x <= y
    return x.where(takes_x | y.then("IsNaN") if is_float(x.dtype) else takes_x, y)


@converter("lerp")
def lerp(graph: Graph, node: Node) -> Term:
    x, y, share = map(graph.wide, node.inputs)
    return x + share * (y - x)


@converter("swiglu")
def swiglu(graph: Graph, node: Node) -> Term:
    x, y = node.inputs
    gate, other = map(graph.wide, (x, y)) if y else graph.multi("Split", 2, graph.wide(x), axis=-1, num_outputs=2)
    return gate * gate.then("Sigmoid") * other


@converter("elementwise_pow")
def power(graph: Graph, node: Node) -> Term:
    return graph.op("Pow", *node.inputs)


@converter("floor_divide", "remainder")
def division(graph: Graph, node: Node) -> Term:
    """Convert floor division and its remainder, which takes the sign of the divisor.

    Division on a GPU may be inexact, so the quotient starts as an estimate. It is one too large wherever the
    remainder comes out with the wrong sign, and is corrected there.
    """
    x, y = map(graph.wide, node.inputs)
    quotient = (x / y).then("Round") if is_float(x.dtype) else x // y
    remainder = x - quotient * y
    wrong_sign = remainder * y.then("Sign") < 0  # TensorRT-RTX 1.6 cannot build a comparison of two constant scalars
    correction = wrong_sign.to(x.dtype)
    if node.kind == "floor_divide":
        return quotient - correction
    return remainder + correction * y


@converter("where")
def where(graph: Graph, node: Node) -> Term:
    condition, x, y = map(graph.term, node.inputs)
    return x.where(condition, y)


@converter("masked_fill")
def masked_fill(graph: Graph, node: Node) -> Term:
    x, mask, value = node.inputs
    return graph.cast(value, graph.dtype(x)).where(graph.term(mask), x)


@converter("add_n")
def add_n(graph: Graph, node: Node) -> Term:
    first, *others = map(graph.wide, node.inputs[0])
    return sum(others, first)


@converter("atan2")
def atan2(graph: Graph, node: Node) -> Term:
    return angle_of(*(graph.wide(value).to("float32") for value in node.inputs))


def angle_of(y: Term, x: Term) -> Term:
    """Return the arctangent of the smaller magnitude over the larger, turned into the right octant."""
    rise, run = y.then("Abs"), x.then("Abs")
    larger = rise.at_least(run)
    angle = (rise.at_most(run) / larger).where(larger > 0, 0).then("Atan")
    angle = angle.where(rise <= run, math.pi / 2 - angle)
    # The sign of a zero counts, and its reciprocal shows it.
    angle = angle.where(x + x.then("Reciprocal") >= 0, math.pi - angle)
    return angle.where(y + y.then("Reciprocal") >= 0, -angle)
