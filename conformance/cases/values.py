"""How a case's tensors are filled: recipes that any host can replay from a seed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformance.precision import Array, Shape


@dataclass(frozen=True)
class Values:
    """A distribution, by its name, with its parameters."""

    distribution: str
    parameters: tuple[bool | int | float, ...]

    def __call__(self, random: np.random.RandomState, shape: Shape) -> Array:
        return np.asarray(_DISTRIBUTIONS[self.distribution](random, *self.parameters, size=shape))


Fill = Callable[[np.random.RandomState, Shape], Array]
"""A `Values`, which travels as a seed, or any function of the same form, whose result travels as data."""


def _late_extremes(random: np.random.RandomState, scale: float, size: Shape) -> Array:
    array = random.uniform(-1, 1, size)
    for row in array.reshape(-1, size[-1]):
        # The positions are odd, because a float that is too narrow for them rounds them to even ones.
        positions = size[-1] // 2 * 2 - 1 - 2 * random.permutation(32)[:8]
        row[positions] = np.array([-5, -4, -3, -2, 3, 5, 7, 9]) + random.uniform(0, 0.5, 8)
    return array * scale


def _late_exception(random: np.random.RandomState, usual: float, size: Shape) -> Array:
    array = np.full(size, bool(usual))
    for row in array.reshape(-1, size[-1])[::2]:
        row[-random.randint(1, 64)] = not usual
    return array


_DISTRIBUTIONS: dict[str, Callable[..., object]] = {
    "normal": np.random.RandomState.normal,
    "uniform": np.random.RandomState.uniform,
    "randint": np.random.RandomState.randint,
    "late_extremes": _late_extremes,
    "late_exception": _late_exception,
}


def normal(std: float = 1.0, mean: float = 0.0) -> Values:
    return Values("normal", (mean, std))


def uniform(low: float, high: float) -> Values:
    return Values("uniform", (low, high))


def integers(low: int, high: int) -> Values:
    """From `low` up to, but not including, `high`."""
    return Values("randint", (low, high))


def late_extremes(scale: float = 1.0) -> Values:
    """From `-scale` to `scale`, with the four smallest and four largest of each row among its last 64 elements."""
    return Values("late_extremes", (scale,))


def late_exception(usual: bool) -> Values:
    """Booleans that equal `usual`, except for one among the last 64 elements of every other row."""
    return Values("late_exception", (int(usual),))


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6], "little")


def generator(seed: int) -> np.random.RandomState:
    """NumPy freezes the streams of `RandomState` and PCG64 across releases, but not those of `Generator`."""
    return np.random.RandomState(np.random.PCG64(seed))
