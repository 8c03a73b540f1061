"""Builds a plan from an ONNX model: one engine, or engines cut around hosted plugins."""

import functools
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import onnx
from onnx import helper

from conformance.errors import Finding
from conformance.onnx_tools import padded, subgraphs
from conformance.onnx_tools.tensors import dtype_of, onnx_type, to_array
from conformance.precision import Array, Shape
from conformance.runtime import cutting, edition, host, plugin_errors
from conformance.runtime.bindings import EDITION, LOG, dtype_name, trt
from conformance.runtime.cache import EngineCache, Key, platform
from conformance.runtime.host import Span
from conformance.runtime.plan import EngineStep, Plan, PluginStep
from conformance.runtime.tactics import TimingCache

Detail = Literal["layers", "tensors"] | None
"""Whether the inspector can describe an engine's layers, and whether the engine also hands over their results."""


@dataclass(frozen=True)
class Tuning:
    """The builder's settings for an edition that times tactics."""

    workspace_bytes: int
    """The most scratch memory that a tactic may use. By default, the builder would take all of the GPU's."""
    cache: TimingCache


def build(
    model: onnx.ModelProto,
    inputs: Mapping[str, Span],
    tf32: bool,
    hosted: bool,
    cache: EngineCache | None = None,
    tuning: Tuning | None = None,
    detail: Detail = None,
) -> tuple[Plan, list[Span]]:
    """Return the plan, and the spans of its results."""
    if hosted:
        model = cutting.arranged(model)
    walk = Walk(model, inputs)
    for node in filter(host.is_plugin, model.graph.node):  # the parser would cast a wrong dtype away
        if not host.can_call(node):
            continue
        given, wanted = ([walk.types[name] for name in side] for side in (node.input, node.output))
        if (offered := host.output_dtypes(host.from_node(node), given)) != wanted:
            raise Finding(
                "dtype", f"given {given[0]}, {node.op_type} outputs {offered}, where the graph needs {wanted}"
            )
    steps: list[EngineStep | PluginStep] = []
    for part in walk.parts(hosted):
        if isinstance(part, Piece):
            steps.append(build_engine(part, walk.spans, tf32, cache, tuning, detail))
        else:
            steps.append(host.configure(part, walk.spans)[1])
    outputs = [output.name for output in model.graph.output]
    results = [walk.spans[name] for name in padded.results(outputs)]
    return Plan(steps, outputs, dict(sorted(walk.constants.items()))), results


class Walk:
    """Goes through a graph in order, and works out the span of each tensor that passes between its parts."""

    def __init__(self, model: onnx.ModelProto, inputs: Mapping[str, Span]) -> None:
        self._model = model
        self.spans = dict(inputs)
        self.types = declared_types(model)
        self.constants: dict[str, Array] = {}

    def after(self, piece: "Piece") -> Sequence[onnx.NodeProto]:
        """Return the nodes that follow `piece`."""
        nodes = list(self._model.graph.node)
        return nodes[nodes.index(piece.nodes[-1]) + 1 :]

    def parts(self, hosted: bool) -> Iterator["Piece | onnx.NodeProto"]:
        """Yield each engine's nodes and each hosted plugin, in order. By then `spans` has the part's inputs."""
        graph = self._model.graph
        weights = {tensor.name: tensor for tensor in graph.initializer}
        runs = [(cut, list(run)) for cut, run in itertools.groupby(graph.node, lambda n: hosted and host.is_plugin(n))]
        for index, (cut, nodes) in enumerate(runs):
            if not cut:
                later = {name for _, rest in runs[index + 1 :] for node in rest for name in subgraphs.reads(node)}
                later.update(output.name for output in graph.output)
                outputs = {name: self.types[name] for node in nodes for name in node.output if name in later}
                piece = Piece(self._model, nodes, outputs)
                self.spans.update(piece.output_spans(self.spans))
                yield piece
            for node in nodes if cut else ():
                for name in weights.keys() & set(node.input):
                    self.constants[name] = array = to_array(weights[name])
                    self.spans[name] = Span(array.dtype.name, (array.shape,) * 3)
                yield node
                produced = host.output_spans(host.from_node(node), [self.spans[name] for name in node.input])
                self.spans.update(zip(node.output, produced, strict=True))


class Piece:
    """The nodes of one engine, and the dtypes of its outputs by name."""

    def __init__(self, model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], outputs: dict[str, str]) -> None:
        self.nodes = nodes
        self.outputs = outputs
        self._model = model
        used = dict.fromkeys(name for node in nodes for name in subgraphs.reads(node))
        self._weights = [tensor for tensor in model.graph.initializer if tensor.name in used]
        inner = {name for node in nodes for name in node.output} | {tensor.name for tensor in self._weights}
        self.inputs = [name for name in used if name not in inner]

    def as_onnx(self, spans: Mapping[str, Span], at: int | None = None) -> bytes:
        """Return the piece as a model. If `at` is 0, 1 or 2, its shapes are the static smallest, optimal or largest."""
        inputs = []
        for name in self.inputs:
            span = spans[name]
            shape = [extent if extent >= 0 else None for extent in (span.extents if at is None else span.shapes[at])]
            inputs.append(_info(name, span.dtype, shape))
        outputs = [_info(name, dtype, None) for name, dtype in self.outputs.items()]
        # The plugins' lowered forms are left out, so that TensorRT cannot build those in their place.
        graph = helper.make_graph(self.nodes, "engine", inputs, outputs, self._weights)
        model = helper.make_model(graph, opset_imports=self._model.opset_import, ir_version=self._model.ir_version)
        return model.SerializeToString()

    def output_spans(self, spans: Mapping[str, Span]) -> dict[str, Span]:
        """Return the spans of the outputs, from TensorRT's own shape inference."""
        found = []
        for at in range(3 if self.dynamic(spans) else 1):
            network, _parser = _parse(self.as_onnx(spans, at))
            tensors = [network.get_output(index) for index in range(network.num_outputs)]
            LOG.require(all(tensor.shape.__len__() >= 0 for tensor in tensors), "infer the shapes", needs_gpu=False)
            found.append([(dtype_name(tensor.dtype), tuple(tensor.shape)) for tensor in tensors])
        return {
            name: Span(found[0][index][0], tuple(each[index][1] for each in (found * 3)[:3]))
            for index, name in enumerate(self.outputs)
        }

    def dynamic(self, spans: Mapping[str, Span]) -> list[str]:
        return [name for name in self.inputs if -1 in spans[name].extents]


