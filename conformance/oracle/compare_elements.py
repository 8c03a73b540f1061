"""Compares one output element by element, and then as a whole."""

from typing import Any

import numpy as np

from conformance.oracle import blocks, budget, whole
from conformance.oracle.accuracy import Measured
from conformance.oracle.budget import Arithmetic
from conformance.oracle.comparison import LARGEST_SHARE, Comparison
from conformance.oracle.expected import Blocks, Expected
from conformance.precision import Array, Precision, is_float

_MAP_CELLS = 24
_TINY = 1e-12
_FEW_FLIPS, _FLIPPED_SHARE = 2, 0.05
"""So many elements may go the other way at a tie, and not count toward the limit on an output's error."""


def compare_elements(
    comparison: Comparison, output: Array, expected: Expected, arithmetic: Arithmetic, where: str, index: int
) -> None:
    flat, places = np.ascontiguousarray(output).ravel(), expected.places
    actual, wanted = flat[places].astype(np.float64), expected.values.astype(np.float64)
    # NaN must meet NaN, and a value past the dtype's range must become its infinity.
    same = (flat[places] == expected.values) | (np.isnan(actual) & np.isnan(wanted))
    same |= np.isinf(actual) & (actual == expected.values.astype(expected.dtype))
    error, allowed = np.where(same, 0, actual - wanted), budget.per_element(expected, arithmetic)
    # An infinity stands for every value past the range, so one just inside the range may be rounded up to it.
    edge = np.isinf(actual) & np.isfinite(wanted) & (actual * wanted > 0) & ~same
    error[edge] = np.sign(wanted[edge]) * arithmetic.precision.largest - wanted[edge]
    used = np.where(same, 0, np.fmin(np.abs(error) / allowed, LARGEST_SHARE))
    decided = np.ones(places.size, bool)
    if choices := expected.choices:
        decided[choices.at] = False
        used[choices.at[np.abs(actual[choices.at] - choices.values) <= choices.radius]] = 0
        error[choices.at[np.isinf(choices.radius)]] = 0  # any value is right there
        comparison.undecided = max(comparison.undecided, 1 - float(decided.mean()))
    shares = np.zeros(flat.size)
    if expected.indices is not None and np.isfinite(wanted).all():  # outside a sample, only NaN and infinity show
        may_overflow = expected.near_or_past_range.any()
        shares[np.isnan(flat) if may_overflow else ~np.isfinite(flat)] = LARGEST_SHARE
    shares[places] = used

    was_right = comparison.finding is None
    comparison.sampled |= expected.indices is not None
    comparison.unchecked |= expected.indices is not None and expected.blocks is None
    comparison.budget_used = max(comparison.budget_used, float(shares.max()))
    largest = np.abs(np.where(used > 1, error, 0)).max()
    comparison.largest_error = max(comparison.largest_error, float(np.fmin(largest, LARGEST_SHARE)))
    if (off := shares > 1).any():
        found = np.argwhere(off.reshape(output.shape))
        region = ", ".join(f"{low}:{high + 1}" for low, high in zip(found.min(0), found.max(0), strict=True))
        of = f"{flat.size}" if expected.indices is None else f"a sample of {places.size}"
        count = f"{off.sum()} elements of {of}, within [{region}] of shape {output.shape}"
        if is_float(flat.dtype.name) and (flat[off].view(np.uint8) == 0xFF).all():
            comparison.flag("unwritten", f"{where} was never written in {count}")
        if used.max() <= 1:
            first = f"got {float(flat[off][0])} at {found[0].tolist()}, outside the sample; Paddle's output is finite"
            comparison.flag("mismatch", f"{where} is outside its budget in {count}\n{first}")
        worst = int(np.argmax(used))
        place = [int(each) for each in np.unravel_index(places[worst], output.shape)]
        digits = 9 if is_float(expected.dtype) else 19
        lost = int((~np.isfinite(actual) & np.isfinite(wanted) & (used > 1)).sum())
        if lost:
            kind = "NaN" if np.isnan(actual[used > 1]).any() else "infinite"
            what = _not_finite(where, kind, lost, places.size)
        elif expected.spread is None or not np.isfinite(wanted[worst]):
            what = f"{where} differs from Paddle's, where it must be the same"
        else:
            what = (
                f"{where} is off by as much as {abs(error[worst]):.2g}, which is {float(f'{used[worst]:.2g}'):,.10g} "
                f"times what {arithmetic.precision.name} rounding explains ({allowed[worst]:.2g})"
            )
        comparison.flag(
            "mismatch",
            f"{what}\n{where} is outside its budget in {count}\nworst at {place}: got {actual[worst]:.{digits}g}, "
            f"Paddle has {wanted[worst]:.{digits}g}"
            f"{_other_answers(expected, worst)}{_fill_hint(flat[worst : worst + 1])}",
        )

    if expected.blocks:
        _compare_blocks(comparison, output, expected.blocks, where)
    if is_float(expected.dtype):
        flipped = ~decided & (np.abs(error) > allowed)
        are_exceptions = flipped.sum() <= max(_FEW_FLIPS, _FLIPPED_SHARE * flipped.size)
        counted = budget.finite(np.where(flipped & are_exceptions, 0, error))
        comparison.measured.append(
            Measured(index, where, budget.rms(counted), budget.rms(budget.representable(expected)))
        )

    error = budget.finite(np.where(decided, error, 0) if is_float(expected.dtype) else error)
    if choices:  # an error shows in such an element only if it goes past all the right answers
        allowed = allowed.copy()
        np.maximum.at(allowed, choices.at, np.abs(choices.values - wanted[choices.at]) + choices.radius)
    compare_whole(comparison, error, allowed, expected, arithmetic, where, decided)
    if arithmetic.max_error < np.inf and (lost := int((np.isinf(actual) & np.isfinite(wanted)).sum())):
        comparison.flag("inaccurate", _not_finite(where, "infinite", lost, places.size))  # faithful, and of no use
    if was_right and comparison.finding:
        comparison.error_map = _error_map(shares.reshape(output.shape))


