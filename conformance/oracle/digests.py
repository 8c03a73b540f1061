"""What is kept of each of many runs: enough to measure its error, in a few kilobytes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from conformance.errors import Finding
from conformance.oracle import budget, whole
from conformance.oracle.accuracy import Measured
from conformance.oracle.budget import Arithmetic
from conformance.oracle.expected import Expected
from conformance.oracle.tasks import Said, Task
from conformance.precision import Array, Shape, is_float

_LENGTH = 512
"""So many signed sums give an output's L2 error to about 6%, even if all of it is in a few elements."""


@dataclass(frozen=True)
class Sketch:
    """For floats, the sums of blocks of elements with random signs. For integers, evenly spaced elements."""

    shape: Shape
    numbers: Array
    size: float
    """The RMS of floats."""


@dataclass(frozen=True)
class Digest:
    sketches: list[Sketch]
    said: Said


def digest(outputs: Sequence[Array], task: Task) -> Digest:
    with np.errstate(all="ignore"):
        wide = [each.astype(np.float32, copy=False) if is_float(each.dtype.name) else each for each in outputs]
        return Digest(list(map(_sketch, wide)), task.read(wide))


def errors(paddles: Digest, own: Digest, name: str) -> list[Measured]:
    """Return the error of each output: its RMS for floats, and the share that differ for integers."""
    if len(own.sketches) != len(paddles.sketches):
        raise Finding("shape", f"there are {len(own.sketches)} outputs, and Paddle has {len(paddles.sketches)}")
    found = []
    for index, (first, second) in enumerate(zip(paddles.sketches, own.sketches, strict=True)):
        if first.shape != second.shape:
            error = math.inf
        elif first.numbers.dtype.kind == "f":
            # A value that is not finite must meet one in the same block.
            both_lost = ~np.isfinite(first.numbers) & ~np.isfinite(second.numbers)
            with np.errstate(invalid="ignore"):
                squares = np.square(first.numbers.astype(np.float64) - second.numbers)[~both_lost].sum()
            error = math.sqrt(np.nan_to_num(squares, nan=math.inf, posinf=math.inf) / max(math.prod(first.shape), 1))
        else:
            error = np.count_nonzero(first.numbers != second.numbers) / max(first.numbers.size, 1)
        found.append(Measured(index, name, error, first.size))
    return found


def explained(expected: Expected, arithmetic: Arithmetic) -> float | None:
    """Return the largest such error that rounding explains, or None where a single tie can make any error."""
    if expected.is_labels and expected.variation:
        return whole.noise(np.zeros(min(expected.values.size, _LENGTH)), expected, arithmetic.precision)[1]
    if expected.kind == "budget":
        return budget.rms(budget.finite(budget.per_element(expected, arithmetic)))
    return None


def _sketch(output: Array) -> Sketch:
    flat, step = output.ravel(), max(math.ceil(output.size / _LENGTH), 1)
    if flat.dtype.kind != "f":
        return Sketch(output.shape, flat[::step].astype(np.int64), 1.0)
    sums = np.add.reduceat(flat * _signs(flat.size), np.arange(0, flat.size, step)) if flat.size else flat
    size = math.sqrt(np.einsum("i,i", flat, flat) / max(flat.size, 1))
    return Sketch(output.shape, sums, size if math.isfinite(size) else budget.rms(budget.finite(flat)))


def _signs(count: int) -> Array:
    return _signs_up_to(1 << count.bit_length())[:count]


@lru_cache(4)
def _signs_up_to(count: int) -> Array:
    """They come from the generator's raw bits, which are the same in every release of NumPy."""
    bits = np.unpackbits(np.random.PCG64(0).random_raw(count // 64 + 1).view(np.uint8))
    return bits.astype(np.float32) * 2 - 1
