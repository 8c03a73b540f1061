"""Converters for Fourier transforms, and for the ops that make or take apart complex numbers.

TensorRT-RTX cannot parse ONNX's DFT, so a transform is a product with a matrix of cosines and one of sines.
"""

import math

import numpy as np

from conformance.convert.complex_numbers import made_of, parts_of
from conformance.convert.graph import Extent, Graph
from conformance.convert.ops.binary import angle_of
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node

LONGEST_TRANSFORM = 4096
"""The two matrices of this length take 128 MiB."""


def _waves(graph: Graph, length: Extent, given: Extent, wanted: Extent, sign: int) -> tuple[Term, Term]:
    """Return the cosines and the sines, with a row for each given element and a column for each wanted one."""
    if not isinstance(length, int):
        steps = graph.range(given).reshape(-1, 1) * graph.range(wanted)
        angles = (steps - (steps + length // 2) // length * length).to("float32") / length.to("float32")
        return (angles * math.tau).then("Cos"), (angles * (math.tau * sign)).then("Sin")
    if length > LONGEST_TRANSFORM:
        raise Unsupported(f"it has {length} points, and at most {LONGEST_TRANSFORM} are converted")
    waves = np.exp(sign * 1j * math.tau * (np.outer(range(given), range(wanted)) % length) / length).round(15)
    return graph.constant(waves.real, "float32"), graph.constant(waves.imag, "float32")


@converter("fft_c2c", "fft_c2r", "fft_r2c")
def transform(graph: Graph, node: Node) -> Term:
    """Half of a real signal's spectrum mirrors the other, and is left out along the last of the axes."""
    parts = parts_of(graph, node.inputs[0])
    real, imaginary = map(graph.term, parts)
    rank, sign, points = parts[0].rank, -1 if node["forward"] else 1, 1
    axes = [axis % rank for axis in node["axes"]]
    for axis in axes if node.kind == "fft_c2r" else axes[::-1]:
        length = given = wanted = graph.extent(parts[0], axis)
        order = [rank - 1 if each == axis else axis if each == rank - 1 else each for each in range(rank)]
        a, b = (each.then("Transpose", perm=order) for each in (real, imaginary))
        if axis == axes[-1] and node.kind == "fft_c2r":
            length = wanted = node["last_dim_size"] or 2 * (given - 1)
            doubled = graph.range(given) * 2
            copies = (doubled <= length).to("float32") + ((doubled > 0) & (doubled < length)).to("float32")
            a, b = a * copies, b * copies
        elif axis == axes[-1] and node.attributes.get("onesided"):
            wanted = length // 2 + 1
        if isinstance(length, int) and not isinstance(given, int):
            length = graph.term(length)
        cosines, sines = _waves(graph, length, given, wanted, sign)
        real, imaginary = a.then("MatMul", cosines), a.then("MatMul", sines)
        if axis != axes[-1] or node.kind != "fft_r2c":
            real, imaginary = real - b.then("MatMul", sines), imaginary + b.then("MatMul", cosines)
        real, imaginary = (each.then("Transpose", perm=order) for each in (real, imaginary))
        points *= length
    if node["normalization"] != ("backward" if node["forward"] else "forward"):
        divisor = graph.cast(points, "float32")
        divisor = divisor.then("Sqrt") if node["normalization"] == "ortho" else divisor
        real, imaginary = real / divisor, imaginary / divisor
    return real if node.kind == "fft_c2r" else made_of(graph, node.outputs[0], real, imaginary)


@converter("complex", "as_complex", "conj")
def put_together(graph: Graph, node: Node) -> Term:
    x, result = node.inputs[0], node.outputs[0]
    if node.kind == "as_complex":
        return made_of(graph, result, *(graph.wide(x).then("Gather", part, axis=-1) for part in (0, 1)))
    if node.kind == "complex":
        real, imaginary = map(graph.wide, node.inputs)
        shape = (real + imaginary).then("Shape")
        return made_of(graph, result, real.then("Expand", shape), imaginary.then("Expand", shape))
    if result.dtype:  # a real number is its own conjugate
        return graph.term(x)
    real, imaginary = map(graph.term, parts_of(graph, x))
    return made_of(graph, result, real, -imaginary)


@converter("real", "imag", "angle", "as_real")
def take_apart(graph: Graph, node: Node) -> Term:
    real, imaginary = map(graph.term, parts_of(graph, node.inputs[0]))
    if node.kind == "as_real":
        return real.then("Unsqueeze", [-1]).then("Concat", imaginary.then("Unsqueeze", [-1]), axis=-1)
    return real if node.kind == "real" else imaginary if node.kind == "imag" else angle_of(imaginary, real)


@converter("frame")
def frame(graph: Graph, node: Node) -> Term:
    """Cut a signal into overlapping frames, as a short-time transform does."""
    x, length, hop = node.inputs[0], node["frame_length"], node["hop_length"]
    starts = graph.range((graph.extent(x, node["axis"]) - length) // hop + 1) * hop
    within = graph.range(length)
    places = starts.reshape(-1, 1) + within if node["axis"] == 0 else within.reshape(-1, 1) + starts
    return graph.op("Gather", x, places, axis=node["axis"])
