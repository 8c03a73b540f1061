"""Chooses the axis values of each variant's cases.

A case has the first value of every axis that it does not name. So its id stays as the record grows, with no lock file.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from conformance.cases.record import Op, label, named_label
from conformance.cases.variants.base import INPUT_AXES, AxisValues, Variant, one_at_a_time

_MOST_CHANGES = 2
"""The number of axes that may leave their first values to satisfy the record's rules."""


def rows(op: Op, variant: Variant) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield the axis values and the tier of each of the variant's cases. Values may come again in `nightly`."""
    defaults = variant.defaults({axis: values for axis, values in op.axes.items() if axis not in op.added})
    if defaults is None:
        return
    combinations = variant.combinations(op.axes)
    tiers = [variant.tier] * len(combinations)
    if variant.widens_in_nightly and not (variant.call or variant.may_refuse):
        attributes = [axis for axis in op.axes if axis not in INPUT_AXES]
        wider = one_at_a_time(op.axes, attributes) + [{"dtype": dtype} for dtype in op.axes["dtype"]]
        wider = [values for values in wider if not values.keys() & variant.values.keys()]
        combinations += wider
        tiers += ["nightly"] * len(wider)
    for combination, tier in zip(combinations, tiers, strict=True):
        if values := _completed(op, variant, defaults, {**variant.values, **combination}):
            yield values, tier


def id_of(op: Op, variant: Variant, values: AxisValues) -> str:
    """Return a case's id. After the dtype and the dynamic extents, it lists the values that are not the first ones."""
    labels = [
        named_label(axis, value)
        for axis, value in values.items()
        if axis in ("dtype", "dynamic") or axis not in op.axes or label(axis, value) != next(iter(op.labels[axis]))
    ]
    return "-".join([op.name, variant.name, *labels])


def _completed(op: Op, variant: Variant, defaults: AxisValues, given: AxisValues) -> dict[str, Any] | None:
    """Return the plainest values of all axes that include `given` and satisfy the rules, or None if there are none."""
    preferred = {axis: values[0] for axis, values in op.axes.items()} | {**defaults, **given}
    rules = [(axes, rule) for axes, rule in op.rules if variant.obeys(rule)]
    free = [axis for axis in op.axes if axis not in given and any(axis in axes for axes, _ in rules)]
    for count in range(_MOST_CHANGES + 1):
        for axes in itertools.combinations(free, count):
            for changes in itertools.product(*(op.axes[axis] for axis in axes)):
                values = preferred | dict(zip(axes, changes, strict=True))
                if all(rule(*(values[axis] for axis in names)) for names, rule in rules):
                    return values
    return None
