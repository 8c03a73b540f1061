"""Variants of the DCNv2 record that aim at its plugin: the kernels' tilings and roundings, and the pass that fuses."""

from typing import Any

import numpy as np

from conformance.ops import (
    PAST_FP32,
    ComputedWeights,
    F,
    Fill,
    HiddenShapes,
    LongAxis,
    LongBatch,
    NhwcRegion,
    ReusedValues,
    Setup,
    Tails,
    Variant,
    integers,
    normal,
    paddle,
)
from conformance.precision import Array, Shape

_PLUGIN = ["plugin"]
_ROW = {"kernel": (1, 3), "pad": (0, 1)}
_TO_NCHW = [0, 3, 1, 2]
_TO_NHWC = [0, 2, 3, 1]


def _kernel_case(name: str, dtype: str, channels: tuple[int, int], size: tuple[int, int], **more: Any) -> Variant:
    values = {"dtype": dtype, "batch": 3, "channels": channels, "size": size, **more}
    return Variant(name, values=values, routes=_PLUGIN)


# On a Hopper GPU, each of these gets a tiling that the small cases never do, with its last tiles cut short. They also
# fill the GPU with blocks, which is when a missing barrier shows. A test checks which tilings they get.
_TILINGS = [
    _kernel_case("tiling", "fp16", (72, 132), (23, 43), layout="NHWC", **_ROW),
    _kernel_case("tiling", "bf16", (24, 261), (29, 43)),
    _kernel_case("tiling", "tf32", (36, 390), (21, 43), **_ROW),
    _kernel_case("tiling", "fp32", (12, 199), (17, 43), layout="NHWC"),
    _kernel_case("tiling", "fp32", (36, 197), (33, 43), **_ROW),
    _kernel_case("tiling", "fp32", (12, 390), (41, 43)),
    _kernel_case("tiling", "fp16", (8, 512), (41, 80), batch=1, kernel=(8, 9), pad=(3, 4)),
    _kernel_case("tiling", "fp16", (8, 123), (97, 85), **_ROW),
    _kernel_case("many_filters", "fp16", (22, 138), (37, 43), groups=2),
    _kernel_case("many_filters", "fp32", (6, 195), (5, 7), groups=3, layout="NHWC"),
    _kernel_case("many_filters", "fp16", (24, 402), (5, 7), groups=3, layout="NHWC"),
    _kernel_case("uneven_groups", "fp16", (16, 12), (5, 7), groups=2, layout="NHWC"),
]


def _halves(random: np.random.RandomState, shape: Shape) -> Array:
    return random.randint(-4, 5, shape) / 2


def _pairs_of_channels(random: np.random.RandomState, shape: Shape, first_nudged: int) -> Array:
    """Draw small integers that are equal in pairs of channels. In every other pair, nudge them apart.

    The nudges cancel in the exact sum, and vanish in TF32 if it is rounded to nearest. Truncation keeps one of them.
    """
    array = random.choice([-3.0, -2.0, -1.0, 1.0, 2.0, 3.0], shape)
    array[:, 1::2] = array[:, 0::2]
    array[:, first_nudged::4] += 2.0**-13
    array[:, first_nudged + 1 :: 4] -= 2.0**-13
    return array


def _nudged_x(random: np.random.RandomState, shape: Shape) -> Array:
    return _pairs_of_channels(random, shape, 0)


def _nudged_weight(random: np.random.RandomState, shape: Shape) -> Array:
    return _pairs_of_channels(random, shape, 2)


def _rounding(**values: Any) -> Variant:
    """Return cases whose samples and sums are exact, and whose results need more bits than their dtype has."""
    fills: dict[str, Fill] = {
        "x": integers(-15, 16),
        "offset": _halves,
        "mask": integers(0, 3),
        "weight": integers(-63, 64),
    }
    values |= {"size": (8, 8), "bias": False}
    return Variant("rounding", values=values, over={"dtype": ["fp16", "bf16"]}, fills=fills, exact=True, routes=_PLUGIN)


_ROUNDINGS = [
    _rounding(),
    _rounding(layout="NHWC"),
    _rounding(channels=(7, 5)),
    Variant(
        "rounding",
        values={"dtype": "tf32", "size": (8, 8), "bias": False, "mask": False, "offsets": "zero"},
        fills={"x": _nudged_x, "weight": _nudged_weight},
        exact=True,
        routes=_PLUGIN,
    ),
]


