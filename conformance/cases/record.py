"""Defines the op record, which is the only description of an op and the source of all its cases."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from conformance.cases.fingerprint import fingerprint
from conformance.cases.setup import Setup
from conformance.cases.values import Fill
from conformance.cases.variants import (
    ConstantOperands,
    EdgeValues,
    Excluded,
    FoldableValues,
    InBlocks,
    KeptInFp32,
    LongBatch,
    NhwcRegion,
    PaddedAxes,
    ReusedValues,
    SharedConstants,
    Tails,
    UnknownExtents,
    Variant,
)
from conformance.cases.variants.excluded import is_undefined
from conformance.errors import BadInput, Finding, InvalidProgram, Unsupported, exception_has_type
from conformance.precision import DTYPES, PRECISIONS, Shape

TIERS = ("smoke", "pr", "nightly")
MARKS = {
    "generic_plugin": "cases that run through the generic plugin",
    "nhwc_pass": "channels-last graphs, whose transposes are counted",
    "engine_op": "programs that are cut into several engines",
    "model": "whole models",
    "graphs": "generated programs of several ops",
    "int8": "ops and layers that are quantized to INT8",
    "fp8": "ops and layers that are quantized to FP8 (E4M3)",
    "constant_operands": "ops whose inputs are constants, or whose weights are inputs",
    "excluded_values": "values that a record's `require` rule excludes",
    "long_axis": "long axes, and kernels at consecutive sizes",
    "padded_axes": "inputs whose extents depend on the data",
    "reused_values": "results that are returned twice and used, and weights that two ops share",
    "special_values": "operands and attributes at and next to 0 and 1, infinities, and inputs that equal a threshold",
    "surroundings": "ops inside branches and loops or kept in fp32, and constants that other ops read too",
    "tensor_attributes": "attributes that are given as tensors",
    "unknown_extents": "inputs whose extents the saved program does not know",
}
"""The markers that a record or a variant can give its cases, beside the record's name."""

Picks = Literal["label", "place", "rows", "set"]
ErrorKind = Literal["exact", "rounded", "sum", "norm", "running_sum", "products", "interpolation", "sampled_products"]
"""How an engine may err in an op. docs/budget.md describes each kind."""
Forms = Mapping[tuple[str, Any], Mapping[str, Any]]


@dataclass(frozen=True)
class Fixed:
    """A named boundary, regression or latency case. An axis left out takes its first value."""

    name: str
    values: Mapping[str, Any] = field(default_factory=dict)
    """The case's axis values. They need not be among the values that the axes list."""
    dtypes: Sequence[str] = ()
    """The dtypes in which the case runs. By default, it runs in all of the record's dtypes."""
    tier: str = "pr"
    timed: bool = False
    """Whether the `latency` check applies to the case."""


@dataclass(frozen=True)
class Invalid:
    """A valid case whose saved program is then edited into an invalid one. A target must refuse it."""

    name: str
    mentions: str
    """A word that the target's error message must contain."""
    values: Mapping[str, Any] = field(default_factory=dict)
    attributes: Mapping[str, Any] = field(default_factory=dict)
    """New values of op attributes, by their names in Paddle's program."""
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    """New shapes of inputs."""
    weights: Mapping[str, float] = field(default_factory=dict)
    """For weights, a new value of the last element. It is not rounded to the case's dtype."""
    raises: type[Exception] | tuple[type[Exception], ...] = (InvalidProgram, Unsupported, Finding)
    """The types that a refusal may have. By default, those are `InvalidProgram`, `Unsupported` and `Finding`, which is
    an error that TensorRT or an exporter reports. Any other exception is a crash."""

    def is_refusal(self, error: Exception) -> bool:
        """Return whether `error` has a declared type. Any other exception is a crash, whatever its text says."""
        return exception_has_type(error, self.raises if isinstance(self.raises, tuple) else [self.raises])


