"""The statistics behind the gates, as pure functions. docs/drift.md states the method."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from conformance.precision import Array

RUN_NOISE = 0.005
"""The relative noise between whole runs on one machine. The samples within one run cannot reveal it."""
CLEAR_RATIO = 1.2
"""Two builds of one case have differed by up to 7.3%."""


def p_value(old: Sequence[float], new: Sequence[float]) -> float:
    """Return the p-value of Welch's two-sided t-test on the logarithms, with `RUN_NOISE` added to each side."""
    from scipy.special import stdtr

    old_logs = np.log(old)
    new_logs = np.log(new)
    if len(old_logs) < 2 or len(new_logs) < 2:
        return 1.0
    old_mean_variance = old_logs.var(ddof=1) / len(old_logs)
    new_mean_variance = new_logs.var(ddof=1) / len(new_logs)
    total_variance = old_mean_variance + new_mean_variance + 2 * RUN_NOISE**2
    # The Welch-Satterthwaite equation, capped at a million degrees of freedom.
    denominator = old_mean_variance**2 / (len(old_logs) - 1) + new_mean_variance**2 / (len(new_logs) - 1)
    degrees_of_freedom = total_variance**2 / max(denominator, total_variance**2 / 1e6)
    t_statistic = abs(new_logs.mean() - old_logs.mean()) / np.sqrt(total_variance)
    return float(2 * stdtr(degrees_of_freedom, -t_statistic))


def clearly_slower(old: Sequence[float], new: Sequence[float]) -> bool:
    """Return whether all new samples are slower than the old ones, and by `CLEAR_RATIO` on average.

    A t-test loses its power when samples scatter, and this does not. The slowest of each side may be an outlier, and
    is left out.
    """
    before, after = sorted(old)[:-1], sorted(new)[:-1]
    return bool(before and after) and after[0] > before[-1] and bool(np.mean(after) >= CLEAR_RATIO * np.mean(before))


def holm(p_values: Sequence[float], alpha: float) -> list[bool]:
    """Return which p-values are significant by Holm's method, which holds the risk of any false alarm to `alpha`."""
    significant = [False] * len(p_values)
    smallest_first = sorted(range(len(p_values)), key=lambda index: p_values[index])
    for rank, index in enumerate(smallest_first):
        if p_values[index] > alpha / (len(p_values) - rank):
            break
        significant[index] = True
    return significant


_ABRUPT = 0.75
"""A step makes at least this share of the least move in a single run."""


class Move(NamedTuple):
    first: int
    """The index of the first value that has left the old level."""
    last: int
    """That of the first value at the new level."""
    before: float
    after: float


def moves(values: Array, least: float) -> list[Move]:
    """Return where a series moves by `least` or more, at once or by creeping, and then stays for two points."""
    if len(values) < 4 or np.ptp(values) < least:
        return []
    # With normal noise, the median distance between neighbouring points is 0.954 standard deviations.
    noise = float(np.median(np.abs(np.diff(values)))) / 0.954
    # A running median of three removes lone outliers and leaves steps where they are.
    padded = np.concatenate([values[1:2], values, values[-2:-1]])
    smoothed = np.median([padded[:-2], padded[1:-1], padded[2:]], axis=0)
    cuts = _change_points(smoothed, min_score=max(6 * noise, least / 2))
    levels = [np.median(segment) for segment in np.split(smoothed, cuts)]
    ends, found = [0, *cuts, len(values)], []

    def creep(number: int) -> float:
        """Return the direction of a cut that lies in a creep, or 0 for a step."""
        change, jump = levels[number + 1] - levels[number], smoothed[cuts[number]] - smoothed[cuts[number] - 1]
        return 0.0 if abs(change) >= least and abs(jump) >= least * _ABRUPT else float(np.sign(change))

    for direction, group in itertools.groupby(range(len(cuts)), creep):
        numbers = list(group)
        if direction:
            found.append(_creep(smoothed, ends[numbers[0]], ends[numbers[-1] + 2], least))
        else:
            around = (
                (cuts[each], smoothed[max(cuts[each] - 3, 0) : cuts[each]], smoothed[cuts[each] :][:3])
                for each in numbers
            )
            found += [Move(cut, cut, float(np.median(old)), float(np.median(new))) for cut, old, new in around]
    return [move for move in found if move.first == move.last or abs(move.after - move.before) >= least]


def _creep(values: Array, start: int, end: int, least: float) -> Move:
    stretch = values[start:end]
    before, after = float(np.median(stretch[:3])), float(np.median(stretch[-3:]))
    progress, near = (stretch - before) * np.sign(after - before), least / 6
    last = max(int(np.argmax(progress >= abs(after - before) - near)), 2)
    first = int(np.flatnonzero(progress[: last - 1] <= near).max(initial=0)) + 1
    return Move(start + first, start + last, before, after)


def _change_points(values: Array, min_score: float) -> list[int]:
    """Return the indices at which binary segmentation cuts the series, in order.

    It cuts where the means of the two sides differ most significantly, and then searches each side in the same way.
    """
    cuts = []
    segments = [(0, len(values))]
    while segments:
        start, end = segments.pop()
        length = end - start
        if length < 2:
            continue
        left_lengths = np.arange(1, length)
        right_lengths = length - left_lengths
        sums = np.cumsum(values[start:end])
        left_means = sums[:-1] / left_lengths
        right_means = (sums[-1] - sums[:-1]) / right_lengths
        scores = np.abs(left_means - right_means) * np.sqrt(left_lengths * right_lengths / length)
        if scores.max() > min_score:
            cut = start + int(left_lengths[scores.argmax()])
            cuts.append(cut)
            segments += [(start, cut), (cut, end)]
    return sorted(cuts)


def ramp_start(values: Sequence[float]) -> int:
    """Return the index of the first raised value, from the best fit of a level that turns into a straight ramp."""
    places, centred = np.arange(len(values)), np.asarray(values) - np.mean(values)

    def explained(first: int) -> float:
        ramp = np.maximum(places - first + 1, 0)
        return float(centred @ ramp / np.std(ramp))

    return max(range(1, len(values)), key=explained, default=0)
