"""Generates each op's covering array, so that an edit to its axes adds rows and keeps the existing ones.

A generator rearranges every row when an axis gains a value. So the rows are kept in a lock file, and generation
starts from them and adds only what is not yet covered.
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from conformance.cases import triples
from conformance.cases.fingerprint import fingerprint
from conformance.cases.record import TIERS, Op
from conformance.cases.variants.base import INPUT_AXES
from conformance.errors import BadInput
from conformance.system import limits, outputs
from conformance.system.archive import check_format
from conformance.system.outputs import kinds

FORMAT = 2
"""Version 2 added the line `added`. A file that needs no such line is still written as version 1."""

Rows = dict[tuple[str, ...], str]
"""Maps each row, which has a label for each axis, to the lowest tier that includes it."""


def rows(op: Op, lock: Path) -> Rows:
    """Return the rows in the lock file, and any more that are needed because the record has changed since."""
    stamp, locked = _read_lock(op, lock)
    return locked if stamp == _stamp(op) else _extend(op, locked)


def is_current(op: Op, lock: Path) -> bool:
    """Return whether the lock file was written for the record's present axes and constraints."""
    stamp, _ = _read_lock(op, lock)
    return stamp == _stamp(op)


def write(op: Op, lock: Path) -> None:
    """Create the lock file, or bring it up to date."""
    lines = [f"{tier} {'-'.join(row)}" for row, tier in rows(op, lock).items()]
    added = with_added_axes(op, lock).added
    header = [
        "# Written by `conformance lock`.",
        f"format {FORMAT if added else 1}",
        f"stamp {_stamp(op)}",
        "axes " + "-".join(op.axes),
    ]
    if added:
        header.append("added " + " ".join(f"{axis}={first}" for axis, first in added.items()))
    outputs.write(lock, kinds.LOCK, "\n".join([*header, *lines, ""]))


def with_added_axes(op: Op, lock: Path) -> Op:
    """Return the record, with `added` set to the axes that it has gained since it was first locked."""
    header = _read_header(lock)
    if "axes" not in header:
        return op
    locked_axes = header["axes"].split("-")
    recorded = dict(entry.partition("=")[::2] for entry in header.get("added", "").split())
    added = {}
    for axis, labels in op.labels.items():
        if axis not in locked_axes:
            added[axis] = next(iter(labels))
        elif axis in recorded:
            added[axis] = recorded[axis]
    return op if added == op.added else dataclasses.replace(op, added=added)


def values_of(op: Op, row: Mapping[str, str]) -> dict[str, Any]:
    """Return the value of each axis, given its label."""
    return {axis: op.labels[axis][label] for axis, label in row.items()}


def _stamp(op: Op) -> str:
    """Return a hash of the record's axis labels and constraints."""
    for_triples = [list(op.matters)] if triples.attributes(op) else []
    return fingerprint({axis: list(labels) for axis, labels in op.labels.items()}, list(op.require), *for_triples)


def _lines(lock: Path) -> list[str]:
    return limits.read(lock, limits.TEXT_BYTES).decode("utf-8-sig", errors="replace").splitlines()


def _read_header(lock: Path) -> dict[str, str]:
    """Return the lines before the first row, by their first words. `_read_lock` reports what is wrong with a file."""
    header: dict[str, str] = {}
    for line in _lines(lock) if lock.is_file() else ():
        keyword, _, rest = line.strip().partition(" ")
        if keyword in TIERS:
            break
        header[keyword] = rest
    return header