def _convolve(case: Setup, x: Any, offset: Any, mask: Any) -> Any:
    """Apply a 2x1 layer that keeps the shape (2, 4, 4, 4). Its offsets have that shape too."""
    case.sums(8)
    weight = case.weight("weight", (4, 4, 2, 1), normal(0.35))
    return paddle.vision.ops.deform_conv2d(x, offset, weight, padding=(1, 0), dilation=(2, 1), mask=mask)


def _followed_by(case: Setup) -> Any:
    """Follow the op with something like a bias, which must not be fused as one."""
    y = _convolve(case, case.input("x", (2, 4, 4, 4)), case.input("offset", (2, 4, 4, 4), coordinate=4), None)
    shapes = {"width": (4,), "height": (1, 1, 4, 1), "pixels": (1, 4, 4, 4)}
    declare = case.input if case.next == "input" else case.weight
    bias = declare("bias", shapes.get(case.next, (1, 4, 1, 1)))
    if case.next == "subtracted":
        return y - bias
    if case.next == "returned":
        return y + bias, y
    if case.next == "used":
        return y + bias, F.relu(y)
    return y + bias


def _between_transposes(case: Setup) -> Any:
    """Wrap the op in transposes. They may be fused only if they are all there, and all to and from NHWC."""

    def activation(name: str, channels: int, coordinate: int | None = None) -> Any:
        if case.but == f"plain_{name}":
            return case.input(name, (2, channels, 4, 4), coordinate=coordinate)
        other_order = case.but == f"turned_{name}"
        tensor = case.input(name, (2, 4, 4, channels), coordinate=coordinate)
        return tensor.transpose([0, 3, 2, 1] if other_order else _TO_NCHW)

    x = activation("x", 4)
    if case.but == "scaled":
        x = paddle.scale(paddle.scale(x, 2.0, 0.5, bias_after_scale=False), -0.5)
    elif case.but == "relu":
        x = F.relu(x)
    y = _convolve(case, x, activation("offset", 4, coordinate=4), activation("mask", 2))
    if case.but.startswith("bias"):  # the last transpose can be fused only if the bias is
        bias = case.weight("bias", (4, 1, 1) if case.but == "bias_left" else (1, 4, 1, 1))
        y = bias + y if case.but == "bias_left" else y + bias
    if case.but in ("nothing", "scaled", "bias_left", "bias_right"):
        case.transposes(0)
    if case.but == "plain_output":
        return y
    output = y.transpose([0, 3, 2, 1] if case.but == "turned_output" else _TO_NHWC)
    return (output, y) if case.but == "returned" else output


_NEXT = ["width", "height", "pixels", "input", "subtracted", "returned", "used"]
_BUT = ["nothing", "scaled", "bias_left", "bias_right", "relu", "returned", "turned_x", "turned_output"]
_BUT += ["plain_x", "plain_offset", "plain_mask", "plain_output"]

VARIANTS = [
    *_TILINGS,
    *_ROUNDINGS,
    Variant("followed", call=_followed_by, over={"next": _NEXT}, routes=_PLUGIN),
    Variant("transposed", call=_between_transposes, over={"but": _BUT}, routes=_PLUGIN),
    ComputedWeights(routes=["lowered"]),
    ComputedWeights("computed_filter", routes=_PLUGIN, may_refuse=True),
    NhwcRegion(values={"layout": "NHWC"}),
    HiddenShapes(),
    ReusedValues(),
    # The widths go through every remainder of a strip, and of a tile of pixels.
    Tails(
        count=49,
        values={"dtype": "fp16", "dynamic": "w", "size": (3, 1)},
        over={"channels": [(8, 3), (3, 2)]},
        routes=_PLUGIN,
    ),
    LongBatch(values={"dtype": "fp16", "size": (1, 2), **_ROW}, over={"channels": [(8, 1), (1, 2)]}, routes=_PLUGIN),
    LongAxis(at=lambda n: {"size": (1, n)}, values={"dtype": "fp16", "channels": (8, 2), **_ROW}, routes=_PLUGIN),
    LongAxis(
        at=lambda n: {"size": (n // 4096, 4096)},
        lengths=[PAST_FP32],
        values={"dtype": "fp16", "channels": (1, 2), "stride": (64, 64)},
        routes=_PLUGIN,
    ),
]
