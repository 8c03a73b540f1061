"""The tensors of a case at one shape. The field names are part of the reference's file format."""

import hashlib
import zlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformance.cases.values import Fill, Values, generator
from conformance.errors import BadInput
from conformance.oracle.expected import Expected
from conformance.precision import Array, Shape, is_float
from conformance.program import pir
from conformance.system import limits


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

    @property
    def range(self) -> tuple[float, float]:
        """Return the least and the greatest finite value."""
        wide = self.array.astype(np.float32, copy=False)
        low, high = float(wide.min(initial=np.inf)), float(wide.max(initial=-np.inf))
        if np.isfinite([low, high]).all():
            return low, high
        finite = wide[np.isfinite(wide)]
        return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


@dataclass(frozen=True)
class Point:
    """The case at one shape."""

    name: str
    inputs: list[Tensor]
    outputs: list[Expected]
    """Empty until Paddle has computed them."""
    file: str | None = None
    """The user's file that the inputs come from."""

    @property
    def label(self) -> str:
        return self.file or f"the {self.name} shape"

    @property
    def checksum(self) -> int:
        return zlib.crc32(repr([tensor.checksum for tensor in self.inputs]).encode())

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


@dataclass(frozen=True, eq=False)
class FedProgram:
    """A saved program, with its weights and the inputs at which it is checked."""

    program: bytes
    """The program, as PIR JSON."""
    weights: list[Tensor]
    points: list[Point]
    legacy: bytes | None = None
    """The `.pdmodel`, if the model came as one."""
    left_out: str | None = None
    """For a part of a model, what no part covers."""

    @property
    def input_shapes(self) -> str:
        return "; ".join(point.input_shapes for point in self.points)

    def for_paddle(self, part: bytes | None = None) -> tuple[bytes, dict[str, Array], list[dict[str, Array]]]:
        """Return the program, or a part of it, with the weights that it reads and the inputs of each run."""
        used = pir.parameters(program := part or self.program)
        weights = {tensor.name: tensor.array for tensor in self.weights if tensor.name in used}
        return program, weights, [point.feeds for point in self.points]

    @cached_property
    def digest(self) -> str:
        """Return a hash of the program, its weights and all its inputs."""
        hasher = hashlib.sha256(self.program)
        inputs = [tensor for point in self.points for tensor in point.inputs]
        for tensor in [*self.weights, *inputs]:
            hasher.update(repr((tensor.name, tensor.shape, tensor.dtype)).encode() + tensor.array.tobytes())
        return hasher.hexdigest()
