"""A subject is what Paddle computes: an op, a model or a graph. A case is a subject on one route."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from conformance.cases.point import FedProgram
from conformance.cases.record import TIERS, Invalid
from conformance.cases.values import seed_of
from conformance.precision import PRECISIONS, Precision


class Subject:
    """All routes and targets of a subject share its reference. `ops.py`, `models.py` and `graphs/` have the kinds."""

    id: str
    name: str
    """The op's name, or `model` or `graph`."""
    axes: Mapping[str, Any]
    """The value of each axis. Every subject has `dtype` and `dynamic`."""
    definition: str
    """A hash of what is computed. Results are comparable only where it agrees."""
    markers: Sequence[str]
    marks: Sequence[str] = ("model",)
    """What a target is told about the program."""
    tier: str = "smoke"
    saved: FedProgram | None = None
    """The program and its inputs, if they exist before Paddle has computed the reference."""
    invalid: Invalid | None = None
    is_timed: bool = False
    is_deep: bool = True
    """Whether many ops follow each other, each of which may round."""
    may_refuse: bool = False
    """Whether a target may refuse it, though it is valid."""
    is_excluded: bool = False
    """Whether a `require` rule excludes it, so that Paddle too may reject it."""
    has_constant_answer: bool = False
    """Whether its point is a constant, empty or NaN answer."""

    @property
    def precision(self) -> Precision:
        return PRECISIONS.get(self.axes["dtype"], PRECISIONS["fp32"])

    def in_tier(self, tier: str) -> bool:
        """Return whether the subject runs in `tier`. Each tier includes the lower ones."""
        return TIERS.index(self.tier) <= TIERS.index(tier)

    def in_shard(self, index: int, count: int) -> bool:
        """Return whether it is in shard `index`, counted from 1. It stays in its shard as the matrix grows."""
        return seed_of(self.id) % count == index - 1


class SavedSubject(Subject):
    """A subject that is a saved program, and not a call of Paddle's API."""

    saved: FedProgram
    dtype: str

    @cached_property
    def axes(self) -> Mapping[str, Any]:  # type: ignore[override]
        dynamic = "any" if self.saved.points[1:] else ""
        return {"dtype": self.dtype, "dynamic": dynamic, "content": self.saved.digest}

    @cached_property
    def definition(self) -> str:  # type: ignore[override]
        return definition_of("b7d7f6b6990bb925", sorted(self.axes.items()), None)  # as stored histories have it


@dataclass(frozen=True, eq=False)
class Case:
    """Each case is built into one engine."""

    subject: Subject
    route: str | None = None

    @property
    def id(self) -> str:
        return f"{self.subject.id}-{self.route}" if self.route else self.subject.id

    @cached_property
    def markers(self) -> frozenset[str]:
        """Return the pytest markers that select the case."""
        axes = self.subject.axes
        names = {*self.subject.markers, axes["dtype"], self.route, axes["dynamic"] and "dynamic"}
        if self.route != "plugin":
            names.discard("generic_plugin")
        if axes.get("layout") in ("NLC", "NHWC", "NDHWC"):
            names.add("nhwc")
        return frozenset(filter(None, names))


def definition_of(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
