"""The NHWC pass, which rewrites channels-last ops as channels-first ones.

TensorRT's convolution, pooling and similar layers are channels-first. Once an op has been switched, its result stays
channels-first through every following op that works in any layout. Transposes are needed only where such a region
meets the rest of the program, and all consumers of a value share one transpose.
"""

import dataclasses
from typing import Any

import numpy as np

from conformance.convert.graph import known
from conformance.convert.kinds import AXES_AT, BROADCASTING, POINTWISE, SWITCHED
from conformance.program.model import Node, Program, Value


def to_channels_first(program: Program) -> None:
    """Run the NHWC pass on `program`, in place."""
    rewriter = _RegionRewriter()
    for node in program.nodes:
        rewriter.visit(node)
    program.nodes = rewriter.nodes


def _channels_first_perm(rank: int) -> list[int]:
    """Return the permutation that transposes a channels-last tensor to channels-first."""
    return [0, rank - 1, *range(1, rank - 1)]


def _channels_last_perm(rank: int) -> list[int]:
    """Return the permutation that transposes a channels-first tensor to channels-last."""
    return [0, *range(2, rank), 1]


class _RegionRewriter:
    """Visits the nodes in order and collects their replacements. A value's "twin" is its channels-first form."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._twins: dict[tuple[Value, int], Value] = {}
        """The twin of each value, keyed by the value and by the rank that it is broadcast to."""
        self._in_region: set[Value] = set()
        """The values that are computed as twins. Each gets a transpose back, which is pruned later if it is unused."""

    def visit(self, node: Node) -> None:
        rank = node.outputs[0].rank if node.outputs else 0
        reads_region = rank > 2 and any(value in self._in_region and value.rank == rank for value in node.operands)
        is_per_element = node.attributes.get("mode") == "element"  # the slopes of such a prelu have the layout too
        if node.kind in SWITCHED and node["data_format"].endswith("C") and rank > 2 and not is_per_element:
            self._switch(node, [0], {"data_format": "NCHW"})
        elif reads_region and node.kind in POINTWISE:
            self._switch(node, [0])
        elif reads_region and node.kind in BROADCASTING:
            self._switch(node, list(range(len(node.inputs))))
        elif reads_region and node.kind in AXES_AT and (remapped := self._with_remapped_axes(node, rank)):
            self._switch(remapped, [0])
        elif reads_region and node.kind == "transpose" and node["perm"] == _channels_first_perm(rank):
            self._drop_transpose(node, rank)
        elif node.kind in ("shape", "shape64") and node.inputs[0] in self._in_region:
            self._read_shape_from_twin(node, node.inputs[0].rank)
        else:
            self.nodes.append(node)
            if node.kind == "transpose" and rank > 2 and node["perm"] == _channels_last_perm(rank):
                self._twins[node.outputs[0], rank] = node.inputs[0]

    def _switch(self, node: Node, positions: list[int], attributes: dict[str, Any] | None = None) -> None:
        """Emit `node` in channels-first form. The inputs at `positions` are replaced by their twins."""
        rank = node.outputs[0].rank
        inputs = list(node.inputs)
        for position in positions:
            operand = inputs[position]
            if isinstance(operand, list):
                inputs[position] = [self._twin(value, rank) for value in operand]
            else:
                inputs[position] = self._twin(operand, rank)
        # Every output of a split has the layout. For other ops, only the first does.
        switched_outputs = node.outputs if node.kind.startswith("split") else node.outputs[:1]
        twins = [
            Value(value.name, value.dtype, tuple(value.shape[axis] for axis in _channels_first_perm(rank)))
            for value in switched_outputs
        ]
        outputs = twins + node.outputs[len(twins) :]
        self.nodes.append(Node(node.kind, inputs, outputs, {**node.attributes, **(attributes or {})}))
        for value, twin in zip(switched_outputs, twins, strict=True):
            self.nodes.append(Node("transpose", [twin], [value], {"perm": _channels_last_perm(rank)}))
            self._twins[value, rank] = twin
            self._in_region.add(value)

    def _drop_transpose(self, node: Node, rank: int) -> None:
        """Replace the program's own transpose to channels-first with the twin, which already has that layout."""
        self.nodes.append(Node("assign", [self._twin(node.inputs[0], rank)], node.outputs))

    def _read_shape_from_twin(self, node: Node, rank: int) -> None:
        """Emit a `shape` op as the twin's shape, reordered to channels-last, so that no data is transposed for it."""
        twin_shape = dataclasses.replace(node.outputs[0])
        order = _int_constant(_channels_last_perm(rank))
        self.nodes.append(Node(node.kind, [self._twin(node.inputs[0], rank)], [twin_shape]))
        self.nodes.append(Node("index_select", [twin_shape, order], node.outputs, {"axis": 0}))

    def _with_remapped_axes(self, node: Node, rank: int) -> Node | None:
        """Return a copy of `node` whose axes refer to the channels-first layout.

        Return None if the axes are not constant.
        """
        location = "axis" if "axis" in node.attributes else AXES_AT[node.kind]  # older programs have an attribute
        axes = known(node.inputs[location] if isinstance(location, int) else node[location])
        if axes is None:
            return None
        new_axes = [_channels_last_perm(rank)[axis] for axis in axes]
        copy = dataclasses.replace(node, inputs=list(node.inputs))
        if isinstance(location, int):
            copy.inputs[location] = _int_constant(new_axes)
        else:
            attribute = new_axes if isinstance(node[location], list) else new_axes[0]
            copy.attributes = {**node.attributes, location: attribute}
        return copy

    def _twin(self, value: Value, rank: int) -> Value:
        """Return the channels-first form of `value` at `rank`. The first call emits the nodes that compute it."""
        if (value, rank) in self._twins:
            return self._twins[value, rank]
        perm = _channels_first_perm(rank)
        padded_shape = (1,) * (rank - value.rank) + value.shape
        shape = tuple(padded_shape[axis] for axis in perm)
        twin = Value(value.name, value.dtype, shape)
        self._twins[value, rank] = twin
        non_unit_axes = [axis for axis in perm if padded_shape[axis] != 1]
        if value.constant is not None:
            twin.constant = value.constant.reshape(padded_shape).transpose(perm)
        elif non_unit_axes == sorted(non_unit_axes) and shape.count(-1) <= 1:
            # The elements keep their order in memory, so a reshape is enough.
            self.nodes.append(Node("reshape", [value, _int_constant(shape)], [twin]))
        else:
            full_rank = value
            if value.rank != rank:
                full_rank = Value(value.name, value.dtype, padded_shape)
                self.nodes.append(Node("unsqueeze", [value, _int_constant([0] * (rank - value.rank))], [full_rank]))
            self.nodes.append(Node("transpose", [full_rank], [twin], {"perm": perm}))
        return twin


def _int_constant(numbers: Any) -> Value:
    return Value("axes", "int64", (len(numbers),), np.array(numbers, np.int64))
