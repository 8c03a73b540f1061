"""Where Paddle's CPU kernel does something of its own that no engine need copy, the reference undoes it."""

from collections.abc import Callable

import numpy as np

from conformance.precision import Array
from conformance.program.model import Node
from conformance.reference.in_paddle.one_op import Data

_LOWEST_LOGIT = -64


def _first_of_equals(node: Node, x: Array, results: list[Data]) -> list[Data]:
    """Among equal elements Paddle's top-k picks any. ONNX and TensorRT pick the first."""
    values, indices = results
    if not (x.ndim and node["sorted"] and isinstance(indices, np.ndarray) and indices.size):
        return results
    axis = node["axis"]
    best = values if isinstance(values, np.ndarray) else np.take_along_axis(x, indices, axis)
    if (x == best.take([-1], axis)).sum(axis).max() <= 1 and np.diff(best, axis=axis).all():
        return results
    order = np.argsort(-x if node["largest"] else x, axis, kind="stable").take(range(best.shape[axis]), axis)
    return [values, order] if np.array_equal(np.take_along_axis(x, order, axis), best) else results


def _unclipped(node: Node, x: Array, results: list[Data]) -> list[Data]:
    """Paddle's softmax raises each logit to at least 64 below the largest, so no share is under about 1e-28."""
    if not (x.ndim and x.size) or results[0].min() > np.exp(_LOWEST_LOGIT + 1):
        return results
    with np.errstate(invalid="ignore"):
        lacking = np.fmin(x - x.max(node["axis"], keepdims=True) - _LOWEST_LOGIT, 0)
    return [results[0] * np.exp(lacking)]


CORRECTIONS: dict[str, Callable[[Node, Array, list[Data]], list[Data]]] = {
    "topk": _first_of_equals,
    "softmax": _unclipped,
    "softmax_": _unclipped,
}
"""By kind of op. Each takes the op, its first operand and Paddle's results."""
