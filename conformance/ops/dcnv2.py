"""The record of deformable convolution: DCNv2 with a mask, and DCNv1 without one."""

from typing import Any

import numpy as np

from conformance.ops import Fill, Fixed, Invalid, Setup, normal, op, paddle, undefined, uniform
from conformance.ops.dcnv2_variants import VARIANTS
from conformance.ops.families import past_fp16
from conformance.precision import Array, Shape

# The first value of each axis is the default for the fixed cases.
AXES: dict[str, list[Any]] = {
    "layout": ["NCHW", "NHWC"],
    "batch": [1, 3],
    "channels": [(8, 8), (3, 5), (6, 9), (12, 6), (32, 16), (64, 24)],
    "size": [(7, 10), (11, 9)],
    "kernel": [(3, 3), (1, 1), (1, 3), (5, 5)],
    "stride": [(1, 1), (2, 2), (1, 2), (3, 1)],
    "pad": [(1, 1), (0, 0), (0, 2), (2, 1)],
    "dilation": [(1, 1), (2, 2), (1, 2)],
    "groups": [1, 2, 3],
    "dgroups": [1, 2, 3],
    "mask": [True, False],
    "bias": [True, False],
    "offsets": ["fractional", "zero", "border", "far"],
}


def layer(batch: int, channels: int, size: int, stride: int = 1, **more: Any) -> dict[str, Any]:
    """Return the axis values of a 3x3 layer as it appears in detection backbones."""
    return {"batch": batch, "channels": (channels,) * 2, "size": (size,) * 2, "stride": (stride,) * 2, **more}


