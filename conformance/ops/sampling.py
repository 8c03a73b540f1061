"""Records of ops that compute positions in an image: resizing, sampling and box decoding."""

from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    PAST_FP16,
    F,
    Fixed,
    HiddenShapes,
    Invalid,
    LongAxis,
    NhwcRegion,
    Setup,
    Variant,
    integers,
    normal,
    op,
    paddle,
    uniform,
)
from conformance.ops.families import DYNAMIC, image, in_layout, raw
from conformance.precision import Array, Shape

TARGETS: dict[str, dict[str, Any]] = {
    "double": {"scale_factor": [2.0, 2.0]},
    "larger": {"size": [9, 16]},
    "smaller": {"size": [3, 4]},
    "one_row": {"size": [1, 5]},
    "fractions": {"scale_factor": [1.5, 0.75]},
    "computed": {},
}


def _resize_to(case: Setup) -> Any:
    """Resize to the case's `target`: a size, or scale factors if it holds floats. `given` says how the op gets it."""
    shape = image(case, 2, case.size, least=(2,) * len(case.size))
    x = case.input("x", shape, sampled=max(shape[2:]))
    target = list(case.target)
    is_scale = isinstance(target[0], float)
    dtype = "float32" if is_scale else "int32"
    zero = (paddle.shape(x)[0] - paddle.shape(x)[0]).astype(dtype)
    given = {
        "numbers": lambda: target,
        "constant": lambda: paddle.to_tensor(target, dtype),
        "tensor": lambda: paddle.to_tensor(target, dtype) + zero,
        "list": lambda: [target[0], zero + target[1]],
    }[case.given]()
    layout = {1: "NCW", 2: "NCHW", 3: "NCDHW"}[len(case.size)]
    return F.interpolate(
        x,
        **{"scale_factor" if is_scale else "size": given},
        mode=case.mode,
        align_corners=case.corners,
        align_mode=case.align,
        data_format=layout,
    )


def _resize_by_one_scale(case: Setup) -> Any:
    """Give one scale factor for both axes, as a tensor. Paddle's Python function would repeat it."""
    tensors = {"X": case.input("x", (2, 2, 4, 6), sampled=6), "OutSize": None, "SizeTensor": None}
    tensors["Scale"] = paddle.to_tensor([2.5], "float32")
    given = {"data_layout": "NCHW", "out_d": -1, "out_h": -1, "out_w": -1, "scale": [], "interp_method": case.mode}
    return raw(f"{case.mode}_interp", tensors, given | {"align_corners": False, "align_mode": 1})


def _resize_variants(mode: str, modes: list[int]) -> list[Variant]:
    def resize(name: str, over: dict[str, Any], may_refuse: bool = False, **values: Any) -> Variant:
        usual = {"mode": mode, "size": (5, 7), "given": "numbers"}
        return Variant(name, call=_resize_to, values=usual | values, over=over, may_refuse=may_refuse)

    variants = [
        NhwcRegion(over=["layout"]),
        resize("scales", {"align": modes, "target": [(4.0, 2.0), (1.0, 8.0), (2.0, 3.0), (0.5, 0.5)]}),
        resize("scales", {"target": [(3.0, 2.5), (2.0, 4.0)]}, dynamic="nd"),
        # 10 times 0.7 is 7 in float32, and just under 7 if the same factor is widened.
        resize("inexact_scale", {"dynamic": ["", "nd"]}, size=(10, 20), target=(0.7, 0.7)),
        resize("to_one_row", {"align": modes, "target": [(0.5, 0.5), (0.5, 2.0), (0.5, 0.25)]}, size=(2, 8)),
        resize("scales", {"target": [(1.5, 2.0)]}, given="constant"),
        resize("scales", {"target": [(1.5, 2.0)]}, given="tensor", may_refuse=True),
        Variant("one_scale", call=_resize_by_one_scale, values={"mode": mode}),
        resize("sizes", {"given": ["constant", "tensor", "list"]}, target=(8, 3), dynamic="nd"),
        resize("sizes", {"target": [(4, 1), (5, 7), (5, 11)]}),
        resize("sizes", {"target": [(3, 4)]}, size=(1, 2)),
        resize("long", {"dynamic": ["", "nd"]}, dtype="fp16", size=(2, PAST_FP16), target=(1.0, 1.25)),
    ]
    if mode == "nearest":
        variants.append(resize("volume", {"target": [(4, 5, 6), (2.0, 2.0, 2.0)]}, size=(2, 3, 4), may_refuse=True))
    else:
        variants.append(resize("sizes", {"target": [(4, 1), (2.0, 4.0)]}, corners=True))
    return variants


