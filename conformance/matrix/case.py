"""Defines configurations and cases, and lists those of an op record with their ids."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from conformance.matrix import covering, variant_rows
from conformance.matrix.fingerprint import shared_code_changes
from conformance.matrix.point import Point, Tensor
from conformance.matrix.record import TIERS, Invalid, Op
from conformance.matrix.setup import POINTS, Setup
from conformance.matrix.values import seed_of
from conformance.matrix.variants import Excluded
from conformance.matrix.variants.base import Make, Variant, listed
from conformance.precision import PRECISIONS, Precision


@dataclass(frozen=True, eq=False)
class ProgramSubject:
    """A saved program, with its weights and the inputs at which it is checked."""

    program: bytes
    """The program, as PIR JSON."""
    weights: list[Tensor]
    points: list[Point]
    legacy: bytes | None = None
    """The `.pdmodel`, if the model came as one."""
    left_out: str | None = None
    """For a part of a model, what no part covers."""
    max_error: float = math.inf
    """The largest relative L2 error that an output may have, whatever rounding explains."""

    @property
    def input_shapes(self) -> str:
        return "; ".join(point.input_shapes for point in self.points)

    @cached_property
    def digest(self) -> str:
        """Return a hash of the program, its weights and all its inputs."""
        hasher = hashlib.sha256(self.program)
        inputs = [tensor for point in self.points for tensor in point.inputs]
        for tensor in [*self.weights, *inputs]:
            hasher.update(repr((tensor.name, tensor.shape, tensor.dtype)).encode() + tensor.array.tobytes())
        return hasher.hexdigest()


@dataclass(frozen=True, eq=False)
class Config:
    """One computation in Paddle: a record with one value for each axis, or a saved program.

    All routes and targets share its reference.
    """

    op: Op
    id: str
    values: Mapping[str, Any]
    tier: str
    timed: bool = False
    invalid: Invalid | None = None
    subject: ProgramSubject | None = None
    """The saved program, if the case has one in place of an op record."""
    variant_index: int | None = None
    """The position of the case's variant in `op.all_variants`, if it has one."""

    @property
    def variant(self) -> Variant | None:
        return None if self.variant_index is None else self.op.all_variants[self.variant_index]

    @property
    def may_refuse(self) -> bool:
        """Return whether a target may refuse the case, though it is valid."""
        return self.variant is not None and self.variant.may_refuse

    @property
    def is_excluded(self) -> bool:
        """Return whether a `require` rule excludes the case, so that Paddle too may reject it."""
        return isinstance(self.variant, Excluded)

    @property
    def rounds_once(self) -> bool:
        """Return whether the case's data make every step exact but the last rounding, whatever the op."""
        return self.variant is not None and self.variant.exact

    @property
    def has_constant_answer(self) -> bool:
        """Return whether the point of the case is a constant, empty or NaN answer."""
        if self.variant and (self.variant.constant or self.variant.call):
            return self.variant.constant
        return self.op.has_constant_answer(self.values)

    @property
    def precision(self) -> Precision:
        return PRECISIONS.get(self.values["dtype"], PRECISIONS["fp32"])

    @property
    def points(self) -> tuple[str, ...]:
        """Return the names of the shapes at which the case runs."""
        usual = POINTS if self.values["dynamic"] else ("opt",)
        return self.variant.points(usual) if self.variant else usual

    def call(self, point: str, make: Make) -> tuple[Setup, list[Any]]:
        """Call Paddle at one of the case's shapes, on tensors from `make`. Return the `Setup` and the outputs."""
        variant = self.variant or Variant("plain")
        setup, outputs = variant.run(variant.call or self.op.call, self.values, point, variant.refilled(make))
        return setup, listed(outputs)

    def runs_on(self, route: str | None) -> bool:
        return self.variant is None or not self.variant.routes or route in self.variant.routes

    @cached_property
    def definition(self) -> str:
        """Return a hash of what the case computes. Results are comparable only where it agrees."""
        edits = None
        if self.invalid:
            edits = (
                sorted(self.invalid.attributes.items()),
                sorted(self.invalid.shapes.items()),
                *self.invalid.weights.items(),
            )
        unused = self.op.unused_axes(self.values)
        used_values = sorted(item for item in self.values.items() if item[0] not in unused)
        parts = (self.op.fingerprint_without(unused), used_values, edits)
        shared_code = () if self.subject else shared_code_changes()
        variant = (self.variant.fingerprint,) if self.variant else ()
        return hashlib.sha256(repr((*parts, *shared_code, *variant)).encode()).hexdigest()[:16]

    def portable(self) -> dict[str, Any]:
        """Return the fields from which the reference worker rebuilds the config. It looks the record up by name."""
        # The exception types are left out, since the worker may not be able to import them.
        invalid = dataclasses.replace(self.invalid, raises=()) if self.invalid else None
        fields = {"op": self.op.name, "id": self.id, "values": self.values, "tier": self.tier, "invalid": invalid}
        return fields | {"variant_index": self.variant_index}

    def in_tier(self, tier: str) -> bool:
        """Return whether the case runs in `tier`. Each tier includes the lower ones."""
        return TIERS.index(self.tier) <= TIERS.index(tier)

    def in_shard(self, index: int, count: int) -> bool:
        """Return whether the case is in shard `index`, counted from 1. It stays in its shard as the matrix grows."""
        return seed_of(self.id) % count == index - 1


