"""The statistics behind the gates, as pure functions. docs/drift.md states the method."""

from collections.abc import Sequence

import numpy as np

from conformance.precision import Array

RUN_NOISE = 0.005
"""How far a whole run may sit from another on one machine. Its own samples cannot show that."""


def p_value(old: Sequence[float], new: Sequence[float]) -> float:
    """Welch's two-sided t-test on the logarithms, with `RUN_NOISE` added to each side."""
    from scipy.special import stdtr

    sides = [np.log(samples) for samples in (old, new)]
    if min(map(len, sides)) < 2:
        return 1.0
    variances = [side.var(ddof=1) / len(side) for side in sides]
    total = sum(variances) + 2 * RUN_NOISE**2
    doubt = sum(variance**2 / (len(side) - 1) for variance, side in zip(variances, sides, strict=True))
    freedom = total**2 / max(doubt, total**2 / 1e6)
    return float(2 * stdtr(freedom, -abs(sides[1].mean() - sides[0].mean()) / np.sqrt(total)))


def holm(p_values: Sequence[float], alpha: float) -> list[bool]:
    """Which are significant, when the chance of any false alarm among them all must stay under `alpha`."""
    significant = [False] * len(p_values)
    for rank, index in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        if p_values[index] > alpha / (len(p_values) - rank):
            break
        significant[index] = True
    return significant


def steps(values: Array, least: float) -> list[int]:
    """The indices at which a series moves by `least` or more to a level that it then holds for two points.

    Binary segmentation: cut where the means on both sides differ most surely, then search each side.
    """
    if len(values) < 4 or np.ptp(values) < least:
        return []
    noise = float(np.median(np.abs(np.diff(values)))) / 0.954  # the median gap of normal noise, in sigmas
    # A running median of three removes lone outliers and leaves steps where they are.
    padded = np.concatenate([values[1:2], values, values[-2:-1]])
    level = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    found, stretches = [], [(0, len(values))]
    while stretches:
        start, end = stretches.pop()
        if (count := end - start) < 2:
            continue
        left = np.arange(1, count)
        sums = np.cumsum(level[start:end])
        gaps = sums[left - 1] / left - (sums[-1] - sums[left - 1]) / (count - left)
        scores = np.abs(gaps) * np.sqrt(left * (count - left) / count)
        if scores.max() > max(6 * noise, least / 2):
            found.append(cut := start + int(left[scores.argmax()]))
            stretches += [(start, cut), (cut, end)]
    edges = [0, *sorted(found), len(values)]
    levels = [np.median(level[edges[i] : edges[i + 1]]) for i in range(len(edges) - 1)]
    return [edges[i] for i in range(1, len(levels)) if abs(levels[i] - levels[i - 1]) >= least]
