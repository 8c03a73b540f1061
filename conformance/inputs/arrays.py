"""Provides the inputs with which a model is checked, drawn at random or from the user's arrays."""

import functools
import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from conformance.cases.point import Point, Tensor
from conformance.cases.values import integers, normal, seed_of
from conformance.errors import BadInput
from conformance.inputs.deployment import Deployment
from conformance.precision import Array, Precision, Shape, is_float
from conformance.system import limits

Declared = Mapping[str, tuple[str, Shape]]
"""The dtype and shape of each of a model's inputs, with -1 for a dynamic extent."""

_DEFAULT_BATCH_SIZES = (1, 1, 2)
"""The default min, opt and max of a dynamic first extent."""
_DEFAULT_EXTENTS = (32, 64, 96)
"""The default min, opt and max of any other dynamic extent. Most detectors need multiples of 32."""
_LARGEST_LEAST_EXTENT = 256
_DESCRIBING = ("im_shape", "scale_factor")


class OtherExtents(BadInput):
    """An input has the right rank, but differs in an extent that the model declares as static."""


def parse_shape(text: str) -> tuple[str, list[Shape]]:
    """Parse the value of `--shape`. Return the input's name, and either its one shape or its min, opt and max.

    The name is empty if the user left it out.
    """
    name, _, shapes_text = text.rpartition("=")
    shapes = [re.split(r"\s*[x*,\u00d7]\s*|\s+", shape.lower().strip(" []()")) for shape in shapes_text.split(":")]
    extents = [extent for shape in shapes for extent in shape]
    if len(shapes) not in (1, 3) or not all(extent.isdecimal() and int(extent) > 0 for extent in extents):
        raise ValueError(f"must be NAME=1x3x48x320, or three shapes as NAME=MIN:OPT:MAX, not {text!r}")
    return name.strip(), [tuple(map(int, shape)) for shape in shapes]


def drawn(
    declared: Declared,
    given: Mapping[str, Sequence[Shape]],
    precision: Precision,
    seed: int,
    defaults: Mapping[str, Sequence[Shape]] | None = None,
    ranges: Mapping[str, tuple[int, int]] | None = None,
) -> list[Point]:
    """Draw random inputs. Floats are standard normal. Integers cover their `ranges`, or are 0 and 1.

    A detector's `im_shape` and `scale_factor` describe its image. `defaults` has shapes for inputs not in `given`.
    """
    wanted = {**(defaults or {}), **profiles(declared, given)}
    ends = {name: _profile(name, shape, wanted.get(name)) for name, (_, shape) in declared.items()}
    described = describing(declared)

    def draw(name: str, index: int) -> Tensor:
        dtype, _ = declared[name]
        shape = ends[name][index]
        tensor_seed = seed_of(seed, name, index)
        if name in described:
            image_shape = ends[image_input(declared) or ""][index]
            array = description(name, image_shape[0], image_size(image_shape))
            return Tensor.holding(name, array.astype(precision.storage if is_float(dtype) else dtype))
        if is_float(dtype):
            return Tensor.generate(name, shape, precision.storage, normal(), tensor_seed)
        low, end = (ranges or {}).get(name, (0, 2))
        fill = integers(0, 2) if (low, end) == (0, 2) else functools.partial(_covering, low, end)
        return Tensor.generate(name, shape, dtype, fill, tensor_seed)

    is_dynamic = any(low != high for name, (low, _, high) in ends.items() if name not in described)
    profile_indices = {"min": 0, "opt": 1, "max": 2} if is_dynamic else {"opt": 1}
    return [Point(point, [draw(name, index) for name in declared], []) for point, index in profile_indices.items()]


def _covering(low: int, end: int, random: np.random.RandomState, shape: Shape) -> Array:
    """Draw one integer from each of as many equal stretches of the range as there are elements, with both its ends."""
    count = math.prod(shape)
    values = np.floor((np.arange(count) + random.random_sample(count)) * ((end - low) / count)).astype(np.int64) + low
    values[0], values[-1] = low, end - 1
    return random.permutation(values).reshape(shape)


