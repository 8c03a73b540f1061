"""Data-flow analysis of a saved program, and slicing it into smaller programs."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from conformance.precision import is_float
from conformance.program import pir
from conformance.program.model import Node, Program, Value, parse

SHAPE_READERS = ("shape", "shape64", "numel")
_MAY_CONVERT_TO_NOTHING = ("assign", "cast", "clip", "dropout", "pad3d", "scale", "share_data", "squeeze", "transpose")


class Flow:
    """Analyses the outermost block of a program. Ops are identified by their position in `nodes`."""

    def __init__(self, program: bytes) -> None:
        parsed = parse(program)
        self.nodes, self.header = parsed.nodes, parsed.header
        self.feeds = {value.name: value for value in parsed.inputs}
        self.fetches = parsed.outputs
        self._defined_at = {value: at for at, node in enumerate(self.nodes) for value in node.outputs}
        self._last_use = {value: at for at, node in enumerate(self.nodes) for value in node.operands}
        self._overwritten_at: dict[Value, list[int]] = {}
        for at, node in enumerate(self.nodes):
            for value in overwritten_by(node):
                self._overwritten_at.setdefault(value, []).append(at)
        self._free_number = 1 + max(value.number for node in parsed.walk() for value in node.outputs)
        self.varying = self._downstream(parsed.inputs, ())
        """The values that are not constant."""
        self.data = self._downstream(parsed.inputs, SHAPE_READERS)
        """The values that depend on the inputs' elements, and not on their shapes alone."""

    def walk(self) -> Iterator[Node]:
        return Program([], self.nodes, []).walk()

    def defined_at(self, value: Value) -> int:
        """Return the position of the op that computes `value`."""
        return self._defined_at[value]

    def value(self, number: int) -> Value:
        return next(value for value in self._defined_at if value.number == number)

    def works_on_data(self, at: int) -> bool:
        """Return whether op `at` computes something from the inputs' elements."""
        node = self.nodes[at]
        return (
            node.kind not in (*pir.FEEDS, "fetch") and not node.handles_lists and not self.data.isdisjoint(node.outputs)
        )

    def tensors_from(self, at: int) -> list[Value]:
        """Return the results of op `at` that are used, with the elements of a list in place of that list."""
        tensors = []
        for value in self.used_results(at):
            later = range(at + 1, self._last_use[value] + 1) if value.is_list else ()
            unpacking = [each for each in later if self.nodes[each].handles_lists and value in self.nodes[each].inputs]
            tensors += [part for each in unpacking for part in self.used_results(each)] or [value]
        return tensors

    def data_inputs(self, values: Iterable[Value], until: float = math.inf) -> list[Value]:
        """Return the data that `values` are computed from, among what the ops up to position `until` give.

        It looks through lists, constants and arithmetic on shapes.
        """
        found, seen, waiting = set(), set(), list(values)
        while waiting:
            if (value := waiting.pop()) not in seen:
                seen.add(value)
                node = self.nodes[self._defined_at[value]]
                is_given = self._defined_at[value] <= until or node.kind in pir.FEEDS
                if value in self.data and is_given and node.kind != "combine":
                    found.add(value)
                else:
                    waiting += node.operands
        return sorted(found, key=lambda value: value.number)

    def inlined(self, at: int, index: int) -> bytes:
        """Return the program up to op `at`, and then that op's block as ordinary ops. A loop makes its first round."""
        node = self.nodes[at]
        block = node.blocks[index]
        starts = dict(zip(block.inputs, node.inputs[1:], strict=False))
        numbers = {argument.number: start.number for argument, start in starts.items()}
        outputs = [starts.get(value, value) for value in block.outputs]
        ops = [
            *(earlier.saved for earlier in self.nodes[:at]),
            *(pir.reading(inner.saved, numbers) for inner in block.nodes if inner.kind != "yield"),
            *(pir.fetch(column, value.saved, self._free_number + column) for column, value in enumerate(outputs)),
        ]
        return pir.program_of(ops, self.header)

    def used_results(self, at: int) -> list[Value]:
        """Return the results of op `at` that another op reads."""
        return [value for value in self.nodes[at].outputs if value in self._last_use]

    def live_after(self, at: int) -> list[Value]:
        """Return the non-constant values that are live after op `at`."""
        outermost = self.varying & self._defined_at.keys()
        live = (value for value in outermost if self._defined_at[value] <= at < self._last_use.get(value, -1))
        return sorted(live, key=lambda value: value.number)

    def cuts(self) -> Iterator[int]:
        """Yield the positions at which the program can be cut: after an op on data, with no list of tensors live."""
        lists_live_until = -1
        for at, node in enumerate(self.nodes):
            results = self.used_results(at)
            for value in results:
                if value in self.varying and not value.dtype:
                    lists_live_until = max(lists_live_until, self._last_use[value])
            if node.kind not in pir.FEEDS and self.data.intersection(results) and lists_live_until <= at:
                yield at

    def last_op(self, value: Value) -> Node:
        """Return the op that computes `value`, looking through those that only move it about."""
        node = self.nodes[self._defined_at[value]]
        moves = node.kind.rstrip("_") in (*_MAY_CONVERT_TO_NOTHING, "reshape", "flatten", "unsqueeze")
        if node.kind.rstrip("_") == "scale":  # saving a model adds one that multiplies by 1
            moves = self.nodes[self._defined_at[node.inputs[1]]].attributes.get("value") == 1 and not node["bias"]
        return self.last_op(node.inputs[0]) if moves else node

    def overwriters(self, value: Value) -> list[Node]:
        return [self.nodes[at] for at in self._overwritten_at.get(value, ())]

    def is_float_data(self, value: Value) -> bool:
        return value in self.data and is_float(value.dtype)

    def needed(self, outputs: Iterable[Value], inputs: Iterable[Value]) -> list[Node]:
        """Return the ops that compute `outputs` from `inputs`, in order."""
        given, waiting, positions = set(inputs), [(value, len(self.nodes)) for value in outputs], set[int]()
        while waiting:
            value, read_at = waiting.pop()
            if value not in given:
                writers = {self._defined_at[value], *(at for at in self._overwritten_at.get(value, ()) if at < read_at)}
                waiting += [(operand, at) for at in writers - positions for operand in self.nodes[at].operands]
                positions |= writers
        return [self.nodes[at] for at in sorted(positions)]

    def part(self, outputs: Sequence[Value], inputs: Mapping[str, Value], names: Sequence[str] = ()) -> bytes:
        """Return a saved program with a feed for each of `inputs`, the `needed` ops, and a fetch for each output."""
        ends = enumerate(itertools.zip_longest(outputs, names))
        ops = [
            *(pir.feed(name, value.saved) for name, value in inputs.items()),
            *(node.saved for node in self.needed(outputs, inputs.values())),
            *(pir.fetch(column, value.saved, self._free_number + column, name) for column, (value, name) in ends),
        ]
        return pir.program_of(ops, self.header)

    def _downstream(self, start: Iterable[Value], barriers: Sequence[str]) -> set[Value]:
        """Return `start` and all that is computed from it, without passing through ops of the kinds in `barriers`."""
        reached = set(start)

        def visit(nodes: Iterable[Node]) -> None:
            for node in nodes:
                if node.kind not in barriers and reached.intersection(node.operands):
                    reached.update(node.outputs, overwritten_by(node))
                    for block in node.blocks:
                        reached.update(block.inputs)
                        visit(block.nodes)

        visit(self.nodes)
        return reached


def overwritten_by(node: Node) -> list[Value]:
    return [*filter(None, [node.overwrites]), *(value for block in node.blocks for value in block.overwritten())]


def named(values: Iterable[Value]) -> dict[str, Value]:
    """Return names under which inner values can be the inputs of a part."""
    return {f"value_{value.number}": value for value in values}


def chains_arithmetic(program: bytes) -> bool:
    """Return whether one op computes floats that another op then computes with.

    Such a program gives other results in half precision than in fp32 between casts. A single op need not.
    """
    flow = Flow(program)
    computed: set[Value] = set()
    for node in flow.needed(flow.fetches, flow.feeds.values()):
        reads_computed = bool(computed.intersection(node.operands))
        if node.kind.rstrip("_") in _MAY_CONVERT_TO_NOTHING or node.handles_lists:
            computed.update(node.outputs if reads_computed else ())
        elif any(value.complex_shape is not None for value in (*node.operands, *node.outputs)):
            continue  # no target has complex numbers in half precision
        elif reads_computed and node.kind not in SHAPE_READERS:
            return True
        else:
            computed.update(filter(flow.is_float_data, node.outputs))
    return False
