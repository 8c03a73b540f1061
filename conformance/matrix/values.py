"""How a case's tensors are filled: recipes that any host can replay from a seed."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformance.precision import Array, Shape


@dataclass(frozen=True)
class Values:
    """One of NumPy's distributions, by the name of its method, with its parameters."""

    distribution: str
    parameters: tuple[float, ...]

    def __call__(self, random: np.random.RandomState, shape: Shape) -> Array:
        return np.asarray(_DISTRIBUTIONS[self.distribution](random, *self.parameters, size=shape))


Fill = Callable[[np.random.RandomState, Shape], Array]
"""A `Values`, which travels as a seed, or any function of the same form, whose result travels as data."""

_DISTRIBUTIONS: dict[str, Callable[..., object]] = {
    "normal": np.random.RandomState.normal,
    "uniform": np.random.RandomState.uniform,
    "randint": np.random.RandomState.randint,
}


def normal(std: float = 1.0, mean: float = 0.0) -> Values:
    return Values("normal", (mean, std))


def uniform(low: float, high: float) -> Values:
    return Values("uniform", (low, high))


def integers(low: int, high: int) -> Values:
    """From `low` up to, but not including, `high`."""
    return Values("randint", (low, high))


def seed_of(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:6], "little")


def generator(seed: int) -> np.random.RandomState:
    """NumPy freezes the streams of `RandomState` and PCG64 across releases, but not those of `Generator`."""
    return np.random.RandomState(np.random.PCG64(seed))
