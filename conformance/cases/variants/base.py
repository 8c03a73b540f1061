"""What all variants share: which axis values they run, and how they call the record."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from conformance.cases.fingerprint import fingerprint
from conformance.cases.setup import Declared, Setup
from conformance.cases.values import Fill
from conformance.precision import Array, Shape

INPUT_AXES = ("dtype", "dynamic", "shape", "data")
"""These axes describe an op's inputs. Every other axis is taken for an attribute of the op."""

Axes = Mapping[str, Sequence[Any]]
AxisValues = Mapping[str, Any]
Call = Callable[[Setup], Any]
Make = Callable[[Declared], Any]


@dataclass(frozen=True, eq=False)
class Variant:
    """Further cases of a record. By itself, it runs another function or other data. A subclass changes the program."""

    name: str
    """Follows the op's name in the ids of the cases."""
    _: KW_ONLY
    values: AxisValues = field(default_factory=dict)
    """Axis values that all the cases have. An axis that is not named anywhere takes its first allowed value."""
    over: Sequence[str] | Axes | None = ()
    """There is a case for each combination of these axes. A mapping gives their values in place of the record's.

    With None, there is a case for each value of each attribute.
    """
    call: Call | None = None
    """Replaces the record's function. It may read further axes from `values` and `over`, and no `require` applies."""
    fills: Mapping[str, Fill] = field(default_factory=dict)
    """Replaces the fills of tensors, by name."""
    exact: bool = False
    """Whether these data make every step exact, so that the result must be the correctly rounded one."""
    constant: bool = False
    """Whether the point of the cases is a constant, empty or NaN answer."""
    routes: Sequence[str] = ()
    """The routes on which the cases run. By default, they run on all."""
    may_refuse: bool = False
    """Whether a target may refuse the cases as unsupported. If it does not, it must be right. Only `convert` runs."""
    tier: str = "pr"

    mark: ClassVar[str | None] = None
    """The marker that selects the cases."""
    is_for_plugins: ClassVar[bool] = True
    """Whether the cases also run on the plugin route. Those that aim only at converters do not."""
    widens_in_nightly: ClassVar[bool] = False
    """Whether the nightly tier adds a case for each dtype, and for each value of each attribute."""

    def defaults(self, axes: Axes) -> AxisValues | None:
        """Return the axis values that the variant prefers to the first ones, or None if the record has none for it."""
        return {}

    def obeys(self, rule: Callable[..., bool]) -> bool:
        """Return whether the cases must satisfy one of the record's `require` rules."""
        return self.call is None

    def combinations(self, axes: Axes) -> list[AxisValues]:
        """Return the axis values that tell the cases of the variant's own tier apart."""
        if self.over is None:
            return one_at_a_time(axes, [axis for axis in axes if axis not in (*INPUT_AXES, *self.values)])
        over = self.over if isinstance(self.over, Mapping) else {axis: axes[axis] for axis in self.over}
        return [dict(zip(over, values, strict=True)) for values in itertools.product(*over.values())]

    def points(self, usual: tuple[str, ...]) -> tuple[str, ...]:
        """Return the names of the shapes at which a case runs."""
        return usual

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        """Call the record. Return its `Setup`, and the program's outputs."""
        case = Setup(values, point, make)
        return case, call(case)

    def edit(self, program: Any) -> None:
        """Edit Paddle's traced program before it is saved. The edit must not change what the program computes."""

    def facts(self) -> tuple[Any, ...]:
        """Return the fields of a subclass that change what a case computes."""
        return ()

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash of what the variant does to a case. It is part of the case's definition."""
        kind = type(self)
        code = (kind.points, kind.run, kind.edit, self.call)
        return fingerprint(self.name, *code, dict(self.fills), self.exact, self.may_refuse, self.facts())

    def refilled(self, make: Make) -> Make:
        """Return `make`, with the variant's fills in place of the record's."""

        def make_refilled(declared: Declared) -> Any:
            name = declared.name.partition(".")[0]  # a variant that calls the record again numbers its tensors
            return make(dataclasses.replace(declared, fill=self.fills.get(name, declared.fill)))

        return make_refilled


def one_at_a_time(axes: Axes, names: Sequence[str]) -> list[AxisValues]:
    """Return the plainest combination, and one for each further value of each of the named axes."""
    return [{}, *({axis: value} for axis in names for value in axes[axis][1:])]


def listed(outputs: Any) -> list[Any]:
    """Return a record's outputs as a list, whether it returned one tensor or several."""
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]


@dataclass(frozen=True, eq=False)
class Given:
    """A fill that is part of a case's form, as a mask is. No other takes its place."""

    array: Array

    def __call__(self, random: np.random.RandomState, shape: Shape) -> Array:
        return self.array
