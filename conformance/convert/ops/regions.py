"""The converter for RoIAlign. TensorRT-RTX has no layer for it, and can abort on ONNX's op.

Bilinear sampling is separable. So each bin is a weighted sum over rows and columns, which makes two matrix products.
"""

import numpy as np

from conformance.convert.graph import Extent, Graph
from conformance.convert.ops.reduction import reduce
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.program.model import Node

_NEARBY = np.arange(-2, 3)
"""Samples that are over half a pixel apart reach a pixel only if they are this near to its nearest one."""


def _weights(node: Node, start: Term, end: Term, bins: int, size: Extent) -> Term:
    """Return the share that each pixel has in each bin along one axis, with the axes box, bin and pixel."""
    graph = start.graph
    length = end - start if node["aligned"] else (end - start).at_least(1)
    pixels = graph.range(size).to("float32").reshape(-1, 1)
    bin_start = start + graph.constant(np.arange(bins).reshape(-1, 1, 1), "float32") * length / bins
    if node["sampling_ratio"] > 0:
        count = length.like(node["sampling_ratio"])
        samples = graph.constant(np.arange(node["sampling_ratio"]), "float32")
    else:  # a bin has one sample for each pixel that it spans
        count = (length / bins).then("Round")
        count = count + (count * bins < length).to("float32")
        nearest = ((pixels - bin_start) * (count * bins) / length.at_least(1e-9)).then("Floor")
        samples = nearest.at_most(count - 1).at_least(0) + graph.constant(_NEARBY, "float32")
    places = bin_start + (samples + 0.5) * length / (count.at_least(1) * bins)
    extent = graph.term(size).to("float32")
    counts = (samples >= 0) & (samples < count) & (places >= -1) & (places <= extent)
    shares = (1 - (places.at_least(0).at_most(extent - 1) - pixels).then("Abs")).at_least(0)
    return reduce("Sum", shares.where(counts, 0) / count.at_least(1), [3], keep=False)


@converter("roi_align")
def roi_align(graph: Graph, node: Node) -> Term:
    x, boxes, boxes_in_image = node.inputs
    images, channels, height, width = graph.extents(x)
    rows, columns = node["pooled_height"], node["pooled_width"]
    corners = graph.wide(boxes) * node["spatial_scale"] - (0.5 if node["aligned"] else 0)
    left, top, right, bottom = (corners.then("Gather", index, axis=1).reshape(-1, 1, 1, 1) for index in range(4))
    down = _weights(node, top, bottom, rows, height).then("Unsqueeze", [2])
    across = _weights(node, left, right, columns, width).then("Transpose", perm=[0, 2, 1])
    if boxes_in_image:  # the images are stacked into one tall one, and a box gives no weight to the others' rows
        counts = graph.cast(boxes_in_image, "int32")
        ends = counts.then("CumSum", 0)
        numbers = graph.range(graph.extent(boxes, 0)).to("int32").reshape(-1, 1)
        is_own = (numbers >= ends - counts) & (numbers < ends)
        down = down * is_own.to("float32").then("Unsqueeze", [1, 3])
    tall = graph.op("Transpose", x, perm=[0, 2, 1, 3]).reshape(images * height, channels * width)
    by_row = down.to(tall.dtype).reshape(-1, images * height).then("MatMul", tall).reshape(-1, rows * channels, width)
    pooled = by_row.then("MatMul", across.to(tall.dtype)).reshape(-1, rows, channels, columns)
    return pooled.then("Transpose", perm=[0, 2, 1, 3])
