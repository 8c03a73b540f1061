"""Finds the rows that the `pr` tier needs in order to have every triple of an op's attribute values."""

import itertools
import math
from collections.abc import Iterable, Iterator

import numpy as np

from conformance.cases.record import Op
from conformance.cases.values import generator
from conformance.cases.variants.base import INPUT_AXES
from conformance.precision import Array

Row = tuple[str, ...]
"""A label for each axis."""

_SIZE_AXES = ("batch", "channels", "size")
_MOST_CANDIDATES = 2**16
"""An op with more combinations of attribute values than this gets a sample of them to choose from."""


def attributes(op: Op) -> list[str]:
    """Return the axes whose triples count: those that vary and do not describe the inputs, if there are three."""
    axes = [axis for axis, values in op.axes.items() if axis not in (*INPUT_AXES, *_SIZE_AXES) and len(values) > 1]
    return axes if len(axes) >= 3 else []


def missing_rows(op: Op, rows: Iterable[Row]) -> Iterator[Row]:
    """Yield rows until every triple is in one that would show a fault in it. Each adds as many triples as it can."""
    if not attributes(op):
        return
    candidates = [row for row in _candidates(op) if shows_faults(op, row)]
    triples = _numbered_triples(op, candidates)
    covered = _numbered_triples(op, [row for row in rows if shows_faults(op, row)])
    is_missing = np.ones(max(triples.max(initial=0), covered.max(initial=0)) + 1, bool)
    is_missing[covered] = False
    while (gains := is_missing[triples].sum(axis=1)).any():
        best = int(gains.argmax())
        is_missing[triples[best]] = False
        yield candidates[best]


def shows_faults(op: Op, row: Row) -> bool:
    """Return whether the row is allowed, has the first kind of data, and has no hidden value."""
    labels = dict(zip(op.axes, row, strict=True))
    if "data" in labels and labels["data"] != next(iter(op.labels["data"])):
        return False
    values = {axis: op.labels[axis][label] for axis, label in labels.items()}
    return op.allows(values) and all(rule(*(values[axis] for axis in axes)) for axes, rule in op.matters_rules)


def _candidates(op: Op) -> Iterable[Row]:
    """Return combinations of the attributes' values, with the first value of every other axis."""
    varied = attributes(op)
    choices = [list(labels) if axis in varied else list(labels)[:1] for axis, labels in op.labels.items()]
    if math.prod(map(len, choices)) <= _MOST_CANDIDATES:
        return itertools.product(*choices)
    random = generator(0)
    return zip(*(random.choice(labels, _MOST_CANDIDATES).tolist() for labels in choices), strict=True)


def _numbered_triples(op: Op, rows: list[Row]) -> Array:
    """Return a number for each triple of attribute values in each row. Equal triples have equal numbers."""
    columns = {}
    for position, (axis, labels) in enumerate(op.labels.items()):
        indices = {label: index for index, label in enumerate(labels)}
        columns[axis] = np.array([indices[row[position]] for row in rows], np.int64)
    numbers = []
    first_number = 0
    for axes in itertools.combinations(attributes(op), 3):
        sizes = [len(op.axes[axis]) for axis in axes]
        numbers.append(first_number + np.ravel_multi_index([columns[axis] for axis in axes], sizes))
        first_number += math.prod(sizes)
    return np.stack(numbers, axis=1)