def _not_finite(where: str, kind: str, count: int, size: int) -> str:
    return f"{where} is {kind} at {count} of {size} elements, where Paddle has finite values"


def _compare_blocks(comparison: Comparison, output: Array, checksums: Blocks, where: str) -> None:
    used = np.fmin(blocks.shares(np.ascontiguousarray(output).ravel(), checksums), LARGEST_SHARE)
    if used.max() > 1:
        comparison.note_bias(used.max())
        start = int(used.argmax()) * checksums.length
        place = [int(each) for each in np.unravel_index(start, output.shape)]
        comparison.flag(
            "mismatch",
            f"{where} is outside its budget in {(used > 1).sum()} of its {used.size} blocks, of shape {output.shape}\n"
            f"worst are the {checksums.length} elements from {place} on, of which the bundle holds only a checksum",
        )


def compare_whole(
    comparison: Comparison,
    error: Array,
    allowed: Array,
    expected: Expected,
    arithmetic: Arithmetic,
    where: str,
    decided: Array | bool = True,
) -> None:
    """Test the gain, shift and noise of the errors, and note how small an error all the tests could have seen.

    Only the `decided` elements count toward a gain, so a larger one is needed to reach the limit.
    """
    values, precision = budget.representable(expected), arithmetic.precision
    if not expected.is_labels and (size := budget.rms(expected.values[np.isfinite(expected.values)])):
        comparison.error_l2 = max(comparison.error_l2, min(budget.rms(error) / size, LARGEST_SHARE))
    gain, shift, limit = whole.bias(error, expected, arithmetic)
    slices = list(whole.slice_biases(error, expected, precision))
    tests = [_overall_test(gain, shift, limit, where), *(_slice_test(each, where) for each in slices)]
    used, message = max(tests)  # the test that fails by the most describes the error best
    comparison.note_bias(used)
    if used > 1:
        comparison.flag("bias", message)
    _test_noise(comparison, error, expected, precision, where)

    if not values.any():
        return
    # An error may partly cancel the one that is there already, and part of it may be rounded away.
    visible = np.where(values != 0, (allowed + np.abs(error)) / np.abs(values), np.inf)
    last_bit = 0 if expected.spread is None else precision.unit
    name = where.partition(" in run")[0]
    weighted = None if expected.spread is None else whole.Weighted(expected, precision)
    counted = weighted.overall(values * decided)[0] if weighted else 1.0
    if not expected.is_labels:
        least = float(min(visible.min(), (limit + abs(gain)) / max(counted, _TINY))) + last_bit
        comparison.visible[name] = min(comparison.visible.get(name, LARGEST_SHARE), least)
    if (axis := _channel_axis(expected)) is not None:
        of_slices = (each.limit[0] + np.abs(each.found[0]) for each in slices if each.axis == axis)
        in_channel = next(of_slices, np.full(expected.shape[axis], np.inf))
        if weighted:
            in_channel = in_channel / np.maximum(weighted.by_slice(values * decided, axis)[0], _TINY)
        index = list(budget.slices(expected))[axis]
        np.minimum.at(in_channel, index, visible)
        # A channel that is below one rounding of the output as a whole is as good as zero, whatever its factor.
        is_held = np.bincount(index, np.abs(values) > precision.unit * budget.rms(values), in_channel.size) > 0
        comparison.note_channels(name, np.where(is_held, np.fmin(in_channel + last_bit, LARGEST_SHARE), np.nan))


