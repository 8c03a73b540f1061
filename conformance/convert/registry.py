"""The converters and passes, by op and by route, and the loop that applies them."""

import contextlib
import importlib
import pkgutil
from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeVar

import onnx

from conformance.convert import layout, ops
from conformance.convert.fold import fold_constants
from conformance.convert.graph import Graph, listed
from conformance.convert.program import Node, Program
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import Precision

Converter = Callable[[Graph, Node], Term | Sequence[Term]]
Pass = Callable[[Program], None]
C = TypeVar("C", bound=Converter)
P = TypeVar("P", bound=Pass)

_CONVERTERS: dict[tuple[str, str], Converter] = {}
_PASSES: list[tuple[str, Pass]] = []
_DATA_DEPENDENT = "the shape of its result depends on the data"
_REASONS = {
    **dict.fromkeys(("if", "while", "pylayer"), "control flow is not converted"),
    **dict.fromkeys(("masked_select", "multiclass_nms3", "matrix_nms", "nms", "nonzero", "unique"), _DATA_DEPENDENT),
}


def converter(*kinds: str, route: str = "lowered") -> Callable[[C], C]:
    """Register a function that writes a Paddle op into the graph and returns its results.

    It may leave out trailing results that only training uses. Each result is cast to the engine's dtype.
    """

    def register(function: C) -> C:
        _CONVERTERS.update({(kind, route): function for kind in kinds})
        return function

    return register


def rewrite(route: str) -> Callable[[P], P]:
    """Register a pass, which edits the program in place before it is converted on `route`."""

    def register(function: P) -> P:
        _PASSES.append((route, function))
        return function

    return register


def converters(route: str = "lowered") -> dict[str, Converter]:
    """On the `plugin` route, the ops that have no plugin are lowered."""
    for found in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{found.name}")
    return {kind: function for on in ("lowered", route) for (kind, at), function in _CONVERTERS.items() if at == on}


def to_onnx(program: Program, precision: Precision, route: str = "lowered") -> onnx.ModelProto:
    """One refusal names every op that cannot be converted."""
    table = converters(route)
    fold_constants(program)
    for on, apply in _PASSES:
        if on == route:
            apply(program)
    layout.to_channels_first(program)
    program.prune()
    graph, refusals = Graph(precision), Counter[str]()
    graph.terms.update({value: Term(graph, value.name, graph.dtype(value)) for value in program.inputs})
    for node in program.nodes:
        try:
            if node.kind not in table:
                raise Unsupported(_REASONS.get(node.kind, "there is no converter"))
            _convert(graph, node, table[node.kind])
        except Unsupported as refusal:
            refusals[f"{node.kind}: {refusal}"] += 1
            graph.terms.update({value: Term(graph, value.name, graph.dtype(value) or "bool") for value in node.outputs})
    if refusals:
        raise Unsupported("; ".join(f"{what} ({count} ops)" if count > 1 else what for what, count in refusals.items()))
    return graph.model(program.inputs, program.outputs)


def _convert(graph: Graph, node: Node, convert: Converter) -> None:
    computed = [value for value in node.operands if value.constant is None]
    is_measure = bool(computed) and all(value in graph.measures for value in computed)
    is_measure &= all(value.rank <= 1 and -1 not in value.shape for value in node.outputs)
    with graph.in_fp32(node.operands) if is_measure else contextlib.nullcontext():
        results = zip(node.outputs, listed(convert(graph, node)), strict=False)
        terms = {value: term.to(graph.dtype(value)) for value, term in results}
    graph.measures.update(terms if is_measure or node.kind in ("shape", "shape64", "numel") else {})
    graph.terms.update({value: term.to(graph.dtype(value)) for value, term in terms.items()})
