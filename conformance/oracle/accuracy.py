"""The second question that is asked of a user's model: is its error small, whatever rounding explains?"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

MAX_ERROR = {"fp32": 0.001, "tf32": 0.02, "fp16": 0.02, "bf16": 0.05}
"""The default limits on an output's relative L2 error. docs/measurements.md has the models that they come from."""
_LEAST_SCALE = 0.1
"""An output is measured against at least this share of its size in the run where it is largest. So a detector's
answer to a blank page, which is zero but for noise, is held to the scale of its other answers."""
_LEAST_PROBABILITY = 0.01
"""A sigmoid's output is measured against at least this. Where it says "no" everywhere, its digits mean nothing."""


class Measured(NamedTuple):
    """One floating-point output in one run."""

    output: int
    where: str
    error: float
    size: float
    """The RMS of the errors, and of Paddle's values."""


def usual_limit(dtype: str, is_quantized: bool) -> float:
    """In any dtype, a rounding can move a quantized value by a step of 8 bits, which is as coarse as bf16."""
    return MAX_ERROR["bf16" if is_quantized else dtype]


def scales(measured: Sequence[Measured], probabilities: Collection[int]) -> list[float]:
    """Return the size against which each error is measured."""
    least = dict.fromkeys(probabilities, _LEAST_PROBABILITY)
    for each in measured:
        least[each.output] = max(least.get(each.output, 0), _LEAST_SCALE * each.size)
    return [max(each.size, least[each.output]) for each in measured]


def too_large(where: str, error: float, limit: float, dtype: str) -> str:
    return (
        f"{where} differs from Paddle's by {percent(error)} (relative L2), and the limit is {percent(limit)}. Rounding "
        f"to {dtype} explains that, but the answer is no longer the same. If it is close enough for you, raise "
        "--max-error"
    )


def percent(share: float) -> str:
    return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"