def _overall_test(gain: float, shift: float, limit: float, where: str) -> tuple[float, str]:
    """Return the share of its limit that the output's bias uses, and what to say if that is too much."""
    return max(abs(gain), abs(shift)) / limit, (
        f"{where} is within budget in each element, but as a whole it is scaled by {100 * gain:+.3g}% and shifted by "
        f"{100 * shift:+.3g}% of its mean magnitude; rounding explains up to {100 * limit:.3g}%"
    )


def _slice_test(bias: whole.SliceBias, where: str) -> tuple[float, str]:
    """Return the same for the worst slice along one axis."""
    used = np.abs(bias.found) / bias.limit
    measure, index = np.unravel_index(np.argmax(used), used.shape)
    found, limit = bias.found[measure, index], bias.limit[measure, index]
    how = f"shifted by {100 * found:+.3g}% of its mean magnitude" if measure else f"scaled by {100 * found:+.3g}%"
    return float(used.max()), (
        f"{where} is within budget in each element, but its slice {index} of axis {bias.axis} is {how}; "
        f"rounding explains up to {100 * limit:.3g}%"
    )


def _test_noise(comparison: Comparison, error: Array, expected: Expected, precision: Precision, where: str) -> None:
    level, most = whole.noise(error, expected, precision)
    comparison.note_bias(level / most)
    if level > most and is_float(expected.dtype):
        noise = f"its errors are {level / most:.3g} times as large as rounding explains"
        comparison.flag("noise", f"{where} is within budget in each element, but as a whole {noise}")
    elif level > most:
        noise = f"{100 * level:.3g}% of them differ from Paddle's; rounding explains up to {100 * most:.3g}%"
        comparison.flag("noise", f"each label of {where} could be right, but {noise}")


def _channel_axis(expected: Expected) -> int | None:
    """Return the axis of a model output's channels: the second for images, and otherwise the last."""
    if not expected.variation or not expected.shape or not is_float(expected.dtype):
        return None
    return 1 if len(expected.shape) >= 4 else len(expected.shape) - 1


def _fill_hint(element: Array) -> str:
    """Say so if a wrong element has the bits with which the GPU's buffers were filled before the run."""
    if element.itemsize > 1 and set(element.tobytes()) == {0xFE}:
        return ". Those are the bytes that surround each tensor, so memory outside one was read"
    if element.dtype.kind == "i" and set(element.tobytes()) == {0xFF}:
        return ". Outputs are filled with -1 before a run, so it may never have been written"
    if element.dtype.kind == "b" and element.tobytes() == b"\xff":
        return ". Its byte is 0xFF, with which outputs are filled before a run, so it may never have been written"
    return ""


def _other_answers(expected: Expected, at: int) -> str:
    if expected.choices is None or not (others := expected.choices.values[expected.choices.at == at]).size:
        return ""
    return f"; at a tie or threshold, it may also be {' or '.join(f'{each:.9g}' for each in others[:8])}"


def _error_map(shares: Array) -> dict[str, Any]:
    """Return where the budget is exceeded, in few enough cells to keep in a result.

    `axes` has the worst share along each axis. `plane` has rows of 0 and 1 over the two longest axes, `plane_axes`.
    """
    axes = []
    for axis, extent in enumerate(shares.shape):
        worst = np.moveaxis(shares, axis, 0).reshape(extent, -1).max(1)
        axes.append([float(f"{part.max():.3g}") for part in np.array_split(worst, min(extent, _MAP_CELLS))])
    found: dict[str, Any] = {"shape": list(shares.shape), "axes": axes}
    if shares.ndim >= 2:
        kept = sorted(sorted(range(shares.ndim), key=lambda axis: shares.shape[axis])[-2:])
        off = (shares > 1).any(tuple(axis for axis in range(shares.ndim) if axis not in kept))
        rows = [np.array_split(band, len(axes[kept[1]]), 1) for band in np.array_split(off, len(axes[kept[0]]))]
        found.update(plane_axes=kept, plane=["".join(str(int(cell.any())) for cell in row) for row in rows])
    return found