@dataclass(frozen=True, eq=False)
class Op:
    """An op record. The `op` decorator creates one, and describes the fields."""

    name: str
    call: Callable[[Setup], Any]
    axes: Mapping[str, Sequence[Any]]
    """The values of each axis. The first two axes are `dtype` and `dynamic`, which every op has."""
    require: Sequence[Callable[..., bool]] = ()
    fixed: Sequence[Fixed] = ()
    invalid: Sequence[Invalid] = ()
    routes: Sequence[str] = ()
    error: ErrorKind = "rounded"
    jumps: bool = False
    deep: bool = False
    marks: Sequence[str] = ()
    only_fixed: bool = False
    variants: Sequence[Variant] = ()
    without: Sequence[type[Variant]] = ()
    matters: Sequence[Callable[..., bool]] = ()
    constant: Sequence[Callable[..., bool]] = ()
    second_fill: Fill | None = None
    saved_as: str | None = None
    steps: bool = False
    picks: Picks | None = None
    wrong_in_float64: bool = False
    cancels: bool = False
    forms: Forms = field(default_factory=dict)
    pattern: bool = False
    added: Mapping[str, str] = field(default_factory=dict)
    """The axes that the record gained after it was first locked, each with the label of its first value at that time.

    A case with that value leaves the axis out of its id and its definition. `covering.with_added_axes` fills this in.
    """

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9_]*", self.name):
            raise BadInput(f"the op name {self.name!r} must be a lower-case identifier, since it becomes a marker")
        for axis, values in self.axes.items():
            if hasattr(Setup, axis):
                raise BadInput(f"{self.name}: an axis cannot be called {axis!r}, which is a method of the case")
            if not values or len(self.labels[axis]) != len(values):
                raise BadInput(f"{self.name}: the axis {axis!r} needs one or more values, each with its own label")
        named_cases: list[Fixed | Invalid] = [*self.fixed, *self.invalid]
        case_axes = [axis for case in named_cases for axis in case.values]
        for variant in self.variants:
            if not re.fullmatch(r"[a-z][a-z0-9_]*", variant.name) or variant.name in (*DTYPES, "invalid"):
                raise BadInput(f"{self.name}: the variant {variant.name!r} needs another lower-case identifier as name")
            if not variant.call:
                case_axes += [*variant.values, *(variant.over or ())]
        rule_axes = [
            axis for axes, _ in (*self.rules, *self.matters_rules, *_with_axes(self.constant)) for axis in axes
        ]
        dtypes = [*self.axes["dtype"], *(dtype for case in self.fixed for dtype in case.dtypes)]
        self._require_known("axis", case_axes + rule_axes, self.axes)
        self._require_known("dtype", dtypes, DTYPES)
        self._require_known("tier", [case.tier for case in self.fixed], TIERS)
        self._require_known("tier", [variant.tier for variant in self.variants], TIERS)
        self._require_known("route", self.routes, ("lowered", "plugin"))
        self._require_known("route", [route for variant in self.variants for route in variant.routes], self.routes)
        self._require_known("mark", self.marks, MARKS)
        self._require_known("kind of error", [self.error], get_args(ErrorKind))
        if len({case.name for case in named_cases}) != len(named_cases):
            raise BadInput(f"{self.name}: two fixed or invalid cases share a name")

    def _require_known(self, kind: str, names: Iterable[str], known: Collection[str]) -> None:
        if unknown := sorted(set(names) - set(known)):
            raise BadInput(f"{self.name}: unknown {kind} {unknown[0]!r}; choose from {', '.join(known)}")

    @property
    def exact(self) -> bool:
        return self.error == "exact"

    @cached_property
    def labels(self) -> dict[str, dict[str, Any]]:
        """Return the values of each axis, by the label that stands for them in an id."""
        return {axis: {label(axis, value): value for value in values} for axis, values in self.axes.items()}

    @cached_property
    def rules(self) -> list[tuple[list[str], Callable[..., bool]]]:
        """Return each constraint, paired with the axes that it reads."""
        return _with_axes(self.require)

    @cached_property
    def matters_rules(self) -> list[tuple[list[str], Callable[..., bool]]]:
        return _with_axes(self.matters)

    @cached_property
    def all_variants(self) -> list[Variant]:
        """Return the record's own variants, and the usual ones of each kind that it neither states nor declines."""
        if (self.deep and not self.pattern) or self.only_fixed:
            return list(self.variants)
        usual: list[Variant] = [ConstantOperands(), ReusedValues(), NhwcRegion()]
        usual += [Excluded(broken_rule=rule) for rule in self.require if not is_undefined(rule)]
        if "plugin" in self.routes:
            usual.append(Tails(routes=["plugin"]))
        if "plugin" in self.routes and "n" in "".join(self.axes["dynamic"]):
            usual.append(LongBatch(routes=["plugin"]))
        usual += [] if self.pattern else self._for_converters()
        stated = {*map(type, self.variants), *self.without}
        return [*self.variants, *(variant for variant in usual if type(variant) not in stated)]

    def _for_converters(self) -> Iterator[Variant]:
        yield from (InBlocks(), SharedConstants(), KeptInFp32(), FoldableValues(), PaddedAxes(batch_only=True))
        yield from (UnknownExtents(), UnknownExtents(over=None, tier="nightly"))
        # The kernels of the other kinds may multiply by padding or by a weight of 0, and work on whole images.
        is_plain = self.error in ("exact", "rounded", "sum", "running_sum", "norm")
        if is_plain:
            yield PaddedAxes()
        infinite = is_plain and "large" not in self.axes.get("data", ())  # or the record says itself what is defined
        equal = self.exact and any(isinstance(values[0], float) for values in self.axes.values())
        if infinite or equal:
            yield EdgeValues(infinite=infinite, lines=infinite and not self.picks, equal=equal)

    @cached_property
    def all_marks(self) -> set[str]:
        """Return every marker from `MARKS` that some case of the record has."""
        return {*self.marks, *(variant.mark for variant in self.all_variants if variant.mark)}

    @cached_property
    def fingerprint(self) -> str:
        """Return a hash that changes with what the record computes, and not with its axes, comments or formatting."""
        return self.fingerprint_without(())

    def fingerprint_without(self, axes: tuple[str, ...]) -> str:
        """Return the fingerprint of the record as it reads when these added axes have their first values."""
        if axes not in self._fingerprints:
            known = {axis: self.labels[axis][self.added[axis]] for axis in axes}
            flags = [name for name in ("jumps", "deep") if getattr(self, name)]
            self._fingerprints[axes] = fingerprint(self.call, self.exact, *flags, known=known)
        return self._fingerprints[axes]

    @cached_property
    def _fingerprints(self) -> dict[tuple[str, ...], str]:
        return {}

    def unused_axes(self, values: Mapping[str, Any]) -> tuple[str, ...]:
        """Return the added axes that have their first values, as they had in effect before they were added."""
        listed = [axis for axis, first in self.added.items() if first in self.labels[axis]]
        return tuple(axis for axis in listed if label(axis, values[axis]) == self.added[axis])

    def id_of(self, values: Mapping[str, Any]) -> str:
        """Return the id of the configuration that has these axis values."""
        unused = self.unused_axes(values)
        labels = [
            named_label(axis, values[axis]) if axis in self.added else label(axis, values[axis])
            for axis in self.axes
            if axis not in unused
        ]
        return "-".join([self.name, *labels])

    def has_constant_answer(self, values: Mapping[str, Any]) -> bool:
        return any(rule(*(values[axis] for axis in axes)) for axes, rule in _with_axes(self.constant))

    def allows(self, values: Mapping[str, Any]) -> bool:
        """Return whether the axis values satisfy all of the record's constraints."""
        return all(rule(*(values[axis] for axis in axes)) for axes, rule in self.rules)


