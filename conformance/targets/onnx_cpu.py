"""Runs a converted graph in ONNX Runtime on the CPU. This tests the converter, and says nothing about TensorRT."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner
import onnxruntime
from onnx import TensorProto, helper

from conformance.errors import Finding, NoLoweredForm, NotRun
from conformance.onnx_tools import padded, subgraphs
from conformance.onnx_tools.tensors import dtype_of, to_array, to_tensor
from conformance.precision import Array, is_float
from conformance.targets.base import Feeds

_ERRORS = onnxruntime.capi.onnxruntime_pybind11_state
_HALF_TYPES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


def evaluate(converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
    """Run the graph on each set of inputs. Return each run's outputs, and the dtypes that the graph gives them."""
    run, dtypes = opened(converted)
    return list(map(run, runs)), dtypes


def opened(converted: bytes, rounds: bool = True) -> tuple[Callable[[Feeds], list[Array]], list[str]]:
    model, dtypes = runnable(converted, rounds)
    every_output = _session(model)
    return lambda feeds: padded.trimmed(every_output(feeds)), dtypes


def inner_tensors(converted: bytes, feeds: Feeds, names: Sequence[str], rounds: bool = True) -> dict[str, Array]:
    """Return these tensors of the outermost graph."""
    model, _ = runnable(converted, rounds)
    outputs = {info.name for info in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in outputs)
    return {name: array for name, array in _session(model)(feeds).items() if isinstance(array, np.ndarray)}


