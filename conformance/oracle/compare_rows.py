"""Compares outputs as a set of rows: each row is matched with a candidate, which no other row may then take."""

import math
from collections.abc import Sequence

import numpy as np

from conformance.errors import Finding
from conformance.oracle import budget, rows
from conformance.oracle.accuracy import Measured
from conformance.oracle.budget import Arithmetic
from conformance.oracle.compare_elements import compare_whole
from conformance.oracle.comparison import Comparison
from conformance.oracle.expected import Expected, Rows
from conformance.precision import Array, is_float

# The matching first fits as many rows as it can, then covers the required candidates, and then keeps the order.
_NO_FIT = 1e12
_REQUIRED = -1e8
_MISPLACED = 1e4


def compare_rows(
    comparison: Comparison,
    outputs: Sequence[Array],
    expected: Sequence[Expected],
    wanted: Rows,
    arithmetic: Arithmetic,
    in_run: str,
) -> None:
    numbers = ", ".join(map(str, wanted.outputs))
    where = f"output {numbers}{in_run}" if len(wanted.outputs) == 1 else f"the table of outputs {numbers}{in_run}"
    parts = [expected[index] for index in wanted.outputs]
    found = _table([outputs[index] for index in wanted.outputs], parts, wanted, where)
    own = rows.table([part.values.reshape(part.shape) for part in parts], wanted.axes, wanted.batch)
    count = math.prod(own.shape[:2])
    widths = [part.values.size // count for part in parts]
    is_integer = np.repeat([not is_float(part.dtype) for part in parts], widths)
    allowed = rows.tolerances(wanted, count, is_integer, arithmetic.precision)

    error = np.zeros((count, own.shape[2]))
    for group, of_group in enumerate(found):
        name = f"{where}, group {group}," if len(found) > 1 else where
        at, candidates = _match(comparison, of_group, np.flatnonzero(wanted.group == group), wanted, allowed, name)
        is_own = candidates < count
        error[candidates[is_own]] = budget.finite(of_group[at[is_own]] - wanted.values[candidates[is_own]])
    size = budget.rms(budget.finite(wanted.values[:count, ~is_integer]))
    # A row whose rank has changed went the other way at a near-tie, which the limit on the error leaves out.
    is_whole = (budget.finite(wanted.values[:count]) % 1 == 0).all(0)
    smooth = error * (np.abs(error[:, is_whole]) < 1).all(1, keepdims=True)
    comparison.measured.append(Measured(wanted.outputs[0], where, budget.rms(smooth[:, ~is_integer]), size))
    required = wanted.required[:count]
    comparison.undecided = max(comparison.undecided, 1 - float(required.mean()))
    certain = np.where(required[:, None], allowed[:count], np.inf)
    as_output = rows.as_expected(wanted, arithmetic.precision, count)
    compare_whole(comparison, error.ravel(), certain.ravel(), as_output, arithmetic, where)


def _table(outputs: Sequence[Array], parts: Sequence[Expected], wanted: Rows, where: str) -> Array:
    """Return the engine's rows. Its shapes may differ from Paddle's only in a number of rows that some run had."""
    least, most = wanted.counts
    shapes, own_shapes = [output.shape for output in outputs], [part.shape for part in parts]
    same_rows = all(shape[1:] == own[1:] for shape, own in zip(shapes, own_shapes, strict=True))
    counts = {shape[0] for shape in shapes}
    if shapes != own_shapes and not (least < most and same_rows and len(counts) == 1 and least <= min(counts) <= most):
        near_ties = f"; near-ties allow {least} to {most} rows" if least < most else ""
        raise Finding(
            "shape", f"{where} has shape {_listed(shapes)}, and Paddle's has {_listed(own_shapes)}{near_ties}"
        )
    return rows.table(outputs, wanted.axes, wanted.batch)


def _match(
    comparison: Comparison, found: Array, candidates: Array, wanted: Rows, allowed: Array, where: str
) -> tuple[Array, Array]:
    """Match one group's rows with its candidates, and flag what is wrong. Return the pairs that fit."""
    used = rows.shares(found, wanted.values[candidates], allowed[candidates])
    required = wanted.required[candidates]
    misplaced = np.zeros(used.shape, bool)
    if wanted.places is not None:
        first, last = wanted.places[candidates].T
        place, slack = np.arange(len(found))[:, None], int(len(found) > 8)
        misplaced = required & ((place < first - slack) | (place > last + slack))
    at, partner = rows.assignment(np.where(used <= 1, used**2 + _REQUIRED * required + _MISPLACED * misplaced, _NO_FIT))
    fits = used[at, partner] <= 1
    at, partner = at[fits], partner[fits]
    comparison.budget_used = max(comparison.budget_used, float(used[at, partner].max(initial=0)))

    strays = np.setdiff1d(np.arange(len(found)), at)
    missing = np.setdiff1d(np.flatnonzero(required), partner)
    if len(strays) > wanted.strays:
        stray = strays[0]
        nearest = candidates[_nearest(found[stray], wanted.values[candidates], allowed[candidates])]
        comparison.budget_used = max(comparison.budget_used, float(used[strays].min(1).max()))
        comparison.flag(
            "mismatch",
            f"{where} has {len(strays)} rows of {len(found)} that match none of Paddle's, or only one that is taken\n"
            f"row {stray} is {_shown(found[stray])}, and the nearest of Paddle's is {_shown(wanted.values[nearest])}",
        )
    elif len(missing) > wanted.strays:
        example = _shown(wanted.values[candidates[missing[0]]])
        comparison.flag("mismatch", f"{where} lacks {len(missing)} rows that are not near the cut, such as {example}")
    elif (out_of_order := np.flatnonzero(misplaced[at, partner])).size > wanted.strays:
        assert wanted.places is not None
        row, (first, last) = at[out_of_order[0]], wanted.places[candidates[partner[out_of_order[0]]]]
        comparison.flag(
            "mismatch",
            f"{where} has the right rows, but {out_of_order.size} of them in the wrong order\n"
            f"row {row} is {_shown(found[row])}, which belongs at a place from {first} to {last}",
        )
    return at, candidates[partner]


def _nearest(row: Array, candidates: Array, allowed: Array) -> int:
    """Return the candidate that agrees with the row in the most columns."""
    shares = np.nan_to_num(np.abs(candidates - row) / np.maximum(allowed, 1e-300), nan=np.inf)
    return int(np.argmin(np.minimum(shares, 2).sum(1)))


def _shown(row: Array) -> str:
    return "[" + ", ".join(f"{each:.6g}" for each in row[:12]) + (", ...]" if len(row) > 12 else "]")


def _listed(shapes: Sequence[tuple[int, ...]]) -> str:
    return " and ".join(map(str, shapes))
