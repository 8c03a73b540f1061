"""Converters for non-maximum suppression, from layers that every edition of TensorRT has. Results are padded."""

import math
from typing import NamedTuple

import numpy as np

from conformance.convert.counting import axis_of
from conformance.convert.graph import Extent, Graph
from conformance.convert.ops.reduction import reduce
from conformance.convert.ops.rotated import rotated_overlaps
from conformance.convert.ops.selection import true_positions
from conformance.convert.ops.sorting import MOST_SORTED
from conformance.convert.padding import lined_up
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program.model import Node, Value

USUAL_CANDIDATES = 1024
"""The number of boxes that each class starts from if `nms_top_k` sets no limit. Memory grows with its square."""
_LOWEST = -3e38
_UNDEFINED = 2.0
"""Stands for the overlap of two boxes with no area, which is 0/0."""


class _Candidates(NamedTuple):
    """The best boxes of each class in each image, by falling score. Their axes are image, class and rank."""

    count: Extent
    scores: Term
    eligible: Term
    indices: Term
    """Each box's position in `boxes`."""
    boxes: Term
    overlaps: Term
    """With a further axis: the overlap of each box with each later one, and 0 for the others."""


def at_most(extent: Extent, limit: int) -> Extent:
    return min(extent, limit) if isinstance(extent, int) else extent.at_most(limit)


def overlaps_of(boxes: Term, rank: int, count: Extent, normalized: bool) -> Term:
    """Return the intersection over union of each box with each later one, as Paddle computes it."""
    extra = 0 if normalized else 1  # in pixels, both ends of a side belong to the box
    left, top, right, bottom = (boxes.then("Gather", index, axis=rank - 1) for index in range(4))
    areas = ((right - left + extra) * (bottom - top + extra)).where((right >= left) & (bottom >= top), 0)

    def pairs(x: Term) -> tuple[Term, Term]:
        return x.then("Unsqueeze", [rank - 1]), x.then("Unsqueeze", [rank - 2])

    def shared(low: Term, high: Term) -> tuple[Term, Term]:
        (first_low, second_low), (first_high, second_high) = pairs(low), pairs(high)
        length = first_high.at_most(second_high) - first_low.at_least(second_low) + extra
        return length, (second_low <= first_high) & (second_high >= first_low)

    (width, meet_in_x), (height, meet_in_y) = shared(left, right), shared(top, bottom)
    first_area, second_area = pairs(areas)
    union = first_area + second_area - width * height
    overlaps = (width * height / union).where(~union.equals(0), _UNDEFINED)
    ranks = boxes.graph.range(count).to("int32")
    return overlaps.where(meet_in_x & meet_in_y & (ranks.reshape(-1, 1) < ranks), 0)


def rows_of_images(graph: Graph, rows: Value, in_images: Value) -> Term:
    """Return for each image which rows are its own, from the number that each has."""
    counts = graph.cast(in_images, "int32").reshape(-1, 1)
    ends, numbers = counts.then("CumSum", 0), graph.range(axis_of(graph, rows, 0).room.extent).to("int32")
    return (numbers >= ends - counts) & (numbers < ends)


def _candidates(graph: Graph, node: Node) -> _Candidates:
    """Either all classes share an image's boxes, or each row of `scores` has a box for each class, as in an R-CNN."""
    boxes, scores = node.inputs[:2]
    is_shared = scores.rank == 3
    if (width := boxes.shape[-1]) < 0:
        width = graph.largest_of(graph.extent(boxes, -1)) if graph.can_measure and not graph.refusals else 4
    if width not in (4, 8):
        raise Unsupported("only boxes of two or of four corners are converted")
    if is_shared:
        lined_up(graph, [(boxes, [None] * 3), (scores, [None] * 3)])  # it refuses padding
        images, classes, per_image = graph.extents(scores)
        by_class, first_places = graph.wide(scores), graph.range(images).reshape(-1, 1, 1) * per_image
    elif in_images := node.inputs[2]:
        (boxes, scores), _ = lined_up(graph, [(boxes, ["row", None, None]), (scores, ["row", None])], {"row": 0})
        per_image, classes = graph.extents(scores)
        is_own = rows_of_images(graph, scores, in_images).then("Unsqueeze", [1])
        by_class = graph.wide(scores).then("Transpose").where(is_own, _LOWEST)
        first_places = graph.range(classes).reshape(-1, 1)
    else:
        raise Unsupported("it needs the number of boxes in each image")
    count = at_most(per_image, min(node["nms_top_k"], MOST_SORTED) if node["nms_top_k"] >= 0 else USUAL_CANDIDATES)
    best, places = graph.multi("TopK", 2, by_class, graph.ints([count]), axis=2)
    is_background = graph.range(classes).reshape(-1, 1).equals(node["background_label"])
    indices = (places * (1 if is_shared else classes) + first_places).to("int32")
    every = graph.wide(boxes).reshape(math.prod(graph.extents(boxes)[:-1]), width)  # it fails if 4 was a wrong guess
    if width == 8:
        overlaps = rotated_overlaps(every.then("Gather", indices), count)
    else:
        overlaps = overlaps_of(every.then("Gather", indices), 4, count, node["normalized"])
    return _Candidates(count, best, (best > node["score_threshold"]) & ~is_background, indices, every, overlaps)


