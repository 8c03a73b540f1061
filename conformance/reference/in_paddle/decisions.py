"""Finds the decisions in a saved program, and from them the kind of expectation that each output gets.

A decision is an op at which a rounding error can change the result by a step: a threshold, an argmax, a top-k.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from conformance.precision import is_float
from conformance.program import pir
from conformance.program.flow import Flow, overwritten_by
from conformance.program.model import Node, Value
from conformance.reference.in_paddle.traits import traits

_LONGEST_TAIL = 32


@dataclass(frozen=True)
class Origin:
    """The decisions that a value depends on."""

    decided: bool = False
    picked: bool = False
    """Whether one of them picks by value, so that an integer here is a label or an index."""
    rows: int = -1
    """The position of the last op that picks rows, or -1."""
    only_quantized: bool = False
    """Whether there are decisions, and all of them are those of quantize ops."""
    decoded: bool = False
    """Whether it comes from a decoder, whose choices `decoding.py` deals with."""
    requantized: bool = False
    """Whether it is the result of a second quantize op, with no convolution or matrix product since."""


class Decisions:
    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._origins: dict[Value, Origin] = {}
        self.decoding: list[Node] = []
        """The ops that make a greedy decoder's choices: its loop, and what picks the labels that it starts from."""
        self._trace()
        self.decoding = list(self._decoding())
        if self.decoding:
            self._trace()

    def _decoding(self) -> Iterator[Node]:
        """A decoder is a loop in which, and before which, every decision on rounded values picks a label."""
        flow = self._flow
        for loop in (node for at, node in enumerate(flow.nodes) if node.kind == "while" and self._decides(at)):
            before = set(flow.needed(loop.operands, ()))
            deciding = [loop, *(node for at, node in enumerate(flow.nodes) if node in before and self._decides(at))]
            each_op = (each for node in deciding for each in (self._inner_decisions(node) if node.blocks else [node]))
            if all(traits(each).picks == "label" or self._rounded.isdisjoint(each.operands) for each in each_op):
                yield from deciding

    @cached_property
    def _rounded(self) -> set[Value]:
        """Return the floats that come from a weight or an input. A mask that is made of integers is not among them."""
        rounded: set[Value] = set()
        for node in self._flow.walk():
            is_given = node.kind == "p" or node.kind in pir.FEEDS
            if is_given or (node.kind != "full_like" and rounded.intersection(node.operands)):
                values = (*node.outputs, *(value for block in node.blocks for value in block.inputs))
                rounded.update(value for value in values if is_float(value.dtype) or not value.dtype)
        return rounded

    def _trace(self) -> None:
        self._origins.clear()
        for at, node in enumerate(self._flow.nodes):
            before = [self.origin(value) for value in node.operands]
            decides = node not in self.decoding and self._decides(at)
            picks = decides and traits(node).picks
            quantizing = [each.only_quantized for each in before if each.decided]
            requantizes = traits(node).quantizes and bool(quantizing)
            if decides:
                quantizing.append(traits(node).quantizes)
            origin = Origin(
                decided=decides or any(each.decided for each in before),
                picked=bool(picks) or any(each.picked for each in before),
                rows=at if decides and self._picks_rows(node) else max((each.rows for each in before), default=-1),
                only_quantized=bool(quantizing) and all(quantizing),
                decoded=node in self.decoding or any(each.decoded for each in before),
                requantized=requantizes or (any(each.requantized for each in before) and not traits(node).multiplies),
            )
            self._origins.update(dict.fromkeys((*node.outputs, *overwritten_by(node)), origin))

    def origin(self, value: Value) -> Origin:
        return self._origins.get(value, Origin())

    def argmax_before(self, value: Value) -> Node | None:
        """Return the argmax or argmin from which `value` comes through ops that read no other data."""
        while value in self._flow.data and not is_float(value.dtype):
            node = self._flow.nodes[self._flow.defined_at(value)]
            data = [operand for operand in node.operands if operand in self._flow.data]
            if len(data) != 1:
                return None
            if traits(node).picks == "label" and is_float(data[0].dtype):
                return node
            value = data[0]
        return None

    def boundary(self) -> list[Value]:
        """Return the values at which the program divides into a costly head and a cheap tail that has every decision.

        The tail reaches back to the nearest convolutions and matrix products that no decision comes before. Along
        a residual path, which meets none, it ends `_LONGEST_TAIL` ops before the first decision or the output.
        """
        flow, boundary, seen = self._flow, [], set()
        waiting = deque((value, 0) for value in flow.fetches)
        while waiting:
            value, distance = waiting.popleft()
            if value in seen or value not in flow.varying:
                continue
            seen.add(value)
            node = flow.nodes[flow.defined_at(value)]
            ends_head = node.kind in pir.FEEDS or not flow.is_float_data(value) or traits(node).multiplies
            ends_head |= distance >= _LONGEST_TAIL or self.origin(value).decoded
            if value.dtype and ends_head and not (self.origin(value).decided or flow.overwriters(value)):
                boundary.append(value)
            else:
                distance = 0 if self.origin(value).decided else distance + 1
                waiting += [
                    (operand, distance) for each in (node, *flow.overwriters(value)) for operand in each.operands
                ]
        return sorted(boundary, key=lambda value: value.number)

    def _decides(self, at: int) -> bool:
        flow = self._flow
        node = flow.nodes[at]
        if traits(node).picks == "set" and any(self.origin(value).decided for value in node.operands):
            return True
        if not any(map(flow.is_float_data, node.operands)):
            return False
        if node.blocks:
            return bool(self._inner_decisions(node))
        return self._is_decision(node, flow.used_results(at))

    def _inner_decisions(self, node: Node) -> list[Node]:
        inner = [each for block in node.blocks for each in block.walk() if not each.blocks]
        return [each for each in inner if self._is_decision(each, each.outputs)]

    def _is_decision(self, node: Node, results: list[Value]) -> bool:
        if not any(map(self._flow.is_float_data, node.operands)):
            return False
        results = [value for value in results if value in self._flow.data and value.dtype]
        of_op = traits(node)
        discrete = not all(is_float(value.dtype) for value in results)
        return of_op.jumps or of_op.picks is not None or discrete or self._picks_rows(node)

    def _picks_rows(self, node: Node) -> bool:
        """An op with no record picks rows if it also gives integers, and a varying number of rows."""
        if (of_op := traits(node)).recorded:
            return of_op.picks in ("rows", "set")
        has_integers = any(value.dtype in ("int32", "int64") for value in node.outputs if value in self._flow.data)
        return has_integers and node.outputs[0].shape[:1] == (-1,) and not node.blocks
