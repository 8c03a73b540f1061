"""Runs a converted graph in ONNX Runtime. This is evidence about the converter, and none about TensorRT."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, helper

from conformance.errors import Finding, NotRun
from conformance.precision import Array, is_float
from conformance.targets.base import Feeds
from conformance.tensors import dtype_of, to_array, to_tensor

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def evaluate(converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
    model, dtypes = runnable(converted)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # run it as written
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise NotRun(f"ONNX Runtime lacks a kernel: {error}") from error
    names = [each.name for each in session.get_inputs()]
    return [session.run(None, {name: wide(feeds[name]) for name in names}) for feeds in runs], dtypes


def runnable(converted: bytes) -> tuple[onnx.ModelProto, list[str]]:
    """The graph in a form that ONNX Runtime runs, and the dtypes that its outputs had."""
    model = onnx.load_from_string(converted)
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    for node in model.graph.node:
        if any(attribute.name == "plugin_namespace" for attribute in node.attribute):
            raise NotRun(f"the plugin {node.op_type} has no lowered form to stand in for it on a CPU")
    try:
        onnx.checker.check_model(model)
        model = onnx.shape_inference.infer_shapes(model, True, True)  # before widening hides a mix of types
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Finding("error", f"the graph is not valid ONNX: {error}") from error
    dtypes = [dtype_of(each.type.tensor_type.elem_type) for each in model.graph.output]
    _widen(model.graph)
    return model, dtypes


def wide(array: Array) -> Array:
    return array.astype(np.float32) if is_float(array.dtype.name) else array


def _widen(graph: onnx.GraphProto) -> None:
    """ONNX Runtime has few fp16 kernels for a CPU, and none in bf16.

    So each node computes in fp32, and its result is then rounded to the type that the graph gave it. An overflow or a
    loss of accuracy between nodes shows as it would in half precision.
    """
    halves = {}
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in _HALVES:
            halves[info.name], info.type.tensor_type.elem_type = info.type.tensor_type.elem_type, TensorProto.FLOAT
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for _, attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type in _HALVES:
            tensor.CopyFrom(to_tensor(wide(to_array(tensor)), tensor.name))
    for node, attribute in attributes:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    nodes = []
    for node in graph.node:
        if node.op_type in ("Sigmoid", "Tanh"):  # in fp32, ONNX Runtime's are off by several roundings of 1
            x, y = node.input[0], node.output[0]
            nodes.append(helper.make_node("Cast", [x], [f"{y}/argument"], to=TensorProto.DOUBLE))
            nodes.append(helper.make_node(node.op_type, [f"{y}/argument"], [f"{y}/double"]))
            node = helper.make_node("Cast", [f"{y}/double"], [y], to=TensorProto.FLOAT)
        nodes.append(node)
        for index, name in enumerate(node.output):
            if name in halves and node.op_type != "Constant":
                node.output[index] = f"{name}/unrounded"
                nodes.append(helper.make_node("Cast", [node.output[index]], [f"{name}/rounded"], to=halves[name]))
                nodes.append(helper.make_node("Cast", [f"{name}/rounded"], [name], to=TensorProto.FLOAT))
    rounded = onnx.GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(rounded.node)
