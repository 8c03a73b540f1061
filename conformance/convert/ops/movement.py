"""Converters for ops that change a tensor's shape or move its elements."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.convert.graph import Assumption, Extent, Graph, fixed, known
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node

END = 2**31 - 1
"""A slice bound past the end of any axis. The largest int64 would overflow TensorRT's shape arithmetic."""


def cut(x: Term, axis: int, start: Extent, end: Extent, step: int = 1) -> Term:
    """Return the slice `start:end:step` of `x` along one axis."""
    return x.then("Slice", x.graph.ints([start]), x.graph.ints([end]), [axis], [step])


def padded(x: Term, pads: Sequence[tuple[Extent, Extent]], value: float = 0, mode: str = "constant") -> Term:
    """Pad `x`. `pads` holds a (before, after) pair for every axis, and `mode` is a mode of ONNX's Pad."""
    amounts = [before for before, _ in pads] + [after for _, after in pads]
    if all(isinstance(amount, int) and amount == 0 for amount in amounts):
        return x
    operands = [x.graph.ints(amounts)]
    if mode == "constant":
        operands.append(x.like(value))
    return x.then("Pad", *operands, mode=mode)


@converter("shape", "shape64")
def shape(graph: Graph, node: Node) -> Term:
    return graph.op("Shape", node.inputs[0])


@converter("numel")
def numel(graph: Graph, node: Node) -> Term:
    return graph.op("Size", node.inputs[0])


@converter("reshape")
def reshape(graph: Graph, node: Node) -> Term:
    return graph.op("Reshape", node.inputs[0], graph.ints(node.inputs[1]))


@converter("flatten")
def flatten(graph: Graph, node: Node) -> Term:
    x = node.inputs[0]
    start = node["start_axis"] % max(x.rank, 1)
    stop = node["stop_axis"] % max(x.rank, 1)
    leading = [0] * start  # 0 keeps an extent
    return graph.term(x).reshape(*leading, -1, *graph.extents(x)[stop + 1 :])


@converter("squeeze")
def squeeze(graph: Graph, node: Node) -> Term:
    """Convert squeeze. Paddle drops a listed axis only if its extent is 1, which for a dynamic one may change.

    An engine's ranks are fixed. So the dynamic axes are taken to stay or go as the saved program's output rank says.
    """
    x = graph.term(node.inputs[0])
    shape = node.inputs[0].shape
    listed_axes = _squeezed_axes(node)
    dropped = [axis for axis in listed_axes if shape[axis] == 1]
    dynamic = [axis for axis in listed_axes if shape[axis] == -1]
    drops_dynamic = len(shape) - len(dropped) > node.outputs[0].rank
    reason = "squeeze: the rank of its result depends on whether a dynamic extent is 1"
    graph.assumptions += [Assumption(x.name, axis, drops_dynamic, reason) for axis in dynamic]
    if drops_dynamic:
        dropped = sorted(dropped + dynamic)
    elif dynamic and graph.can_measure and not graph.refusals:  # ONNX may be unable to infer the extents
        seen = graph.measured(x.then("Shape"), [len(shape)])
        if 1 in seen[:, dynamic]:
            raise Unsupported("its rank depends on whether a dynamic extent is 1: list only axes that are always 1")
    return x.then("Squeeze", dropped) if dropped else x


def _squeezed_axes(node: Node) -> list[int]:
    """Return the axes that squeeze may drop, in order. An empty list of axes stands for all."""
    rank = node.inputs[0].rank
    listed_axes = fixed(node.inputs[1], "axis")
    return [axis for axis in range(rank) if not listed_axes or axis in listed_axes or axis - rank in listed_axes]


@converter("unsqueeze")
def unsqueeze(graph: Graph, node: Node) -> Term:
    """Convert unsqueeze. Paddle inserts the axes one at a time, while ONNX takes their positions in the output."""
    is_new = [False] * node.inputs[0].rank
    for axis in fixed(node.inputs[1], "axis"):
        is_new.insert(axis % (len(is_new) + 1), True)
    return graph.op("Unsqueeze", node.inputs[0], np.flatnonzero(is_new))


@converter("transpose")
def transpose(graph: Graph, node: Node) -> Term:
    x = graph.term(node.inputs[0])
    perm = [axis % len(node["perm"]) for axis in node["perm"]]
    return x if perm == sorted(perm) else x.then("Transpose", perm=perm)


