"""A pattern of several ops, learned from the programs that its record's cases save.

What is the same in all the cases is part of the pattern, and what differs among them is left open. So a plugin is put
only where its record has tested it. Reshapes are not among its ops: the shapes that the ops read stand for them.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from conformance.convert.fold import fold_constants
from conformance.errors import BadInput
from conformance.precision import Shape
from conformance.program import keeping, model
from conformance.program.model import BOOKKEEPING, Node, Program, Value
from conformance.program.traces import Trace, Traces

Product = list[tuple[str, int]]
"""Axes of the pattern's operands, whose extents are multiplied."""

_RESHAPES = ("flatten", "reshape", "squeeze", "unsqueeze")
_NOT_SETTINGS = (*BOOKKEEPING, keeping.MARK, "infer_flags", "is_test", "place", "stop_gradient")
_MOST_FACTORS = 3


@dataclass
class Read:
    """A tensor that an op of the pattern reads, or that the pattern returns."""

    source: str | tuple[int, int] | None = None
    """The name of an operand, or the number of a step and of its result. It is None for a constant."""
    reshaped: bool = False
    extents: list[list[Product]] = field(default_factory=list)
    """For each axis, the products that its extent equals in every case. With none, it is open."""
    numbers: list[Any] | None = None
    """A constant's elements, unless they are open."""


@dataclass
class Step:
    kind: str
    lengths: list[int]
    """The number of tensors in each of the op's inputs."""
    reads: list[Read]
    attributes: dict[str, Any]


@dataclass
class Operand:
    dtype: str
    is_weight: bool
    extents: list[list[Product]]


@dataclass
class Form:
    """The cases that have the same ops, connected in the same way, on tensors of the same ranks."""

    operands: dict[str, Operand]
    steps: list[Step]
    results: list[Read]


@dataclass
class Pattern:
    name: str
    operands: list[str]
    forms: list[Form]
    """Those with the most ops come first."""


class Producers:
    """The op that computes each value. It folds the program's constants, and still knows the ops that it has folded."""

    def __init__(self, program: Program) -> None:
        self.nodes = list(program.walk())
        self.of = {value: node for node in self.nodes for value in node.outputs}
        fold_constants(program)

    def sources(self, value: Value) -> list[tuple[Value, bool]]:
        """Return `value` and each value that it only copies or reshapes, with whether the shape has changed since."""
        found = [(value, False)]
        while (node := self.of.get(value)) and value is node.outputs[0] and (node.kind in _RESHAPES or _copies(node)):
            value = node.inputs[0]
            is_same = value.shape == found[0][0].shape and value.shape.count(-1) <= 1
            found.append((value, found[-1][1] if _copies(node) else not is_same))
        return found


def _copies(node: Node) -> bool:
    if node.kind == "scale":
        return not node["bias"] and np.array_equal(np.ravel(node.inputs[1].constant), [1])
    if node.kind == "dropout":
        return node["is_test"] and node["mode"] == "upscale_in_train"
    return node.kind in ("assign", "cast", "share_data") and node.inputs[0].dtype == node.outputs[0].dtype


def tensors_of(node: Node) -> tuple[list[Value], list[int]]:
    """Return the tensors that an op reads, and how many each of its inputs has, up to the last that has any."""
    inputs = [each if isinstance(each, list) else [each] if each else [] for each in node.inputs]
    while inputs and not inputs[-1]:
        inputs.pop()
    return list(itertools.chain(*inputs)), list(map(len, inputs))


def settings_of(node: Node) -> dict[str, Any]:
    return {name: value for name, value in node.attributes.items() if name not in _NOT_SETTINGS}


class _Case:
    def __init__(self, trace: Trace) -> None:
        program = model.read(trace.program.encode(), {})
        self._producers = Producers(program)
        program.prune()
        inputs = {value.name: value for value in program.inputs}
        self.operands = {name: inputs[name] for name in trace.operands if name in inputs}
        self.weights = trace.weights
        self.steps = [node for node in program.nodes if len(self._producers.sources(node.outputs[0])) == 1]
        self.tensors = [*(tensors_of(node)[0] for node in self.steps), program.outputs]
        """What each step reads, and then the results."""

    def source(self, value: Value) -> str | tuple[int, int] | None:
        origin = self._producers.sources(value)[-1][0]
        if origin.constant is not None or origin in self.operands.values():
            return origin.name if origin.constant is None else None
        node = self._producers.of[origin]
        return self.steps.index(node), node.outputs.index(origin)

    def is_reshaped(self, value: Value) -> bool:
        return self._producers.sources(value)[-1][1]

    @property
    def outline(self) -> str:
        """Return what the cases of one form share."""
        reads = [[(source := self.source(each), source and each.rank) for each in row] for row in self.tensors]
        operands = [(name, value.dtype, value.rank) for name, value in self.operands.items()]
        return repr((operands, [(node.kind, tensors_of(node)[1]) for node in self.steps], reads))


@cache
def learn(traces: Traces) -> Pattern:
    name, cases = traces.name, list(map(_Case, traces.cases))
    by_outline: dict[str, list[_Case]] = {}
    for case in cases:
        if any(node.blocks for node in case.steps):
            raise BadInput(f"the pattern {name} has a branch or a loop, which a pattern cannot have")
        if not all(isinstance(case.source(value), tuple) for value in case.tensors[-1]):
            raise BadInput(f"the pattern {name} returns a constant or one of its operands. It must compute each result")
        by_outline.setdefault(case.outline, []).append(case)
    fullest_first = sorted(cases, key=lambda case: -len(case.operands))
    operands = list(dict.fromkeys(name for case in fullest_first for name in case.operands))
    forms = sorted(map(_form, by_outline.values()), key=lambda form: -len(form.steps))
    return Pattern(name, operands, forms)


def _form(cases: Sequence[_Case]) -> Form:
    first = cases[0]
    axes = [(name, axis) for name, value in first.operands.items() for axis in range(value.rank)]
    products: dict[Shape, list[Product]] = {}
    for count in range(_MOST_FACTORS + 1):
        for factors in itertools.combinations(axes, count):
            sizes = tuple(math.prod(case.operands[name].shape[axis] for name, axis in factors) for case in cases)
            products.setdefault(sizes, []).append(list(factors))

    def extents(values: Sequence[Value]) -> list[list[Product]]:
        return [products.get(sizes, []) for sizes in zip(*(value.shape for value in values), strict=True)]

    def read(values: Sequence[Value]) -> Read:
        if (source := first.source(values[0])) is not None:
            return Read(source, any(map(_Case.is_reshaped, cases, values)), extents(values))
        numbers = [np.ravel(np.asarray(value.constant)).tolist() for value in values]
        return Read(numbers=numbers[0] if numbers.count(numbers[0]) == len(numbers) else None)

    def operand(name: str) -> Operand:
        """An operand's extent may have to be 1, or equal to one of another operand."""
        found = extents([case.operands[name] for case in cases])
        of_others = [[each for each in axis if not each or (not each[1:] and each[0][0] != name)] for axis in found]
        return Operand(first.operands[name].dtype, name in first.weights, of_others)

    rows = zip(*(case.tensors for case in cases), strict=True)
    *reads, results = [[read(values) for values in zip(*row, strict=True)] for row in rows]
    steps = []
    for number, node in enumerate(first.steps):
        others = [case.steps[number].attributes for case in cases]
        same = {key: value for key, value in settings_of(node).items() if all(each[key] == value for each in others)}
        steps.append(Step(node.kind, tensors_of(node)[1], reads[number], same))
    return Form({name: operand(name) for name in first.operands}, steps, results)
