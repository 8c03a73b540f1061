"""Builds the ONNX graph that converters write into."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conformance.convert.program import Value
from conformance.errors import Unsupported
from conformance.precision import Array, Precision, is_float

OPSET = 22  # the first with a bf16 Conv
PLUGIN_DOMAIN = "trt.plugins"

Operand = Value | str | Array | Sequence[int] | int | None
"""A value of the program, the name of an ONNX tensor, or a constant. Plain integers become int64."""


def onnx_type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


class Graph:
    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.names: dict[Value, str] = {}
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._declared: list[onnx.ValueInfoProto] = []
        self._functions: list[onnx.FunctionProto] = []
        self._numbers = itertools.count()

    def dtype(self, value: Value) -> str:
        """The dtype that `value` has in the engine."""
        return self.precision.storage if is_float(value.dtype) else value.dtype

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> str:
        return self.multi(kind, 1, *inputs, **attributes)[0]

    def multi(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[str]:
        """An op with `count` outputs."""
        operands, name = [self.name(each) for each in inputs], self._fresh(kind)
        outputs = [f"{name}:{index}" for index in range(count)]
        self._nodes.append(helper.make_node(kind, operands, outputs, name, **attributes))
        return outputs

    def cast(self, operand: Operand, dtype: str) -> str:
        return self.op("Cast", operand, to=onnx_type(dtype))

    def scalar(self, number: float, like: Value) -> Array:
        return narrowed(np.asarray(number), self.dtype(like), "a constant")

    def plugin(
        self,
        name: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Value],
        fields: dict[str, Any],
        lowered: Callable[..., str | Sequence[str]] | None = None,
        version: str = "1",
    ) -> list[str]:
        """A node for the plugin `name`. `lowered(graph, *inputs)` writes its stand-in for the `convert` check."""
        # Without `plugin_namespace`, TensorRT-RTX would silently build the stand-in.
        results = self.multi(name, len(outputs), *inputs, plugin_version=version, plugin_namespace="", **fields)
        node = self._nodes[-1]
        node.domain = PLUGIN_DOMAIN
        self._declared += [self._info(result, value) for result, value in zip(results, outputs, strict=True)]
        if lowered:
            body, arguments = Graph(self.precision), [f"argument{index}" for index in range(len(inputs))]
            returned = lowered(body, *arguments)
            constants = [helper.make_node("Constant", [], [each.name], value=each) for each in body._constants]
            node.overload = node.name  # each node has a body of its own
            function = helper.make_function(
                PLUGIN_DOMAIN,
                name,
                arguments,
                [returned] if isinstance(returned, str) else returned,
                constants + body._nodes,
                [helper.make_opsetid("", OPSET)],
                attributes=[attribute.name for attribute in node.attribute],
                overload=node.overload,
            )
            self._functions.append(function)
        return results

    def name(self, operand: Operand) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, Value):
            if operand not in self.names:
                assert operand.constant is not None, f"{operand.name} is used before it is computed"
                self.names[operand] = self.name(narrowed(operand.constant, self.dtype(operand), repr(operand.name)))
            return self.names[operand]
        array = operand if isinstance(operand, np.ndarray) else np.asarray(operand, np.int64)
        self._constants.append(numpy_helper.from_array(array, self._fresh("constant")))
        return self._constants[-1].name

    def model(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> onnx.ModelProto:
        computed = {name for node in self._nodes for name in node.output}
        results: list[onnx.ValueInfoProto] = []
        for value in outputs:  # TensorRT wants each output to be a distinct tensor that a layer computes
            name = self.name(value)
            results.append(self._info(name if name in computed else self.op("Identity", name), value))
            computed.discard(name)
        arguments = [self._info(value.name, value) for value in inputs]
        inner = [info for info in self._declared if info.name in computed]
        graph = helper.make_graph(self._nodes, "paddle", arguments, results, self._constants, value_info=inner)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(PLUGIN_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, functions=self._functions, ir_version=10)

    def _info(self, name: str, value: Value) -> onnx.ValueInfoProto:
        shape = [extent if extent >= 0 else None for extent in value.shape]
        return helper.make_tensor_value_info(name, onnx_type(self.dtype(value)), shape)

    def _fresh(self, kind: str) -> str:
        return f"/{kind}_{next(self._numbers)}"


def narrowed(array: Array, dtype: str, what: str) -> Array:
    """`array` in `dtype`. A value that would turn infinite is reported, never converted."""
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and is_float(dtype) and (lost := np.isinf(result) & np.isfinite(array)).any():
        raise Unsupported(f"{what} holds {float(array[lost][0]):g}, which is outside the range of {dtype}")
    return result
