"""Fits a record to a tensor that already exists, so that the record's op can read it.

A record declares inputs of sizes of its own. It is first called with markers in place of its extents, which shows the
axis that each one gives. It is then given the tensor's extents, and works out its other operands' shapes itself.
What comes out is only a proposal: Paddle decides whether it is valid.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.cases.graphs.blocks import WIDTHS
from conformance.cases.graphs.recipe import ExtentKey, GivenExtents, Step
from conformance.cases.graphs.steering import storage_name
from conformance.cases.record import Op
from conformance.cases.setup import Declared
from conformance.precision import PRECISIONS, Shape

_MARKERS = (100003, 100019, 100043, 100049, 100057, 100069, 100103, 100109, 100129, 100151, 100153, 100169)
"""Primes, so that a multiple of one is recognized too."""


class Misfit(Exception):
    """With these axis values, the record cannot take the tensor."""


@dataclass(frozen=True)
class Fit:
    step: Step
    declared: Declared
    """The record's input that the tensor stands for."""
    written_in: Mapping[int, int]
    """The tensor's extent in place of each one that the record has written in."""


def fit(record: Op, dtype: str, layout: str, shapes: Mapping[str, Shape], random: np.random.RandomState) -> Fit:
    """Draw axis values for the record, and propose a step. `shapes` has the tensor's shape at each point."""
    shape = shapes["opt"]
    varies = [len({each[axis] for each in shapes.values()}) > 1 for axis in range(len(shape))]
    values = _draw_values(record, dtype, layout, shape, any(varies), random)
    probe = _Probe(record, values)
    if len(probe.declared.shape) != len(shape):
        raise Misfit
    extents: dict[ExtentKey, dict[str, int]] = {}
    written_in = {}
    for axis, size in enumerate(probe.declared.shape):
        if key := probe.key_of(size):
            factor, least = size // probe.markers[key], probe.least[key]
            sizes = {point: each[axis] // factor for point, each in shapes.items()}
            fits = all(each[axis] % factor == 0 and each[axis] // factor >= least for each in shapes.values())
            if (
                not fits
                or extents.setdefault(key, sizes) != sizes
                or (varies[axis] and key[0] not in values["dynamic"])
            ):
                raise Misfit
        elif varies[axis]:
            raise Misfit
        elif size != shape[axis]:
            if changed := _with_extent(record, values, axis, size, shape[axis], random):
                values = changed
            elif _follows_from_values(record, values, axis, size):
                raise Misfit
            else:
                written_in[size] = shape[axis]
    if not (record.allows(values) and _keeps_divisors(values, written_in) and _has_axes(values, len(shape))):
        raise Misfit
    if "shape" in values and any(record.has_constant_answer(values | {"shape": each}) for each in shapes.values()):
        raise Misfit
    if _Probe(record, values).markers != probe.markers:  # a changed axis value also gave one of the other extents
        raise Misfit
    return Fit(Step(record.name, values, extents=extents), probe.declared, written_in)


def usual_shape(record: Op, dtype: str) -> Shape:
    """Return the shape of the record's own input in its first case."""
    values = {axis: options[0] for axis, options in record.axes.items()} | {"dtype": storage_name(dtype)}
    probe = _Probe(record, values)
    keys = [probe.key_of(size) for size in probe.declared.shape]
    sizes = zip(probe.declared.shape, keys, strict=True)
    return tuple(size // probe.markers[key] * key[1] if key else size for size, key in sizes)


def resized(declared: Declared, written_in: Mapping[int, int], random: np.random.RandomState) -> dict[int, int]:
    """Return new extents for another of the record's tensors. A match may be by chance, so not all are taken."""
    matches = {axis: written_in[size] for axis, size in enumerate(declared.shape) if size in written_in}
    return {axis: size for axis, size in matches.items() if len(matches) == 1 or random.rand() < 0.7}


def _has_axes(values: Mapping[str, Any], rank: int) -> bool:
    """Return whether the `axes` that the op is given are different axes of the tensor. Paddle may just clamp them."""
    axes = values.get("axes")
    if not (isinstance(axes, tuple) and all(type(axis) is int for axis in axes)):
        return True
    return all(-rank <= axis < rank for axis in axes) and len({axis % rank for axis in axes}) == len(axes)


def _keeps_divisors(values: Mapping[str, Any], written_in: Mapping[int, int]) -> bool:
    """Return whether an axis value that divides an extent, such as a number of groups, also divides the new one.

    Some of Paddle's ops do not check that, and leave part of their result unwritten.
    """
    divisors = [value for value in values.values() if type(value) is int and value > 1]
    return all(new % each == 0 for old, new in written_in.items() for each in divisors if old % each == 0)


def _draw_values(
    record: Op, dtype: str, layout: str, shape: Shape, is_dynamic: bool, random: np.random.RandomState
) -> dict[str, Any]:
    values = {axis: options[random.randint(len(options))] for axis, options in record.axes.items()}
    values["dtype"] = storage_name(dtype)
    values["dynamic"] = max(record.axes["dynamic"], key=len) if is_dynamic else ""
    if "data" in values:  # the first kind of data is the ordinary one
        values["data"] = record.axes["data"][0]
    if isinstance(values.get("shape"), tuple):
        values["shape"] = shape
    if "layout" in values:
        of_rank = [each for each in record.axes["layout"] if len(each) == len(shape)] or record.axes["layout"]
        like_graph = [each for each in of_rank if each.endswith("C") == (layout == "nhwc")]
        values["layout"] = (like_graph or of_rank)[0]
    return values


def _with_extent(
    record: Op, values: dict[str, Any], axis: int, old: int, new: int, random: np.random.RandomState
) -> dict[str, Any] | None:
    """Return axis values with which the record's input has the extent `new` in place of `old`, if there are any.

    The other numbers of that axis, such as the output channels, become widths of real networks.
    """
    for name, value in values.items():
        if value == old or (isinstance(value, tuple) and old in value and name != "shape"):
            changed = {**values, name: new}
            if isinstance(value, tuple):
                changed[name] = tuple(new if each == old else each for each in value)
            if _Probe(record, changed).declared.shape[axis] != new:
                continue
            if isinstance(value, tuple) and all(type(each) is int for each in value):
                choices = [new, 2 * new, *WIDTHS[:17]]
                changed[name] = tuple(new if each == old else int(random.choice(choices)) for each in value)
            same = [other for other, each in values.items() if type(each) is int and each == old]
            return changed | {other: new for other in same if random.rand() < 0.8}  # as for a depthwise convolution
    return None


def _follows_from_values(record: Op, values: dict[str, Any], axis: int, size: int) -> bool:
    """Return whether another setting of the op would give its input another extent there, so the two must agree."""
    for name, options in record.axes.items():
        for option in options if name not in ("dtype", "dynamic", "layout", "shape") else ():
            with contextlib.suppress(Misfit):
                other = _Probe(record, {**values, name: option}).declared.shape
                if len(other) > axis and other[axis] not in (size, 1) and other[axis] < _MARKERS[0]:
                    return True
    return False


class _Found(Exception):
    """Ends the call of a record once it has declared the input that is looked for."""


class _Probe(GivenExtents):
    """Calls a record as far as its first input of the case's dtype, with a marker for each extent."""

    declared: Declared

    def __init__(self, record: Op, values: Mapping[str, Any]) -> None:
        super().__init__(values, {}, self._note)
        self.markers: dict[ExtentKey, int] = {}
        self.least: dict[ExtentKey, int] = {}
        try:
            record.call(self)
        except _Found:
            return
        except Exception as error:  # a record may assume anything about its own sizes
            raise Misfit from error
        raise Misfit

    def extent(self, letter: str, size: int, least: int = 1) -> int:
        self.least[letter, size] = min(least, size)
        return self.markers.setdefault((letter, size), _MARKERS[len(self.markers)])

    def key_of(self, size: int) -> ExtentKey | None:
        return next((key for key, marker in self.markers.items() if size and size % marker == 0), None)

    def _note(self, declared: Declared) -> None:
        storage = PRECISIONS[self.dtype].storage if self.dtype in PRECISIONS else self.dtype
        if not declared.is_weight and declared.dtype == storage:
            self.declared = declared
            raise _Found
