"""Converts an op to a node of a compiled plugin, as a folder's `compiled.py` says."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from conformance import compiled
from conformance.cases import catalog
from conformance.compiled import PluginMapping
from conformance.convert import registry
from conformance.convert.graph import Graph, listed
from conformance.convert.term import Term
from conformance.errors import Crash, Unsupported
from conformance.onnx_tools.tensors import to_tensor
from conformance.precision import is_float
from conformance.program.model import Node, Value
from conformance.system.folders import Folder


@cache
def register(folders: tuple[Folder, ...]) -> None:
    """Make each mapping the converter of its op on the plugin route."""
    for mapping in compiled.mappings(folders):
        record = catalog.load(folders).ops.get(mapping.op)
        kind = (record and record.saved_as) or mapping.op
        code = mapping.describe.__code__
        registry.replace_plugin_route(kind, _converter(mapping, kind), (Path(code.co_filename), code.co_firstlineno))


def _converter(mapping: PluginMapping, kind: str) -> registry.Converter:
    def convert(graph: Graph, node: Node) -> list[Term]:
        if any(is_float(value.dtype) for value in node.operands) and graph.precision.name not in mapping.dtypes:
            raise Unsupported(f"{mapping.plugin} does not claim {graph.precision.name}")
        described: Any = mapping.describe(graph, node)
        if not (isinstance(described, tuple) and len(described) == 2 and isinstance(described[1], dict)):
            problem = f"returned {described!r:.80}. It must return a list of inputs and a dict of fields"
            raise Crash(f"{mapping.where}: {mapping.describe.__name__} {problem}", ["TypeError"])
        inputs = [_operand(graph, each) for each in described[0] if each is not None]
        fields = {name: _attribute(value) for name, value in described[1].items()}

        def lowered(body: Graph, *arguments: Term) -> Term | Sequence[Term]:
            body.terms.update(pair for pair in zip(inputs, arguments, strict=True) if isinstance(pair[0], Value))
            return listed(registry.converters()[kind](body, node))[: len(outputs)]

        # Later results of an op such as layer_norm serve only training, and no plugin gives them.
        outputs = node.outputs[: mapping.outputs]
        # In a model, our own converter stands in for the plugin on a CPU, so that the other ops can be checked.
        has_operands = all(value.constant is not None or value in inputs for value in node.operands)
        can_stand_in = graph.is_model and kind in registry.converters() and has_operands
        stand_in = lowered if can_stand_in else None
        return graph.plugin(mapping.plugin, inputs, outputs, fields, stand_in, mapping.version, mapping.namespace)

    return convert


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
