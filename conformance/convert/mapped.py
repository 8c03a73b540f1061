"""Converts an op to a node of a compiled plugin, as a folder's `compiled.py` says."""

import dataclasses
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from conformance import compiled
from conformance.cases import catalog
from conformance.compiled import OwnOutputs, PluginMapping
from conformance.convert import registry
from conformance.convert.blocks import lowered_form
from conformance.convert.fusing import Fused
from conformance.convert.graph import Graph, listed
from conformance.convert.term import Term
from conformance.errors import Crash, Unsupported
from conformance.onnx_tools.tensors import to_tensor
from conformance.precision import Shape, is_float
from conformance.program.model import Node, Value
from conformance.system.folders import Folder


@cache
def register(folders: tuple[Folder, ...]) -> None:
    """Make each mapping the converter of its op on the plugin route."""
    for mapping in compiled.mappings(folders):
        record = catalog.load(folders).ops.get(mapping.op)
        kind = (record and not record.pattern and record.saved_as) or mapping.op
        code = mapping.describe.__code__
        registry.replace_plugin_route(kind, _converter(mapping), (Path(code.co_filename), code.co_firstlineno))


def _converter(mapping: PluginMapping) -> registry.Converter:
    def convert(graph: Graph, node: Node) -> Sequence[Term]:
        if any(is_float(value.dtype) for value in node.operands) and graph.precision.name not in mapping.dtypes:
            raise Unsupported(f"{mapping.plugin} does not claim {graph.precision.name}")
        given, fields, shapes = _described(mapping, graph, node)
        if isinstance(shapes, OwnOutputs):
            own = [Value(mapping.plugin, dtype, tuple(shape)) for dtype, shape in shapes.types]
            operands = [_operand(graph, each) for each in given]
            terms = graph.plugin(mapping.plugin, operands, own, fields, None, mapping.version, mapping.namespace)
            return listed(shapes.to_results(*terms))
        # Later results of an op such as layer_norm serve only training, and no plugin gives them.
        results = node.outputs if isinstance(node, Fused) else node.outputs[: mapping.outputs]
        outputs = [dataclasses.replace(value, shape=shapes.get(value, value.shape)) for value in results]
        values = [each if isinstance(each, Value) else None for each in given]
        inputs = [
            _shaped(graph.term(value), shapes[value]) if value and value in shapes else _operand(graph, each)
            for each, value in zip(given, values, strict=True)
        ]

        def as_in_paddle(value: Value, term: Term) -> Term:
            return _shaped(term, value.shape) if value in shapes else term

        def lowered(body: Graph, *arguments: Term) -> Term | Sequence[Term]:
            body.terms.update(
                {value: as_in_paddle(value, x) for value, x in zip(values, arguments, strict=True) if value}
            )
            assert plainly
            terms = listed(plainly(body, node))
            return [
                _shaped(x, shapes[value]) if value in shapes else x for value, x in zip(results, terms, strict=False)
            ]

        # In a model, our own converters stand in for the plugin on a CPU, so that the other ops can be checked.
        plainly = lowered_form(node, values)
        stand_in = lowered if graph.is_model and plainly else None
        terms = graph.plugin(mapping.plugin, inputs, outputs, fields, stand_in, mapping.version, mapping.namespace)
        return list(map(as_in_paddle, results, terms))

    return convert


def _described(
    mapping: PluginMapping, graph: Graph, node: Node
) -> tuple[list[Any], dict[str, Any], dict[Value, Shape] | OwnOutputs]:
    """Return the plugin's inputs, its fields, and the shapes or the outputs that it has in place of Paddle's."""
    match described := mapping.describe(graph, node):
        case [inputs, dict(fields)]:
            own: dict[Value, Shape] | OwnOutputs = {}
        case [inputs, dict(fields), dict(shapes)]:
            own = {value: tuple(shape) for value, shape in shapes.items()}
        case [inputs, dict(fields), OwnOutputs() as outputs]:
            own = outputs
        case _:
            problem = f"returned {described!r:.80}. It must return a list of inputs and a dict of fields"
            raise Crash(f"{mapping.where}: {mapping.describe.__name__} {problem}", ["TypeError"])
    attributes = {name: _attribute(value) for name, value in fields.items()}
    return [each for each in inputs if each is not None], attributes, own


def _shaped(term: Term, shape: Shape) -> Term:
    """A dynamic extent is that of the same axis before."""
    return term.then("Reshape", [max(extent, 0) for extent in shape])


def _operand(graph: Graph, given: Any) -> Any:
    """An array of floats becomes a constant in the engine's dtype."""
    if isinstance(given, np.ndarray) and is_float(given.dtype.name):
        return graph.constant(given, graph.precision.storage)
    return given


def _attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return to_tensor(value, "")
    if isinstance(value, list | tuple):
        return [_attribute(item) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    return int(value) if isinstance(value, bool) else value
