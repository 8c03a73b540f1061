"""Barriers to fusion: a running sum along a new axis of extent 1, which changes no value.

TensorRT gives a running sum a kernel of its own. It fuses through a further output, and folds away simpler identities.
"""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx.version_converter
from onnx import TensorProto, helper

from conformance.onnx_tools import subgraphs
from conformance.onnx_tools.tensors import dtype_of, to_tensor
from conformance.precision import MOST_AXES

_LEAST_OPSET = 14
"""The first in which CumSum takes half precision."""
_DTYPES = ("float32", "float16", "bfloat16", "int32", "int64", "bool")


def possible(model: onnx.ModelProto) -> dict[str, str]:
    """Return the dtype of each tensor that can have a barrier after it."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type for info in (*graph.value_info, *graph.output)}
    fitting = {name: each for name, each in types.items() if each.elem_type and len(each.shape.dim) < MOST_AXES}
    return {name: dtype for name, each in fitting.items() if (dtype := dtype_of(each.elem_type)) in _DTYPES}


def added(model: onnx.ModelProto, tensors: Sequence[str]) -> onnx.ModelProto:
    """Return the model with a barrier between each of these tensors and its readers."""
    if not tensors:
        return model
    if any(each.version < _LEAST_OPSET for each in model.opset_import if not each.domain):
        model = onnx.version_converter.convert_version(model, _LEAST_OPSET)
    dtypes, nodes = possible(model), []
    for node in model.graph.node:
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in tensors:
                node.output[index] = f"{name}/before_barrier"
                nodes += _barrier(node.output[index], name, dtypes[name] == "bool")
    subgraphs.set_nodes(model.graph, nodes)
    return model


def _barrier(source: str, result: str, is_bool: bool) -> list[onnx.NodeProto]:
    axis, axes = (f"{result}/barrier_{name}" for name in ("axis", "axes"))
    nodes = [
        helper.make_node("Constant", [], [name], value=to_tensor(np.zeros(shape, np.int64), name))
        for name, shape in ((axis, ()), (axes, (1,)))
    ]
    steps: list[tuple[str, list[str], dict]] = [
        ("Unsqueeze", [axes], {}),
        ("CumSum", [axis], {}),
        ("Squeeze", [axes], {}),
    ]
    if is_bool:
        steps = [("Cast", [], {"to": TensorProto.INT32}), *steps, ("Cast", [], {"to": TensorProto.BOOL})]
    for number, (kind, operands, attributes) in enumerate(steps, 1):
        name = f"{result}/barrier_{number}"
        nodes.append(
            helper.make_node(kind, [source, *operands], [result if number == len(steps) else name], name, **attributes)
        )
        source = name
    return nodes
