"""Converters for ops that work along axes: reductions, softmax and sorting. Sums are computed in fp32."""

import math
from typing import Any

from conformance.convert.graph import Graph, fixed
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value

_MOST_FACTORS = 4096
"""A running product takes memory for the square of its length."""


def reduce(kind: str, x: Term, axes: list[int], keep: bool = True) -> Term:
    """Apply the ONNX op `Reduce<kind>` along `axes`. With no axes, return `x` unchanged."""
    return x.then(f"Reduce{kind}", axes, keepdims=int(keep)) if axes else x


def _reduced_axes(x: Value, axes: Any) -> list[int]:
    """Return the constant `axes` sorted and non-negative. An empty list means all axes of `x`."""
    if not x.rank:
        return []
    listed_axes = fixed(axes, "axis") or range(x.rank)
    return sorted({axis % x.rank for axis in listed_axes})


@converter("sum", "mean", "max", "min")
def reduction(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    output_dtype = node.outputs[0].dtype
    term = graph.term(x) if node.kind in ("max", "min") else graph.wide(x)
    if "float" not in output_dtype or "float" not in x.dtype:
        term = term.to(output_dtype)
    axes = _reduced_axes(x, node.inputs[1] if len(node.inputs) > 1 else node["axis"])
    return reduce(node.kind.capitalize(), term, axes, node["keepdim"])


@converter("amax", "amin", "prod")
def other_reduction(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    axes = [] if node.attributes.get("reduce_all") else node.inputs[1] if len(node.inputs) > 1 else node["axis"]
    kind = {"amax": "Max", "amin": "Min", "prod": "Prod"}[node.kind]
    return reduce(kind, graph.wide(x), _reduced_axes(x, axes), node["keepdim"])


@converter("mean_all")
def mean_all(graph: Graph, node: Node) -> Term:
    return reduce("Mean", graph.wide(node.inputs[0]).reshape(-1), [0], keep=False)


@converter("cumprod")
def cumprod(graph: Graph, node: Node) -> Term:
    """Each element is the product of the whole axis, with 1 for the later factors. A loop can hang TensorRT-RTX."""
    x = node.inputs[0]
    if node.attributes.get("exclusive") or node.attributes.get("reverse"):
        raise Unsupported("only the product of an element with those before it is converted")
    if not x.rank:
        return graph.term(x)
    axis = node["dim"] % x.rank
    length = graph.extent(x, axis)
    if (isinstance(length, int) or graph.can_measure) and (longest := graph.largest_of(length)) > _MOST_FACTORS:
        raise Unsupported(f"its axis has {longest} elements, and at most {_MOST_FACTORS} are converted")
    places = graph.range(length).to("int32").reshape(-1, *[1] * (x.rank - 1 - axis))
    is_factor = places <= places.then("Unsqueeze", [1])
    return reduce("Prod", graph.wide(x).then("Unsqueeze", [axis]).where(is_factor, 1), [axis + 1], keep=False)


def _less_maximum(x: Term, axes: list[int]) -> tuple[Term, Term]:
    """Return `x` less its maximum along `axes`, so that no exponential overflows, and that maximum."""
    largest = reduce("Max", x, axes)
    largest = largest.where(largest.then("Abs") < math.inf, 0)
    return x - largest, largest


_LOWEST_LOGIT = -64.0
"""Paddle's CPU kernels count no logit as further than this below the largest."""


def _log_softmax(x: Term, axis: int) -> Term:
    lowered, _ = _less_maximum(x, [axis])
    lowered = lowered.at_least(_LOWEST_LOGIT)
    return lowered - reduce("Sum", lowered.then("Exp"), [axis]).then("Log")


@converter("logsumexp")
def logsumexp(graph: Graph, node: Node) -> Term:
    axes = _reduced_axes(node.inputs[0], [] if node["reduce_all"] else node["axis"])
    lowered, largest = _less_maximum(graph.wide(node.inputs[0]), axes)
    result = reduce("Sum", lowered.then("Exp"), axes).then("Log") + largest
    return result if node["keepdim"] or not axes else result.then("Squeeze", axes)


@converter("log_softmax")
def log_softmax(graph: Graph, node: Node) -> Term:
    x = graph.wide(node.inputs[0])
    if not node.inputs[0].rank:
        return x - x
    axis = node["axis"] % node.inputs[0].rank
    return _log_softmax(x, axis)


@converter("cross_entropy_with_softmax")
def cross_entropy(graph: Graph, node: Node) -> list[Term]:
    """Return the probabilities and the loss."""
    x, label = node.inputs
    axis = node["axis"] % x.rank
    logs = _log_softmax(graph.wide(x), axis) if node["use_softmax"] else graph.wide(x).then("Log")
    if node["soft_label"]:
        terms = logs * graph.wide(label)
    else:
        classes = graph.range(graph.extent(x, axis)).reshape(-1, *[1] * (x.rank - 1 - axis))
        labels = graph.cast(label, "int64")
        terms = logs.where(classes.equals(labels) & ~labels.equals(node["ignore_index"]), 0)
    return [logs.then("Exp"), -reduce("Sum", terms, [axis])]


@converter("all", "any")
def truth(graph: Graph, node: Node) -> Term:
    """Convert `all` to the minimum and `any` to the maximum of the booleans, taken as integers."""
    node.outputs[0].dtype = "bool"  # the saved program declares the input's dtype, but Paddle's kernel gives booleans
    x = graph.cast(node.inputs[0], "bool").to("int32")
    axes = _reduced_axes(node.inputs[0], node["axis"])
    return reduce("Min" if node.kind == "all" else "Max", x, axes, node["keepdim"])


@converter("p_norm")
def p_norm(graph: Graph, node: Node) -> Term:
    axes = _reduced_axes(node.inputs[0], [] if node["asvector"] else [node["axis"]])
    return _norm(graph.wide(node.inputs[0]), node["porder"], axes, node["keepdim"])


@converter("dist")
def dist(graph: Graph, node: Node) -> Term:
    x, y = map(graph.wide, node.inputs)
    return _norm((x - y).reshape(-1), node["p"], [0], keepdim=False)


def _norm(signed: Term, p: float, axes: list[int], keepdim: bool) -> Term:
    x = signed.then("Abs")
    if math.isinf(p):
        return reduce("Max" if p > 0 else "Min", x, axes, keepdim)
    if p == 0:
        return reduce("Sum", (x > 0).to(x.dtype), axes, keepdim)
    if p == 1:
        return reduce("Sum", x, axes, keepdim)
    if p == 2:
        return reduce("Sum", x * x, axes, keepdim).then("Sqrt")
    # Pow is less accurate for larger bases, so the elements are scaled until no power exceeds 1.
    scale = reduce("Max" if p > 0 else "Min", x, axes).at_least(1e-30)
    powers = (x / scale).then("Pow", x.like(p))
    norm = reduce("Sum", powers, axes).then("Pow", x.like(1 / p)) * scale
    return norm if keepdim else norm.then("Squeeze", axes)


@converter("softmax")
def softmax(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    if x.rank < 2:  # TensorRT-RTX cannot build the Softmax of a vector
        original_shape = [-1] if x.rank == 1 else []
        return graph.term(x).reshape(1, -1).then("Softmax", axis=1).reshape(*original_shape)
    return graph.op("Softmax", x, axis=node["axis"])


@converter("cumsum")
def cumsum(graph: Graph, node: Node) -> Term:
    x = graph.wide(node.inputs[0])
    axis = fixed(node.inputs[1], "axis")[0]
    if node["flatten"] or not node.inputs[0].rank:
        x = x.reshape(-1)
        axis = 0
    else:
        axis %= node.inputs[0].rank
    sums = x.then("CumSum", axis, exclusive=int(node["exclusive"]), reverse=int(node["reverse"]))
    return sums if node.outputs[0].rank else sums.reshape()


@converter("argmax", "argmin")
def position(graph: Graph, node: Node) -> Term:
    """Convert argmax and argmin to the smallest index at which the extreme value occurs.

    Paddle picks the first of equal elements, and TensorRT does not specify which one its own layer picks.
    """
    x = node.inputs[0]
    [axis] = fixed(node.inputs[1], "axis")
    term = graph.term(x)
    extents = graph.extents(x)
    flattened = node["flatten"] or not x.rank
    if flattened:
        term = term.reshape(-1)
        extents = [math.prod(extents)]
    axis %= len(extents)
    trailing_ones = [1] * (len(extents) - 1 - axis)
    indices = graph.range(extents[axis]).to("int32").reshape(-1, *trailing_ones)
    extreme = reduce("Max" if node.kind == "argmax" else "Min", term, [axis])
    first_index = reduce("Min", indices.where(term.equals(extreme), 2**31 - 1), [axis], node["keepdims"])
    return first_index.reshape(*node.outputs[0].shape) if flattened else first_index