@dataclass(frozen=True, eq=False)
class Case:
    """A configuration on one route. Each case is built into one engine."""

    config: Config
    route: str | None = None

    @property
    def id(self) -> str:
        return f"{self.config.id}-{self.route}" if self.route else self.config.id

    @cached_property
    def markers(self) -> frozenset[str]:
        """Return the pytest markers that select the case."""
        values = self.config.values
        names = set(self.config.op.marks)
        if self.config.variant and self.config.variant.mark:
            names.add(self.config.variant.mark)
        if "graphs" in names:  # a graph is converted as a model is, but `-m model` is for whole networks
            names.discard("model")
        if self.config.subject:  # a fixed graph is not generated, and has only its record's name
            names.discard("graphs")
        if self.route != "plugin":
            names.discard("generic_plugin")
        names.add(self.config.op.name)
        names.add(values["dtype"])
        if self.route:
            names.add(self.route)
        if values["dynamic"]:
            names.add("dynamic")
        if values.get("layout") in ("NLC", "NHWC", "NDHWC"):
            names.add("nhwc")
        return frozenset(names)


def configs(op: Op, lock: Path) -> Iterator[Config]:
    """Yield every configuration of the record, in all tiers."""
    op = covering.with_added_axes(op, lock)
    for row, tier in covering.rows(op, lock).items():
        values = covering.values_of(op, dict(zip(op.axes, row, strict=True)))
        yield Config(op, op.id_of(values), values, tier)
    defaults = {axis: axis_values[0] for axis, axis_values in op.axes.items()}
    for fixed in op.fixed:
        for dtype in fixed.dtypes or op.axes["dtype"]:
            values = {**defaults, **fixed.values, "dtype": dtype}
            yield Config(op, f"{op.name}-{dtype}-{fixed.name}", values, fixed.tier, timed=fixed.timed)
    for invalid in op.invalid:
        values = {**defaults, **invalid.values}
        yield Config(op, f"{op.name}-invalid-{invalid.name}", values, "pr", invalid=invalid)
    yield from _variant_configs(op)


def _variant_configs(op: Op) -> list[Config]:
    """Return the cases of the record's variants. Of two with one id, the one in the lower tier counts."""
    by_id: dict[str, Config] = {}
    for index, variant in enumerate(op.all_variants):
        for values, tier in variant_rows.rows(op, variant):
            config = Config(op, variant_rows.id_of(op, variant, values), values, tier, variant_index=index)
            if config.id not in by_id or not by_id[config.id].in_tier(tier):
                by_id[config.id] = config
    return list(by_id.values())
