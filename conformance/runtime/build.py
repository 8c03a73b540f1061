"""Builds a plan from an ONNX model: one engine, or engines cut around hosted plugins."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from conformance.errors import Finding
from conformance.runtime import host
from conformance.runtime.bindings import EDITION, LOG, dtype_name, trt
from conformance.runtime.host import Span
from conformance.runtime.plan import EngineStep, Plan, PluginStep


def build(model: onnx.ModelProto, inputs: Mapping[str, Span], tf32: bool, hosted: bool) -> tuple[Plan, list[str]]:
    """The plan, and the dtypes that its outputs have."""
    graph = model.graph
    outputs = [output.name for output in graph.output]
    weights = {tensor.name: tensor for tensor in graph.initializer}
    spans, constants, types = dict(inputs), {}, _declared_types(model)
    for node in filter(host.is_plugin, graph.node):  # the parser would cast a wrong dtype away
        given, wanted = ([types[name] for name in side] for side in (node.input, node.output))
        if (offered := host.output_dtypes(host.from_node(node), given)) != wanted:
            raise Finding(
                "dtype", f"given {given[0]}, {node.op_type} puts out {offered}, where the graph needs {wanted}"
            )
    steps: list[EngineStep | PluginStep] = []
    pieces = [
        (cut, list(nodes)) for cut, nodes in itertools.groupby(graph.node, lambda n: hosted and host.is_plugin(n))
    ]
    for index, (cut, nodes) in enumerate(pieces):
        if not cut:
            later = {*outputs, *(name for _, rest in pieces[index + 1 :] for node in rest for name in node.input)}
            results = {name: types[name] for node in nodes for name in node.output if name in later}
            steps.append(_engine(_Piece(model, nodes, results), spans, tf32))
            continue
        for node in nodes:
            for name in weights.keys() & set(node.input):
                constants[name] = array = numpy_helper.to_array(weights[name])
                spans[name] = Span(array.dtype.name, (array.shape,) * 3)
            step, produced = host.configure(node, spans)
            spans.update(zip(node.output, produced, strict=True))
            steps.append(step)
    return Plan(steps, outputs, dict(sorted(constants.items()))), [spans[name].dtype for name in outputs]


class _Piece:
    """The nodes of one engine, and the dtypes of its outputs by name."""

    def __init__(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], outputs: dict[str, str]) -> None:
        self.nodes, self.outputs, self._model = nodes, outputs, model
        used = dict.fromkeys(name for node in nodes for name in node.input if name)
        self._weights = [tensor for tensor in model.graph.initializer if tensor.name in used]
        inner = {name for node in nodes for name in node.output} | {tensor.name for tensor in self._weights}
        self.inputs = [name for name in used if name not in inner]

    def parse(self, spans: Mapping[str, Span], at: int | None = None) -> tuple[Any, Any]:
        """The network, with static shapes if `at` picks one of each span's; and the parser, which owns its weights."""
        inputs = []
        for name in self.inputs:
            span = spans[name]
            shape = [extent if extent >= 0 else None for extent in (span.extents if at is None else span.shapes[at])]
            inputs.append(_info(name, span.dtype, shape))
        outputs = [_info(name, dtype, None) for name, dtype in self.outputs.items()]
        # The plugins' stand-ins stay behind, so TensorRT cannot build them instead.
        graph = helper.make_graph(self.nodes, "engine", inputs, outputs, self._weights)
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        network = EDITION.network(_builder())
        parser = trt.OnnxParser(network, LOG)
        parsed = parser.parse(model.SerializeToString())
        LOG.errors[:0] = [parser.get_error(index).desc() for index in range(parser.num_errors)]
        LOG.require(parsed, "parse the graph")
        return network, parser


def _engine(piece: _Piece, spans: dict[str, Span], tf32: bool) -> EngineStep:
    """Build the piece, and add its outputs to `spans`."""
    network, _parser = piece.parse(spans)
    layers = sum(network.get_layer(index).type == trt.LayerType.PLUGIN_V3 for index in range(network.num_layers))
    if layers < (plugins := sum(map(host.is_plugin, piece.nodes))):
        raise Finding("error", f"the graph has {plugins} plugin nodes, but the network has {layers} plugin layers")

    config = _builder().create_builder_config()
    (config.set_flag if tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    shapes = [_output_shapes(network)] * 3
    if dynamic := [name for name in piece.inputs if -1 in spans[name].extents]:
        profile = _builder().create_optimization_profile()
        for name in dynamic:
            profile.set_shape(name, *spans[name].shapes)
        config.add_optimization_profile(profile)
        shapes = [_output_shapes(*piece.parse(spans, at)) for at in range(3)]
    for index, name in enumerate(piece.outputs):
        spans[name] = Span(dtype_name(network.get_output(index).dtype), tuple(each[index] for each in shapes))
    engine = LOG.require(_builder().build_serialized_network(network, config), "build the engine")
    return EngineStep(bytes(engine), list(piece.outputs))


def _declared_types(model: onnx.ModelProto) -> dict[str, str]:
    graph = model.graph
    if any(map(host.is_plugin, graph.node)):  # only then do inner tensors matter
        graph = onnx.shape_inference.infer_shapes(model).graph
    codes = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    codes.update({tensor.name: tensor.data_type for tensor in graph.initializer})
    return {name: helper.tensor_dtype_to_np_dtype(code).name for name, code in codes.items() if code}


def _info(name: str, dtype: str, shape: Sequence[int | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def _output_shapes(network: Any, _parser: Any = None) -> list[tuple[int, ...]]:
    return [tuple(network.get_output(index).shape) for index in range(network.num_outputs)]


@cache
def _builder() -> Any:
    return LOG.create(trt.Builder, "create a builder")
