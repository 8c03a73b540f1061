"""Covering arrays that only grow.

A generator rearranges every row when an axis gains a value. So the rows are kept in a lock file, and generation
starts from them and adds only what is not yet covered.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from conformance.archive import check_format
from conformance.errors import BadInput
from conformance.matrix.fingerprint import fingerprint
from conformance.matrix.record import TIERS, Op

FORMAT = 1
_CIRCUMSTANCES = ("dtype", "dynamic", "shape", "data")

Rows = dict[tuple[str, ...], str]
"""A label for each axis, and the lowest tier that holds the row."""


def rows(op: Op, lock: Path) -> Rows:
    """The rows in `lock`, and those that the record has come to need since."""
    stamp, locked = _read(op, lock)
    return locked if stamp == _stamp(op) else _extend(op, locked)


def is_current(op: Op, lock: Path) -> bool:
    return _read(op, lock)[0] == _stamp(op)


def write(op: Op, lock: Path) -> None:
    lines = [f"{tier} {'-'.join(row)}" for row, tier in rows(op, lock).items()]
    header = [
        "# Written by `conformance lock`.",
        f"format {FORMAT}",
        f"stamp {_stamp(op)}",
        "axes " + "-".join(op.axes),
    ]
    lock.write_text("\n".join([*header, *lines, ""]), encoding="utf-8")


def values_of(op: Op, row: Mapping[str, str]) -> dict[str, Any]:
    return {axis: op.labels[axis][label] for axis, label in row.items()}


def _stamp(op: Op) -> str:
    return fingerprint({axis: list(labels) for axis, labels in op.labels.items()}, list(op.require))


def _read(op: Op, lock: Path) -> tuple[str | None, Rows]:
    if not lock.is_file():
        return None, {}
    header: dict[str, str] = {}
    found: Rows = {}
    for number, line in enumerate(lock.read_text(encoding="utf-8-sig").splitlines(), 1):
        key, _, rest = line.strip().partition(" ")
        if key in ("format", "stamp", "axes"):
            header[key] = rest
            if key == "format":
                check_format(int(rest) if rest.isdecimal() else rest, FORMAT, str(lock))
        elif key in TIERS and len(header) == 3 and rest.count("-") == header["axes"].count("-"):
            stored = dict(zip(header["axes"].split("-"), rest.split("-"), strict=True))
            row = {axis: stored.get(axis, next(iter(labels))) for axis, labels in op.labels.items()}
            if all(row[axis] in op.labels[axis] for axis in row) and op.allows(values_of(op, row)):
                found.setdefault(tuple(row.values()), key)
        elif key and not key.startswith("#"):
            raise BadInput(f"{lock}:{number}: not a line of a lock file; restore the file from version control")
    return header.get("stamp"), found


def _extend(op: Op, locked: Rows) -> Rows:
    """`smoke` has every value, `pr` every pair of values, and `nightly` every triple.

    A plugin has a kernel for each dtype, so an op with one gets every pair in each dtype. Any other op has each of its
    attributes' values also with the first value of every other axis: in a pair, a coarse dtype, a tiny shape or extreme
    data may hide what the attribute does.
    """
    if op.only_fixed:
        return {}
    import covertable  # only a host that edits records needs it

    def constraint(axes: list[str], rule: Callable[..., bool]) -> dict[str, Any]:
        return {
            "operator": "fn",
            "requires": axes,
            "evaluate": lambda row: bool(rule(*(op.labels[a][row[a]] for a in axes))),
        }

    grown = dict(locked)
    factors = {axis: list(labels) for axis, labels in op.labels.items()}
    for axis in () if op.routes else [axis for axis in factors if axis not in _CIRCUMSTANCES]:
        for label in factors[axis]:
            plain = {name: labels[0] for name, labels in factors.items()} | {axis: label}
            if op.allows(values_of(op, plain)) and grown.get(tuple(plain.values())) != "smoke":
                grown[tuple(plain.values())] = "pr"
    steps = [
        ("smoke", 1, factors["dtype"]),
        *(("pr", 2, each) for each in ([[d] for d in factors["dtype"]] if op.routes else [factors["dtype"]])),
        ("nightly", 3, factors["dtype"]),
    ]
    for tier, strength, dtypes in steps:
        held = [row for row, at in grown.items() if TIERS.index(at) <= TIERS.index(tier) and row[0] in dtypes]
        for made in covertable.make(
            {**factors, "dtype": dtypes},
            strength=min(strength, len(factors)),
            presets=[dict(zip(factors, row, strict=True)) for row in held],
            constraints=[constraint(*rule) for rule in op.rules],
            salt=f"{op.name} {tier} {dtypes}",
        ):
            row = tuple(made[axis] for axis in factors)
            grown[row] = min(grown.get(row, tier), tier, key=TIERS.index)
    return grown