def op(
    name: str,
    *,
    axes: Mapping[str, Sequence[Any]] | None = None,
    dtypes: Sequence[str] = tuple(PRECISIONS),
    dynamic: Sequence[str] = (),
    require: Sequence[Callable[..., bool]] = (),
    fixed: Sequence[Fixed] = (),
    invalid: Sequence[Invalid] = (),
    routes: Sequence[str] = (),
    error: ErrorKind = "rounded",
    exact: bool = False,
    jumps: bool = False,
    deep: bool = False,
    marks: Sequence[str] = (),
    only_fixed: bool = False,
    variants: Sequence[Variant] = (),
    without: Sequence[type[Variant]] = (),
    matters: Sequence[Callable[..., bool]] = (),
    constant: Sequence[Callable[..., bool]] = (),
    second_fill: Fill | None = None,
    saved_as: str | None = None,
    steps: bool = False,
    picks: Picks | None = None,
    wrong_in_float64: bool = False,
    cancels: bool = False,
    forms: Forms | None = None,
    pattern: bool = False,
) -> Callable[[Callable[[Setup], Any]], Op]:
    """Return a decorator that makes a record from a function which declares a case's tensors and calls Paddle on them.

    `axes` has the values of each attribute. An axis named `layout` gives its channels-last cases the marker `nhwc`.
    `dtypes` are by default the four float ones. `int32`, `int64` and `bool` may be added.
    `dynamic` lists the sets of extents that vary together, with a letter for each extent: `["n", "nhw"]`. Static
    shapes always run too.
    `require` lists constraints. Each takes axis values, by the names of its parameters, and returns whether they are
    valid together. Wrap one in `undefined(...)` if Paddle rejects what it excludes, or has no defined result there.
    Otherwise those values run too, in the variant `Excluded`.
    `fixed` lists `Fixed` cases for boundaries, regressions and latency. `only_fixed` says that there are no others.
    `invalid` lists `Invalid` edits of the saved program, which a target must refuse.
    `routes` holds `lowered`, `plugin` or both, and `marks` further markers.
    `error` names the way in which an engine may err in the op. `exact=True` is short for `error="exact"`: no rounding.
    `jumps` says that the op has a discontinuity, where a rounding error can change a decision.
    `deep` says that the record has many ops in a row, each of which may round.
    `pattern` says that a plugin may take the place of those ops, wherever a model has them. It implies `deep`.
    `variants` lists further ways to run the op, and `without` the kinds of usual variant that it cannot run in.
    `matters` lists functions like those of `require`. Each returns False if one of the values hides another, as a
    global pool hides its strides. Such a case does not count toward the triples of the `pr` tier.
    `constant` lists such functions too. Each returns True for cases whose point is a constant, empty or NaN answer.
    `second_fill` fills every tensor of a case whose own fills keep giving an answer that a constant would pass for.

    The budget of a model reads these:
    `saved_as` is the op's name in a saved program, if that is not `name`.
    `steps` says that an `exact` op is a step function, so that the rounding of earlier ops can make it jump.
    `picks` says that the op picks by value: a `label` as argmax does, any `place` that holds its answer as a median
    does, sorted `rows` as top-k does, or a `set` of rows whose number depends on the data, as NMS does.
    `wrong_in_float64` says that Paddle's float64 kernel is faulty or missing, so a model with the op runs in float32.
    `cancels` says that the op's usual formula subtracts numbers near 1, or near its input, as GELU's does in its tail.
    `forms` gives, for an attribute and a value of it, the `error` or `jumps` that the saved op then has.
    """
    all_axes = {"dtype": dtypes, "dynamic": ("", *dynamic), **(axes or {})}

    def make_record(call: Callable[[Setup], Any]) -> Op:
        settings = (
            require,
            fixed,
            invalid,
            routes,
            "exact" if exact else error,
            jumps,
            deep or pattern,
            marks,
            only_fixed,
        )
        cases = (variants, without, matters, constant, second_fill)
        in_models = (saved_as, steps, picks, wrong_in_float64, cancels)
        return Op(name, call, all_axes, *settings, *cases, *in_models, forms=forms or {}, pattern=pattern)

    return make_record


