"""Converters for ops that compute positions in an image. Positions are in fp32 whatever the engine's dtype."""

import numpy as np

from conformance.convert.counting import sizes_in
from conformance.convert.graph import Extent, Graph, fixed, known
from conformance.convert.ops.movement import cut
from conformance.convert.padding import mark, with_room
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import InvalidProgram
from conformance.program.model import Node, Value


def _varies(graph: Graph, size: Value | list[Value]) -> bool:
    return any(graph.about(value).varies for value in (size if isinstance(size, list) else [size]))


def _output_size(graph: Graph, node: Node) -> tuple[list[Extent], list[float]]:
    """Return a resize's output size, and its scale factors. Those are empty if the op gives a size."""
    x, size_tensor, size_list, scale_tensor = node.inputs
    size = size_list or size_tensor
    axes = x.rank - 2
    if size and _varies(graph, size):
        padded = [with_room(graph, each) for each in sizes_in(graph, size, "size")]
        mark(graph, node.outputs[0], [None, None, *padded])
        return [axis.count.extent for axis in padded], []
    if size:
        return known(size) or [graph.ints(size).then("Gather", axis) for axis in range(axes)], []
    scales = (fixed(scale_tensor, "scale") if scale_tensor else node["scale"])[:axes]
    if not scales or min(scales) <= 0:
        return [node["out_d"], node["out_h"], node["out_w"]][-axes:], []
    if len(scales) == 1:
        scales = scales * axes
    output_size = []
    for extent, scale in zip(graph.extents(x)[2:], scales, strict=True):
        if isinstance(extent, int):
            output_size.append(int(np.float32(extent) * np.float32(scale)))
        elif scale == int(scale):
            output_size.append(extent * int(scale))
        else:
            output_size.append((extent.to("float32") * scale).to("int64"))
    return output_size, scales


def _cubic(pixels: Term, axis: int, low_index: Term, fraction: Term, size: Term) -> Term:
    """Interpolate between the four pixels around each position, with the kernel of Keys at -0.75."""

    def tap(offset: int, weight: Term) -> Term:
        return pixels.then("Gather", (low_index + offset).at_least(0).at_most(size - 1), axis=axis) * weight

    def near(distance: Term) -> Term:
        return (distance * 1.25 - 2.25) * distance * distance + 1

    rest = 1 - fraction
    outer = tap(-1, fraction * rest * rest * -0.75) + tap(2, fraction * fraction * rest * -0.75)
    return tap(0, near(fraction)) + tap(1, near(rest)) + outer


@converter("nearest_interp", "linear_interp", "bilinear_interp", "trilinear_interp", "bicubic_interp")
def resize(graph: Graph, node: Node) -> Term:
    """Convert an interpolation to Resize where its positions are exact, and otherwise to Gathers along each axis."""
    x = node.inputs[0]
    nearest = node.kind == "nearest_interp"
    cubic = node.kind == "bicubic_interp"
    align_corners = node["align_corners"]
    output_size, scales = _output_size(graph, node)
    half_pixel = not (nearest or align_corners or (node["align_mode"] and not cubic))
    if scales and all(scale in (1, 2, 4, 8) for scale in scales) and x.rank == 4 and not (align_corners or cubic):
        # With these scales, every source position is exact in floating point.
        mode = {"mode": "nearest", "nearest_mode": "floor"} if nearest else {"mode": "linear"}
        factors = np.array([1, 1, *scales], np.float32)
        transformation = "half_pixel" if half_pixel else "asymmetric"
        return graph.op("Resize", x, None, factors, coordinate_transformation_mode=transformation, **mode)

    # Paddle copies an image whose size stays the same, though scale factors a little above 1 would move its pixels.
    may_stay = bool(scales) and all(1 <= scale < 2 for scale in scales)
    growth = graph.term(sum(output_size) - sum(graph.extents(x)[2:])) if may_stay else None
    result = graph.term(x) if nearest else graph.wide(x)
    for axis, (input_extent, output_extent) in enumerate(zip(graph.extents(x)[2:], output_size, strict=True), 2):
        # Output pixel i reads the input at (2 * i * step + start) / (2 * denominator). The arithmetic is in
        # integers, so that no rounding error can select a different pixel.
        size = graph.term(input_extent)
        target = graph.term(output_extent)
        if align_corners:
            step = size - 1
            denominator = (target - 1).at_least(1)
        elif scales:
            denominator, step = map(graph.term, float(scales[axis - 2]).as_integer_ratio())
            if growth:
                step = step.where(growth > 0, denominator)
        else:
            step = size
            denominator = target
        if align_corners or node.kind not in ("linear_interp", "trilinear_interp"):
            step = step * (target > 1).to("int64")  # if the output has a single pixel, Paddle takes it from the corner
        start: Extent = 0
        if half_pixel:
            start = step - denominator
        elif nearest and align_corners:
            start = denominator  # adds half a pixel, so that the division rounds to nearest
        if padded := graph.about(node.outputs[0]).padded.get(axis):
            pixels = graph.range(padded.room.extent).at_most(target - 1).at_least(0)
            denominator = denominator.at_least(1)
        else:
            pixels = graph.op("Range", 0, target, 1)
        numerators = pixels * step * 2 + start
        if cubic:  # a position may lie before the first pixel, and the division must round down there too
            low_index = (numerators + denominator * 2) // (denominator * 2) - 1
        else:
            numerators = numerators.at_least(0)
            low_index = numerators // (denominator * 2)
        low_pixels = result.then("Gather", low_index, axis=axis)
        if nearest:
            result = low_pixels
        else:
            remainders = numerators - low_index * denominator * 2
            fraction = remainders.to("float32") / (denominator * 2).to("float32")
            trailing_ones = [1] * (x.rank - 1 - axis)
            fraction = fraction.reshape(-1, *trailing_ones)
            high_pixels = result.then("Gather", (low_index + 1).at_most(size - 1), axis=axis)
            linear = low_pixels + (high_pixels - low_pixels) * fraction
            result = _cubic(result, axis, low_index, fraction, size) if cubic else linear
    return result


