"""Follows padded results through the ops that come after them. `conformance.onnx_tools.padded` says what those are.

An op may read a padded tensor if it treats each row by itself. Its results are then padded in the same way.
"""

import math
from collections.abc import Callable

from conformance.convert import kinds
from conformance.convert.graph import Graph, known
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value


def count_of_results(graph: Graph, node: Node) -> Term | None:
    """Return the number of real rows in the node's results, or None if it reads nothing that is padded."""
    padded = [value for value in node.operands if value in graph.counts]
    if not padded:
        return None
    counts = {graph.counts[value].name for value in padded}
    if len(counts) > 1 or not _keeps_rows_apart(node, padded):
        raise Unsupported("it reads across the rows of a result whose size depends on the data")
    return graph.counts[padded[0]]


def _keeps_rows_apart(node: Node, padded: list[Value]) -> bool:
    first = node.inputs[0]
    rank = node.outputs[0].rank if node.outputs else 0
    if node.kind in kinds.BROADCASTING:
        others = [value for value in node.operands if value not in padded]
        return all(value.rank == rank for value in padded) and all(x.rank < rank or x.shape[0] == 1 for x in others)
    if node.kind in ("gather_nd", "roi_align") and node.inputs[1] in padded:
        return node.inputs[1].rank > 1
    if node.kind in ("gather", "index_select") and node.inputs[1] in padded:
        return not _axes_avoid_rows(node, first.rank)  # the indices pick rows
    if node.kind == "embedding":
        return padded == [first]
    if isinstance(first, list):
        return node.kind in ("concat", "stack") and set(first) == set(padded) and _axes_avoid_rows(node, rank)
    if padded != [first]:
        return False
    if node.kind in kinds.POINTWISE or node.kind in kinds.SWITCHED:
        return node.kind != "temporal_shift"
    if node.kind in _SHAPE_RULES:
        return _SHAPE_RULES[node.kind](node, first)
    return node.kind in kinds.ALONG_AXES and _axes_avoid_rows(node, max(rank, first.rank))


def _axes_avoid_rows(node: Node, rank: int) -> bool:
    """Return whether the op works along constant axes, of which none is the first."""
    named = [name for name in ("axis", "axes") if name in node.attributes]
    if node.attributes.get("flatten") or node.attributes.get("reduce_all"):
        return False
    axes = known(node[named[0]] if named else node.inputs[-1])
    return bool(axes) and all(axis % rank for axis in axes or ())


def _reshape_keeps_rows(node: Node, x: Value) -> bool:
    """Return whether the first axis stays, because the other extents of both sides hold equally many elements."""
    before, after = x.shape[1:], node.outputs[0].shape[1:]
    return node.outputs[0].rank > 0 and -1 not in (*before, *after) and math.prod(before) == math.prod(after)


_SHAPE_RULES: dict[str, Callable[[Node, Value], bool]] = {
    "flatten": lambda node, x: node["start_axis"] % x.rank > 0 or _reshape_keeps_rows(node, x),
    "layer_norm": lambda node, x: node["begin_norm_axis"] % x.rank > 0,
    "matmul": lambda node, x: x.rank >= 2 >= node.inputs[1].rank and not node["transpose_x"],
    "reshape": _reshape_keeps_rows,
    "transpose": lambda node, x: node["perm"][0] % x.rank == 0,
}
