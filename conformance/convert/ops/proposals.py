"""Converters for the two ops with which an R-CNN proposes regions. Their results are padded."""

import math

from conformance.convert.counting import axes_of, axis_of
from conformance.convert.graph import Graph
from conformance.convert.ops.movement import cut
from conformance.convert.ops.reduction import reduce
from conformance.convert.ops.selection import true_positions
from conformance.convert.ops.sorting import best
from conformance.convert.ops.suppression import at_most, greedy, overlaps_of, rows_of_images
from conformance.convert.padding import mark
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node

_LARGEST_GROWTH = math.log(1000 / 16)
"""Paddle lets a proposal be at most 62.5 times as wide or as high as its anchor."""


@converter("generate_proposals")
def generate_proposals(graph: Graph, node: Node) -> list[Term]:
    """Move the best anchors, clip them to the image, and keep those that are large enough and survive NMS."""
    if node["nms_thresh"] <= 0:
        raise Unsupported("without NMS, Paddle gives its proposals in no set order")
    scores, deltas, image_size, anchors, variances = map(graph.wide, node.inputs)
    images, *grid = graph.extents(node.inputs[0])
    count = at_most(math.prod(grid), node["pre_nms_top_n"]) if node["pre_nms_top_n"] > 0 else math.prod(grid)
    scores = scores.then("Transpose", perm=[0, 2, 3, 1]).reshape(0, -1)
    scores, places = best(scores, 2, 1, count, is_stable=node["pre_nms_top_n"] <= 0)
    deltas = deltas.then("Transpose", perm=[0, 2, 3, 1]).reshape(-1, 4)
    deltas = deltas.then("Gather", places + graph.range(images).reshape(-1, 1) * math.prod(grid))
    anchors, variances = (each.reshape(-1, 4).then("Gather", places) for each in (anchors, variances))

    # From here on, the last axis holds (x, y) pairs.
    extra, moves = int(node["pixel_offset"]), deltas * variances
    size = cut(anchors, 2, 2, 4) - cut(anchors, 2, 0, 2) + extra
    centre = cut(anchors, 2, 0, 2) + size / 2 + cut(moves, 2, 0, 2) * size
    half = cut(moves, 2, 2, 4).at_most(_LARGEST_GROWTH).then("Exp") * size / 2
    limit = image_size.then("Gather", [1, 0], axis=1).reshape(-1, 1, 2) - extra
    low, high = (corner.at_most(limit).at_least(0) for corner in (centre - half, centre + half - extra))
    is_large = reduce("Min", high - low + extra, [2], keep=False) >= max(node["min_size"], 1)
    boxes = low.then("Concat", high, axis=2)
    kept = greedy(is_large, overlaps_of(boxes, 3, count, not extra), 2, count, node["nms_thresh"], node["eta"])
    if node["post_nms_top_n"] > 0:
        kept &= kept.to("int32").then("CumSum", 1) <= node["post_nms_top_n"]
        count, total = at_most(count, node["post_nms_top_n"]), count
    else:
        total = count

    # An image with no proposal gets one of zeros.
    has_any = reduce("Max", kept.to("int32"), [1]) > 0
    real = kept | (~has_any & graph.range(total).equals(0))
    positions, rows = true_positions(real.reshape(-1))
    positions = cut(positions, 0, 0, images * count)
    graph.counts.update(dict.fromkeys(node.outputs[:2], rows))
    node.outputs[2].dtype = "int32"  # the saved program declares a float
    return [
        boxes.where(kept.then("Unsqueeze", [2]), 0).reshape(-1, 4).then("Gather", positions),
        scores.where(kept, 0).reshape(-1, 1).then("Gather", positions),
        reduce("Sum", real.to("int32"), [1], keep=False).reshape(*[-1] * node.outputs[2].rank),
    ]


@converter("distribute_fpn_proposals")
def distribute_fpn_proposals(graph: Graph, node: Node) -> list[Term]:
    """Return the boxes of each level, each level's number in each image, and where each box went."""
    boxes, in_images = node.inputs
    if not in_images:
        raise Unsupported("it needs the number of boxes in each image")
    is_own = rows_of_images(graph, boxes, in_images)
    # Only vectors are reduced here, since TensorRT-RTX fuses a reduction wrongly into one along another axis.
    total = reduce("Sum", graph.cast(in_images, "int32"), [0], keep=False)
    is_real = graph.range(axis_of(graph, boxes, 0).room.extent).to("int32") < total
    left, top, right, bottom = (graph.wide(boxes).then("Gather", column, axis=1) for column in range(4))
    width, height, offset = right - left, bottom - top, int(node["pixel_offset"])
    areas = ((width + offset) * (height + offset)).where((width >= 0) & (height >= 0), 0)
    levels = graph.constant(0, "int32")
    for level in range(node["min_level"] + 1, node["max_level"] + 1):
        side = (2.0 ** (level - node["refer_level"]) - 1e-6) * node["refer_scale"]
        levels += (areas >= side**2).to("int32")
    parts, numbers, places, earlier = [], [], graph.constant(0, "int32"), graph.constant(0, "int32")
    for level, value in enumerate(node.outputs[: node["max_level"] - node["min_level"] + 1]):
        is_here = is_real & levels.equals(level)
        positions, graph.counts[value] = true_positions(is_here)
        parts.append(graph.op("Gather", boxes, positions))
        numbers.append(reduce("Sum", (is_own & is_here).to("int32"), [1], keep=False))
        places = (is_here.to("int32").then("CumSum", 0) - 1 + earlier).where(is_here, places)
        earlier += graph.counts[value]
    mark(graph, node.outputs[-1], [axes_of(graph, boxes)[0], None])
    return [*parts, *numbers, places.reshape(-1, 1)]
