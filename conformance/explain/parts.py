"""Cuts a model into the largest parts that convert, as Paddle's own integration does, and leaves out the other ops."""

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from conformance.errors import NotRun, Unsupported
from conformance.precision import Shape, is_float
from conformance.program import pir
from conformance.program.flow import Flow, named
from conformance.program.model import Value
from conformance.targets.base import Source, Target

Shapes = Mapping[int, Sequence[Shape]]
"""The shapes that each value takes at the model's inputs, by its number."""


@dataclass(frozen=True)
class Part:
    program: bytes
    inputs: dict[str, int]
    """The number of the model's value that each input is."""


@dataclass(frozen=True)
class Partition:
    parts: list[Part]
    left_out: str
    """Names the ops that are in no part, and their share of the model. It is empty if there are none."""


def partition(targets: Sequence[Target], whole: Source, shapes: Shapes) -> Partition:
    """In a worker, return parts that every target converts."""
    return _Cutter(targets, whole, shapes).cut()


def converts(targets: Sequence[Target], source: Source, is_one_op: bool = False) -> bool:
    """In a worker, return whether every target converts the program.

    One op that fails in any other way than a refusal counts as converted, so that the check of its part reports it.
    """
    try:
        for target in targets:
            target.convert(dataclasses.replace(source, route=source.route if target.name == "builtin" else None))
    except NotRun:
        return True
    except Exception as error:
        return is_one_op and not isinstance(error, Unsupported)
    return True


class _Cutter:
    """An op is known by its position in the program. Ops that read no data go into every part that needs them."""

    def __init__(self, targets: Sequence[Target], whole: Source, shapes: Shapes) -> None:
        self._targets, self._whole, self._shapes = targets, whole, shapes
        self._flow = flow = Flow(whole.program)
        needed = set(flow.needed(flow.fetches, flow.feeds.values()))
        self._ops = [at for at, node in enumerate(flow.nodes) if node in needed and flow.works_on_data(at)]
        self._reads = {at: flow.data_inputs(flow.nodes[at].operands) for at in self._ops}
        self._gives = {at: flow.tensors_from(at) for at in self._ops}
        self._readers: dict[Value, set[int]] = {value: {-1} for value in flow.data_inputs(flow.fetches)}
        for at in self._ops:
            for value in self._reads[at]:
                self._readers.setdefault(value, set()).add(at)

    def cut(self) -> Partition:
        left_out = {at for at in self._ops if not self._converts([at])}
        # An op's level is the most left-out ops on any path to it. The ops of one level can run as one engine.
        levels: dict[Value, int] = {}
        groups: dict[int, list[int]] = {}
        for at in self._ops:
            level = max((levels.get(value, 0) for value in self._reads[at]), default=0)
            levels.update(dict.fromkeys(self._gives[at], level + (at in left_out)))
            if at not in left_out:
                groups.setdefault(level, []).append(at)
        pieces = [piece for level in sorted(groups) for piece in self._pieces(groups[level])]
        return Partition([self._part(piece) for piece in pieces], self._describe(sorted(left_out)))

    def _pieces(self, ops: list[int]) -> list[list[int]]:
        """Split ops that convert one by one but not together, as when a result of NMS is reduced over its rows."""
        pieces = []
        while ops:
            fits = len(ops)
            if not self._converts(ops):
                fits = 1 + bisect.bisect(range(2, fits), False, key=functools.partial(self._is_too_many, ops))
            pieces.append(ops[:fits])
            ops = ops[fits:]
        return pieces

    def _is_too_many(self, ops: list[int], count: int) -> bool:
        return not self._converts(ops[:count])

    def _ends(self, ops: list[int]) -> tuple[list[Value], list[Value]]:
        """Return the values that the ops read from others, and those that others read from them."""
        inside = set(ops)
        given = dict.fromkeys(value for at in ops for value in self._gives[at])
        inputs = dict.fromkeys(value for at in ops for value in self._reads[at] if value not in given)
        return list(inputs), [value for value in given if self._readers.get(value, inside) - inside]

    def _part(self, ops: list[int]) -> Part:
        inputs, outputs = self._ends(ops)
        names = named(inputs)
        return Part(self._flow.part(outputs, names), {name: value.number for name, value in names.items()})

    def _converts(self, ops: list[int]) -> bool:
        inputs, outputs = self._ends(ops)
        seen = [self._shapes.get(value.number) for value in (*inputs, *outputs)]
        if not outputs or not all(shapes and all(0 not in shape for shape in shapes) for shapes in seen):
            return False  # a growing list of tensors cannot be fed, and an empty tensor shows nothing
        program = self._part(ops).program
        storage = self._whole.precision.storage
        dtypes, ranges = {}, {}
        for name, value in named(inputs).items():
            extents = list(zip(*self._shapes[value.number], strict=True))
            dtypes[name] = storage if is_float(value.dtype) else value.dtype
            ranges[name] = tuple(map(min, extents)), self._shapes[value.number][0], tuple(map(max, extents))
        weights = {name: self._whole.weights[name] for name in pir.parameters(program)}
        source = Source(program, weights, dtypes, ranges, self._whole.precision, self._whole.route, self._whole.marks)
        return converts(self._targets, source, is_one_op=len(ops) == 1)

    def _describe(self, left_out: list[int]) -> str:
        if not left_out:
            return ""
        nodes = self._flow.nodes

        def size(at: int) -> int:
            inner = [node for block in nodes[at].blocks for node in block.walk()]
            return 1 + sum(bool(self._flow.data.intersection(node.outputs)) for node in inner)

        counts = Counter(nodes[at].kind.rstrip("_") for at in left_out)
        names = ", ".join(f"{kind} ({count})" if count > 1 else kind for kind, count in counts.items())
        missing, total = sum(map(size, left_out)), sum(map(size, self._ops))
        return f"{missing} of its {total} ops ({missing / total:.1%}) are in no part: {names}"
