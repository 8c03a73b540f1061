"""The generic plugin's creator, and the suite's own array functions.

Each op has a function that launches its kernel, one that computes its output shapes, and optionally one that checks
its input shapes. The comment above each kernel in kernels.cu lists the parameters that it expects.
"""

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
_THREADS = 256
_MAX_BLOCKS = 65536

Shapes = Sequence[Sequence[Any]]
Tensors = list[DeviceTensor]
Attributes = dict[str, Any]


class Numbers(ctypes.Structure):
    """A kernel's integer (`whole`) and float (`real`) parameters. It must match `struct Numbers` in kernels.cu."""

    _fields_ = (("whole", ctypes.c_longlong * 16), ("real", ctypes.c_float * 64))


def launch(
    name: str, tensors: Tensors, stream: int, count: int, whole: Sequence[int], real: Sequence[float] = ()
) -> None:
    """Launch the kernel `name` on `count` elements. It is compiled for the dtype of the first tensor."""
    numbers = Numbers(tuple(whole), tuple(real))
    kernel = Kernel(SOURCE, name, (("T", C_TYPES[tensors[0].dtype]),), tensors[0].dtype)
    blocks = min(count // _THREADS + 1, _MAX_BLOCKS)
    pointers = [ctypes.c_void_p(tensor.pointer) for tensor in tensors]
    kernel.launch([blocks], _THREADS, stream, ctypes.c_longlong(count), numbers, *pointers)


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _compatible(*extents: int) -> bool:
    """Return whether the extents are all equal, ignoring dynamic ones (-1)."""
    return len(set(extents) - {-1}) <= 1


def _depth_axis(attributes: Attributes) -> int:
    return 1 if attributes["data_format"] == "NDHWC" else 2


def pad3d_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    shape = list(shapes[0])
    pads = attributes["paddings"]  # (before, after) for the width, then the height, then the depth
    for axis in range(3):
        shape[_depth_axis(attributes) + axis] += pads[4 - 2 * axis] + pads[5 - 2 * axis]
    return [shape]


@array_function("pad3d", pad3d_shapes)
def pad3d(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    [x] = inputs
    [y] = outputs
    depth_axis = _depth_axis(attributes)
    spatial_axes = slice(depth_axis, depth_axis + 3)
    pads_before = attributes["paddings"][4::-2]
    inner_size = math.prod(x.shape[depth_axis + 3 :])
    mode = ["constant", "reflect", "replicate", "circular"].index(attributes["mode"])
    integers = [*x.shape[spatial_axes], *y.shape[spatial_axes], *pads_before, inner_size, mode]
    launch("pad3d", [x, y], stream, math.prod(y.shape), integers, [attributes["pad_value"]])


def _gather_nd_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    return [[*shapes[1][:-1], *shapes[0][attributes["depth"] :]]]


def gather_nd_check(shapes: Shapes, attributes: Attributes) -> None:
    depth = attributes["depth"]
    index_length = shapes[1][-1]
    _require(_compatible(index_length, depth), f"an index has {index_length} coordinates, not {depth}")
    _require(0 <= depth <= len(shapes[0]), "an index needs a static length, of at most the rank of x")


@array_function("gather_nd", _gather_nd_shapes, gather_nd_check)
def gather_nd(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    x, index = inputs
    depth = attributes["depth"]
    integers = [depth, math.prod(x.shape[depth:]), index.dtype == "int64", *x.shape[:depth]]
    launch("gather_nd", inputs + outputs, stream, math.prod(outputs[0].shape), integers)


def _window_counts(shape: Sequence[Any], attributes: Attributes) -> list[Any]:
    """Return the number of windows that unfold takes along the height and along the width."""
    pads = attributes["paddings"]
    counts = []
    for axis in (0, 1):
        padded_size = shape[2 + axis] + pads[axis] + pads[2 + axis]
        dilated_span = (attributes["kernel_sizes"][axis] - 1) * attributes["dilations"][axis]
        counts.append((padded_size - dilated_span - 1) // attributes["strides"][axis] + 1)
    return counts


def unfold_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    [x] = shapes
    rows, columns = _window_counts(x, attributes)
    return [[x[0], x[1] * math.prod(attributes["kernel_sizes"]), rows * columns]]


@array_function("unfold", unfold_shapes)
def unfold(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    integers = [*inputs[0].shape[2:], *_window_counts(inputs[0].shape, attributes)]
    for name in ("kernel_sizes", "strides", "paddings", "dilations"):
        integers += attributes[name][:2]
    launch("unfold", inputs + outputs, stream, math.prod(outputs[0].shape), integers)


def _grid_sample_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    return [[*shapes[0][:2], *shapes[1][1:3]]]


def grid_sample_check(shapes: Shapes, attributes: Attributes) -> None:
    x, grid = shapes
    _require(len(x) == len(grid) == 4, "x and the grid must have 4 axes")
    grid_fits = _compatible(x[0], grid[0]) and _compatible(grid[3], 2)
    _require(grid_fits, f"a grid of shape {grid} does not fit x of shape {x}")


@array_function("grid_sample", _grid_sample_shapes, grid_sample_check)
def grid_sample(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    x, grid = inputs
    points = grid.shape[1] * grid.shape[2]
    padding_mode = ["zeros", "border", "reflection"].index(attributes["padding_mode"])
    integers = [*x.shape[1:], points, attributes["mode"] == "nearest", padding_mode, attributes["align_corners"]]
    launch("grid_sample", inputs + outputs, stream, math.prod(outputs[0].shape), integers)


def yolo_box_shapes(shapes: Shapes, attributes: Attributes) -> Shapes:
    batch, _, height, width = shapes[0]
    boxes = height * width * (len(attributes["anchors"]) // 2)
    return [[batch, boxes, 4], [batch, boxes, attributes["class_num"]]]


def yolo_box_check(shapes: Shapes, attributes: Attributes) -> None:
    x, image_size = shapes
    anchor_count = len(attributes["anchors"]) // 2
    channels = anchor_count * (5 + attributes["class_num"])
    if attributes["iou_aware"]:
        channels += anchor_count
    _require(anchor_count <= 30, f"there are {anchor_count} anchors, and the kernel takes up to 30")
    _require(_compatible(x[1], channels), f"x has {x[1]} channels, and the anchors and classes need {channels}")
    sizes_fit = _compatible(x[0], image_size[0]) and _compatible(image_size[1], 2)
    _require(sizes_fit, f"image sizes of shape {image_size} do not fit x of shape {x}")


@array_function("yolo_box", yolo_box_shapes, yolo_box_check)
def yolo_box(inputs: Tensors, outputs: Tensors, stream: int, attributes: Attributes) -> None:
    integers = [*inputs[0].shape[2:], len(attributes["anchors"]) // 2]
    integers += [attributes[name] for name in ("class_num", "clip_bbox", "iou_aware")]
    floats = [attributes[name] for name in ("conf_thresh", "scale_x_y", "iou_aware_factor", "downsample_ratio")]
    floats += attributes["anchors"]
    launch("yolo_box", inputs + outputs, stream, 8 * math.prod(outputs[1].shape[:2]), integers, floats)