def default_shapes(declared: Declared, stride: int = 1) -> dict[str, list[Shape]]:
    """Return each input's min, opt and max. A model that shrinks an image by `stride` keeps two pixels of it."""
    least = min(2 * stride, _LARGEST_LEAST_EXTENT)
    extents = tuple(map(max, _DEFAULT_EXTENTS, (least, least, least + least // 2)))
    return {name: [_default_shape(shape, at, extents) for at in range(3)] for name, (_, shape) in declared.items()}


def usual_shapes(declared: Declared, deployment: Deployment) -> dict[str, list[Shape]]:
    """Return the shapes in the model's own file. Its largest would take too long, so one more sample stands in."""
    usual = {}
    for name, shapes in deployment.shapes.items():
        if name in declared and len(shapes) == 3 and accepts(declared[name][1], shapes) and shapes[0]:
            smallest, optimal, largest = shapes
            usual[name] = [smallest, optimal, (min(largest[0], optimal[0] + 1), *optimal[1:])]
    return usual if usual.keys() >= declared.keys() - describing(declared) else {}


def accepts(declared_shape: Shape, shapes: Sequence[Shape]) -> bool:
    return all(len(shape) == len(declared_shape) and filled(declared_shape, shape) == shape for shape in shapes)


def filled(shape: Shape, default: Shape) -> Shape:
    """Return `shape`, with the extents of `default` in place of its dynamic ones."""
    return tuple(extent if extent >= 0 else other for extent, other in zip(shape, default, strict=True))


def image_input(declared: Declared) -> str | None:
    candidates = [name for name, (_, shape) in declared.items() if len(shape) == 4]
    return candidates[0] if len(candidates) == 1 else None


def describing(declared: Declared) -> set[str]:
    """Return the inputs that only describe the model's image."""
    names = {name for name in _DESCRIBING if name in declared and declared[name][1][1:] in ((2,), (-1,))}
    return names if image_input(declared) else set()


def is_channels_last(shape: Shape) -> bool:
    return shape[3] in (1, 3) and shape[1] not in (1, 3)


def image_size(shape: Shape) -> Shape:
    return shape[1:3] if is_channels_last(shape) else shape[2:]


def description(name: str, batch: int, size: Shape, scale: Sequence[float] = (1, 1)) -> Array:
    return np.tile(np.array(scale if name == "scale_factor" else size, np.float32), (batch, 1))


def only_input(declared: Declared, source: str) -> str:
    names = [name for name in declared if name not in describing(declared)]
    if len(names) != 1:
        raise BadInput(f"{source} must name its input, since the model has several: {', '.join(declared)}")
    return names[0]


def _profile(name: str, declared_shape: Shape, user_shapes: Sequence[Shape] | None) -> list[Shape]:
    """Return an input's min, opt and max shapes: the user's, or else the defaults."""
    if user_shapes is None:
        profile = [_default_shape(declared_shape, index) for index in range(3)]
    else:
        profile = (list(user_shapes) * 3)[:3]  # a single shape serves as all three
    for shape in profile:
        _check_shape(name, shape, declared_shape)
    if any(list(extents) != sorted(extents) for extents in zip(*profile, strict=True)):
        raise BadInput(f"the shapes of {name} must grow from MIN over OPT to MAX")
    return profile


def _default_shape(declared_shape: Shape, index: int, others: Shape = _DEFAULT_EXTENTS) -> Shape:
    """Return the shape with its dynamic extents filled in. `index` is 0 for min, 1 for opt and 2 for max."""
    extents = []
    for axis, extent in enumerate(declared_shape):
        defaults = _DEFAULT_BATCH_SIZES if axis == 0 else others
        extents.append(extent if extent >= 0 else defaults[index])
    return tuple(extents)


def relaxed(declared: Declared) -> Declared:
    return {name: (dtype, (-1,) * len(shape)) for name, (dtype, shape) in declared.items()}


def profiles(declared: Declared, given: Mapping[str, Sequence[Shape]]) -> dict[str, list[Shape]]:
    """Return the min, opt and max of each input that `--shape` names."""
    given = {name or only_input(declared, "--shape"): shapes for name, shapes in given.items()}
    _check_names(declared, given, "--shape")
    return {name: _profile(name, declared[name][1], shapes) for name, shapes in given.items()}


def checked(declared: Declared, arrays: Mapping[str, Array], source: str) -> dict[str, Array]:
    """Validate one run's inputs, and add those that only describe its image. `source` names them in messages."""
    _check_names(declared, arrays, source)
    if (image := arrays.get(image_input(declared) or "")) is not None and image.ndim == 4:
        described = {name: description(name, len(image), image_size(image.shape)) for name in describing(declared)}
        arrays = {**described, **arrays}
    for name, (dtype, shape) in declared.items():
        if name not in arrays:
            raise BadInput(f"{source} lacks the input {name!r}")
        _check_shape(f"in {source}, {name}", arrays[name].shape, shape)
        if arrays[name].dtype.kind not in "biuf":
            raise BadInput(f"{name} in {source} is {arrays[name].dtype}, and the model takes {dtype}")
    if not any(arrays[name].size for name in declared):
        raise BadInput(f"in {source}, {next(iter(declared))} has an extent of 0, so there is nothing to compare")
    return {name: arrays[name] for name in declared}


def from_arrays(
    declared: Declared, arrays: Mapping[str, Array], precision: Precision, source: str, point: str = "opt"
) -> Point:
    """Validate one run's inputs and round them to the case's dtype."""
    tensors = []
    for name, array in checked(declared, arrays, source).items():
        dtype = declared[name][0]
        with np.errstate(all="ignore"):
            converted = array.astype(precision.storage if is_float(dtype) else dtype, order="C")
        # A float may be rounded, but must not overflow. Any other value must stay exact.
        does_not_fit = np.isinf(converted) & ~np.isinf(array) if is_float(dtype) else converted != array
        if does_not_fit.any():
            raise BadInput(f"{name} in {source} has values that {converted.dtype} cannot hold")
        tensors.append(Tensor.holding(name, converted))
    return Point(point, tensors, [])


def _check_names(declared: Declared, by_name: Mapping[str, object], source: str) -> None:
    if unknown := [name for name in by_name if name not in declared]:
        raise BadInput(f"{source} names {unknown[0]!r}, but the model's inputs are {', '.join(declared)}")


def _check_shape(name: str, shape: Shape, declared_shape: Shape) -> None:
    matches = len(shape) == len(declared_shape) and all(
        declared_extent in (extent, -1) for extent, declared_extent in zip(shape, declared_shape, strict=True)
    )
    if not matches:
        expected = _format_shape(declared_shape)
        kind = OtherExtents if len(shape) == len(declared_shape) else BadInput
        raise kind(f"{name} cannot have the shape {_format_shape(shape)}: the model takes {expected}")
    limits.check_tensor(name, shape)


def _format_shape(shape: Shape) -> str:
    return "x".join("?" if extent < 0 else str(extent) for extent in shape)
