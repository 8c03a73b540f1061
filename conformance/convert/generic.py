"""Converts a Paddle op to a node of the generic plugin."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from conformance.convert.blocks import lowered_form
from conformance.convert.graph import Graph, fixed
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import is_float
from conformance.program.model import Node

_DEBUG_ATTRIBUTES = ("struct_name", "op_callstack")
"""Attributes that only record where an op came from. They are not passed to the plugin."""


def through_generic(
    kind: str, constants: Mapping[int, str] | None = None, more: Callable[[Node], dict[str, Any]] | None = None
) -> None:
    """Register a converter on the `plugin` route that turns the op `kind` into a call of the array function `kind`.

    The array function receives the op's attributes, and any further attributes that `more(node)` returns.
    `constants` maps input positions to attribute names: those inputs must be constant, and are passed as attributes
    too. All other inputs are passed as tensors.

    In a model that is exported, or checked with a plugin library, the op is lowered instead where it can be.
    """
    constant_inputs = constants or {}

    @converter(kind, route="plugin")
    def convert(graph: Graph, node: Node) -> Term | Sequence[Term]:
        plainly = lowered_form(node, node.operands)
        if graph.without_python and plainly:
            return plainly(graph, node)
        tensors = [value for position, value in enumerate(node.inputs) if value and position not in constant_inputs]
        if not all(is_float(value.dtype) for value in (tensors[0], *node.outputs)):
            raise Unsupported("the generic plugin needs a floating-point first input and floating-point outputs")
        attributes = {name: value for name, value in node.attributes.items() if name not in _DEBUG_ATTRIBUTES}
        for position, name in constant_inputs.items():
            attributes[name] = fixed(node.inputs[position], name)
        if more:
            attributes |= more(node)
        fields = {
            "op": kind,
            "attributes": json.dumps(attributes, sort_keys=True),
            "input_dtypes": ",".join("float" if is_float(value.dtype) else value.dtype for value in tensors),
            "output_count": len(node.outputs),
        }

        def lowered(body: Graph, *arguments: Term) -> Term | Sequence[Term]:
            body.terms.update(zip(tensors, arguments, strict=True))
            assert plainly
            return plainly(body, node)

        return graph.plugin("PaddleGeneric", tensors, node.outputs, fields, lowered if plainly else None)