@converter("concat")
def concat(graph: Graph, node: Node) -> Term:
    return graph.op("Concat", *node.inputs[0], axis=fixed(node.inputs[1], "axis")[0])


@converter("stack")
def stack(graph: Graph, node: Node) -> Term:
    if (rank := node.inputs[0][0].rank + 1) != node.outputs[0].rank:  # Paddle had declared the operands wrongly
        node.outputs[0].shape = (-1,) * rank
    axis = node["axis"] % rank
    parts = [graph.op("Unsqueeze", value, [axis]) for value in node.inputs[0]]
    return graph.op("Concat", *parts, axis=axis)


@converter("split", "split_with_num")
def split(graph: Graph, node: Node) -> list[Term]:
    x = node.inputs[0]
    axis = fixed(node.inputs[-1], "axis")[0] % x.rank
    if node.kind == "split":
        sections = known(node.inputs[1]) or [
            graph.ints(node.inputs[1]).then("Gather", at) for at in range(len(node.outputs))
        ]
        rest = graph.extent(x, axis) - (sum(sections) + 1)  # a section of -1 takes whatever the others leave
        sizes = [
            each.where(each >= 0, rest) if isinstance(each, Term) else rest if each == -1 else each for each in sections
        ]
    else:
        sizes = [graph.extent(x, axis) // node["num"]] * node["num"]
    boundaries = [0, *itertools.accumulate(sizes)]
    return [cut(graph.term(x), axis, start, end) for start, end in itertools.pairwise(boundaries)]


@converter("unbind", "unstack")
def unbind(graph: Graph, node: Node) -> list[Term]:
    return [graph.op("Gather", node.inputs[0], index, axis=node["axis"]) for index in range(len(node.outputs))]


def _sliced(x: Term, rank: int, axes: list[int], starts: Any, ends: Any, steps: Any = None) -> Term:
    """Slice `x` along `axes`. The starts and ends may be computed at run time, but the steps must be constant."""

    def clamped(bounds: Any) -> Term:
        numbers = known(bounds)
        return x.graph.ints(bounds if numbers is None else np.clip(numbers, -END, END).tolist())

    optional_steps = [] if steps is None else [fixed(steps, "step")]
    return x.then("Slice", clamped(starts), clamped(ends), [axis % rank for axis in axes], *optional_steps)


@converter("slice", "strided_slice")
def slice_(graph: Graph, node: Node) -> Term:
    x, *bounds = node.inputs
    result = _sliced(graph.term(x), x.rank, node["axes"], *bounds)
    dropped = sorted(axis % x.rank for axis in node.attributes.get("decrease_axis", ()))
    # If every axis is listed, a Paddle 2.x model keeps one. Drop only as many as the output rank calls for.
    dropped_count = x.rank - node.outputs[0].rank
    dropped = dropped[len(dropped) - dropped_count :]
    return result.then("Squeeze", dropped) if dropped else result


@converter("set_value", "set_value_with_tensor")
def set_value(graph: Graph, node: Node) -> Term:
    """Convert `x[slices] = value` to a ScatterND on the flattened `x`. The targets are a slice of its indices."""
    x = node.inputs[0]
    bounds = node.inputs[-3:]
    if node["none_axes"]:
        raise Unsupported("an index that adds an axis is not converted")
    if node.kind == "set_value":
        value = graph.constant(np.reshape(node["values"], node["shape"]), graph.dtype(x))
    else:
        value = graph.term(node.inputs[1])
    extents = graph.extents(x)
    flat_indices = graph.range(math.prod(extents)).reshape(*extents)
    targets = _sliced(flat_indices, x.rank, node["axes"], *bounds)
    if node["decrease_axes"]:
        targets = targets.then("Squeeze", node["decrease_axes"])
    updates = value.then("Expand", targets.then("Shape")).reshape(-1)
    return graph.term(x).reshape(-1).then("ScatterND", targets.reshape(-1, 1), updates).reshape(*extents)


@converter("tile")
def tile(graph: Graph, node: Node) -> Term:
    """Convert tile. ONNX needs one repeat count for each axis, so the shorter side is extended with leading 1s."""
    x, repeats = node.inputs
    repeats_length = len(repeats) if isinstance(repeats, list) else repeats.shape[0]
    rank = node.outputs[0].rank
    full_rank = graph.op("Unsqueeze", x, list(range(rank - x.rank))) if rank > x.rank else graph.term(x)
    leading_ones = [1] * (rank - repeats_length)
    return full_rank.then("Tile", graph.ints([*leading_ones, repeats]))


@converter("expand")
def expand(graph: Graph, node: Node) -> Term:
    """Convert expand. Paddle writes -1 to keep an extent and ONNX writes 1, so the absolute value is taken."""
    x, target_shape = node.inputs
    numbers = known(target_shape)
    extents = graph.ints(target_shape).then("Abs") if numbers is None else [abs(number) for number in numbers]
    return graph.op("Expand", x, extents)


@converter("expand_as")
def expand_as(graph: Graph, node: Node) -> Term:
    x, y = node.inputs
    return graph.op("Expand", x, graph.op("Shape", y) if y else node["target_shape"])


@converter("full_like", "full_with_tensor")
def filled(graph: Graph, node: Node) -> Term:
    if node.kind == "full_like":
        shape_source, value = node.inputs
    else:
        value, shape_source = node.inputs
    dtype = graph.dtype(node.outputs[0])
    numbers = known(value)
    scalar = graph.constant(numbers[0], dtype) if numbers else graph.cast(value, dtype).reshape()
    extents = graph.op("Shape", shape_source) if node.kind == "full_like" else graph.ints(shape_source)
    return scalar.then("Expand", extents)


@converter("arange")
def arange(graph: Graph, node: Node) -> Term:
    start, end, step = (graph.wide(value).reshape() for value in node.inputs)
    if start.dtype != "float32":
        return graph.op("Range", start, end.to(start.dtype), step.to(start.dtype))
    count = ((end - start) / step).then("Ceil").to("int64")
    return graph.range(count).to("float32") * step + start


@converter("flip")
def flip(graph: Graph, node: Node) -> Term:
    x = graph.term(node.inputs[0])
    for axis in node["axis"]:
        x = cut(x, axis % node.inputs[0].rank, -1, -END, -1)
    return x


@converter("roll")
def roll(graph: Graph, node: Node) -> Term:
    """Convert roll to one Gather for each axis. With no axis, Paddle rolls the flattened tensor."""
    x = node.inputs[0]
    shifts = fixed(node.inputs[1], "shift")
    result = graph.term(x)
    extents = graph.extents(x)
    if not node["axis"]:
        result = result.reshape(-1)
        extents = [math.prod(extents)]
    for axis, shift in zip(node["axis"] or [0], shifts, strict=True):
        size = extents[axis]
        # Adding a multiple of the size keeps the indices non-negative, which the modulo below relies on.
        offset = -shift % size if isinstance(size, int) else size * abs(shift) - shift
        indices = graph.range(size) + offset
        result = result.then("Gather", indices - indices // size * size, axis=axis)
    return result if node["axis"] else result.then("Reshape", graph.op("Shape", x))


@converter("pad3d")
def pad3d(graph: Graph, node: Node) -> Term:
    left, right, top, bottom, front, back = fixed(node.inputs[1], "paddings")
    pads = [(0, 0), (front, back), (top, bottom), (left, right)]
    channel_axis = 4 if node["data_format"] == "NDHWC" else 1
    pads.insert(channel_axis, (0, 0))
    mode = {"replicate": "edge", "circular": "wrap"}.get(node["mode"], node["mode"])
    return padded(graph.term(node.inputs[0]), pads, node["pad_value"], mode)


@converter("temporal_shift")
def temporal_shift(graph: Graph, node: Node) -> Term:
    """Convert temporal_shift. One range of channels comes from the previous frame, and one from the next."""
    x = node.inputs[0]
    frames = node["seg_num"]
    _, channels, *size = graph.extents(x)
    if not isinstance(channels, int):
        raise Unsupported("its number of channels must be static")
    clips = graph.term(x).reshape(-1, frames, channels, *size)
    clips = padded(clips, [(0, 0), (1, 1), (0, 0), (0, 0), (0, 0)])  # a frame of zeros at each end
    ratio = np.float32(node["shift_ratio"])
    previous_end = int(np.float32(channels) * ratio)
    next_end = int(np.float32(channels * 2) * ratio)
    parts = []
    for first_frame, start, end in ((0, 0, previous_end), (2, previous_end, next_end), (1, next_end, channels)):
        if start < end:
            shifted = cut(clips, 1, first_frame, first_frame + frames)
            parts.append(cut(shifted, 2, start, end))
    return graph.op("Concat", *parts, axis=2).reshape(-1, channels, *size)