def _parse(graph: bytes) -> tuple[Any, Any]:
    """Return the network, and the parser, which owns the network's weights."""
    network = EDITION.network(_builder())
    parser = trt.OnnxParser(network, LOG)
    parsed = parser.parse(graph)
    if parser.num_errors:  # the log repeats these, among lines that only quote the node
        LOG.errors = [_describe_parser_error(parser.get_error(index)) for index in range(parser.num_errors)]
    LOG.require(parsed, "parse the graph", needs_gpu=False)
    return network, parser


def _describe_parser_error(error: Any) -> str:
    """Name the node and the kind of error. The description alone may be just a failed condition, such as `false`."""
    node = " ".join(filter(None, [error.node_operator(), "node", error.node_name()]))
    kind = error.code().name.lower().replace("_", " ")
    description = error.desc().removeprefix("Assertion failed: ").removeprefix("false").strip(" &:")
    return f"{node}: {kind} (in {error.func()})" + (f": {description}" if description else "")


def build_engine(
    piece: Piece,
    spans: Mapping[str, Span],
    tf32: bool,
    cache: EngineCache | None = None,
    tuning: Tuning | None = None,
    detail: Detail = None,
) -> EngineStep:
    graph = piece.as_onnx(spans)
    shapes = {name: spans[name].shapes for name in piece.dynamic(spans)}
    values = {name: spans[name].values for name in piece.inputs if spans[name].values}
    plugins = sum(map(host.is_plugin, piece.nodes))

    def build_now() -> bytes:
        return _engine(graph, shapes, values, tf32, plugins, tuning, detail)

    if cache is None or plugins:  # no key covers a plugin's code
        return EngineStep(build_now(), list(piece.outputs))
    settings: dict[str, Any] = {"tf32": tf32} | ({"workspace": tuning.workspace_bytes} if tuning else {})
    settings[edition.TF32_VARIABLE] = os.environ.get(edition.TF32_VARIABLE)
    if detail:
        settings["detail"] = detail
    if values:
        settings["values"] = repr(values)
    key = Key(graph, shapes, settings, platform())
    return EngineStep(cache.get(key, build_now), list(piece.outputs))


def _engine(
    graph: bytes,
    shapes: Mapping[str, Sequence[Shape]],
    values: Mapping[str, Sequence[Shape]],
    tf32: bool,
    plugins: int,
    tuning: Tuning | None,
    detail: Detail = None,
) -> bytes:
    network, _parser = _parse(graph)
    kinds = (network.get_layer(index).type.name for index in range(network.num_layers))
    if plugins and (layers := sum(kind.startswith("PLUGIN") for kind in kinds)) < plugins:
        raise Finding("error", f"the graph has {plugins} plugin nodes, but the network has {layers} plugin layers")

    config = _builder().create_builder_config()
    EDITION.target_gpu(config)
    if tf32:
        config.set_flag(trt.BuilderFlag.TF32)
    else:
        config.clear_flag(trt.BuilderFlag.TF32)
    inputs = [network.get_input(index) for index in range(network.num_inputs)]
    sizes = {tensor.name: values[tensor.name] for tensor in inputs if tensor.is_shape_tensor and tensor.name in values}
    if shapes or sizes:
        profile = _builder().create_optimization_profile()
        for name, span in sizes.items():
            profile.set_shape_input(name, *span)
        for name, span in shapes.items():
            profile.set_shape(name, *span)
        config.add_optimization_profile(profile)
    if detail == "tensors" and hasattr(network, "mark_unfused_tensors_as_debug_tensors"):
        network.mark_unfused_tensors_as_debug_tensors()
    if tuning or detail:
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # keeps the tactics' names in the plan
    if tuning:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, tuning.workspace_bytes)
        timings = tuning.cache.attach(config)

    engine = _builder().build_serialized_network(network, config)
    LOG.require(engine, "build the engine", needs_gpu=EDITION.times_tactics)
    plugin_errors.raise_if_any("build the engine")  # after an exception in `get_workspace_size`, it goes on with 0
    if tuning:
        tuning.cache.update(timings)
    return bytes(engine)


def declared_types(model: onnx.ModelProto) -> dict[str, str]:
    graph = model.graph
    if any(map(host.is_plugin, graph.node)):  # only then do inner tensors matter
        graph = onnx.shape_inference.infer_shapes(model).graph
    codes = {info.name: info.type.tensor_type.elem_type for info in (*graph.input, *graph.value_info, *graph.output)}
    codes.update({tensor.name: tensor.data_type for tensor in graph.initializer})
    return {name: dtype_of(code) for name, code in codes.items() if code}


def _info(name: str, dtype: str, shape: Sequence[int | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx_type(dtype), shape)


@functools.cache
def _builder() -> Any:
    return LOG.create(trt.Builder, "create a builder")
