"""Records of a detector's last ops: anchors, pooling of regions, and non-maximum suppression."""

from typing import Any

import numpy as np

from conformance.ops import (
    FLOATS,
    ConstantOperands,
    EdgeValues,
    Fill,
    Fixed,
    FoldableValues,
    NhwcRegion,
    Setup,
    Variant,
    op,
    paddle,
    uniform,
)
from conformance.ops.families import DYNAMIC, image, refusable_tensor
from conformance.ops.selection import NO_STACKING
from conformance.precision import Array, Shape

_THRESHOLD = 0.3137
"""No overlap of boxes with whole corners equals it."""


def crowded_boxes(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw boxes with whole corners that overlap in chains. A few have no area, or a negative one."""
    corners = random.randint(0, 14, (*shape[:-1], 2))
    sides = random.randint(3, 12, corners.shape)
    odd_sides = random.randint(-2, 1, corners.shape)
    return np.concatenate([corners, corners + np.where(random.random_sample(sides.shape) < 0.05, odd_sides, sides)], -1)


def unequal_scores(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw scores below 1 that all differ within an image, even in bf16."""
    count = int(np.prod(shape[1:]))
    ranks = np.array([random.permutation(max(count, 384))[:count] for _ in range(shape[0])]).reshape(shape)
    return (255 - ranks % 128) * 2.0 ** (-8 - ranks // 128)


def _boxes_and_scores(case: Setup) -> tuple[Any, Any]:
    images, count = case.extent("n", 2), case.extent("d", case.boxes, least=2)
    boxes = case.input("boxes", (images, count, 4), crowded_boxes)
    return boxes, case.input("scores", (images, 3, count), unequal_scores)


def _small_boxes(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw from so few boxes that many overlap by exactly a half, or a quarter."""
    corners = random.randint(0, 3, (*shape[:-1], 2))
    return np.concatenate([corners, corners + random.choice([1, 2, 3, 4], corners.shape)], -1)


def _suppress_at_threshold(case: Setup) -> Any:
    boxes, scores = case.input("boxes", (2, 40, 4), _small_boxes), case.input("scores", (2, 3, 40), unequal_scores)
    return paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.1, -1, -1, case.overlap, case.normalized, 1.0, -1)


def _nms_at_threshold(case: Setup) -> Any:
    return paddle.vision.ops.nms(case.input("boxes", (60, 4), _small_boxes), case.overlap)


_EXACT_OVERLAPS = {"overlap": [0.5, 0.25, 0.0]}
_ON_BOXES = [FoldableValues(of_scores=True), EdgeValues(infinite=False, equal=True)]
"""The overlap of infinite boxes is not defined, and nor is the order of equal scores."""

_SUPPRESSION: dict[str, Any] = {"boxes": [24], "top": [-1, 9], "keep": [14, -1, 500], "background": [-1, 1]}
_SUPPRESSION |= {"normalized": [True, False], "least": [0.25]}


@op(
    "multiclass_nms3",
    axes={**_SUPPRESSION, "eta": [1.0, 0.85]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    fixed=[Fixed("many", {"boxes": 300, "top": 200, "keep": 100, "least": 0.01}, ["fp32", "fp16"])],
    exact=True,
    picks="set",
    variants=[
        Variant("none", values={"least": 2.0}, constant=True),
        Variant("one_step", values={"eta": 0.6}),
        Variant("at_threshold", call=_suppress_at_threshold, over={**_EXACT_OVERLAPS, "normalized": [True, False]}),
        *_ON_BOXES,
    ],
    without=NO_STACKING,
)
def multiclass_nms3(case: Setup) -> Any:
    threshold = _THRESHOLD if case.eta == 1 else 0.7137
    settings = (case.least, case.top, case.keep, threshold, case.normalized, case.eta, case.background)
    return paddle._C_ops.multiclass_nms3(*_boxes_and_scores(case), None, *settings)


@op(
    "matrix_nms",
    axes={**_SUPPRESSION, "gaussian": [False, True], "after": [0.2137, 0.0]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    deep=True,  # rounding may reorder its rows, since it computes their scores
    picks="set",
    variants=[Variant("none", values={"least": 2.0}, constant=True)],
)
def matrix_nms(case: Setup) -> Any:
    settings = (case.top, case.keep, case.after, case.gaussian, 1.5, case.background, case.normalized)
    return paddle._C_ops.matrix_nms(*_boxes_and_scores(case), case.least + 0.0009, *settings)


@op(
    "nms",
    dtypes=FLOATS,
    dynamic=["n"],
    exact=True,
    picks="set",
    variants=[Variant("at_threshold", call=_nms_at_threshold, over=_EXACT_OVERLAPS)],
    without=[*NO_STACKING, EdgeValues],
)
def nms(case: Setup) -> Any:
    def valid_boxes(random: np.random.RandomState, shape: Shape) -> Array:
        corners = random.randint(0, 14, (shape[0], 2))
        return np.concatenate([corners, corners + random.randint(3, 12, corners.shape)], 1)

    return paddle.vision.ops.nms(case.input("boxes", (case.extent("n", 24), 4), valid_boxes), _THRESHOLD)


def _regions(reach: float) -> Fill:
    """Return a fill of boxes of any size up to `reach`. Some lie partly outside the image."""

    def fill(random: np.random.RandomState, shape: Shape) -> Array:
        corners = random.uniform(-0.3, 0.7, (shape[0], 2))
        return np.concatenate([corners, corners + 0.05 + random.random_sample(corners.shape) ** 2], 1) * reach

    return fill


@op(
    "roi_align",
    error="sampled_products",
    axes={"bins": [(2, 3), (1, 1)], "scale": [0.5, 1.0], "samples": [0, 2, 1], "aligned": [True, False]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    jumps=True,
    variants=[ConstantOperands(), NhwcRegion()],
)
def roi_align(case: Setup) -> Any:
    shape = image(case, 3, (9, 12), least=(2, 2))
    count = 3 * shape[0] + 2
    case.sums(max(shape[2:]))

    def shares(random: np.random.RandomState, size: Shape) -> Array:
        return np.diff([0, *np.sort(random.randint(0, count + 1, size[0] - 1)), count])

    x = case.input("x", shape, sampled=max(shape[2:]))
    boxes = case.input("boxes", (count, 4), _regions(max(shape[2:]) / case.scale), coordinate=max(shape[2:]))
    in_image = case.input("in_image", shape[:1], shares, dtype="int32")
    return paddle.vision.ops.roi_align(x, boxes, in_image, case.bins, case.scale, case.samples, case.aligned)


@op(
    "anchor_generator",
    axes={"stride": [(16.0, 16.0), (8.0, 12.0)], "offset": [0.5, 0.25]},
    dtypes=["fp32", "fp16"],
    dynamic=DYNAMIC,
    deep=True,  # Paddle can run it only in a saved program
    variants=[Variant("half_way", values={"stride": (32.0, 32.0)})],  # a base height of 22.5 is rounded up
)
def anchor_generator(case: Setup) -> Any:
    x = case.input("x", image(case, 2, (3, 4)))
    settings = [32.0, 50.0], [0.5, 1.0, 2.0], [0.1, 0.125, 0.2, 0.25], list(case.stride), case.offset
    return [each + x[0, 0, 0, 0] for each in paddle._C_ops.anchor_generator(x, *settings)]


@op(
    "affine_grid",
    error="sum",
    axes={"size": [(4, 5), (3, 2, 4), (2, 3)], "corners": [True, False]},
    dtypes=FLOATS,
    dynamic=["n"],
    variants=[refusable_tensor("output_shape")],
)
def affine_grid(case: Setup) -> Any:
    axes = len(case.size)
    case.sums(axes + 1)
    theta = case.input("theta", (case.extent("n", 2), axes, axes + 1))
    shape = (
        paddle.concat([paddle.shape(theta)[:1], paddle.to_tensor([1, *case.size])])
        if case.dynamic
        else [2, 1, *case.size]
    )
    return paddle.nn.functional.affine_grid(theta, shape, case.corners)


def _with_repeated_ratios(case: Setup) -> Any:
    x, picture = case.input("x", (1, 2, 3, 4)), case.input("picture", (1, 1, 24, 40))
    boxes, _ = paddle.vision.ops.prior_box(x, picture, [6.0], None, [2.0, 0.5, 1.0, 2.0], flip=case.flip)
    return boxes + x[0, 0, 0, 0]


@op(
    "prior_box",
    axes={
        "large": [True, False],
        "flip": [True, False],
        "clip": [False, True],
        "step": [0.0, 7.0],
        "order": [False, True],
    },
    dtypes=["fp32", "fp16"],
    dynamic=DYNAMIC,
    deep=True,  # its boxes are in float32, whatever the dtype of its inputs
    variants=[Variant("repeated_ratios", call=_with_repeated_ratios, over=["flip"])],
)
def prior_box(case: Setup) -> Any:
    x, picture = case.input("x", image(case, 2, (3, 4))), case.input("picture", (1, 1, 24, 40))
    sizes = [6.0, 11.0], [9.0, 20.0] if case.large else None, [2.0, 1.0, 3.0], [0.1, 0.125, 0.2, 0.25]
    options = case.flip, case.clip, [case.step, case.step * 1.5], 0.25, case.order
    return [each + x[0, 0, 0, 0] for each in paddle.vision.ops.prior_box(x, picture, *sizes, *options)]


def _rotated_boxes(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw the whole corners of rectangles, in either order. Some share an edge, and some are the same."""
    corners = random.randint(0, 9, (*shape[:-1], 1, 2))
    along = np.array([(1, 0), (1, 1), (2, 1), (-1, 2)])[random.randint(0, 4, corners.shape[:-1])]
    across = along[..., ::-1] * [-1, 1] * random.choice([-3, -2, 2, 3], (*shape[:-1], 1, 1))
    along = along * random.randint(2, 6, (*shape[:-1], 1, 1))
    return (corners + np.concatenate([along * 0, along, along + across, across], -2)).reshape(*shape[:-1], 8)


def _abutting_boxes(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw small upright rectangles on a coarse grid, so that most pairs have edges on one line."""
    return _small_boxes(random, (*shape[:-1], 4))[..., [0, 1, 2, 1, 2, 3, 0, 3]] / 8


@op(
    "rotated_nms",
    axes={"overlap": [0.1137, _THRESHOLD]},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    exact=True,
    variants=[
        _ON_BOXES[0],
        Variant("tiny", fills={"boxes": lambda random, shape: _rotated_boxes(random, shape) / 32}, over=["overlap"]),
        Variant("abutting", fills={"boxes": _abutting_boxes}, over=["overlap"]),
    ],
    without=[*NO_STACKING, EdgeValues],
    saved_as="multiclass_nms3",
)
def rotated_nms(case: Setup) -> Any:
    images = case.extent("n", 2)
    boxes, scores = (
        case.input("boxes", (images, 40, 8), _rotated_boxes),
        case.input("scores", (images, 3, 40), unequal_scores),
    )
    return paddle._C_ops.multiclass_nms3(boxes, scores, None, 0.1, -1, -1, case.overlap, False, 1.0, -1)


def _shares_of(count: int) -> Fill:
    return lambda random, size: np.diff([0, *np.sort(random.randint(0, count + 1, size[0] - 1)), count])


@op(
    "per_class_nms",
    axes={"keep": [9, -1], "background": [-1, 1]},
    dtypes=["fp32", "fp16"],
    exact=True,
    without=[*NO_STACKING, ConstantOperands, EdgeValues, FoldableValues],
    saved_as="multiclass_nms3",
)
def per_class_nms(case: Setup) -> Any:
    """Each row has a box for each class, as in an R-CNN."""
    boxes = case.input("boxes", (30, 3, 4), crowded_boxes)
    scores = case.input("scores", (30, 3), lambda random, shape: unequal_scores(random, (1, *shape))[0])
    in_image = case.input("in_image", (2,), lambda random, size: np.array([18, 12]), dtype="int32")
    settings = (0.25, -1, case.keep, _THRESHOLD, True, 1.0, case.background)
    return paddle._C_ops.multiclass_nms3(boxes, scores, in_image, *settings)


@op(
    "generate_proposals",
    axes={"before": [30, -1], "after": [8, -1], "least": [0.0, 6.3], "offset": [False, True]},
    dtypes=["fp32", "fp16"],
    dynamic=["n"],
    deep=True,  # it decodes boxes, and rounding may change which of them survive
    picks="set",
    variants=[
        Variant("far", fills={"deltas": uniform(-40, 40)}),  # a box may grow only so much
        Variant("unclipped", fills={"deltas": uniform(0, 40), "size": lambda random, shape: np.full(shape, 4000)}),
        Variant("no_limit", values={"before": 0, "after": 0}),
        Variant("just_one", values={"before": 1, "after": 1}),
        Variant("too_small", values={"least": 100.0}, constant=True),
    ],
)
def generate_proposals(case: Setup) -> Any:
    images = case.extent("n", 2)
    scores, deltas = case.input("scores", (images, 3, 4, 4), unequal_scores), case.input("deltas", (images, 12, 4, 4))
    size = case.input("size", (images, 2), lambda random, shape: np.broadcast_to([20.0, 26.0], shape))
    anchors, variances = (
        case.weight("anchors", (48, 4), crowded_boxes),
        case.weight("variances", (48, 4), uniform(0.1, 0.4)),
    )
    settings = (case.before, case.after, _THRESHOLD, case.least, 1.0, case.offset)
    return paddle._C_ops.generate_proposals(scores, deltas, size, anchors, variances, *settings)


def _thin_boxes(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw boxes from the origin whose sides are often 0 or negative. With the pixel offset, a side of 0 counts."""
    return random.choice([-1, 0, 0, 40], shape) * [0, 0, 1, 1]


@op(
    "distribute_fpn_proposals",
    axes={"offset": [False, True], "levels": [(2, 5, 4), (1, 3, 1)]},
    dtypes=["fp32", "fp16"],
    exact=True,
    picks="set",
    variants=[Variant("thin", fills={"boxes": _thin_boxes}, values={"offset": True, "levels": (1, 3, 1)})],
    without=[*NO_STACKING, ConstantOperands, EdgeValues],  # an infinite box has no level
)
def distribute_fpn_proposals(case: Setup) -> Any:
    boxes, in_image = (
        case.input("boxes", (40, 4), crowded_boxes),
        case.input("in_image", (2,), _shares_of(40), dtype="int32"),
    )
    scale = 8 if case.levels[2] == 4 else 2
    parts, places, numbers = paddle.vision.ops.distribute_fpn_proposals(
        boxes, *case.levels, scale, case.offset, in_image
    )
    return [*parts, places, *numbers]