FIXED = [
    Fixed("groups2", {"groups": 2}, tier="smoke"),
    Fixed("stride2", {"stride": (2, 2)}, tier="smoke"),
    Fixed("batch2", {"batch": 2}, tier="smoke"),
    Fixed("one_pixel", {"size": (1, 1), "offsets": "border"}),
    Fixed("depthwise", {"groups": 8, "dgroups": 8}),
    Fixed("wide_image", {"size": (2, 700), "channels": (2, 2)}),  # its positions are inexact in half precision
    Fixed("sum4608", {"channels": (512, 32), "size": (6, 7)}),
    # Boundary cases of the fused kernel: partial tiles and strips, a split sum, groups that end within a step, and a
    # sampling table that is too large for shared memory.
    Fixed("ragged_tiles", {"batch": 2, "channels": (72, 136), "size": (9, 37)}),
    Fixed("ragged_tiles_nhwc", {"batch": 2, "channels": (200, 262), "size": (3, 35), "layout": "NHWC"}),
    Fixed("wide_groups", {"channels": (96, 132), "groups": 2, "dgroups": 3, "size": (5, 6), "dynamic": "nhw"}),
    Fixed("kernel9x9", {"channels": (32, 4), "kernel": (9, 9), "pad": (4, 4), "dgroups": 4, "size": (3, 4)}),
    # PP-YOLOv2's two DCN layers at 640x640.
    Fixed("ppyolov2_stride2", layer(1, 512, 40, 2, bias=False), timed=True),
    Fixed("ppyolov2_stride1", layer(1, 512, 20, bias=False), timed=True),
    Fixed("ppyolov2_stride2_nhwc", layer(1, 512, 40, 2, bias=False, layout="NHWC"), ["fp16"], timed=True),
    Fixed("ppyolov2_stride1_nhwc", layer(1, 512, 20, bias=False, layout="NHWC"), ["fp16"], timed=True),
    # The same layers at smaller input sizes, and the larger feature maps of other detectors.
    *(
        Fixed(
            f"ppyolov2_{side}_stride{s}",
            layer(1, 512, side // 32 * s, s, bias=False),
            ["fp32", "fp16"],
            "nightly",
            True,
        )
        for side in (320, 416, 512)
        for s in (1, 2)
    ),
    *(
        Fixed(f"layer{n}x{c}x{size}_{layout.lower()}", layer(n, c, size, layout=layout), ["fp16"], "nightly", True)
        for n, c, size in ((8, 512, 20), (8, 256, 40), (8, 128, 80), (1, 64, 128))
        for layout in ("NCHW", "NHWC")
    ),
]

INVALID = [
    Invalid("offset_extent", "offset", shapes={"offset": (1, 18, 6, 10)}),
    Invalid("offset_channels", "offset", shapes={"offset": (1, 16, 7, 10)}),
    Invalid("offset_batch", "offset", {"batch": 3}, shapes={"offset": (1, 18, 7, 10)}),
    Invalid("mask_extent", "mask", shapes={"mask": (1, 9, 7, 1)}),
    Invalid("mask_channels", "mask", shapes={"mask": (1, 18, 7, 10)}),
    Invalid("input_channels", "channels", shapes={"x": (1, 6, 7, 10)}),
    Invalid("groups", "groups", attributes={"groups": 3}),
    Invalid("deformable_groups", "deformable_groups", attributes={"deformable_groups": 3}),
    Invalid("zero_stride", "stride", attributes={"strides": [0, 1]}),
    Invalid("zero_dilation", "dilation", attributes={"dilations": [1, 0]}),
    Invalid("kernel_past_input", "kernel", attributes={"dilations": [5, 1]}),
    Invalid("kernel_past_width", "kernel", attributes={"dilations": [1, 6]}),
    Invalid("negative_padding", "paddings must", attributes={"paddings": [0, -1]}),
    Invalid("three_strides", "strides must", attributes={"strides": [1, 1, 1]}),
    Invalid("zero_groups", "groups", attributes={"groups": 0}),
    Invalid("zero_deformable_groups", "deformable_groups", attributes={"deformable_groups": 0}),
    Invalid("output_channels", "output channels", {"channels": (3, 5)}, attributes={"groups": 3}),
    Invalid("offset_rank", "4 axes", shapes={"offset": (1, 18, 70)}),
    past_fp16("weight"),
]


def offsets(case: Setup, image: Shape) -> Fill:
    """Return the fill that the case's `offsets` axis names, for an input whose height and width are `image`."""

    def border(random: np.random.RandomState, shape: Shape) -> Array:
        """Every sample lands on the last pixel inside, the first outside, or half-way between."""
        n, _, *out = shape
        kh, kw = case.kernel
        index = np.indices((n, case.dgroups, kh, kw, *out))
        moves = []
        for axis, extent in enumerate(image):
            start = index[4 + axis] * case.stride[axis] - case.pad[axis] + index[2 + axis] * case.dilation[axis]
            moves.append(random.choice([-1, -0.5, 0, extent - 1, extent - 0.5, extent], start.shape) - start)
        return np.stack(moves, axis=4).reshape(shape)

    def far(random: np.random.RandomState, shape: Shape) -> Array:
        """A quarter of the offsets leave the image, by up to nearly the largest fp16."""
        away = random.choice([-60000, -3000, -40, 40, 3000, 60000], shape)
        return np.where(random.random_sample(shape) < 0.25, away, random.randint(-16, 17, shape) / 8)

    def channels_last(fill: Fill) -> Fill:
        return lambda random, s: fill(random, (s[0], s[3], s[1], s[2])).transpose(0, 2, 3, 1)

    if case.offsets in ("border", "far"):
        fill = border if case.offsets == "border" else far
        return channels_last(fill) if case.layout == "NHWC" else fill
    return normal(2.0 if case.offsets == "fractional" else 0.0)


@op(
    "dcnv2",
    error="sampled_products",
    axes=AXES,
    dynamic=["n", "nhw"],
    require=[
        undefined(lambda channels, groups: channels[0] % groups == channels[1] % groups == 0),
        # Paddle requires both.
        undefined(lambda channels, dgroups: channels[0] % dgroups == channels[1] % dgroups == 0),
        undefined(lambda size, kernel, pad, dilation: size[0] + 2 * pad[0] > dilation[0] * (kernel[0] - 1)),
    ],
    fixed=FIXED,
    invalid=INVALID,
    routes=["lowered", "plugin"],
    variants=VARIANTS,
    saved_as="deformable_conv",
)
def dcnv2(case: Setup) -> Any:
    reach = [d * (k - 1) + 1 - 2 * p for d, k, p in zip(case.dilation, case.kernel, case.pad, strict=True)]
    n = case.extent("n", case.batch)
    image = tuple(case.extent("hw"[i], case.size[i], least=max(reach[i], 1)) for i in (0, 1))
    out = [(image[i] - reach[i]) // case.stride[i] + 1 for i in (0, 1)]
    (c_in, c_out), taps = case.channels, case.kernel[0] * case.kernel[1]
    terms = c_in // case.groups * taps
    case.sums(terms)

    def activation(name: str, channels: int, size: Any, fill: Fill, coordinate: int | None = None) -> Any:
        if case.layout == "NCHW":
            return case.input(name, (n, channels, *size), fill, coordinate=coordinate)
        return case.input(name, (n, *size, channels), fill, coordinate=coordinate).transpose([0, 3, 1, 2])

    # The two scalings are exact. They put a native TensorRT layer on each side of the plugin.
    y = paddle.vision.ops.deform_conv2d(
        activation("x", c_in, image, normal()) * 2.0,
        activation("offset", 2 * case.dgroups * taps, out, offsets(case, image), coordinate=max(image)),
        case.weight("weight", (c_out, c_in // case.groups, *case.kernel), normal(terms**-0.5)),
        bias=case.weight("bias", (c_out,), normal(0.5)) if case.bias else None,
        mask=activation("mask", case.dgroups * taps, out, uniform(-0.5, 1.5)) if case.mask else None,
        stride=case.stride,
        padding=case.pad,
        dilation=case.dilation,
        deformable_groups=case.dgroups,
        groups=case.groups,
    )
    return (y if case.layout == "NCHW" else y.transpose([0, 2, 3, 1])) * -0.5
