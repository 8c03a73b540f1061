"""Converters for elementwise ops on one tensor. A formula of several steps is computed in fp32."""

import math
from collections.abc import Callable

from conformance.convert.graph import Graph, fixed, known
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import is_float
from conformance.program.model import Node

_ONNX_OPS = {
    **{name: name.capitalize() for name in ("abs", "acosh", "asinh", "atanh", "cos", "cosh", "erf", "exp", "log")},
    **{name: name.capitalize() for name in ("reciprocal", "relu", "sigmoid", "sign", "sin", "sinh", "sqrt", "tanh")},
    **{name: name.capitalize() for name in ("acos", "asin", "atan", "tan")},
    **{"ceil": "Ceil", "floor": "Floor", "isnan": "IsNaN"},
}
"""The Paddle ops that convert to a single ONNX op."""


def softplus(x: Term) -> Term:
    """Return log(1 + exp(x)), in a form that does not overflow and stays accurate for large x."""
    return x.then("Relu") + (-x.then("Abs")).then("Softplus")


def _elu(x: Term, scale: float, rate: float = 1) -> Term:
    """Return x where it is positive, and scale * (exp(rate * x) - 1) elsewhere."""
    return x.where(x > 0, ((x.at_most(0) * rate).then("Exp") - 1) * scale)


def _gelu(x: Term, node: Node) -> Term:
    if node["approximate"]:
        return x * (((x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)).then("Tanh") + 1) * 0.5
    return x * ((x * math.sqrt(0.5)).then("Erf") + 1) * 0.5


def _softplus(x: Term, node: Node) -> Term:
    scaled = x * node["beta"]
    return x.where(scaled > node["threshold"], softplus(scaled) / node["beta"])


def _log1p(x: Term, node: Node) -> Term:
    """Use the series of 2 atanh(x / (2 + x)) near 0, where adding 1 would lose the digits of `x`."""
    ratio = x / (x + 2)
    square = ratio * ratio
    series = ratio * (2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7))))
    return series.where(x.then("Abs") < 0.25, (x + 1).then("Log"))


def _round(x: Term, node: Node) -> Term:
    if node.attributes.get("decimals"):
        raise Unsupported("only rounding to integers is converted")
    return x.then("Round")


_FORMULAS: dict[str, Callable[[Term, Node], Term]] = {
    "celu": lambda x, node: _elu(x, node["alpha"], 1 / node["alpha"]),
    "elu": lambda x, node: _elu(x, node["alpha"]),
    "expm1": lambda x, node: (x / 2).then("Tanh") * (x.then("Exp") + 1),  # accurate near 0 too
    "gelu": _gelu,
    "hardshrink": lambda x, node: x.where(x.then("Abs") >= node["threshold"], 0),
    "hardsigmoid": lambda x, node: (x * node["slope"] + node["offset"]).at_least(0).at_most(1),
    "hardswish": lambda x, node: x * (x + 3).at_least(0).at_most(6) / 6,
    "hardtanh": lambda x, node: x.at_least(node["t_min"]).at_most(node["t_max"]),
    "isfinite": lambda x, node: x.then("Abs") < math.inf,
    "isinf": lambda x, node: x.then("Abs").equals(math.inf),
    "leaky_relu": lambda x, node: x.where(x > 0, x * node["negative_slope"]),
    "log10": lambda x, node: x.then("Log") / math.log(10),
    "log1p": _log1p,
    "log2": lambda x, node: x.then("Log") / math.log(2),
    "logsigmoid": lambda x, node: -softplus(-x),
    "mish": lambda x, node: x * x.where(x > node["lambda"], softplus(x)).then("Tanh"),
    "round": _round,
    "rsqrt": lambda x, node: x.then("Sqrt").then("Reciprocal"),
    "selu": lambda x, node: _elu(x, node["alpha"]) * node["scale"],
    "silu": lambda x, node: x * x.then("Sigmoid"),
    "softplus": _softplus,
    "softshrink": lambda x, node: x - x.at_least(-node["threshold"]).at_most(node["threshold"]),
    "softsign": lambda x, node: x / (x.then("Abs") + 1),
    "square": lambda x, node: x * x,
    "stanh": lambda x, node: (x * node["scale_a"]).then("Tanh") * node["scale_b"],
    "swish": lambda x, node: x * x.then("Sigmoid"),
    "tanh_shrink": lambda x, node: x - x.then("Tanh"),
    "thresholded_relu": lambda x, node: x.where(x > node["threshold"], node.attributes.get("value", 0)),
    "trunc": lambda x, node: x.then("Ceil").where(x < 0, x.then("Floor")) if is_float(x.dtype) else x,
}