def greedy(eligible: Term, overlaps: Term, rank: int, count: Extent, threshold: float, eta: float = 1) -> Term:
    """Return which boxes are kept: those that no kept box before them overlaps by more than the threshold.

    Starting from all boxes, that rule is applied until nothing changes. Each round settles at least one more box.
    """
    if count == 1:  # TensorRT-RTX 1.6 cannot build that loop
        return eligible
    graph = eligible.graph
    thresholds = [np.float32(threshold)]  # with `eta`, it falls after each kept box, until it is 0.5 or less
    while eta < 1 and thresholds[-1] > 0.5:
        thresholds.append(thresholds[-1] * np.float32(eta))

    def step(kept: Term) -> list[Term]:
        worst = reduce("Max", overlaps * kept.then("Unsqueeze", [rank]), [rank - 1], keep=False)
        limit = graph.constant(thresholds[0], "float32")
        if len(thresholds) > 1:
            kept_before = kept.then("CumSum", rank - 1, exclusive=1).at_most(len(thresholds) - 1).to("int32")
            limit = graph.constant(thresholds, "float32").then("Gather", kept_before)
        new = (eligible & (worst <= limit)).to("float32")
        return [reduce("Max", (new - kept).then("Abs"), list(range(rank)), keep=False) > 0, new]

    return graph.loop(graph.constant(True, "bool"), [eligible.to("float32")], step)[0] > 0


def _row_limit(node: Node, total: Extent) -> Term | list[int]:
    """Return the most rows that an image can have, of `total` candidates, as the K of a TopK."""
    limit = at_most(total, node["keep_top_k"] if 0 <= node["keep_top_k"] < MOST_SORTED else MOST_SORTED)
    return [limit] if isinstance(limit, int) else limit.reshape(1)


def _best_of_image(graph: Graph, node: Node, scores: Term, kept: Term, total: Extent) -> tuple[Term, Term]:
    """Return the places of each image's best kept boxes by falling score, and which of those places are real."""
    best, places = graph.multi("TopK", 2, scores.where(kept, _LOWEST).reshape(0, -1), _row_limit(node, total), axis=1)
    return places, best > _LOWEST


def _detections(
    graph: Graph, node: Node, candidates: _Candidates, scores: Term, places: Term, real: Term
) -> list[Term]:
    """Return the op's results: rows of label, score and box; the boxes' indices; and each image's number of rows."""
    positions, count = true_positions(real.reshape(-1))

    def compacted(x: Term) -> Term:
        return x.reshape(-1, 1).then("Gather", positions)

    def picked(x: Term) -> Term:
        return compacted(x.reshape(0, -1).then("GatherElements", places, axis=1))

    indices = picked(candidates.indices)
    boxes = candidates.boxes.then("Gather", indices.reshape(-1))
    labels = compacted((places // candidates.count).to("float32"))
    graph.counts.update(dict.fromkeys(node.outputs[:2], count))
    rows = graph.op("Concat", labels, picked(scores), boxes, axis=1)
    return [rows, indices, reduce("Sum", real.to("int32"), [1], keep=False)]


@converter("multiclass_nms3")
def multiclass_nms(graph: Graph, node: Node) -> list[Term]:
    """Convert greedy NMS within each class. An image's rows are ordered by class, and then by falling score."""
    candidates = _candidates(graph, node)
    kept = greedy(candidates.eligible, candidates.overlaps, 3, candidates.count, node["nms_threshold"], node["nms_eta"])
    total = graph.extent(node.inputs[1], 1) * candidates.count
    if node.inputs[1].rank == 3 and not 0 <= node["keep_top_k"] < (total if isinstance(total, int) else math.inf):
        real = kept.reshape(0, -1)
        return _detections(
            graph, node, candidates, candidates.scores, graph.range(total).then("Expand", real.then("Shape")), real
        )
    places, real = _best_of_image(graph, node, candidates.scores, kept, total)
    order = places
    if node.inputs[1].rank == 2:  # then Paddle orders a class's rows by their position
        rows = (candidates.indices.to("int64") // graph.extent(node.inputs[1], 1)).reshape(0, -1)
        order = places // candidates.count * graph.extent(node.inputs[1], 0)
        order += rows.then("GatherElements", places, axis=1)
    order = (-order.to("float32")).where(real, _LOWEST)
    order = graph.multi("TopK", 2, order, _row_limit(node, total), axis=1)[1]
    return _detections(graph, node, candidates, candidates.scores, places.then("GatherElements", order, axis=1), real)


@converter("matrix_nms")
def matrix_nms(graph: Graph, node: Node) -> list[Term]:
    """Convert Matrix NMS, in which a box's score decays with its overlaps. An image's rows are ordered by score."""
    candidates = _candidates(graph, node)
    overlaps = candidates.overlaps.where(candidates.overlaps < _UNDEFINED, 0)
    own_worst = reduce("Max", overlaps, [2], keep=False).then("Unsqueeze", [3])
    if node["use_gaussian"]:
        decays = ((own_worst * own_worst - overlaps * overlaps) * node["gaussian_sigma"]).then("Exp")
    else:
        decays = ((1 - overlaps) / (1 - own_worst)).where(own_worst < 1, 1)
    scores = candidates.scores * reduce("Min", decays, [2], keep=False)  # the first box gives a decay of 1 at most
    kept = candidates.eligible & (scores > node["post_threshold"])
    total = graph.extent(node.inputs[1], 1) * candidates.count
    return _detections(graph, node, candidates, scores, *_best_of_image(graph, node, scores, kept, total))


@converter("nms")
def nms(graph: Graph, node: Node) -> Term:
    """Convert greedy NMS of boxes that are already sorted. The result is the positions of the kept ones."""
    count = graph.extent(node.inputs[0], 0)
    overlaps = overlaps_of(graph.wide(node.inputs[0]), 2, count, normalized=True)
    kept = greedy(graph.range(count) >= 0, overlaps.where(overlaps < _UNDEFINED, 0), 1, count, node["threshold"])
    positions, graph.counts[node.outputs[0]] = true_positions(kept)
    return positions
