"""A tensor in a few hundred numbers, from which its distance to another of its size can be estimated.

The elements are laid out in rows, and the rows are added up with random signs. That keeps lengths, so an error in a few
elements shows as well as one in all. It serves to find which tensors of two graphs are the same one.
"""

from collections.abc import Mapping
from functools import cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from conformance.precision import Array, Shape

K = TypeVar("K")

UNRELATED = 0.5
"""Tensors that are nearer than this are meant to be the same one. Unrelated ones are 1 or more apart."""
_WIDTH = 251
"""It gives a distance to about 5%. A prime never lines up with a tensor's own rows."""
_HUGE = 6e4
"""A mask is -1e9 in one graph, and the end of fp16's range or an infinity in another."""


class Sketch(NamedTuple):
    shape: Shape
    sums: Array
    largest: float
    """The largest magnitude. It is infinite if there is a NaN."""
    norm: float

    @classmethod
    def of(cls, array: Array) -> "Sketch":
        flat = np.zeros(-(-array.size // _WIDTH) * _WIDTH, np.float32)
        with np.errstate(over="ignore"):
            flat[: array.size] = array.ravel()
        largest = float(np.nan_to_num(np.abs(flat).max(initial=0), nan=np.inf, posinf=np.inf))
        rows = np.maximum(flat, -_HUGE, out=flat).reshape(-1, _WIDTH)
        rows = rows if largest < np.inf else np.nan_to_num(rows, posinf=_HUGE)
        return cls(array.shape, (_signs(len(rows)) @ rows).astype(np.float64), largest, float(np.linalg.norm(rows)))

    def may_be_rearranged(self, other: "Sketch") -> bool:
        """Return whether the two seem to have the same elements, in whatever order."""
        return bool(np.allclose([self.largest, self.norm], [other.largest, other.norm], rtol=0.01, atol=0))

    @property
    def size(self) -> int:
        return int(np.prod(self.shape))


class Sketches(Generic[K]):
    def __init__(self, sketches: Mapping[K, Sketch]) -> None:
        self._keys: dict[int, list[K]] = {}
        for key, sketch in sketches.items():
            self._keys.setdefault(sketch.size, []).append(key)
        self._sums = {size: np.array([sketches[key].sums for key in keys]) for size, keys in self._keys.items()}

    def distances(self, sketch: Sketch) -> dict[K, float]:
        """Return the relative L2 distance to each that has as many elements."""
        if sketch.size not in self._keys:
            return {}
        sums = self._sums[sketch.size]
        sizes = np.maximum(np.linalg.norm(sums, axis=1), np.linalg.norm(sketch.sums)).clip(1e-300)
        return dict(zip(self._keys[sketch.size], np.linalg.norm(sums - sketch.sums, axis=1) / sizes, strict=True))


@cache
def _signs(count: int) -> Array:
    return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), count)
