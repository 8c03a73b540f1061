"""Constant folding for the ops that create or rearrange constants, so that converters can read their values."""

import math
from collections.abc import Callable

import numpy as np

from conformance.precision import Array
from conformance.program.model import Node, Program

_EVALUATORS: dict[str, Callable[[Node], Array]] = {
    "assign": lambda node: node.inputs[0].constant,
    "assign_value": lambda node: np.reshape(node["values"], node["shape"]),
    "cast": lambda node: node.inputs[0].constant,
    "full": lambda node: np.full(node["shape"], node["value"]),
    "full_int_array": lambda node: np.array(node["value"]),
    "linspace": lambda node: np.linspace(*(value.constant.item() for value in node.inputs)),
    "reshape": lambda node: node.inputs[0].constant,
    "squeeze": lambda node: node.inputs[0].constant,
    "stack": lambda node: np.stack([value.constant for value in node.inputs[0]], node["axis"]),
    "transpose": lambda node: node.inputs[0].constant.transpose(node["perm"]),
    "unsqueeze": lambda node: node.inputs[0].constant,
}
_RESHAPING = ("reshape", "squeeze", "unsqueeze")
"""These take their shape from the saved program."""


def fold_constants(program: Program) -> None:
    """Evaluate each foldable node, store the result in its output value, and remove the node from the program."""
    remaining = []
    for node in program.nodes:
        for block in node.blocks:
            fold_constants(block)
        foldable = node.kind in _EVALUATORS and all(value.constant is not None for value in node.operands)
        if foldable and (result := node.outputs[0]).dtype and (-1 not in result.shape or node.kind not in _RESHAPING):
            with np.errstate(over="ignore", invalid="ignore"):
                array = _EVALUATORS[node.kind](node).astype(result.dtype)
            # Paddle declares one shape for all the values that a name takes in a loop or a branch.
            if -1 in result.shape or array.size != math.prod(result.shape) or node.kind == "full":
                result.shape = array.shape
            result.constant = array.reshape(result.shape)
        else:
            remaining.append(node)
    program.nodes = remaining