def resizing(name: str, mode: str, modes: list[int], fixed: list[Fixed]) -> Op:
    """Return the record of an interpolation op. `modes` lists the values of its `align_mode` attribute."""

    def record(case: Setup) -> Any:
        shape = image(case, 2, (5, 7), least=(2, 2))
        x = case.input("x", in_layout(case, shape), sampled=max(shape[2:]))
        size = paddle.shape(x)[1:3] if case.layout == "NHWC" else paddle.shape(x)[2:]
        target = TARGETS[case.to] or {"size": size + 3}
        if mode == "bilinear" or not case.corners:
            return F.interpolate(
                x, **target, mode=mode, align_corners=case.corners, align_mode=case.align, data_format=case.layout
            )
        # Paddle's Python function rejects nearest with aligned corners, but Paddle 2.x models contain that op.
        height, width = (-1, -1) if case.to == "computed" else target.get("size", (-1, -1))
        sizes = {"OutSize": target["size"].astype("int32") if case.to == "computed" else None}
        given = {"data_layout": case.layout, "out_d": -1, "out_h": height, "out_w": width}
        given |= {
            "scale": target.get("scale_factor", []),
            "interp_method": mode,
            "align_corners": True,
            "align_mode": 1,
        }
        return raw(name, {"X": x, **sizes, "SizeTensor": None, "Scale": None}, given, old="nearest_interp_v2")

    axes: dict[str, Any] = {"layout": ["NCHW", "NHWC"], "to": list(TARGETS), "corners": [False, True], "align": modes}
    more: dict[str, Any] = {"fixed": fixed, "variants": _resize_variants(mode, modes)}
    more["error"] = "exact" if mode == "nearest" else "interpolation"
    return op(name, axes=axes, dtypes=FLOATS, dynamic=DYNAMIC, **more)(record)


nearest_interp = resizing(
    "nearest_interp", "nearest", [0], [Fixed("align_corners", {"corners": True, "to": "larger"}), Fixed("double")]
)
bilinear_interp = resizing("bilinear_interp", "bilinear", [0, 1], [Fixed("one_row", {"to": "one_row"}, ["fp32"])])


