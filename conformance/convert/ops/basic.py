"""Arithmetic and data movement."""

from conformance.convert.graph import Graph
from conformance.convert.program import Node
from conformance.convert.registry import converter
from conformance.errors import Unsupported
from conformance.precision import is_float


@converter("add")
def add(graph: Graph, node: Node) -> str:
    return graph.op("Add", *node.inputs)


@converter("scale")
def scale(graph: Graph, node: Node) -> str:
    x, factor = node.inputs
    if factor.constant is None or not is_float(x.dtype):
        raise Unsupported("scale: only a float tensor times a constant is converted")
    steps = [("Mul", factor.constant.item(), 1), ("Add", node.attributes["bias"], 0)]
    result = graph.name(x)
    for kind, number, neutral in steps if node.attributes["bias_after_scale"] else reversed(steps):
        if number != neutral:
            result = graph.op(kind, result, graph.scalar(number, x))
    return result


@converter("transpose")
def transpose(graph: Graph, node: Node) -> str:
    order = node.attributes["perm"]
    return graph.op("Transpose", node.inputs[0], perm=[axis % len(order) for axis in order])
