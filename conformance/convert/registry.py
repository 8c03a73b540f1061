"""The converters and passes, by op and by route, and the loop that applies them."""

import importlib
import pkgutil
from collections.abc import Callable, Sequence
from typing import TypeVar

import onnx

from conformance.convert import ops
from conformance.convert.fold import fold_constants
from conformance.convert.graph import Graph
from conformance.convert.program import Node, Program
from conformance.errors import Unsupported
from conformance.precision import Precision

Converter = Callable[[Graph, Node], str | Sequence[str]]
Pass = Callable[[Program], None]
C = TypeVar("C", bound=Converter)
P = TypeVar("P", bound=Pass)

_CONVERTERS: dict[tuple[str, str], Converter] = {}
_PASSES: list[tuple[str, Pass]] = []


def converter(*kinds: str, route: str = "lowered") -> Callable[[C], C]:
    """Register a function that writes a Paddle op into the graph and returns the names of its results."""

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


def to_onnx(program: Program, precision: Precision, route: str = "lowered") -> onnx.ModelProto:
    """On the `plugin` route, the ops that have no plugin are lowered."""
    for found in pkgutil.iter_modules(ops.__path__):
        importlib.import_module(f"{ops.__name__}.{found.name}")
    fold_constants(program)
    for on, apply in _PASSES:
        if on == route:
            apply(program)
    program.prune()
    table = {kind: function for on in ("lowered", route) for (kind, at), function in _CONVERTERS.items() if at == on}
    if missing := sorted({node.kind for node in program.nodes} - table.keys()):
        raise Unsupported(f"no converter for {', '.join(missing)}")
    graph = Graph(precision)
    graph.names.update({value: value.name for value in program.inputs})
    for node in program.nodes:
        results = table[node.kind](graph, node)
        graph.names.update(zip(node.outputs, [results] if isinstance(results, str) else results, strict=True))
    return graph.model(program.inputs, program.outputs)
