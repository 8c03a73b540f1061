"""TensorRT has no complex numbers, so each complex tensor is a pair of real ones, in fp32."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from conformance.convert.graph import Graph
from conformance.convert.padded_ops import Convert
from conformance.convert.padding import ACROSS
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Value

_AWARE = ("angle", "as_complex", "as_real", "complex", "conj", "fft_c2c", "fft_c2r", "fft_r2c", "imag", "real")
"""The converters of these ops take or give complex tensors themselves."""
_LINEAR = {
    *("add", "assign", "concat", "expand", "flatten", "flip", "gather", "index_select", "mean", "reshape", "roll"),
    *("set_value_with_tensor", "slice", "split", "split_with_num", "squeeze", "stack", "strided_slice", "subtract"),
    *("sum", "tile", "transpose", "unbind", "unsqueeze"),
}
"""These ops treat the real and the imaginary parts alike, and apart."""


def parts_of(graph: Graph, value: Value) -> Sequence[Value]:
    """Return the real and the imaginary part. That of a real tensor is zeros."""
    if parts := graph.about(value).parts:
        return parts
    if value.complex_shape is not None:
        raise Unsupported("one of its complex operands is a weight, or comes from an op that is not converted")
    real = graph.wide(value).to("float32")
    return [
        graph.holding(each, "float32", value.shape) for each in (real, real.like(0).then("Expand", real.then("Shape")))
    ]


def made_of(graph: Graph, value: Value, real: Term, imaginary: Term) -> Term:
    """Note the parts of a complex result, and return the tensor that stands for it."""
    graph.about(value).parts = [graph.holding(each, "float32", value.complex_shape or ()) for each in (real, imaginary)]
    return real


def converted(graph: Graph, node: Node, convert: Convert) -> Sequence[Term]:
    """Return the results of an op that takes or gives a complex tensor. `convert` is its ordinary converter."""
    if any(graph.about(value).padded for value in node.operands):
        raise Unsupported(ACROSS)
    if node.kind in _AWARE:
        return convert(node)

    def on_parts(*choices: int) -> Sequence[Term]:
        """Convert the op on one part of each complex operand. The last choice holds for all further ones."""
        remaining = list(choices)

        def part(operand: Any) -> Any:
            if isinstance(operand, list):
                return list(map(part, operand))
            if not operand or operand.complex_shape is None:
                return operand
            return parts_of(graph, operand)[remaining.pop(0) if remaining[1:] else remaining[0]]

        outputs = [_as_real(value) for value in node.outputs]
        with graph.in_fp32(()):
            return convert(dataclasses.replace(node, inputs=part(node.inputs), outputs=outputs))

    if node.kind in SHAPE_READERS or (node.kind == "cast" and node.outputs[0].dtype):
        return on_parts(0)
    if node.kind in _LINEAR or (node.kind == "scale" and not node["bias"]):
        return [made_of(graph, *each) for each in zip(node.outputs, on_parts(0), on_parts(1), strict=True)]
    if node.kind in ("einsum", "matmul", "multiply") and len(node.operands) == 2:
        real, imaginary = on_parts(0, 0)[0] - on_parts(1, 1)[0], on_parts(0, 1)[0] + on_parts(1, 0)[0]
        return [made_of(graph, node.outputs[0], real, imaginary)]
    if node.kind not in _FORMULAS:
        raise Unsupported("it is not converted for complex numbers")
    results = _FORMULAS[node.kind](*(graph.term(part) for value in node.inputs for part in parts_of(graph, value)))
    return [made_of(graph, node.outputs[0], *results)] if results[1:] else results


def _as_real(value: Value) -> Value:
    return value if value.complex_shape is None else Value(value.name, "float32", value.complex_shape)


def _quotient(a: Term, b: Term, c: Term, d: Term) -> list[Term]:
    size = c * c + d * d
    return [(a * c + b * d) / size, (b * c - a * d) / size]


_FORMULAS: dict[str, Callable[..., list[Term]]] = {
    "abs": lambda a, b: [(a * a + b * b).then("Sqrt")],
    "cast": lambda a, b: [a, b],
    "divide": _quotient,
}
