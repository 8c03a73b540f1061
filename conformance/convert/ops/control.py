"""Converters for branches and loops."""

import onnx

from conformance.convert.blocks import convert_block
from conformance.convert.graph import Graph
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import WRITES_OUTSIDE, Node, Program, Value


def _results(graph: Graph, block: Program) -> list[Term]:
    convert_block(graph, block)
    if any(value in graph.counts for value in block.outputs):
        raise Unsupported("the size of one of its results depends on the data")
    return [graph.term(value) for value in block.outputs]


def _copied(x: Term) -> Term:
    """Return `x` from a layer of its own. TensorRT-RTX cannot build some branches that end in a transpose."""
    return x if x.dtype == "bool" else x.at_least(x)


def _check_values(node: Node) -> None:
    if not all(value.dtype for value in node.outputs):
        raise Unsupported("it passes on a list of tensors that grows as it runs")
    if node.attributes.get(WRITES_OUTSIDE):
        raise Unsupported("its block overwrites a tensor from outside")


def _differ(first: Value, second: Value) -> bool:
    """Return whether the saved program shows that two values have different shapes."""
    pairs = zip(first.shape, second.shape, strict=False)
    return first.rank != second.rank or any(one != other and -1 not in (one, other) for one, other in pairs)


def _check_branches(node: Node) -> None:
    _check_values(node)
    when_true, when_false = node.blocks
    if any(map(_differ, when_true.outputs, when_false.outputs)):  # TensorRT-RTX would build it, and then fail to run
        raise Unsupported("its branches give results of different shapes")


def _computes_both_sides(graph: Graph, node: Node) -> bool:
    """Return whether to compute both sides and select, in place of an `If`.

    On dynamic shapes, TensorRT-RTX cannot build a nested `If`, and version 1.6 gives wrong rows after any other. But
    a side may be invalid, or a loop in it endless, unless its condition holds.
    """
    is_dynamic = any(-1 in value.shape for value in node.outputs)
    has_loop = any(inner.kind == "while" for block in node.blocks for inner in block.walk())
    return is_dynamic and not has_loop and node.inputs[0] not in graph.measures


@converter("if")
def branch(graph: Graph, node: Node) -> list[Term]:
    condition = graph.cast(node.inputs[0], "bool").reshape()
    if _computes_both_sides(graph, node):
        when_true, when_false = (_results(graph, block) for block in node.blocks)
        _check_branches(node)
        return [one.where(condition, other) for one, other in zip(when_true, when_false, strict=True)]

    def body(block: Program) -> onnx.GraphProto:
        return graph.subgraph([], lambda: [_copied(result) for result in _results(graph, block)])

    then_branch, else_branch = map(body, node.blocks)
    _check_branches(node)
    results = graph.multi("If", len(node.outputs), condition, then_branch=then_branch, else_branch=else_branch)
    return [Term(graph, result.name, graph.dtype(value)) for result, value in zip(results, node.outputs, strict=True)]


@converter("while")
def loop(graph: Graph, node: Node) -> list[Term]:
    [block] = node.blocks
    condition, *start = node.inputs

    def step(*values: Term) -> list[Term]:
        graph.terms.update(zip(block.inputs, values, strict=True))
        goes_on, *results = _results(graph, block)
        return [goes_on.reshape(), *results]

    results = graph.loop(graph.term(condition).reshape(), [graph.term(value) for value in start], step)
    _check_values(node)
    if any(map(_differ, block.inputs, block.outputs[1:])):
        raise Unsupported("a tensor changes its shape from one round to the next")
    return results
