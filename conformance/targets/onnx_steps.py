"""The steps by which data goes through an ONNX graph or a Paddle program, and a sketch of each tensor on the way."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from conformance.oracle.sketch import Sketch
from conformance.program import listing
from conformance.program.flow import Flow
from conformance.targets.base import Feeds
from conformance.targets.onnx_file import INNER


class Step(NamedTuple):
    """A node of the file or an op of the model, with those of its tensors that depend on the data."""

    name: str
    reads: Sequence[Hashable]
    results: Sequence[Hashable]
    kind: str = ""
    ops: Sequence[str] = ()
    """The Paddle ops that a node comes from, where the graph says so."""


def ops_of(flow: Flow) -> list[Step]:
    """An op's name is its position, and its tensors go by their numbers."""
    steps = []
    for at in listing.computing_ops(flow):
        sides = flow.data_inputs(flow.nodes[at].operands), flow.tensors_from(at)
        reads, results = ([value.number for value in side] for side in sides)
        steps.append(Step(str(at), reads, results, flow.nodes[at].kind))
    return steps


def steps_of(converted: bytes) -> list[Step]:
    import onnx

    from conformance.onnx_tools import subgraphs
    from conformance.targets.onnx_precision import name_of

    graph = onnx.load_from_string(converted).graph
    data, steps = {info.name for info in graph.input}, []
    for node in subgraphs.live_nodes(graph.node, {info.name for info in graph.output}):
        if (reads := [name for name in subgraphs.reads(node) if name in data]) and node.op_type not in (
            "Shape",
            "Size",
        ):
            data.update(results := [name for name in node.output if name])
            ops = [op for each in node.metadata_props if each.key == subgraphs.ORIGIN for op in each.value.split()]
            steps.append(Step(name_of(node).removeprefix(INNER), reads, results, node.op_type, ops))
    return steps


def sketched(converted: bytes, feeds: Feeds, rounds: bool) -> tuple[list[Step], dict[Any, Sketch]]:
    from conformance.targets import onnx_cpu

    steps = steps_of(converted)
    tensors = onnx_cpu.inner_tensors(converted, feeds, [str(name) for step in steps for name in step.results], rounds)
    return steps, {name: Sketch.of(array) for name, array in {**feeds, **tensors}.items()}
