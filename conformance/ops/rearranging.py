"""Records of ops that repeat, mask or regroup a tensor's elements."""

from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import FLOATS, EdgeValues, F, NhwcRegion, Setup, UnknownExtents, integers, op, paddle
from conformance.ops.families import DYNAMIC, fits, image, in_layout, moved, refusable_tensor
from conformance.precision import Array, Shape

_DTYPES = ["fp32", "fp16", "bf16", "int32"]
_LAYOUTS = ["NCHW", "NHWC"]


def moves(name: str, axes: dict[str, Any], dtypes: Any = _DTYPES, **more: Any) -> Any:
    return op(name, axes=axes, dtypes=dtypes, dynamic=DYNAMIC, exact=True, **more)


def triangle(name: str) -> Op:
    def record(case: Setup) -> Any:
        return getattr(paddle, name)(moved(case, case.dims(case.shape, least=3)), case.diagonal)

    return moves(name, {"shape": [(2, 4, 5), (6, 4)], "diagonal": [0, 1, -2]}, [*_DTYPES, "bool"])(record)


tril, triu = triangle("tril"), triangle("triu")


@moves(
    "pad",
    {"amounts": [(0, 0, 1, 2, 3, 0), (2, 1, 0, 0, 0, 1), (1,) * 6], "value": [0, -3]},
    variants=[refusable_tensor("pad_value")],
)
def pad(case: Setup) -> Any:
    return F.pad(moved(case, case.dims((2, 3, 4))), list(case.amounts), value=case.value)


@moves("pixel_shuffle", {"layout": _LAYOUTS, "factor": [2, 3]}, FLOATS, variants=[NhwcRegion(over=["layout"])])
def pixel_shuffle(case: Setup) -> Any:
    x = moved(case, in_layout(case, image(case, 2 * case.factor**2, (3, 4))))
    return F.pixel_shuffle(x, case.factor, case.layout)


@op("pixel_unshuffle", axes={"layout": _LAYOUTS, "factor": [2, 3]}, dtypes=FLOATS, dynamic=["n"], exact=True)
def pixel_unshuffle(case: Setup) -> Any:
    x = moved(case, in_layout(case, (case.extent("n", 2), 2, 3 * case.factor, 4 * case.factor)))
    return F.pixel_unshuffle(x, case.factor, case.layout)


@moves("channel_shuffle", {"layout": _LAYOUTS, "groups": [2, 3]}, FLOATS)
def channel_shuffle(case: Setup) -> Any:
    return F.channel_shuffle(moved(case, in_layout(case, image(case, 12, (3, 4)))), case.groups, case.layout)


@moves("shuffle_channel", {"groups": [2, 3]}, FLOATS, wrong_in_float64=True)
def shuffle_channel(case: Setup) -> Any:
    """Paddle's kernel copies four bytes for each element, whatever the dtype."""
    x = moved(case, image(case, 12, (3, 4)))
    return paddle._C_ops.shuffle_channel(x.astype("float32"), case.groups).astype(x.dtype)


@moves("repeat_interleave", {"axis": [1, 0, -1], "repeats": [2, 3]})
def repeat_interleave(case: Setup) -> Any:
    return paddle.repeat_interleave(moved(case, case.dims((2, 3, 4))), case.repeats, case.axis)


@moves("unstack", {"shape": [(2, 3, 4), (3,)], "axis": [1, 0, -1]}, require=[fits], without=[UnknownExtents])
def unstack(case: Setup) -> Any:
    return paddle.unstack(moved(case, case.dims(case.shape, still=[case.axis])), case.axis)


@moves("broadcast_tensors", {})
def broadcast_tensors(case: Setup) -> Any:
    a, b, c = case.dims((2, 3, 4))
    return paddle.broadcast_tensors([moved(case, (b, 1)), moved(case, (a, 1, 1), "y"), moved(case, (1, c), "z")])


@moves("meshgrid", {"count": [2, 3], "scalar": [False, True]})
def meshgrid(case: Setup) -> Any:
    sizes = case.dims((2, 3, 4))[: case.count]
    vectors = [moved(case, (size,), f"x{index}") for index, size in enumerate(sizes)]
    return paddle.meshgrid([*vectors, moved(case, (), "scalar")] if case.scalar else vectors)


@op("affine_channel", axes={"layout": _LAYOUTS}, dtypes=FLOATS, dynamic=DYNAMIC)
def affine_channel(case: Setup) -> Any:
    x = case.input("x", in_layout(case, image(case, 3, (4, 5))))
    return paddle._C_ops.affine_channel(x, case.weight("scale", (3,)), case.weight("shift", (3,)), case.layout)


def max_pool_with_index(rank: int) -> Op:
    name = f"max_pool{rank}d_with_index"

    def record(case: Setup) -> Any:
        kernel, strides, pads = ([*each, each[0]][:rank] for each in (case.kernel, case.stride, case.pad))
        size = (7, 8, 5)[:rank]
        fill = (lambda random, shape: random.randint(-3, 4, shape)) if case.ties else None
        x = case.input("x", image(case, 2, size, least=(4, 4, 4)), fill)
        is_global, is_adaptive = case.window == "global", case.window == "adaptive"
        return getattr(paddle._C_ops, name)(x, kernel, strides, pads, is_global, is_adaptive, case.window == "ceil")

    axes: dict[str, Any] = {"window": ["sliding", "ceil", "adaptive", "global"], "kernel": [(3, 2), (2, 3)]}
    axes |= {"stride": [(2, 1), (1, 2)], "pad": [(1, 0), (0, 1)], "ties": [False, True]}
    return moves(name, axes, FLOATS, matters=[lambda window: window in ("sliding", "ceil")])(record)


max_pool2d_with_index, max_pool3d_with_index = max_pool_with_index(2), max_pool_with_index(3)


@moves(
    "crop",
    {"extents": [(1, 2, 3), (-1, 2, -1)], "starts": [(0, 1, 2), (1, 0, 0)]},
    variants=[refusable_tensor("shape", "offsets")],
)
def crop(case: Setup) -> Any:
    return paddle.crop(moved(case, case.dims((2, 4, 5), least=5)), list(case.extents), list(case.starts))


# Paddle's maximum of minus infinities is the lowest finite number.
@moves("maxout", {"groups": [2, 3], "axis": [1, -1]}, FLOATS, without=[EdgeValues])
def maxout(case: Setup) -> Any:
    return F.maxout(case.input("x", (case.extent("n", 2), 6, case.extent("d", 3), 12)), case.groups, case.axis)


@op(
    "unpool",
    axes={"kernel": [2, (2, 3)]},
    dtypes=FLOATS,
    dynamic=["n"],
    exact=True,
    variants=[refusable_tensor("output_size")],
)
def unpool(case: Setup) -> Any:
    shape = (case.extent("n", 2), 3, 2, 3)

    def places(random: np.random.RandomState, size: Shape) -> Array:
        return np.reshape([random.permutation(24)[:6] for _ in range(size[0] * size[1])], size)

    return F.max_unpool2d(case.input("x", shape), case.input("places", shape, places, dtype="int32"), case.kernel)


@moves("shard_index", {"shards": [2, 3], "shard": [0, 1], "otherwise": [-1, 40]}, ["int64", "int32"])
def shard_index(case: Setup) -> Any:
    x = case.input("x", (case.extent("n", 40, least=20), 1), integers(0, 10))
    return paddle.shard_index(x, 10, case.shards, case.shard, case.otherwise)
