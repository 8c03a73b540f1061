"""The converter for deformable convolution, which lowers it to GridSample in fp32 and a 1x1 convolution."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.convert.graph import Graph, Operand
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import InvalidProgram, Unsupported
from conformance.precision import Shape
from conformance.program.model import Node


@dataclass(frozen=True)
class Geometry:
    """The attributes of a deformable convolution, and the shapes that they imply. Pairs are (height, width)."""

    strides: Shape
    paddings: Shape
    dilations: Shape
    groups: int
    deformable_groups: int

    def __post_init__(self) -> None:
        for name, minimum in (("strides", 1), ("paddings", 0), ("dilations", 1)):
            pair = getattr(self, name)
            is_valid = len(pair) == 2 and min(pair) >= minimum
            _require(is_valid, f"{name} must be two numbers of {minimum} or more: {pair}")
        _require(min(self.groups, self.deformable_groups) >= 1, "groups and deformable_groups must be 1 or more")

    @classmethod
    def of(cls, node: Node) -> "Geometry":
        """Read the attributes of a `deformable_conv` node."""
        return cls(
            tuple(node["strides"]),
            tuple(node["paddings"]),
            tuple(node["dilations"]),
            node["groups"],
            node["deformable_groups"],
        )

    def extent(self, axis: int, size: Any, kernel: Any) -> Any:
        """Return the output height (axis 0) or width (axis 1). Sizes may be integers or TensorRT shape expressions."""
        return (size + 2 * self.paddings[axis] - (kernel - 1) * self.dilations[axis] - 1) // self.strides[axis] + 1

    def check(self, x: Shape, offset: Shape, weight: Shape, mask: Shape | None) -> None:
        """Raise `InvalidProgram` if the shapes are inconsistent. They are NCHW and OIHW, with -1 for unknown."""
        _require(all(len(shape) == 4 for shape in (x, offset, weight, mask or x)), "its tensors must have 4 axes")
        channels = weight[1] * self.groups
        _require(weight[0] % self.groups == 0, f"groups {self.groups} does not divide the {weight[0]} output channels")
        _require(x[1] in (-1, channels), f"x has {x[1]} channels, but the weight and groups need {channels}")
        _require(
            channels % self.deformable_groups == 0,
            f"deformable_groups {self.deformable_groups} does not divide {channels} channels",
        )
        output_size = [-1, -1]
        for axis in (0, 1):
            if x[2 + axis] >= 0:
                output_size[axis] = self.extent(axis, x[2 + axis], weight[2 + axis])
                _require(output_size[axis] >= 1, f"the dilated kernel is larger than the padded input {x[2:]}")
        taps = self.deformable_groups * weight[2] * weight[3]
        for name, shape, expected_channels in (("offset", offset, 2 * taps), ("mask", mask, taps)):
            if shape is None:
                continue
            expected = (x[0], expected_channels, *output_size)
            matches = all(a == b or -1 in (a, b) for a, b in zip(shape, expected, strict=True))
            _require(matches, f"{name} has shape {shape}, but the input and attributes need {expected} (NCHW)")


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise InvalidProgram(f"deformable_conv: {message}")


@converter("deformable_conv")
def deformable_conv(graph: Graph, node: Node) -> Term:
    x, offset, weight, mask = node.inputs
    if -1 in weight.shape:
        raise Unsupported("its filter must have a static shape")
    geometry = Geometry.of(node)
    geometry.check(x.shape, offset.shape, weight.shape, mask and mask.shape)
    return lower(graph, geometry, weight.shape, x, offset, weight, mask)


def lower(
    graph: Graph, geometry: Geometry, filters: Shape, x: Operand, offset: Operand, weight: Operand, mask: Operand
) -> Term:
    """Write a deformable convolution in standard ONNX ops. All tensors are NCHW, and `filters` is the weight's shape.

    GridSample reads the input at each tap (kernel position) of each output pixel. The samples of all taps are then
    stacked as channels, and a 1x1 convolution applies the weight.
    """
    op = graph.op
    taps = filters[2] * filters[3]
    channels = filters[1] * geometry.groups

    def reshape(tensor: Operand, *extents: int | Term) -> Term:
        parts = [extent if isinstance(extent, Term) else [extent] for extent in extents]
        return op("Reshape", tensor, op("Concat", *parts, axis=0))

    def floats(*numbers: float) -> Operand:
        return np.array(numbers, np.float32)

    batch, *input_size = (op("Gather", op("Shape", x), [axis]) for axis in (0, 2, 3))
    # Each deformable group is sampled as a separate image.
    image_count = op("Mul", batch, [geometry.deformable_groups])
    output_size = []
    window_starts = []
    for axis in (0, 1):
        stride = geometry.strides[axis]
        margin = 2 * geometry.paddings[axis] - geometry.dilations[axis] * (filters[2 + axis] - 1) - 1 + stride
        output_size.append(op("Div", op("Add", input_size[axis], [margin]), [stride]))
        output_indices = op("Range", 0, op("Squeeze", output_size[axis], [0]), 1)
        window_starts.append(op("Mul", graph.cast(output_indices, "float32"), floats(stride)))

    # Positions stay in fp32, because beyond pixel 128 fp16 cannot resolve a tenth of a pixel.
    offsets = reshape(graph.cast(offset, "float32"), image_count, taps, 2, *output_size)
    tap_indices = np.indices(filters[2:]).reshape(2, taps, 1, 1)
    coordinates = []
    for axis in (1, 0):  # GridSample takes (x, y), and Paddle's offsets are (y, x)
        tap_shift = (tap_indices[axis] * geometry.dilations[axis] - geometry.paddings[axis] + 0.5).astype(np.float32)
        pixel_centre = op("Add", op("Reshape", window_starts[axis], [1, -1] if axis else [-1, 1]), tap_shift)
        position = op("Add", op("Gather", offsets, axis, axis=2), pixel_centre)
        # GridSample's coordinates run from -1 to 1 across the image.
        scale = op("Div", floats(2), graph.cast(input_size[axis], "float32"))
        normalized = op("Sub", op("Mul", position, scale), floats(1))
        coordinates.append(op("Unsqueeze", normalized, [4]))

    grid_rows = op("Mul", output_size[0], [taps])
    images = reshape(graph.cast(x, "float32"), image_count, channels // geometry.deformable_groups, *input_size)
    grid = reshape(op("Concat", *coordinates, axis=4), image_count, grid_rows, output_size[1], 2)
    # The mode is left at its default, bilinear, because TensorRT-RTX 1.4 silently treats "linear" as "nearest".
    samples = op("GridSample", images, grid, padding_mode="zeros", align_corners=0)
    if mask is not None:
        samples = op("Mul", samples, reshape(graph.cast(mask, "float32"), image_count, 1, grid_rows, output_size[1]))
    columns = reshape(graph.cast(samples, graph.precision.storage), batch, channels * taps, *output_size)
    matrix = op("Reshape", weight, [filters[0], filters[1] * taps, 1, 1])
    # Before 10.4, TensorRT's parser cannot infer the kernel's shape from a weight that is not an initializer.
    return op("Conv", columns, matrix, kernel_shape=[1, 1], group=geometry.groups)
