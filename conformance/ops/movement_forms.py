"""Further ways to call the ops of `movement`, which its records run as variants."""

from typing import Any

import numpy as np

from conformance.ops import PAST_FP16, F, Setup, paddle
from conformance.ops.families import moved

_ALL = slice(None)
ASSIGNMENTS: dict[str, tuple[Any, tuple[int, ...]]] = {
    "whole": ((slice(1, 3), _ALL, slice(0, 2)), (2, 3, 2)),
    "row": (slice(1, 3), (3,)),
    "column": (slice(1, 3), (3, 1)),
    "dropped_axis": ((_ALL, 1), (4, 3)),
    "dropped_last": ((_ALL, _ALL, -1), (3,)),
    "leading_ones": (2, (1, 1, 3, 3)),
}
"""Indices into a tensor of shape (4, 3, 3), each with the shape of the value that is assigned there."""
_NEW_AXIS = ((slice(1, 4), None), (3, 1, 1, 3))


def flatten_low_rank(case: Setup) -> Any:
    return paddle.flatten(moved(case, (5,) * case.rank))


def squeeze_dynamic_one(case: Setup) -> Any:
    """Squeeze an axis that is always 1, though the program does not know that. Text recognizers do so."""
    x = moved(case, case.dims((2, 3, 1, 4), still=[3]))
    return paddle.squeeze(x[:, :1], case.axis)


def concat_many(case: Setup) -> Any:
    """Join more tensors than one layer of some engines takes, and one of them twice."""
    parts = [moved(case, (2, 1 + index % 3), f"x{index}") for index in range(11)]
    return paddle.concat([*parts, parts[1]], 1)


def slice_each_axis(case: Setup) -> Any:
    """Give each axis other bounds, with the axes out of order."""
    return paddle.slice(moved(case, case.dims((4, 5, 6), least=4)), [2, 0, -2], [1, -3, 2], [-1, 3, 100])


def strided_slice_each_axis(case: Setup) -> Any:
    return paddle.strided_slice(
        moved(case, case.dims((5, 6, 7), least=5)), [2, 0, 1], [1, -1, 0], [-1, 0, 9], [2, -2, 3]
    )


def slice_with_kept_axis(case: Setup) -> Any:
    """Drop two axes that are listed out of order, and keep another of extent 1."""
    return paddle._C_ops.slice(moved(case, (3, 4, 5, 2)), [2, 1, 0], [3, 2, 1], [4, 3, 2], [1, 1, 1], [2, 0])


def assign_tensor(case: Setup) -> Any:
    index, shape = ASSIGNMENTS.get(case.form, _NEW_AXIS)
    return _assigned(moved(case, (4, 3, 3)), index, moved(case, shape, "value"))


def assign_numbers(case: Setup) -> Any:
    """Assign an array, which the op holds as an attribute."""
    index, shape = ASSIGNMENTS.get(case.form, _NEW_AXIS)
    x = moved(case, (4, 3, 3))
    numbers = (np.arange(np.prod(shape)) / 4 + 5).reshape(shape)
    if paddle.in_dynamic_mode():
        return _assigned(x, index, paddle.to_tensor(numbers))
    # Paddle's Python function would make the array a tensor, but older models hold it as an attribute.
    parsed = paddle.base.variable_index.parse_index(x, index)
    starts, ends, steps, axes, none_axes, decrease_axes = parsed[:6]
    return paddle._C_ops.set_value(
        x, starts, ends, steps, axes, decrease_axes, none_axes, shape, numbers.ravel().tolist()
    )


def assign_near_end(case: Setup) -> Any:
    """Assign to every other one of the last elements, and return only the end of the result."""
    return _assigned(moved(case, case.shape), slice(-50, None, 2), 30)[-100:]


def _assigned(x: Any, index: Any, value: Any) -> Any:
    if not paddle.in_dynamic_mode():
        return paddle.static.setitem(x, index, value)
    x[index] = value
    return x


def expand_to_target_shape(case: Setup) -> Any:
    """Give the shape as an attribute and no second tensor, as older models do."""
    return paddle._C_ops.expand_as(moved(case, (3, 1)), None, [2, 3, 4])


def shift_dynamic_channels(case: Setup) -> Any:
    return F.temporal_shift(moved(case, (4, case.extent("d", 8, 4), 2, 2)), 2, 0.25)


def shape_arithmetic(case: Setup) -> Any:
    """Compute sizes in floats, as detectors do for their strides. They are too large for fp16 to hold them exactly."""
    x = moved(case, (2, case.extent("d", PAST_FP16, PAST_FP16 - 2)))
    shape = paddle._C_ops.shape(x) if case.older else paddle.shape(x)  # older models have an op that gives int32
    sizes = shape.astype("float32")
    width = paddle.floor(sizes[1] * 3.0 + paddle.to_tensor(4097.0, "float32"))
    count = paddle.numel(x).astype("float32") + 1.0
    scaled = x[:, :3] * (sizes[0] * 2.0).astype(x.dtype)
    return width.astype("int32"), count.astype("int32"), (sizes - width).astype("int64"), scaled


def arange_uneven(case: Setup) -> Any:
    """Count to an end that the step does not reach exactly."""
    x = moved(case, (5,))
    end = (paddle.shape(x)[0] * (2 if case.step > 0 else -2) + 2).astype(x.dtype)
    return paddle.arange(1, end, case.step, dtype=x.dtype), x
