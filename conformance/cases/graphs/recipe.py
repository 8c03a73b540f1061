"""A drawn graph as plain data: a list of steps, each of which calls one record on the results of earlier ones."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.cases.graphs.subjects import GeneratedGraph
from conformance.cases.lazy import F, paddle
from conformance.cases.record import Op
from conformance.cases.setup import POINTS, Declared, Setup
from conformance.cases.values import Values
from conformance.cases.variants.base import Make, listed

ExtentKey = tuple[str, int]
"""The letter and the size with which a record calls `Setup.extent`."""


@dataclass(frozen=True)
class Step:
    record: str
    values: Mapping[str, Any]
    label: int = 0
    """Ends the names of the tensors that the step declares."""
    operands: Mapping[str, int] = field(default_factory=dict)
    """For the record's inputs that are earlier results, the position of each among all results."""
    extents: Mapping[ExtentKey, Mapping[str, int]] = field(default_factory=dict)
    """The size that the record is given for each extent that it asks for, at each of the graph's shapes."""
    resized: Mapping[str, Mapping[int, int]] = field(default_factory=dict)
    """For tensors whose size the record has written in, a new extent along some axes."""
    gain: float = 1.0
    """Scales the step's filters and matrices."""
    weights_label: int | None = None
    """The label of an earlier step whose weights this one shares."""
    squashed: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """For inputs that must lie in a range, that range. A sigmoid and a scale bring them into it."""
    copies: bool = False
    """Whether the op overwrites an input, so that it must get copies."""

    def apply(self, record: Op, point: str, results: Sequence[Any] | Mapping[int, Any], make: Make) -> list[Any]:
        """Call the record, and return its results."""

        def tensor(declared: Declared) -> Any:
            if declared.name not in self.operands:
                return make(self._own(declared))
            operand = results[self.operands[declared.name]]
            if declared.name in self.squashed:
                low, high = self.squashed[declared.name]
                return paddle.scale(F.sigmoid(operand), high - low, low)
            return paddle.assign(operand) if self.copies else operand

        sizes = {key: by_point[point] for key, by_point in self.extents.items()}
        return listed(record.call(GivenExtents(self.values, sizes, tensor)))

    def _own(self, declared: Declared) -> Declared:
        """Return a tensor that the step adds to the graph, with its name and its shape there."""
        shares = declared.is_weight and self.weights_label is not None
        resized = self.resized.get(declared.name, {})
        shape = tuple(resized.get(axis, extent) for axis, extent in enumerate(declared.shape))
        fill = declared.fill
        if declared.is_weight and len(shape) > 1 and isinstance(fill, Values) and fill.distribution == "normal":
            fill = Values("normal", tuple(self.gain * each for each in fill.parameters))
        name = f"{declared.name}_{self.weights_label if shares else self.label}"
        return dataclasses.replace(declared, name=name, shape=shape, fill=fill)


class GivenExtents(Setup):
    """A `Setup` whose extents are those of a tensor that already exists. Any other extent is static."""

    def __init__(self, values: Mapping[str, Any], sizes: Mapping[ExtentKey, int], make: Make) -> None:
        super().__init__(values, "opt", make)
        self._sizes = sizes

    def extent(self, letter: str, size: int, least: int = 1) -> int:
        return self._sizes.get((letter, size), size)


@dataclass(frozen=True)
class Recipe:
    steps: Sequence[Step]
    outputs: Sequence[int]
    """The positions of the graph's outputs among all results."""


@dataclass(frozen=True)
class DrawnGraph:
    """A graph with its recipe. Like an op's subject, it can be traced and given a reference."""

    graph: GeneratedGraph
    recipe: Recipe
    records: Mapping[str, Op]
    variant = None

    @property
    def points(self) -> tuple[str, ...]:
        return POINTS if self.graph.draw.dynamic else ("opt",)

    def call(self, point: str, make: Make) -> tuple[Setup, list[Any]]:
        declared: dict[str, Any] = {}

        def make_once(tensor: Declared) -> Any:
            if tensor.name not in declared:
                declared[tensor.name] = make(tensor)
            return declared[tensor.name]

        results: list[Any] = []
        for step in self.recipe.steps:
            results += step.apply(self.records[step.record], point, results, make_once)
        return Setup(self.graph.axes, point, make), [results[position] for position in self.recipe.outputs]
