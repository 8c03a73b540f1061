"""Finds which of Paddle's values a user's ONNX file ends at, where those are not simply the model's outputs."""

import dataclasses
from collections import Counter
from collections.abc import Mapping

import numpy as np

from conformance.cases.point import FedProgram
from conformance.errors import CheckError
from conformance.onnx_tools import padded
from conformance.oracle.sketch import Sketch, Sketches
from conformance.program import listing, pir
from conformance.program.flow import Flow
from conformance.program.model import Value, parse
from conformance.reference.in_paddle import observing
from conformance.reference.store import PaddleStore
from conformance.system.workers import Worker
from conformance.targets.base import Feeds
from conformance.targets.exported import Ports, pair, ports_of
from conformance.targets.onnx_file import OnnxFile

_SAME = 0.3
"""A tensor that is nearer than this to one of Paddle's is meant to be that one. Unrelated ones are 1 or more apart."""
_MOST_NAMED = 6


def covered(subject: FedProgram, file: OnnxFile, ports: Ports, store: PaddleStore, worker: Worker) -> FedProgram:
    """Return the part of the model that the file computes, with the file's names for its outputs, or the whole."""
    program, flow = parse(subject.program), Flow(subject.program)
    results = padded.results(port.name for port in ports.outputs)
    inputs = pair(ports.inputs, program.inputs, list(flow.feeds))
    if set(results) == set(program.output_names) or inputs is None:
        return subject
    feeds = {ports.inputs[own].name: subject.points[0].feeds[program.inputs[at].name] for own, at in inputs.items()}
    fitting = pair([port for port in ports.outputs if port.name in results], program.outputs, program.output_names)
    fits = fitting is not None and len(results) == len(program.outputs)
    try:
        in_file, plugins = worker.call(_sketch_ends, file, feeds, fits)
        in_paddle = store.call(observing.sketches, *subject.for_paddle())
    except CheckError:  # the check itself says why it does not run
        return subject
    named = dict(zip(program.output_names, flow.fetches, strict=True))
    ends = _counterparts(in_file, in_paddle, flow, {name: named[name] for name in named.keys() & in_file.keys()})
    if not ends or (fits and not plugins and set(ends.values()) == set(flow.fetches)):
        return subject
    part = flow.part(list(ends.values()), flow.feeds, list(ends))
    needed = set(flow.needed(ends.values(), flow.feeds.values()))
    every = listing.computing_ops(flow)
    kinds = Counter(flow.nodes[at].kind for at in every if flow.nodes[at] not in needed)
    gaps = [f"the file lacks {kinds.total()} of the model's {len(every)} ops: {', '.join([*kinds][:_MOST_NAMED])}"]
    if plugins:
        gaps = [
            f"{', '.join(plugins)} stands for {', '.join([*kinds][:_MOST_NAMED])}, and only its inputs were compared"
        ]
    if others := [name for name in in_file if name not in ends]:
        gaps = [*gaps[: bool(kinds)], f"the model has no value like the file's {', '.join(others[:_MOST_NAMED])}"]
    weights = [tensor for tensor in subject.weights if tensor.name in pir.parameters(part)]
    left_out = "; ".join(gaps) if kinds or others else None
    return dataclasses.replace(subject, program=part, weights=weights, legacy=None, left_out=left_out)


def _counterparts(
    in_file: Mapping[str, Sketch], in_paddle: Mapping[int, Sketch], flow: Flow, named: Mapping[str, Value]
) -> dict[str, Value]:
    """Give each tensor the nearest value of its shape, however far, unless the file seems to be another model's.

    One that is far from all is wrong. It gets an output of the model if it can, since that is likeliest meant.
    """
    made = {value.number for at in listing.computing_ops(flow) for value in flow.tensors_from(at)}
    index = Sketches({number: sketch for number, sketch in in_paddle.items() if number in made})
    outputs = {value.number for value in flow.fetches}
    ends, is_related = dict(named), bool(named)
    for name, sketch in in_file.items():
        alike = {key: far for key, far in index.distances(sketch).items() if in_paddle[key].shape == sketch.shape}
        if alike and name not in named:
            least = min(alike.values())
            near = [number for number, far in alike.items() if far <= 2 * least or least > _SAME]
            ends[name] = flow.value(max(near, key=lambda number: (number in outputs, -alike[number], number)))
            is_related |= least <= _SAME
    return {name: ends[name] for name in in_file if name in ends} if is_related else {}


def _sketch_ends(file: OnnxFile, feeds: Feeds, keeps_plugins: bool) -> tuple[dict[str, Sketch], list[str]]:
    """In a worker, return a sketch of each output. What a plugin gives has its own form, so its inputs stand in."""
    from conformance.onnx_tools import subgraphs
    from conformance.targets import onnx_cpu

    model = file.read()
    graph, ports = model.graph, ports_of(model)
    varying, tainted, plugins = set(feeds), set[str](), []
    ends = dict.fromkeys(padded.results(port.name for port in ports.outputs))
    for node in graph.node:
        reads = subgraphs.reads(node)
        varying.update(node.output if varying.intersection(reads) else ())
        if tainted.intersection(reads) or (subgraphs.is_plugin(node) and not keeps_plugins):
            plugins += [node.op_type] if subgraphs.is_plugin(node) else []
            ends.update(dict.fromkeys(name for name in reads if name in varying and name not in feeds))
            tainted.update(node.output)
    names = [name for name in ends if name not in tainted]
    if plugins:
        subgraphs.set_nodes(graph, subgraphs.live_nodes(graph.node, set(names)))
        del graph.output[:]
    typed = {port.name: feeds[port.name].astype(port.dtype) for port in ports.inputs}
    tensors = onnx_cpu.inner_tensors(model.SerializeToString(), typed, names)
    tensors.update(zip(names, padded.trimmed(tensors), strict=False) if not plugins else ())
    return {name: Sketch.of(np.asarray(tensors[name])) for name in names}, list(dict.fromkeys(plugins))