@converter("grid_sample")
def grid_sample(graph: Graph, node: Node) -> Term:
    x, grid = node.inputs
    static_batch_sizes = {x.shape[0], grid.shape[0]} - {-1}
    if len(static_batch_sizes) > 1 or grid.shape[-1] not in (-1, x.rank - 2):
        raise InvalidProgram(f"grid_sample: a grid of shape {grid.shape} does not fit x of shape {x.shape}")
    # For bilinear, the mode is left at its default, because TensorRT-RTX 1.4 silently treats "linear" as "nearest".
    return graph.op(
        "GridSample",
        graph.wide(x),
        graph.wide(grid),
        mode="nearest" if node["mode"] == "nearest" else None,
        padding_mode=node["padding_mode"],
        align_corners=int(node["align_corners"]),
    )


@converter("yolo_box")
def yolo_box(graph: Graph, node: Node) -> list[Term]:
    """Decode a YOLO head into boxes and class scores.

    The channels of x hold, for each anchor, the fields x, y, width, height, confidence and one score for each class.
    With `iou_aware`, one IoU channel for each anchor comes before them all.
    """
    x, image_size = node.inputs
    anchors = np.reshape(node["anchors"], (-1, 1, 2))
    anchor_count = len(anchors)
    classes = node["class_num"]
    _, channels, height, width = graph.extents(x)
    iou_channels = anchor_count if node["iou_aware"] else 0
    expected_channels = iou_channels + anchor_count * (5 + classes)
    if channels != expected_channels:  # Paddle requires that extent to be static
        raise InvalidProgram(
            f"yolo_box: x has {x.shape[1]} channels, and the anchors and classes need {expected_channels}"
        )
    feature_maps = graph.wide(x).reshape(0, 0, -1)
    fields = cut(feature_maps, 1, iou_channels, channels).reshape(0, anchor_count, 5 + classes, -1)
    fields = fields.then("Transpose", perm=[0, 1, 3, 2])  # the axes are now batch, anchor, cell, field
    confidence = cut(fields, 3, 4, 5).then("Sigmoid")
    if node["iou_aware"]:
        iou = cut(feature_maps, 1, 0, anchor_count).reshape(0, 0, -1, 1).then("Sigmoid")
        iou_factor = node["iou_aware_factor"]
        confidence = confidence.then("Pow", iou.like(1 - iou_factor)) * iou.then("Pow", iou.like(iou_factor))

    # From here on, the last axis holds (x, y) pairs.
    cells = graph.range(height * width).reshape(-1, 1)
    cell_corner = graph.op("Concat", cells - cells // width * width, cells // width, axis=1).to("float32")
    grid_size = graph.ints([width, height]).to("float32")
    pixels = graph.op("Gather", image_size, [1, 0], axis=1).to("float32").reshape(-1, 1, 1, 2)
    offset_in_cell = cut(fields, 3, 0, 2).then("Sigmoid") * node["scale_x_y"] - (node["scale_x_y"] - 1) / 2
    centre = (cell_corner + offset_in_cell) * pixels / grid_size
    half_size = cut(fields, 3, 2, 4).then("Exp") * graph.constant(anchors / 2 / node["downsample_ratio"], "float32")
    top_left = centre - half_size * pixels / grid_size
    bottom_right = centre + half_size * pixels / grid_size
    if node["clip_bbox"]:
        top_left = top_left.at_least(0)
        bottom_right = bottom_right.at_most(pixels - 1)
    is_confident = confidence >= node["conf_thresh"]
    boxes = graph.op("Concat", top_left, bottom_right, axis=3).where(is_confident, 0)
    scores = (cut(fields, 3, 5, 5 + classes).then("Sigmoid") * confidence).where(is_confident, 0)
    return [boxes.reshape(0, -1, 4), scores.reshape(0, -1, classes)]
