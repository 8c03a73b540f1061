"""Runs a converted graph in ONNX Runtime. This is evidence about the converter, and none about TensorRT."""

from collections.abc import Sequence

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, numpy_helper

from conformance.errors import Finding, NotRun
from conformance.precision import Array, is_float
from conformance.targets.base import Feeds

_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def evaluate(converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
    model = onnx.inliner.inline_local_functions(onnx.load_from_string(converted))
    for node in model.graph.node:
        if any(attribute.name == "plugin_namespace" for attribute in node.attribute):
            raise NotRun(f"the plugin {node.op_type} has no lowered form to stand in for it on a CPU")
    try:
        onnx.checker.check_model(model, full_check=True)  # before widening hides a mix of types
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Finding("error", f"the graph is not valid ONNX: {error}") from error
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name for each in model.graph.output]
    _widen(model.graph)

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # run it as written
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    return [session.run(None, {name: _wide(feeds[name]) for name in names}) for feeds in runs], dtypes


def _wide(array: Array) -> Array:
    return array.astype(np.float32) if is_float(array.dtype.name) else array


def _widen(graph: onnx.GraphProto) -> None:
    """ONNX Runtime has few fp16 kernels for a CPU, and none in bf16."""
    attributes = [(node, attribute) for node in graph.node for attribute in node.attribute]
    for tensor in [*graph.initializer, *(attribute.t for _, attribute in attributes if attribute.HasField("t"))]:
        if tensor.data_type in _HALVES:
            tensor.CopyFrom(numpy_helper.from_array(_wide(numpy_helper.to_array(tensor)), tensor.name))
    for node, attribute in attributes:
        if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _HALVES:
            attribute.i = TensorProto.FLOAT
    for info in (*graph.input, *graph.output, *graph.value_info):
        if info.type.tensor_type.elem_type in _HALVES:
            info.type.tensor_type.elem_type = TensorProto.FLOAT
