"""Walks ONNX graphs that hold other graphs, as `If` and `Loop` nodes do."""

import contextlib
import graphlib
from collections.abc import Iterable, Iterator, Mapping

import onnx

ORIGIN = "paddle_ops"
"""The key of a node's metadata that names the Paddle ops which it comes from, with spaces between."""


def bodies(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def every_graph(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield the graph, and then those nested in it at any depth."""
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from every_graph(body)


def reads(node: onnx.NodeProto) -> list[str]:
    """Return the names of the tensors that the node reads, including those that its bodies read from outside."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        own = {each.name for each in (*body.input, *body.initializer)}
        own.update(name for inner in body.node for name in inner.output)
        names += [name for inner in body.node for name in reads(inner) if name not in own]
    return names


def live_nodes(nodes: Iterable[onnx.NodeProto], needed: set[str]) -> list[onnx.NodeProto]:
    """Return the nodes that the tensors in `needed` depend on, and add all that those nodes read to it."""
    live = []
    for node in reversed(list(nodes)):
        if needed.intersection(node.output):
            needed.update(reads(node))
            live.append(node)
    return live[::-1]


def rename(graph: onnx.GraphProto, new_names: Mapping[str, str]) -> None:
    """Rename tensors everywhere in the graph."""
    for each in every_graph(graph):
        for names in (side for node in each.node for side in (node.input, node.output)):
            if not new_names.keys().isdisjoint(names):
                names[:] = [new_names.get(name, name) for name in names]
        for described in (*each.input, *each.output, *each.value_info, *each.initializer):
            described.name = new_names.get(described.name, described.name)


def is_plugin(node: onnx.NodeProto) -> bool:
    return any(attribute.name == "plugin_namespace" for attribute in node.attribute)


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    copy = onnx.GraphProto(node=nodes)  # they may belong to the list that is cleared next
    del graph.node[:]
    graph.node.extend(copy.node)


def sort(graph: onnx.GraphProto) -> None:
    """Put each node after those whose results it reads. A graph that is in order, or has a circle, stays as it is."""
    for each in reversed(list(every_graph(graph))):
        nodes = list(each.node)
        makers = {name: at for at, node in enumerate(nodes) for name in node.output}
        before = {at: {makers[name] for name in reads(node) if name in makers} for at, node in enumerate(nodes)}
        if any(max(earlier, default=-1) >= at for at, earlier in before.items()):
            with contextlib.suppress(graphlib.CycleError):
                set_nodes(each, [nodes[at] for at in graphlib.TopologicalSorter(before).static_order()])


def end_at(model: onnx.ModelProto, ranks: Mapping[str, int]) -> None:
    """Make these tensors the model's outputs, and drop the nodes that they do not need."""
    graph = model.graph
    set_nodes(graph, live_nodes(graph.node, set(ranks)))
    inferred = onnx.shape_inference.infer_shapes(model).graph
    types = {info.name: info.type.tensor_type.elem_type for info in (*inferred.value_info, *inferred.output)}
    del graph.output[:]
    for name, rank in ranks.items():
        graph.output.append(
            onnx.helper.make_tensor_value_info(name, types.get(name) or onnx.TensorProto.FLOAT, [None] * rank)
        )
