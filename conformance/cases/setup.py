"""What an op record is handed: the case's axis values, and ways to declare its tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from conformance.cases.values import Fill, integers, normal
from conformance.precision import PRECISIONS, Shape, is_float

POINTS = ("min", "opt", "max", "odd")
"""The shapes at which a dynamic case runs. A static case has only `opt`."""


@dataclass(frozen=True)
class Declared:
    name: str
    shape: Shape
    dtype: str
    fill: Fill
    is_weight: bool
    coordinate: int | None = None
    sampled: int | None = None


class Setup:
    """The axis values are attributes: `case.kernel`."""

    def __init__(self, values: Mapping[str, Any], point: str, make: Callable[[Declared], Any]) -> None:
        self._values = values
        self._point = point
        self._make = make
        self.terms = 0
        self.most_transposes: int | None = None

    def __getattr__(self, axis: str) -> Any:
        try:
            return self._values[axis]
        except KeyError:
            raise AttributeError(f"the record has no axis {axis!r}; its axes are {', '.join(self._values)}") from None

    def extent(self, letter: str, size: int, least: int = 1) -> int:
        """Return `size` if the extent `letter` is static in this case, and otherwise its value at the current shape."""
        if letter not in self.dynamic:
            return size
        return {"min": min(least, size), "opt": size, "max": size + 3, "odd": size + 1 + size % 2}[self._point]

    def dims(self, shape: Sequence[int], least: int = 1, still: Sequence[int] = ()) -> Shape:
        """Return `shape` with its first extent varying under the letter `n`, and the others under `d`.

        An extent of 1 stays static, as do those of the axes in `still`.
        """
        held = {axis % len(shape) for axis in still}
        return tuple(
            size if size == 1 or axis in held else self.extent("d" if axis else "n", size, least)
            for axis, size in enumerate(shape)
        )

    def input(
        self,
        name: str,
        shape: Sequence[int],
        fill: Fill | None = None,
        *,
        dtype: str | None = None,
        coordinate: int | None = None,
        sampled: int | None = None,
    ) -> Any:
        """Declare an input of the engine, in the case's dtype unless `dtype` names an integer type or bool.

        `coordinate=E` says that the values are added to positions of up to E pixels. Those sums must be taken in
        fp32 whatever the case's dtype, and the budget allows for just that. `sampled=E` says that the tensor is
        interpolated at such positions, which the op works out for itself.
        """
        dtype = dtype or self._storage()
        return self._make(Declared(name, tuple(shape), dtype, fill or _usual(dtype), False, coordinate, sampled))

    def weight(self, name: str, shape: Sequence[int], fill: Fill | None = None) -> Any:
        """Declare a parameter of the model."""
        return self._make(Declared(name, tuple(shape), self._storage(), fill or _usual(self._storage()), True))

    def sums(self, terms: int) -> None:
        """Say that an output element is a sum of this many terms, so that the budget allows for accumulating them."""
        self.terms = max(self.terms, terms)

    def transposes(self, most: int) -> None:
        """Say how many transposes the converted graph may hold."""
        self.most_transposes = most

    def _storage(self) -> str:
        return PRECISIONS[self.dtype].storage if self.dtype in PRECISIONS else self.dtype


def _usual(dtype: str) -> Fill:
    return normal() if is_float(dtype) else integers(0, 2) if dtype == "bool" else integers(-9, 10)
