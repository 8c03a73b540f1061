"""Converters for the elementwise losses. A model that scores its own answer has them too."""

from conformance.convert.graph import Graph
from conformance.convert.ops.reduction import reduce
from conformance.convert.ops.unary import softplus
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.program.model import Node

_LOWEST_LOGARITHM = -100.0


@converter("sigmoid_cross_entropy_with_logits")
def logistic_loss(graph: Graph, node: Node) -> Term:
    x, label = map(graph.wide, node.inputs[:2])
    weight = graph.wide(node.inputs[2]) if node.inputs[2] else 1
    loss = ((1 - label) * x + softplus(-x) * weight).where(~label.to("int32").equals(node["ignore_index"]), 0)
    if not node["normalize"]:
        return loss
    counts = ~label.equals(node["ignore_index"])  # here Paddle does not cut off the label's fraction
    return loss / reduce("Sum", counts.to(x.dtype).reshape(-1), [0], keep=False).at_least(1)


@converter("bce_loss")
def binary_cross_entropy(graph: Graph, node: Node) -> Term:
    x, label = map(graph.wide, node.inputs)
    of_yes, of_no = (each.then("Log").at_least(_LOWEST_LOGARITHM) for each in (x, 1 - x))
    return (label - 1) * of_no - label * of_yes


@converter("huber_loss")
def huber_loss(graph: Graph, node: Node) -> list[Term]:
    x, label = map(graph.wide, node.inputs)
    size, delta = (label - x).then("Abs"), node["delta"]
    return [(size * size / 2).where(size <= delta, (size - delta / 2) * delta), label - x]


@converter("label_smooth")
def label_smooth(graph: Graph, node: Node) -> Term:
    label, prior = node.inputs
    shares = graph.wide(prior) if prior else 1 / graph.cast(graph.extent(label, -1), "float32")
    if prior and prior.rank > label.rank:
        shares = shares.reshape(-1)
    return graph.wide(label) * (1 - node["epsilon"]) + shares * node["epsilon"]