def _with_axes(rules: Iterable[Callable[..., bool]]) -> list[tuple[list[str], Callable[..., bool]]]:
    """Return each rule, paired with the axes that it reads."""
    return [(list(inspect.signature(rule).parameters), rule) for rule in rules]


def label(axis: str, value: Any) -> str:
    """Return the text that stands for an axis value in a case id.

    For example, `("kernel", (1, 3))` gives `kernel1x3`, and `("mask", False)` gives `nomask`. A string is used without
    the name of its axis.
    """
    if axis == "dynamic":
        return f"dyn_{value}" if value else "static"
    if value is None:
        return f"no{axis}"
    if isinstance(value, bool):
        return axis if value else f"no{axis}"
    if isinstance(value, str):
        return _id_text(value)
    return axis + _id_text(value)


def named_label(axis: str, value: Any) -> str:
    """Return a label that names its axis even for a string, for ids in which its position does not tell the axis."""
    is_bare = isinstance(value, str) and axis not in ("dtype", "dynamic")
    return f"{axis}_{label(axis, value)}" if is_bare else label(axis, value)


def _id_text(value: Any) -> str:
    """Return the value in the characters that an id allows. A minus sign becomes `m`, since `-` separates labels."""
    if isinstance(value, tuple | list):
        return "x".join(map(_id_text, value)) or "_"
    return re.sub(r"[^a-z0-9_.]", "_", str(value).lower().replace("-", "m"))
