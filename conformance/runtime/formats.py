"""The orders in which an engine may want a tensor's elements, as `TensorFormat` in TensorRT's headers defines them."""

import re

import numpy as np

from conformance.errors import Unsupported
from conformance.precision import Array, Shape


def stored_shape(shape: Shape, name: str) -> Shape:
    """Return the shape that the tensor has in memory. Its channels are padded to whole vectors."""
    if name == "LINEAR":
        return shape
    axis, width, is_blocked = _parsed(name, len(shape))
    vectors = -(-shape[axis] // width)
    if is_blocked:
        return *shape[:axis], vectors, *shape[axis + 1 :], width
    return *shape[:axis], *shape[axis + 1 :], vectors * width


def stored(array: Array, name: str) -> Array:
    if name == "LINEAR":
        return array
    axis, width, is_blocked = _parsed(name, array.ndim)
    last = np.moveaxis(array, axis, -1)
    last = np.pad(last, [*[(0, 0)] * (array.ndim - 1), (0, -array.shape[axis] % width)])
    return np.moveaxis(last.reshape(*last.shape[:-1], -1, width), -2, axis) if is_blocked else last


def linear(array: Array, shape: Shape, name: str) -> Array:
    if name == "LINEAR":
        return array
    axis, _, is_blocked = _parsed(name, len(shape))
    last = np.moveaxis(array, axis, -2).reshape(*shape[:axis], *shape[axis + 1 :], -1) if is_blocked else array
    return np.moveaxis(last[..., : shape[axis]], -1, axis)


def _parsed(name: str, rank: int) -> tuple[int, int, bool]:
    """Return the axis of the channels, the number of them in a vector, and whether each vector has its own plane."""
    if not (match := re.fullmatch(r"(CD?HW|D?HWC)(\d*)", name)):
        raise Unsupported(f"the engine wants a tensor in the format {name}, which is for a DLA")
    return rank - len(match[1]), int(match[2] or 1), name.startswith("C")
