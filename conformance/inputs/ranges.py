"""Reads from a saved program which inputs make sense for it, where the user gives none."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from conformance.precision import is_float
from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Program, Value, parse

_SMALL = 8
"""An integer that is only computed with is drawn below this."""
_MASK_GAIN = 100
"""An integer that is multiplied by this much is a mask, as in `(1 - mask) * -10000`."""
_MOVES = (
    *("assign", "cast", "combine", "concat", "expand", "expand_as", "flatten", "flip", "reshape", "roll", "share_data"),
    *("slice", "split", "split_with_num", "squeeze", "stack", "strided_slice", "tile", "transpose", "unsqueeze"),
)
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "floor_divide", "remainder", "maximum", "minimum", "where")
_SHAPE_READERS = (*SHAPE_READERS, "full_like")
_RESIZING = ("_interp", "conv2d_transpose", "conv3d_transpose", "pixel_shuffle")


def integer_ranges(program: bytes) -> dict[str, tuple[int, int]]:
    """Return for each integer input the least value that it may hold, and one more than the greatest."""
    parsed = parse(program)
    uses = _Uses(parsed)
    ranges = {}
    for value in parsed.inputs:
        if "int" in value.dtype:
            usual = 2 if "mask" in value.name.lower() else 256 if value.dtype == "uint8" else _SMALL
            ends = list(uses.ends(value, (1, 0)))
            ranges[value.name] = 0, min(max(min(ends, default=usual), 1), int(np.iinfo(value.dtype).max) + 1)
    return ranges


def total_stride(program: bytes) -> int:
    """Return by what factor the program's convolutions and poolings shrink an image, at most."""
    strides: dict[Value, int] = {}
    for node in parse(program).walk():
        if node.kind.endswith(_RESIZING) or node.kind in _SHAPE_READERS or node.attributes.get("adaptive"):
            continue  # the size of the result is another matter, so the count starts again
        own = max(node.attributes.get("strides") or [1]) if "conv" in node.kind or "pool" in node.kind else 1
        stride = own * max((strides.get(value, 1) for value in node.operands), default=1)
        strides.update(dict.fromkeys(node.outputs, stride))
    return max(strides.values(), default=1)


class _Uses:
    """Follows an input through the program, as `gain * input + offset` for as long as it has that form."""

    def __init__(self, program: Program) -> None:
        self._readers: dict[Value, list[Node]] = {}
        self._producers = {value: node for node in program.walk() for value in node.outputs}
        for node in program.walk():
            for value in filter(None, node.inputs):
                self._readers.setdefault(value, []).append(node)

    def ends(self, start: Value, form: tuple[float, float]) -> Iterator[int]:
        """Yield a bound on the input for each use that sets one. A use that is not understood allows 0 and 1."""
        waiting: list[tuple[Value, tuple[float, float] | None]] = [(start, form)]
        seen = set(waiting)
        while waiting:
            value, current = waiting.pop()
            for node in self._readers.get(value, ()):
                end, following = self._step(node, value, current)
                if end is not None:
                    yield end
                new = {(result, each) for result in node.outputs for each in following} - seen
                seen |= new
                waiting += new

    def _step(self, node: Node, value: Value, form: tuple[float, float] | None) -> tuple[int | None, list[Any]]:
        """Return the bound that this use sets, and the form in which the input goes on, in a list of one or none."""
        kind, is_data = node.kind.rstrip("_"), node.inputs[0] is value or node.kind == "combine"
        if rows := self._indexed_rows(node, value):
            is_plain = form is not None and form[0] > 0 and form[1] >= 0
            return (math.floor((rows - 1 - form[1]) / form[0]) + 1 if form and is_plain else 2), []
        if kind == "fetch" or kind in _SHAPE_READERS or all(result.dtype == "bool" for result in node.outputs):
            return None, []
        if is_data and (kind in _MOVES or kind == "gather"):
            return None, [form]
        if is_data and kind == "scale" and form and (factor := self._constant(node.inputs[1])) is not None:
            bias = node["bias"] * (1 if node["bias_after_scale"] else factor)
            gain = form[0] * factor
            is_mask = is_float(node.outputs[0].dtype) and (abs(gain) >= _MASK_GAIN or (factor, bias) == (-1, 1))
            return (2, []) if is_mask else (None, [(gain, form[1] * factor + bias)])
        if is_float(value.dtype):
            return None, []
        return (None, [None]) if kind in _ARITHMETIC or (is_data and kind in ("sum", "cumsum", "clip")) else (2, [])

    def _indexed_rows(self, node: Node, value: Value) -> int | None:
        """Return the extent that the value indexes, if it is the op's index and that extent is static."""
        operands: list[Any] = [*node.inputs, None, None]
        first, second, third = operands[:3]
        if node.kind == "embedding" and first is value:
            extent = second.shape[0]
        elif node.kind == "one_hot" and first is value:
            extent = self._constant(second)
        elif node.kind in ("gather", "index_select", "take_along_axis", "index_sample") and second is value:
            axis = self._constant(third) if node.kind == "gather" else node.attributes.get("axis", 1)
            extent = None if axis is None else first.shape[int(axis)]
        elif node.kind == "gather_nd" and second is value:
            extent = min(first.shape[: value.shape[-1]]) if value.shape[-1] > 0 else None
        else:
            return None
        return int(extent) if extent and extent > 0 else None

    def _constant(self, value: Value | None) -> float | None:
        producer = self._producers.get(value) if value else None
        return float(producer["value"]) if producer and producer.kind == "full" else None
