"""Walks ONNX graphs that hold other graphs, as `If` and `Loop` nodes do."""

from collections.abc import Iterable, Iterator, Mapping

import onnx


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