def _session(model: onnx.ModelProto) -> Callable[[Feeds], dict[str, Array]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL  # run the graph as written
    options.intra_op_num_threads = 1
    options.log_severity_level = 4  # only fatal errors
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    except _ERRORS.NotImplemented as error:
        raise NotRun(f"ONNX Runtime lacks a kernel: {error}") from error
    input_names = [graph_input.name for graph_input in session.get_inputs()]
    names = [output.name for output in model.graph.output]

    def run(feeds: Feeds) -> dict[str, Array]:
        try:
            arrays = session.run(names, {name: wide(feeds[name]) for name in input_names})
        except (_ERRORS.Fail, _ERRORS.InvalidArgument, _ERRORS.RuntimeException) as error:
            shapes = ", ".join(f"{name}={'x'.join(map(str, feeds[name].shape))}" for name in input_names)
            found = re.search(r"running (\w+) node\. Name:'(.*?)'", str(error))
            what = f"the node {found[2]} ({found[1]})" if found else "the graph"
            raise Finding("error", f"{what} cannot run at {shapes}\n{str(error).strip()}") from None
        return dict(zip(names, arrays, strict=True))

    return run


def runnable(converted: bytes, rounds: bool = True) -> tuple[onnx.ModelProto, list[str]]:
    """Return the graph in a form that ONNX Runtime can run on a CPU, and the original dtypes of its outputs.

    Without `rounds`, only its constants are rounded to half precision.
    """
    model = onnx.load_from_string(converted)
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    for node in model.graph.node:
        if subgraphs.is_plugin(node):
            raise NoLoweredForm(f"the plugin {node.op_type} has no lowered form to stand in for it on a CPU")
    try:
        onnx.checker.check_model(model)
        # Types are checked now, since the change to fp32 would hide a node whose inputs have different types.
        model = onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Finding("error", f"the graph is not valid ONNX: {error}") from error
    dtypes = {output.name: dtype_of(output.type.tensor_type.elem_type) for output in model.graph.output}
    for graph in reversed(list(subgraphs.every_graph(model.graph))):  # inner ones first, since nodes are copied
        _emulate_half_precision(graph, rounds)
    return model, [dtypes[name] for name in padded.results(dtypes)]


def wide(array: Array) -> Array:
    """Return an array of floats in fp32, and any other array unchanged."""
    return array.astype(np.float32) if is_float(array.dtype.name) else array


def _emulate_half_precision(graph: onnx.GraphProto, rounds: bool) -> None:
    """Make each node compute in fp32, and then round its result to the type that the graph gave it.

    This is needed because ONNX Runtime has few fp16 kernels for a CPU, and none in bf16. An overflow or a loss of
    accuracy between nodes still shows as it would in half precision.
    """
    half_types = change_types_to_fp32(graph)
    types = {info.name: info.type.tensor_type.elem_type for info in (*graph.value_info, *graph.output)}
    ranks = {info.name: len(info.type.tensor_type.shape.dim) for info in (*graph.value_info, *graph.output)}
    nodes = []
    for node in graph.node:
        wraps = node.op_type == "Pad" and len(node.input) < 4 and any(each.s == b"wrap" for each in node.attribute)
        if wraps and (rank := ranks.get(node.output[0])):
            nodes += _wrapped_by_indices(node, rank)  # ONNX Runtime 1.30 reads stray memory for pads wider than x
        elif node.op_type in ("Sigmoid", "Tanh"):  # ONNX Runtime's fp32 kernels are off by several ulps of 1
            nodes += _in_fp64(node)
        elif node.op_type == "Sign" and types.get(node.output[0]) == TensorProto.INT64:
            nodes += _in_fp64(node, TensorProto.INT64)  # ONNX Runtime 1.30 gives -1 for a large positive one
        else:
            nodes.append(node)
        producer = nodes[-1]
        for index, name in enumerate(producer.output):
            if rounds and name in half_types and producer.op_type != "Constant":
                producer.output[index] = f"{name}/unrounded"
                nodes.append(helper.make_node("Cast", [f"{name}/unrounded"], [f"{name}/rounded"], to=half_types[name]))
                nodes.append(helper.make_node("Cast", [f"{name}/rounded"], [name], to=TensorProto.FLOAT))
    subgraphs.set_nodes(graph, nodes)


def change_types_to_fp32(graph: onnx.GraphProto) -> dict[str, int]:
    """Change all fp16 and bf16 values, constants and casts to fp32. Return the former type of each changed value."""
    half_types = {}
    for info in (*graph.input, *graph.output, *graph.value_info):
        tensor_type = info.type.tensor_type
        if tensor_type.elem_type in _HALF_TYPES:
            half_types[info.name] = tensor_type.elem_type
            tensor_type.elem_type = TensorProto.FLOAT
    constants = list(graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                constants.append(attribute.t)
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _HALF_TYPES:
                attribute.i = TensorProto.FLOAT
    for tensor in constants:
        if tensor.data_type in _HALF_TYPES:
            tensor.CopyFrom(to_tensor(wide(to_array(tensor)), tensor.name))
    return half_types


def _in_fp64(node: onnx.NodeProto, result: int = TensorProto.FLOAT) -> list[onnx.NodeProto]:
    """Return nodes that compute the unary `node` in fp64, and cast its result back."""
    output = node.output[0]
    x, y, one, minus, power, total = (f"{output}/{name}" for name in ("x", "y", "one", "minus", "exp", "sum"))
    formula = [helper.make_node(node.op_type, [x], [y])]
    if node.op_type == "Sigmoid":  # ONNX Runtime's kernel subtracts from 1, and so loses the digits of a small result
        formula = [
            helper.make_node("Constant", [], [one], value=to_tensor(np.ones(()), one)),
            helper.make_node("Neg", [x], [minus]),
            helper.make_node("Exp", [minus], [power]),
            helper.make_node("Add", [one, power], [total]),
            helper.make_node("Reciprocal", [total], [y]),
        ]
    widen = helper.make_node("Cast", [node.input[0]], [x], to=TensorProto.DOUBLE)
    return [widen, *formula, helper.make_node("Cast", [y], [output], to=result)]


def _wrapped_by_indices(node: onnx.NodeProto, rank: int) -> list[onnx.NodeProto]:
    """Return nodes that do what a Pad in the mode `wrap` does, with a Gather along each axis."""
    nodes: list[onnx.NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{node.output[0]}/{len(nodes)}"], **attributes))
        return str(nodes[-1].output[0])

    def item(vector: str, index: int) -> str:
        return op("Gather", vector, op("Constant", value_int=index))

    x, pads, one = node.input[0], node.input[1], op("Constant", value_int=1)
    for axis in range(rank):
        extent = item(op("Shape", x), axis)
        places = op("Range", op("Neg", item(pads, axis)), op("Add", extent, item(pads, rank + axis)), one)
        x = op("Gather", x, op("Mod", places, op("Max", extent, one)), axis=axis)
    nodes[-1].output[0] = node.output[0]
    return nodes
