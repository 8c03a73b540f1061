"""Rearranges a graph that is to be cut into engines around hosted plugins, so that the cuts cost less time."""

import itertools
from collections.abc import Iterable, Sequence

import onnx
from onnx import helper

from conformance.onnx_tools import subgraphs
from conformance.runtime import host

_HALF_TYPES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_KEEP_LAYOUT = ("Add", "BatchNormalization", "Clip", "LeakyRelu", "MaxPool", "Mul", "Relu", "Sigmoid")


def arranged(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a model that computes the same, with fewer cuts and with fewer changes of layout at them."""
    if not any(map(host.is_plugin, model.graph.node)):
        return model
    runs = [list(run) for _, run in itertools.groupby(_plugins_together(model.graph.node), host.is_plugin)]
    result = onnx.ModelProto()
    result.CopyFrom(model)
    del result.graph.node[:]
    result.graph.node.extend(_passed_channels_last(runs, _feature_maps(model)))
    return result


def _plugins_together(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """Move plugins down to the next plugin if nothing before it reads them, as with the heads of a detector."""
    ordered: list[onnx.NodeProto] = []
    plugins: list[onnx.NodeProto] = []
    for are_plugins, run in itertools.groupby(nodes, host.is_plugin):
        if are_plugins:
            plugins += run
            continue
        plain = list(run)
        read = {name for node in plain for name in subgraphs.reads(node)}
        if any(name in read for plugin in plugins for name in plugin.output):
            ordered += plugins
            plugins = []
        ordered += plain
    return ordered + plugins


def _feature_maps(model: onnx.ModelProto) -> set[str]:
    """Return the tensors that TensorRT holds channels-last: those that come from 2D convolutions in half precision."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type for info in graph.value_info}
    maps: set[str] = set()
    for node in graph.node:
        if node.op_type == "Conv" or (node.op_type in _KEEP_LAYOUT and not maps.isdisjoint(node.input)):
            described = types.get(node.output[0])
            if described and described.elem_type in _HALF_TYPES and len(described.shape.dim) == 4:
                maps.add(node.output[0])
    return maps


def _passed_channels_last(runs: Sequence[list[onnx.NodeProto]], maps: set[str]) -> list[onnx.NodeProto]:
    """Transpose each feature map that passes from one engine to another, and transpose it back there.

    An engine's inputs and outputs are linear. So these transposes cancel the ones that TensorRT would add.
    """
    given_by = {name: at for at, run in enumerate(runs) for node in run for name in node.output if name in maps}
    engines = [onnx.GraphProto(node=run) for run in runs]
    passed: set[str] = set()
    for at, engine in enumerate(engines):
        read = {name for node in engine.node if not host.is_plugin(node) for name in subgraphs.reads(node)}
        for name in sorted(name for name in read if given_by.get(name, at) < at):
            between, back = f"{name}/channels_last", f"{name}/in_engine{at}"
            if name not in passed:
                passed.add(name)
                engines[given_by[name]].node.append(helper.make_node("Transpose", [name], [between], perm=[0, 2, 3, 1]))
            subgraphs.rename(engine, {name: back})
            engine.node.insert(0, helper.make_node("Transpose", [between], [back], perm=[0, 3, 1, 2]))
    return [node for engine in engines for node in engine.node]
