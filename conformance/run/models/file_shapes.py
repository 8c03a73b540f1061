"""Chooses the shapes at which a user's ONNX file or engine is checked, from those that it and Paddle both take."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from conformance.cases.point import FedProgram
from conformance.errors import FatalError
from conformance.inputs import arrays
from conformance.precision import Shape
from conformance.program.model import parse
from conformance.reference.saved_model import SavedModel
from conformance.runtime.plan import profile_for, takes
from conformance.targets.exported import Port, Ports, pair

Profiles = Mapping[str, Sequence[Shape]]

_MOST_ELEMENTS = 2**23
"""A batch of six images of 640x640. A profile's largest shape is often far beyond that, and only a precaution."""


class FileShapes:
    def __init__(
        self, model: SavedModel, defaults: Profiles, exported: Sequence[Ports], runs_at: Callable[[Profiles], bool]
    ) -> None:
        """`runs_at` says whether Paddle can run the model at some shapes."""
        self._declared = {name: shape for name, (_, shape) in model.inputs.items()}
        self._defaults, self._runs_at = defaults, runs_at
        self._ports = {name: port for ports in exported for name, port in _by_input(ports, model.program).items()}

    @cached_property
    def usual(self) -> Profiles:
        """Return the smallest, optimal and largest shapes to check. An engine's are those of its first profile."""
        *others, last = {repr(each): each for each in self._candidates()}.values()
        return next(filter(self._runs_at, others), last)

    @property
    def further(self) -> list[Profiles]:
        """Return the shapes of an engine's other profiles."""
        count = max((len(port.profiles) for port in self._ports.values()), default=0)
        return [self._of_profile(number) for number in range(1, count)]

    @property
    def limits(self) -> Profiles:
        """Return the shapes that the file is known to take."""
        limits = {name: self._filled(name, {}) for name in self._ports}
        for name, port in self._ports.items():
            if port.profiles:
                extents = list(zip(*(shape for profile in port.profiles for shape in profile), strict=True))
                limits[name] = [tuple(map(min, extents)), port.profiles[0][1], tuple(map(max, extents))]
        return {name: shapes for name, shapes in limits.items() if arrays.accepts(self._declared[name], shapes)}

    @property
    def untried(self) -> list[str]:
        untried = []
        for name, port in self._ports.items():
            low, _, high = self.usual[name]
            axes = [axis for axis in self._opened(name) if axis and low[axis] == high[axis] and not port.profiles]
            untried += [f"axis {axis} of {name} at any size but {low[axis]}: Paddle runs no other" for axis in axes]
            for largest in (each[2] for each in port.profiles if _affordable(each)[2] != each[2]):
                untried.append(f"{name}={'x'.join(map(str, largest))}, which is so large that it needs --shape")
        return untried

    def _candidates(self) -> Iterator[Profiles]:
        """Yield ways to choose the shapes, from the one that tries the most to the one that is likeliest to run."""
        fixed = {
            _role(port.shape, axis): extent
            for name, port in self._ports.items()
            for axis, extent in enumerate(port.shape or ())
            if port.shape and extent > 0 > self._declared[name][axis]
        }
        for shared in ({}, fixed):  # an extent that the file fixes for one input may have to hold for the others
            plain = {name: self._filled(name, shared) for name in self._ports}
            for wanted in (range(8), [0], []):
                yield {**{name: self._widened(name, plain[name], wanted) for name in plain}, **self._of_profile(0)}

    def _filled(self, name: str, shared: Mapping[tuple[int, int], int]) -> list[Shape]:
        shape = self._ports[name].shape or ()
        is_open = [extent < 0 and declared < 0 for extent, declared in zip(shape, self._declared[name], strict=True)]
        given = tuple(
            shared.get(_role(shape, axis), -1) if is_open[axis] else shape[axis] for axis in range(len(shape))
        )
        return [arrays.filled(given, default) for default in self._defaults[name]]

    def _opened(self, name: str) -> list[int]:
        """Return the axes that are static in the model and dynamic in the file."""
        extents = zip(self._ports[name].shape or (), self._declared[name], strict=True)
        return [axis for axis, (extent, declared) in enumerate(extents) if extent < 0 < declared]

    def _widened(self, name: str, shapes: Sequence[Shape], wanted: Sequence[int]) -> list[Shape]:
        """A batch gets one more sample. Any other extent grows by 32 if it is a multiple of that, and else doubles."""
        largest = list(shapes[2])
        for axis in set(self._opened(name)).intersection(wanted):
            largest[axis] += 1 if not axis else largest[axis] if largest[axis] % 32 else 32
        return [*shapes[:2], tuple(largest)]

    def _of_profile(self, number: int) -> Profiles:
        return {name: _affordable(port.profiles[number]) for name, port in self._ports.items() if port.profiles}


def unused_profiles(engine: Ports, saved: FedProgram) -> list[str]:
    """Describe the engine's profiles that none of the runs would use. Raise if it has none for one of the runs."""
    ports = {name: port.profiles for name, port in _by_input(engine, saved.program).items() if port.profiles}
    profiles = [dict(zip(ports, each, strict=True)) for each in zip(*ports.values(), strict=True)]
    unused = dict(enumerate(profiles))
    for point in saved.points if profiles else ():
        shapes = {name: point.feeds[name].shape for name in ports}
        number = profile_for(shapes, profiles)
        if not takes(profiles[number], shapes):
            raise FatalError(f"no profile of the engine takes {point.input_shapes}: choose other shapes with --shape")
        unused.pop(number, None)
    return [f"profile {number + 1} of the engine, which none of the shapes would use" for number in unused]


def _by_input(ports: Ports, program: bytes) -> dict[str, Port]:
    """Return the file's inputs that have axes, by Paddle's names."""
    values = parse(program).inputs
    pairs = pair(ports.inputs, values, [value.name for value in values]) or {}
    paired = ((values[at], ports.inputs[own]) for own, at in pairs.items())
    return {value.name: port for value, port in paired if len(port.shape or ()) == value.rank > 0}


def _role(shape: Shape, axis: int) -> tuple[int, int]:
    """Return what two axes have in common if they are likely to be the same one."""
    return (len(shape), axis) if axis else (0, 0)


def _affordable(profile: Sequence[Shape]) -> list[Shape]:
    """In place of too large a shape, take the optimal one with one more sample."""
    smallest, optimal, largest = profile
    if math.prod(largest) > max(_MOST_ELEMENTS, math.prod(optimal)):
        largest = (min(largest[0], optimal[0] + 1), *optimal[1:])
    return [smallest, optimal, largest]
