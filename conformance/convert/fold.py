"""Evaluates the nodes that only spell out constants, so that converters can read them as numbers."""

from collections.abc import Callable

import numpy as np

from conformance.convert.program import Node, Program
from conformance.precision import Array

_FOLDERS: dict[str, Callable[[Node], Array]] = {
    "full": lambda node: np.full(node.attributes["shape"], node.attributes["value"]).astype(node.outputs[0].dtype),
    "full_int_array": lambda node: np.array(node.attributes["value"], node.outputs[0].dtype),
    "reshape": lambda node: node.inputs[0].constant.reshape(node.outputs[0].shape),
}


def fold_constants(program: Program) -> None:
    for node in program.nodes:
        if node.kind in _FOLDERS and all(value.constant is not None for value in node.inputs):
            node.outputs[0].constant = _FOLDERS[node.kind](node)
    program.nodes = [node for node in program.nodes if node.outputs[0].constant is None]
