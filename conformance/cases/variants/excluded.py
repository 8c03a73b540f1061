"""The variant that runs the values which a record's `require` rule keeps out of its own cases."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from conformance.cases.variants.base import Axes, AxisValues, Variant

R = TypeVar("R", bound=Callable[..., bool])


def undefined(rule: R) -> R:
    """Say of a `require` rule that Paddle rejects what it excludes, or has no defined result for it."""
    vars(rule)["excludes_undefined"] = True
    return rule


def is_undefined(rule: Callable[..., bool]) -> bool:
    return getattr(rule, "excludes_undefined", False)


@dataclass(frozen=True, eq=False)
class Excluded(Variant):
    """Runs each combination of values that one rule excludes. A target must refuse it, or give Paddle's answer."""

    name: str = "excluded"
    may_refuse: bool = field(default=True, kw_only=True)
    broken_rule: Callable[..., bool] = field(kw_only=True)
    mark = "excluded_values"

    def obeys(self, rule: Callable[..., bool]) -> bool:
        return rule is not self.broken_rule

    def combinations(self, axes: Axes) -> list[AxisValues]:
        every = Variant(self.name, over=list(inspect.signature(self.broken_rule).parameters)).combinations(axes)
        return [values for values in every if not self.broken_rule(*values.values())]
