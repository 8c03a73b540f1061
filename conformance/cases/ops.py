"""An op record with one value for each axis as a subject, and the list of a record's subjects."""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from conformance.cases import covering, variant_rows
from conformance.cases.case import Subject, definition_of
from conformance.cases.fingerprint import shared_code_changes
from conformance.cases.record import Invalid, Op
from conformance.cases.setup import POINTS, Setup
from conformance.cases.variants import Excluded
from conformance.cases.variants.base import Make, Variant, listed


@dataclass(eq=False)
class OpSubject(Subject):
    op: Op
    id: str
    axes: Mapping[str, Any]
    tier: str = "pr"
    is_timed: bool = False
    invalid: Invalid | None = None
    variant_index: int | None = None
    """The position of its variant in `op.all_variants`, if it has one."""

    def __post_init__(self) -> None:
        op = self.op
        variant = self.variant = None if self.variant_index is None else op.all_variants[self.variant_index]
        self.name, self.marks, self.is_deep = op.name, op.marks, op.deep
        self.markers = [op.name, *op.marks, *([variant.mark] if variant and variant.mark else [])]
        self.may_refuse, self.is_excluded = bool(variant and variant.may_refuse), isinstance(variant, Excluded)
        self.rounds_once = bool(variant and variant.exact)
        """Whether its data make every step exact but the last rounding, whatever the op."""

    @cached_property
    def has_constant_answer(self) -> bool:  # type: ignore[override]
        if self.variant and (self.variant.constant or self.variant.call):
            return self.variant.constant
        return self.op.has_constant_answer(self.axes)

    @cached_property
    def definition(self) -> str:  # type: ignore[override]
        invalid, unused = self.invalid, self.op.unused_axes(self.axes)
        edits = invalid and (
            sorted(invalid.attributes.items()),
            sorted(invalid.shapes.items()),
            *invalid.weights.items(),
        )
        used = sorted(item for item in self.axes.items() if item[0] not in unused)
        variant = (self.variant.fingerprint,) if self.variant else ()
        return definition_of(self.op.fingerprint_without(unused), used, edits, *shared_code_changes(), *variant)

    @property
    def points(self) -> tuple[str, ...]:
        """Return the names of the shapes at which it runs."""
        usual = POINTS if self.axes["dynamic"] else ("opt",)
        return self.variant.points(usual) if self.variant else usual

    def call(self, point: str, make: Make) -> tuple[Setup, list[Any]]:
        """Call Paddle at one of the shapes, on tensors from `make`. Return the `Setup` and the outputs."""
        variant = self.variant or Variant("plain")
        setup, outputs = variant.run(variant.call or self.op.call, self.axes, point, variant.refilled(make))
        return setup, listed(outputs)

    def runs_on(self, route: str | None) -> bool:
        variant = self.variant or Variant("plain")
        if variant.routes:
            return route in variant.routes
        is_asked_for = variant in self.op.variants and list(self.op.routes) == ["plugin"]  # it has no other route
        return route != "plugin" or variant.is_for_plugins or is_asked_for

    def portable(self) -> dict[str, Any]:
        """Return the fields from which the reference worker rebuilds the subject. It looks the record up by name."""
        # The exception types are left out, since the worker may not be able to import them.
        invalid = dataclasses.replace(self.invalid, raises=()) if self.invalid else None
        return {"id": self.id, "axes": self.axes, "invalid": invalid, "variant_index": self.variant_index}


def subjects(op: Op, lock: Path) -> Iterator[OpSubject]:
    """Yield every subject of the record, in all tiers."""
    op = covering.with_added_axes(op, lock)
    for row, tier in covering.rows(op, lock).items():
        values = covering.values_of(op, dict(zip(op.axes, row, strict=True)))
        yield OpSubject(op, op.id_of(values), values, tier)
    defaults = {axis: axis_values[0] for axis, axis_values in op.axes.items()}
    for fixed in op.fixed:
        for dtype in fixed.dtypes or op.axes["dtype"]:
            values = {**defaults, **fixed.values, "dtype": dtype}
            yield OpSubject(op, f"{op.name}-{dtype}-{fixed.name}", values, fixed.tier, fixed.timed)
    for invalid in op.invalid:
        yield OpSubject(op, f"{op.name}-invalid-{invalid.name}", {**defaults, **invalid.values}, invalid=invalid)
    yield from _of_variants(op)


def _of_variants(op: Op) -> list[OpSubject]:
    """Return the subjects of the record's variants. Of two with one id, the one in the lower tier counts."""
    by_id: dict[str, OpSubject] = {}
    for index, variant in enumerate(op.all_variants):
        for values, tier in variant_rows.rows(op, variant):
            subject = OpSubject(op, variant_rows.id_of(op, variant, values), values, tier, variant_index=index)
            if subject.id not in by_id or not by_id[subject.id].in_tier(tier):
                by_id[subject.id] = subject
    return list(by_id.values())