@converter(*_ONNX_OPS)
def layer(graph: Graph, node: Node) -> Term:
    return graph.op(_ONNX_OPS[node.kind], node.inputs[0])


@converter(*_FORMULAS)
def formula(graph: Graph, node: Node) -> Term:
    x = graph.wide(node.inputs[0])
    takes_floats = node.outputs[0].dtype != node.inputs[0].dtype  # such as the logarithm of an integer
    return _FORMULAS[node.kind](x.to("float32") if takes_floats else x, node)


@converter("assign", "assign_out", "cast", "share_data")
def same(graph: Graph, node: Node) -> Term:
    """Pass the input through. This also converts `cast`, since each converter's result is cast to its output dtype."""
    return graph.term(node.inputs[0])


@converter("increment")
def increment(graph: Graph, node: Node) -> Term:
    return graph.wide(node.inputs[0]) + node["value"]


@converter("relu6")
def relu6(graph: Graph, node: Node) -> Term:
    return graph.term(node.inputs[0]).at_least(0).at_most(6)


@converter("pow")
def power(graph: Graph, node: Node) -> Term:
    x = graph.wide(node.inputs[0])
    if node["y"] == 2:
        return x * x
    if node["y"] == 3:
        return x * x * x
    return x.then("Pow", x.like(node["y"]))


@converter("logical_not")
def logical_not(graph: Graph, node: Node) -> Term:
    return ~graph.cast(node.inputs[0], "bool")


@converter("bitwise_not")
def bitwise_not(graph: Graph, node: Node) -> Term:
    x = graph.term(node.inputs[0])
    return ~x if x.dtype == "bool" else -1 - x


@converter("clip")
def clip(graph: Graph, node: Node) -> Term:
    """Convert clip. Paddle stores an omitted bound as the limit of float32 or int32, and such a bound is skipped."""
    x = graph.term(node.inputs[0])
    if is_float(x.dtype):
        limit = graph.precision.largest
    elif x.dtype == "int32":
        limit = 2**31 - 2**7  # the largest float32 that fits in an int32
    else:
        limit = math.inf
    for bound, kind, sign in zip(node.inputs[1:], ("Max", "Min"), (-1, 1), strict=True):
        numbers = known(bound)
        if numbers is None:
            x = x.then(kind, graph.cast(bound, x.dtype).reshape())
        elif numbers[0] * sign < limit:
            x = x.then(kind, x.like(numbers[0]))
    return x


@converter("scale")
def scale(graph: Graph, node: Node) -> Term:
    x, factor_input = node.inputs
    numbers = known(factor_input)
    bias = node["bias"]
    # A single multiplication by one of these factors is exact, so it needs no fp32.
    is_exact = numbers is not None and not bias and abs(numbers[0]) in (0.5, 1, 2)
    term = graph.term(x) if is_exact else graph.wide(x)
    factor = numbers[0] if numbers else graph.cast(factor_input, term.dtype).reshape()
    if node["bias_after_scale"]:
        return term * factor + bias
    return (term + bias) * factor


@converter("dropout")
def dropout(graph: Graph, node: Node) -> Term:
    if not node["is_test"]:
        raise Unsupported("it is in training mode")
    if node["mode"] == "downgrade_in_infer":
        probability = fixed(node.inputs[2], "probability")[0]
        if probability:
            return graph.wide(node.inputs[0]) * (1 - probability)
    return graph.term(node.inputs[0])
