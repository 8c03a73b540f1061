"""The second question that is asked of a user's model: is its error small, whatever rounding explains?"""

from collections.abc import Sequence
from typing import NamedTuple

MAX_ERROR = {"fp32": 0.001, "tf32": 0.02, "fp16": 0.02, "bf16": 0.05}
"""The default limits on an output's relative L2 error. docs/measurements.md has the models that they come from."""
_LEAST_SCALE = 0.1
"""An output is measured against at least this share of its size in the run where it is largest. So a detector's
answer to a blank page, which is zero but for noise, is held to the scale of its other answers."""


class Measured(NamedTuple):
    """One floating-point output in one run."""

    output: int
    where: str
    error: float
    size: float
    """The RMS of the errors, and of Paddle's values."""


def worst(measured: Sequence[Measured]) -> tuple[float, str]:
    """Return the largest relative L2 error, and where it is."""
    scales: dict[int, float] = {}
    for each in measured:
        scales[each.output] = max(scales.get(each.output, 0), _LEAST_SCALE * each.size)
    errors = [(each.error / size, each.where) for each in measured if (size := max(each.size, scales[each.output]))]
    return max(errors, default=(0.0, ""))


def percent(share: float) -> str:
    return f"{float(f'{100 * share:.2g}'):g}%"