def _read_lock(op: Op, lock: Path) -> tuple[str | None, Rows]:
    """Return the lock file's stamp, and those of its rows that the record still allows.

    An axis that the record has gained since takes its first value.
    """
    if not lock.is_file():
        return None, {}
    header: dict[str, str] = {}
    locked: Rows = {}
    for line_number, line in enumerate(_lines(lock), 1):
        keyword, _, rest = line.strip().partition(" ")
        if keyword in ("format", "stamp", "axes"):
            header[keyword] = rest
            if keyword == "format":
                check_format(int(rest) if rest.isdecimal() else rest, FORMAT, str(lock))
        elif keyword in TIERS and len(header) == 3 and rest.count("-") == header["axes"].count("-"):
            stored = dict(zip(header["axes"].split("-"), rest.split("-"), strict=True))
            row = {axis: stored.get(axis, next(iter(labels))) for axis, labels in op.labels.items()}
            labels_exist = all(label in op.labels[axis] for axis, label in row.items())
            if labels_exist and op.allows(values_of(op, row)):
                locked.setdefault(tuple(row.values()), keyword)
        elif keyword not in ("", "added") and not keyword.startswith("#"):
            raise BadInput(f"{lock}:{line_number}: not a line of a lock file; restore the file from version control")
    return header.get("stamp"), locked


def _extend(op: Op, locked: Rows) -> Rows:
    """Return the locked rows and enough new ones: `smoke` covers every value, `pr` every pair, `nightly` every triple.

    A plugin has a kernel for each dtype, so an op with a plugin gets every pair in each dtype. Any other op also gets
    one row for each value of each attribute. `pr` also covers every triple of attributes.
    """
    if op.only_fixed:
        return {}
    extended = dict(locked)
    dtypes = list(op.labels["dtype"])
    if not op.routes:
        _add_attribute_rows(op, extended)
    _add_covering_rows(op, extended, "smoke", strength=1, dtypes=dtypes)
    if op.routes:
        for dtype in dtypes:
            _add_covering_rows(op, extended, "pr", strength=2, dtypes=[dtype])
    else:
        _add_covering_rows(op, extended, "pr", strength=2, dtypes=dtypes)
    for row in triples.missing_rows(op, [row for row, tier in extended.items() if tier != "nightly"]):
        extended[row] = "pr"
    _add_covering_rows(op, extended, "nightly", strength=3, dtypes=dtypes)
    return extended


def _add_attribute_rows(op: Op, table: Rows) -> None:
    """Add a `pr` row for each value of each attribute, with the first value of every other axis.

    Pairs are not enough, since a coarse dtype, a tiny shape or extreme data in the same row may hide what the attribute
    does.
    """
    first_labels = {axis: next(iter(labels)) for axis, labels in op.labels.items()}
    for axis, labels in op.labels.items():
        if axis in INPUT_AXES:
            continue
        for label in labels:
            labels_by_axis = first_labels | {axis: label}
            row = tuple(labels_by_axis.values())
            if op.allows(values_of(op, labels_by_axis)) and table.get(row) != "smoke":
                table[row] = "pr"


def _add_covering_rows(op: Op, table: Rows, tier: str, strength: int, dtypes: list[str]) -> None:
    """Add rows until those of `tier` and below cover every combination of `strength` values, within `dtypes`."""
    import covertable  # only a host that edits records needs it

    factors = {axis: list(labels) for axis, labels in op.labels.items()}
    factors["dtype"] = dtypes
    existing = [
        dict(zip(factors, row, strict=True))
        for row, row_tier in table.items()
        if TIERS.index(row_tier) <= TIERS.index(tier) and row[0] in dtypes  # the first axis is the dtype
    ]
    generated = covertable.make(
        factors,
        strength=min(strength, len(factors)),
        presets=existing,
        constraints=[_constraint(op, axes, rule) for axes, rule in op.rules],
        salt=f"{op.name} {tier} {dtypes}",
    )
    for labels_by_axis in generated:
        row = tuple(labels_by_axis[axis] for axis in factors)
        table[row] = min(table.get(row, tier), tier, key=TIERS.index)


def _constraint(op: Op, axes: list[str], rule: Callable[..., bool]) -> dict[str, Any]:
    """Return one of the record's `require` rules as a constraint for covertable, which works on labels."""

    def evaluate(row: Mapping[str, str]) -> bool:
        return bool(rule(*(op.labels[axis][row[axis]] for axis in axes)))

    return {"operator": "fn", "requires": axes, "evaluate": evaluate}
