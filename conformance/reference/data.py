"""A reference as plain data. Reading one needs no Paddle."""

import dataclasses
import zlib
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from conformance import archive, limits
from conformance.errors import BadInput
from conformance.matrix.values import Fill, Values, generator
from conformance.precision import Array, Shape, is_float

FORMAT = 1


@dataclass(frozen=True)
class Tensor:
    """An input or weight: a recipe and a checksum, or the data where there is no recipe."""

    name: str
    shape: Shape
    dtype: str
    seed: int
    checksum: int
    recipe: Values | None
    data: Array | None

    @classmethod
    def generate(cls, name: str, shape: Shape, dtype: str, fill: Fill, seed: int) -> "Tensor":
        limits.check_tensor(name, shape)
        array = _draw(fill, seed, shape, dtype)
        recipe, data = (fill, None) if isinstance(fill, Values) else (None, array)
        tensor = cls(name, shape, dtype, seed, zlib.crc32(array.tobytes()), recipe, data)
        vars(tensor)["array"] = array
        return tensor

    @classmethod
    def holding(cls, name: str, array: Array) -> "Tensor":
        return cls(name, array.shape, array.dtype.name, 0, zlib.crc32(array.tobytes()), None, array)

    @cached_property
    def array(self) -> Array:
        array = _draw(self.recipe, self.seed, self.shape, self.dtype) if self.recipe else self.data
        if array is None or zlib.crc32(array.tobytes()) != self.checksum:
            raise BadInput(f"NumPy {np.__version__} does not draw the same {self.name!r} as the reference's host did")
        return array


@dataclass(frozen=True)
class Expected:
    """One output, flattened. docs/budget.md says how the fields become a budget."""

    shape: Shape
    dtype: str
    """What the target's output must have."""
    values: Array
    spread: Array | None = None
    """How far rounding the inputs moves each element. None where the output must be exact."""
    partial: float = 0.0
    """The typical size of a partial sum, before its terms cancel."""
    lean: float = 0.0
    """How far rounding the inputs moves the output as a whole."""
    indices: Array | None = None
    """Where `values` lie in the output, if they are only a sample of it."""
    typical: float | None = None
    """The spread of a typical element, where that is not the RMS of `spread`."""

    def sample(self, count: int) -> "Expected":
        if self.values.size <= count or self.indices is not None:
            return self
        size = self.values.size
        # One from each stretch, so that no region is left out; and the two ends, where mistakes gather.
        chosen = ((np.arange(count) + generator(size).random_sample(count)) * (size / count)).astype(np.int64)
        chosen[[0, -1]] = 0, size - 1
        spread = None if self.spread is None else self.spread[chosen]
        return dataclasses.replace(self, values=self.values[chosen], spread=spread, indices=chosen.astype(np.uint32))


@dataclass(frozen=True)
class Point:
    """The case at one shape."""

    name: str
    inputs: list[Tensor]
    outputs: list[Expected]

    @property
    def feeds(self) -> dict[str, Array]:
        return {tensor.name: tensor.array for tensor in self.inputs}


@dataclass(frozen=True)
class Reference:
    program: bytes
    """Paddle's saved inference program (PIR JSON). It is in float32, as users save theirs."""
    weights: list[Tensor]
    points: list[Point]
    terms: int
    """The length of the longest sum."""
    computed_in: str = "float64"
    unspoiled: bytes | None = None
    """For an invalid case, the packed reference of the valid one that it was made from."""
    transposes: int | None = None
    """The most that the converted graph may hold."""
    legacy: bytes | None = None
    """The `.pdmodel` of a user's model that came as one."""

    @property
    def sequence(self) -> list[Point]:
        """The order of runs. A dynamic engine meets its first shape again, which shows state kept between runs."""
        return self.points if len(self.points) == 1 else [*self.points, self.points[0]]

    def sample(self, count: int) -> "Reference":
        points = [dataclasses.replace(p, outputs=[o.sample(count) for o in p.outputs]) for p in self.points]
        return dataclasses.replace(self, points=points)

    def pack(self, compress: bool = False) -> bytes:
        return archive.pack("reference", FORMAT, dataclasses.asdict(self), compress)

    @classmethod
    def unpack(cls, data: bytes, what: str) -> "Reference":
        def tensor(fields: dict[str, Any]) -> Tensor:
            recipe = fields["recipe"] and Values(**fields["recipe"])
            return Tensor(**{**fields, "shape": tuple(fields["shape"]), "recipe": recipe})

        def point(fields: dict[str, Any]) -> Point:
            outputs = [Expected(**{**output, "shape": tuple(output["shape"])}) for output in fields["outputs"]]
            return Point(fields["name"], [tensor(each) for each in fields["inputs"]], outputs)

        fields = archive.unpack("reference", FORMAT, data, what)
        with archive.reading(what):
            weights, points = [tensor(each) for each in fields["weights"]], [point(each) for each in fields["points"]]
            return cls(**{**fields, "weights": weights, "points": points})


def _draw(fill: Fill, seed: int, shape: Shape, dtype: str) -> Array:
    array = np.asarray(fill(generator(seed), shape))
    if is_float(dtype):  # releases of ml_dtypes disagree on rounding float64 straight to bfloat16
        array = array.astype(np.float32)
    array = array.astype(dtype, order="C")
    if array.shape != shape:
        raise BadInput(f"a fill function gave shape {array.shape} where {shape} was declared")
    return array
