"""Converters for logic and for the bits of integers. TensorRT has no layer for bits, so they are found by division."""

import numpy as np

from conformance.convert.graph import Graph
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node


def _powers(x: Term) -> Term:
    """Return the value of each bit but the sign's."""
    return x.graph.constant(2 ** np.arange(np.iinfo(x.dtype).bits - 1), x.dtype)


def _flipped(x: Term, is_flipped: Term) -> Term:
    """Flip all bits where the condition holds. That turns a negative number into one that is not, and back."""
    return (-1 - x).where(is_flipped, x)


@converter("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor")
def logic(graph: Graph, node: Node) -> Term:
    kind = node.kind.partition("_")[2].capitalize()  # And, Or or Xor
    if node.outputs[0].dtype == "bool":
        return graph.op(kind, *(graph.cast(value, "bool") for value in node.inputs))

    def bits(x: Term) -> Term:
        shifted = _flipped(x, x < 0).then("Unsqueeze", [-1]) // _powers(x)
        return (shifted > shifted // 2 * 2).then("Xor", (x < 0).then("Unsqueeze", [-1]))

    x, y = map(graph.term, node.inputs)
    # TensorRT-RTX 1.6 fails on And with a constant False, as the signs of `x & 255` would have, and on Or with True.
    is_negative = (x < 0).then(kind, y < 0) if kind == "Xor" else x.then("Max" if kind == "And" else "Min", y) < 0
    is_set = bits(x).then(kind, bits(y)).then("Xor", is_negative.then("Unsqueeze", [-1]))
    # A running sum is exact, where a runtime may reduce integers in floating point.
    sums = _powers(x).where(is_set, 0).then("CumSum", -1)
    return _flipped(sums.then("Gather", np.iinfo(x.dtype).bits - 2, axis=-1), is_negative)


@converter("bitwise_left_shift", "bitwise_right_shift")
def shift(graph: Graph, node: Node) -> Term:
    """A shift by a negative number, or by the width or more, leaves no bit of the number."""
    x, count = map(graph.term, node.inputs)
    width = np.iinfo(x.dtype).bits
    is_within = (count >= 0) & (count < width)
    halfway = _powers(x).then("Gather", (count.at_most(width - 1) - 1).at_least(0))
    if node.kind == "bitwise_left_shift":
        return (x * halfway * 2).where(count > 0, x).where(is_within, 0)
    if not node["is_arithmetic"]:
        raise Unsupported("only a shift that keeps the sign is converted")
    size = _flipped(x, x < 0)
    return _flipped((size // halfway // 2).where(count > 0, size).where(is_within, 0), x < 0)
