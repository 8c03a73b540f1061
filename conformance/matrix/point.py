"""The tensors of a case at one shape. The field names are part of the reference's file format."""

import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance import limits
from conformance.errors import BadInput
from conformance.matrix.values import Fill, Values, generator
from conformance.oracle.expected import Expected
from conformance.precision import Array, Shape, is_float


@dataclass(frozen=True)
class Tensor:
    """An input or weight. It is stored as a recipe and a checksum, or as data where there is no recipe."""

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
        checksum = zlib.crc32(array.tobytes())
        if isinstance(fill, Values):
            tensor = cls(name, shape, dtype, seed, checksum, recipe=fill, data=None)
        else:
            tensor = cls(name, shape, dtype, seed, checksum, recipe=None, data=array)
        vars(tensor)["array"] = array  # fills the cached property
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
class Point:
    """The case at one shape."""

    name: str
    inputs: list[Tensor]
    outputs: list[Expected]
    """Empty until Paddle has computed them."""

    @property
    def input_shapes(self) -> str:
        return ", ".join(f"{tensor.name}={'x'.join(map(str, tensor.shape))}" for tensor in self.inputs)

    @property
    def feeds(self) -> dict[str, Array]:
        return {tensor.name: tensor.array for tensor in self.inputs}


def _draw(fill: Fill, seed: int, shape: Shape, dtype: str) -> Array:
    array = np.asarray(fill(generator(seed), shape))
    if is_float(dtype):  # releases of ml_dtypes disagree on rounding float64 straight to bfloat16
        array = array.astype(np.float32)
    array = array.astype(dtype, order="C")
    if array.shape != shape:
        raise BadInput(f"a fill function gave shape {array.shape} where {shape} was declared")
    return array
