"""The generic plugin's creator, and the suite's own array functions."""

import ctypes
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conformance.plugin.base import Creator, DeviceTensor
from conformance.plugin.generic import Generic, array_function
from conformance.plugin.kernels import Kernel

CREATORS = [Creator(Generic)]
SOURCE = Path(__file__).with_name("kernels.cu")
C_TYPES = {"float32": "float", "float16": "__half", "bfloat16": "__nv_bfloat16"}
_THREADS, _MOST_BLOCKS = 256, 65536

Shapes = Sequence[Sequence[Any]]
Tensors = list[DeviceTensor]
Attributes = dict[str, Any]


class Numbers(ctypes.Structure):
    """As in kernels.cu."""

    _fields_ = (("whole", ctypes.c_longlong * 16), ("real", ctypes.c_float * 64))


def launch(
    name: str, tensors: Tensors, stream: int, count: int, whole: Sequence[int], real: Sequence[float] = ()
) -> None:
    """Run `count` elements of a kernel, compiled for the dtype of the first tensor."""
    numbers = Numbers(tuple(whole), tuple(real))
    kernel = Kernel(SOURCE, name, (("T", C_TYPES[tensors[0].dtype]),))
    blocks, pointers = min(count // _THREADS + 1, _MOST_BLOCKS), [ctypes.c_void_p(each.pointer) for each in tensors]
    kernel.launch([blocks], _THREADS, stream, ctypes.c_longlong(count), numbers, *pointers)


def _require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


def _agree(*extents: int) -> bool:
    return len(set(extents) - {-1}) <= 1


def _depth_axis(attributes: Attributes) -> int:
    return 1 if attributes["data_format"] == "NDHWC" else 2


def pad3d_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    shape, pads = list(shapes[0]), attributes["paddings"]  # the width's two come first
    for axis in range(3):
        shape[_depth_axis(attributes) + axis] += pads[4 - 2 * axis] + pads[5 - 2 * axis]
    return [shape]


@array_function("pad3d", pad3d_shapes)
def pad3d(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    (x,), (y,), at = inputs, outputs, _depth_axis(attributes)
    mode = ["constant", "reflect", "replicate", "circular"].index(attributes["mode"])
    inner = math.prod(x.shape[at + 3 :])
    whole = [*x.shape[at : at + 3], *y.shape[at : at + 3], *attributes["paddings"][4::-2], inner, mode]
    launch("pad3d", [x, y], stream, math.prod(y.shape), whole, [attributes["pad_value"]])


def gather_nd_check(shapes: Shapes, attributes: Attributes) -> None:
    _require(
        _agree(shapes[1][-1], attributes["depth"]), f"an index has {shapes[1][-1]} places, not {attributes['depth']}"
    )
    _require(0 <= attributes["depth"] <= len(shapes[0]), "an index needs a static length, of at most the rank of x")


@array_function("gather_nd", lambda shapes, given: [[*shapes[1][:-1], *shapes[0][given["depth"] :]]], gather_nd_check)
def gather_nd(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    (x, index), depth = inputs, attributes["depth"]
    whole = [depth, math.prod(x.shape[depth:]), index.dtype == "int64", *x.shape[:depth]]
    launch("gather_nd", inputs + outputs, stream, math.prod(outputs[0].shape), whole)


def _windows(shape: Sequence[Any], attributes: Attributes) -> list[Any]:
    pads, kernel, strides, dilations = (
        attributes[name] for name in ("paddings", "kernel_sizes", "strides", "dilations")
    )
    return [
        (shape[2 + i] + pads[i] + pads[2 + i] - (kernel[i] - 1) * dilations[i] - 1) // strides[i] + 1 for i in (0, 1)
    ]


def unfold_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    (x,), (rows, columns) = shapes, _windows(shapes[0], attributes)
    return [[x[0], x[1] * math.prod(attributes["kernel_sizes"]), rows * columns]]


@array_function("unfold", unfold_shapes)
def unfold(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    pairs = [attributes[name][:2] for name in ("kernel_sizes", "strides", "paddings", "dilations")]
    whole = [*inputs[0].shape[2:], *_windows(inputs[0].shape, attributes), *(each for pair in pairs for each in pair)]
    launch("unfold", inputs + outputs, stream, math.prod(outputs[0].shape), whole)


def grid_sample_check(shapes: Shapes, attributes: Attributes) -> None:
    x, grid = shapes
    _require(len(x) == len(grid) == 4, "x and the grid must have 4 axes")
    _require(_agree(x[0], grid[0]) and _agree(grid[3], 2), f"a grid of shape {grid} does not fit x of shape {x}")


@array_function("grid_sample", lambda shapes, given: [[*shapes[0][:2], *shapes[1][1:3]]], grid_sample_check)
def grid_sample(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    x, grid = inputs
    padding = ["zeros", "border", "reflection"].index(attributes["padding_mode"])
    whole = [*x.shape[1:], grid.shape[1] * grid.shape[2], attributes["mode"] == "nearest", padding]
    launch("grid_sample", inputs + outputs, stream, math.prod(outputs[0].shape), [*whole, attributes["align_corners"]])


def yolo_box_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    batch, _, height, width = shapes[0]
    boxes = height * width * (len(attributes["anchors"]) // 2)
    return [[batch, boxes, 4], [batch, boxes, attributes["class_num"]]]


def yolo_box_check(shapes: Shapes, attributes: Attributes) -> None:
    (x, size), anchors = shapes, len(attributes["anchors"]) // 2
    channels = anchors * (5 + attributes["class_num"] + attributes["iou_aware"])
    _require(anchors <= 30, f"there are {anchors} anchors, and the kernel takes up to 30")
    _require(_agree(x[1], channels), f"x has {x[1]} channels, and the anchors and classes need {channels}")
    _require(_agree(x[0], size[0]) and _agree(size[1], 2), f"image sizes of shape {size} do not fit x of shape {x}")


@array_function("yolo_box", yolo_box_shapes, yolo_box_check)
def yolo_box(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    whole = [*inputs[0].shape[2:], len(attributes["anchors"]) // 2]
    whole += [attributes[name] for name in ("class_num", "clip_bbox", "iou_aware")]
    real = [attributes[name] for name in ("conf_thresh", "scale_x_y", "iou_aware_factor", "downsample_ratio")]
    launch("yolo_box", inputs + outputs, stream, math.prod(outputs[1].shape), whole, real + attributes["anchors"])