def _sixteenths(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw grid positions that are exact in an image of 4x8. Many lie on a pixel, or half-way between two."""
    return random.randint(-20, 21, shape) / 16


def _sample_many(case: Setup) -> Any:
    x = case.input("x", (2, 3, *case.size), integers(-255, 256)) * 2.0
    grid = case.input("grid", (2, 9, 11, 2), uniform(-case.reach, case.reach), coordinate=2)
    return F.grid_sample(x, grid, case.mode, case.padding, case.corners) * -0.5


_GRID_SAMPLE_VARIANTS = [
    HiddenShapes(),
    Variant(
        "far",
        call=_sample_many,
        values={"reach": 7.0},
        over={"padding": ["border", "reflection"], "corners": [True, False]},
    ),
    Variant(
        "one_row",
        call=_sample_many,
        values={"reach": 1.6, "size": (1, 4)},
        over={"padding": ["zeros", "border", "reflection"]},
    ),
    LongAxis(at=lambda n: {"size": (2, n)}, lengths=[PAST_FP16], values={"dtype": "fp16"}),
    Variant(
        "rounding",
        call=_sample_many,
        values={"size": (4, 8), "reach": 0.0, "corners": False},
        over={"dtype": ["fp16", "bf16"], "mode": ["bilinear", "nearest"]},
        fills={"grid": _sixteenths},
        exact=True,
        routes=["plugin"],
    ),
]


@op(
    "grid_sample",
    error="interpolation",
    axes={
        "mode": ["bilinear", "nearest"],
        "padding": ["zeros", "border", "reflection"],
        "corners": [True, False],
        "size": [(5, 7)],
    },
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    fixed=[Fixed("bilinear")],
    invalid=[
        Invalid("grid_batch", "grid", shapes={"grid": (1, 3, 4, 2)}),
        Invalid("grid_coordinates", "grid", shapes={"grid": (2, 3, 4, 3)}),
    ],
    routes=["lowered", "plugin"],
    marks=["generic_plugin"],
    jumps=True,
    forms={("mode", "bilinear"): {"jumps": False}},
    variants=_GRID_SAMPLE_VARIANTS,
)
def grid_sample(case: Setup) -> Any:
    n, channels, height, width = image(case, 2, case.size, least=(2, 2))
    x = case.input("x", (n, channels, height, width)) * 2.0
    grid = case.input("grid", (n, case.extent("d", 3), 4, 2), uniform(-1.6, 1.6), coordinate=2)
    return F.grid_sample(x, grid, case.mode, case.padding, case.corners) * -0.5


def _decode_three_anchors(case: Setup) -> Any:
    iou_aware = case.iou is not None
    shape = (3, 3 * (5 + case.classes + iou_aware), *case.size)
    x = case.input("x", shape, normal(1.0), sampled=4 * max(case.size)) * 2.0
    size = case.input("size", (3, 2), integers(100, 3000), dtype="int32")
    settings = (case.classes, case.threshold, case.downsample, case.clip, None, case.scale, iou_aware, case.iou or 0.5)
    return [each * -0.5 for each in paddle.vision.ops.yolo_box(x, size, [10, 13, 33, 23, 59, 119], *settings)]


def _exact_logits(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw logits whose sigmoid is exactly 0.5 or 1, with each box as large as its anchor. There are three classes."""
    logits = random.choice([0, 20], shape)
    logits[:, 2::8] = 0
    logits[:, 3::8] = 0
    return logits


_YOLO_BOX_VARIANTS = [
    Variant("three_anchors", call=_decode_three_anchors, values={"size": (5, 2)}, over=["iou"]),
    Variant("wide", call=_decode_three_anchors, values={"dtype": "fp16", "size": (2, 1100), "classes": 1}),
    # A confidence of exactly the threshold is kept.
    Variant(
        "rounding",
        call=_decode_three_anchors,
        values={"size": (2, 4), "threshold": 0.5, "scale": 1.0},
        over={"dtype": ["fp16", "bf16"]},
        fills={"x": _exact_logits},
        exact=True,
        routes=["plugin"],
    ),
]


@op(
    "yolo_box",
    error="interpolation",
    axes={
        "classes": [3, 1],
        "threshold": [0.3, 0.01],
        "downsample": [32, 8],
        "clip": [True, False],
        "scale": [1.05, 1.0],
        "iou": [None, 0.4],
    },
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    fixed=[Fixed("plain"), Fixed("iou_aware", {"iou": 0.4}, ["fp32"])],
    invalid=[Invalid("channels", "channels", shapes={"x": (2, 14, 3, 4)})],
    routes=["lowered", "plugin"],
    marks=["generic_plugin"],
    jumps=True,
    variants=_YOLO_BOX_VARIANTS,
)
def yolo_box(case: Setup) -> Any:
    shape = image(case, 2 * (5 + case.classes + (case.iou is not None)), (3, 4))
    # A box's center is a position on the grid. It comes from a sigmoid, whose slope is at most 1/4.
    x = case.input("x", shape, normal(0.5), sampled=4 * max(shape[2:])) * 2.0
    size = case.input("size", (shape[0], 2), integers(100, 700), dtype="int32")
    settings = [
        case.classes,
        case.threshold,
        case.downsample,
        case.clip,
        None,
        case.scale,
        bool(case.iou),
        case.iou or 0.5,
    ]
    return [each * -0.5 for each in paddle.vision.ops.yolo_box(x, size, [10, 13, 33, 23], *settings)]


def other_resizing(mode: str, size: Shape, layouts: list[str]) -> Op:
    """Return the record of an interpolation of one or three axes, or of the cubic one."""
    targets: dict[str, dict[str, Any]] = {
        "larger": {"size": [2 * extent + 1 for extent in size]},
        "smaller": {"size": [extent - 2 for extent in size]},
        "one_pixel": {"size": [1, *size[1:]]},
        "fractions": {"scale_factor": [1.5, 0.75, 2.0][: len(size)]},
    }

    def record(case: Setup) -> Any:
        shape = image(case, 2, size, least=(3, 3, 3))
        x = case.input("x", in_layout(case, shape), sampled=max(shape[2:]))
        settings = {"mode": mode, "align_corners": case.corners, "align_mode": case.align, "data_format": case.layout}
        return F.interpolate(x, **targets[case.to], **settings)

    axes: dict[str, Any] = {"layout": layouts, "to": list(targets), "corners": [False, True], "align": [0, 1]}
    return op(f"{mode}_interp", error="interpolation", axes=axes, dtypes=FLOATS, dynamic=DYNAMIC)(record)


linear_interp = other_resizing("linear", (7,), ["NCW", "NWC"])
bicubic_interp = other_resizing("bicubic", (5, 7), ["NCHW", "NHWC"])
trilinear_interp = other_resizing("trilinear", (4, 5, 6), ["NCDHW", "NDHWC"])
