"""Records of patterns that plugins usually replace."""

import math
from typing import Any

import numpy as np

from conformance.ops import FLOATS, F, Fill, Fixed, LongBatch, NhwcRegion, Setup, normal, op, paddle, uniform
from conformance.precision import Array, Shape

_MAPS = {
    "square": [(8, 8), (4, 4), (2, 2), (1, 1), (3, 3)],
    "oblong": [(6, 13), (3, 7), (5, 2), (1, 4), (2, 1)],
    "wide": [(2, 700), (2, 350), (1, 175), (1, 88), (1, 44)],
    "rtdetr": [(80, 80), (40, 40), (20, 20)],
}


def _locations(where: str, maps: list[tuple[int, int]]) -> Fill:
    """Return pairs of x and y, each from 0 to 1 across a level's map."""

    def on_the_grid(random: np.random.RandomState, shape: Shape) -> Array:
        """Pixels' centres and borders, from one pixel before the map to one past it."""
        sizes = np.array(maps)[:, None, ::-1]
        return random.randint(-2, 2 * sizes + 3, shape) / (2 * sizes)

    return on_the_grid if where == "edges" else uniform(0, 1) if where == "inside" else uniform(-0.6, 1.6)


def _shares(random: np.random.RandomState, shape: Shape) -> Array:
    weights = np.exp(random.normal(size=shape))
    return weights / weights.sum((-2, -1), keepdims=True)


_RTDETR = {"maps": "rtdetr", "heads": 8, "channels": 32, "queries": 300, "points": 4}


@op(
    "ms_deform_attn",
    axes={
        "levels": [3, 1, 2, 4, 5],
        "maps": ["square", "oblong"],
        "heads": [3, 1, 8],
        "channels": [5, 32],
        "points": [4, 1, 7],
        "queries": [6, 11],
        "where": ["inside", "outside", "edges"],
    },
    dtypes=FLOATS,
    dynamic=["n", "nq"],
    fixed=[
        Fixed("wide_map", {"maps": "wide"}, ["fp32", "fp16"]),
        Fixed("rtdetr", _RTDETR, ["fp32", "fp16"], "nightly", timed=True),
    ],
    variants=[LongBatch(values={"levels": 1, "maps": "oblong", "heads": 1, "queries": 2})],
    without=[NhwcRegion],
    pattern=True,
)
def ms_deform_attn(case: Setup) -> Any:
    """Multi-scale deformable attention, from equation 3 of Deformable DETR (Zhu and others, 2021).

    Each query and head adds up weighted bilinear samples from the maps of all levels. Outside a map they are zero.
    """
    maps, heads, channels, points = _MAPS[case.maps][: case.levels], case.heads, case.channels, case.points
    batch, queries, sizes = case.extent("n", 2), case.extent("q", case.queries), list(map(math.prod, maps))
    values = case.input("values", (batch, sum(sizes), heads, channels))
    shape = batch, queries, heads, len(maps), points
    locations = case.input("locations", (*shape, 2), _locations(case.where, maps))
    weights = case.input("weights", shape, _shares)

    grids, samples = 2 * locations - 1, []
    for level, pixels in enumerate(paddle.split(values, sizes, axis=1)):
        images = pixels.flatten(2).transpose([0, 2, 1]).reshape([-1, channels, *maps[level]])
        grid = grids[:, :, :, level].transpose([0, 2, 1, 3, 4]).flatten(0, 1)
        samples.append(F.grid_sample(images, grid, "bilinear", "zeros", align_corners=False))
    shares = weights.transpose([0, 2, 1, 3, 4]).flatten(3).flatten(0, 1).unsqueeze(1)
    sums = (paddle.stack(samples, -2).flatten(3) * shares).sum(-1)
    return sums.reshape([-1, heads * channels, 0]).transpose([0, 2, 1])


@op(
    "skip_layer_norm",
    axes={"width": [32, 40, 384, 768, 1001], "epsilon": [1e-12, 1e-5], "offset": [0, 8]},
    dtypes=FLOATS,
    dynamic=["n", "nd"],
    without=[NhwcRegion],
    pattern=True,
)
def skip_layer_norm(case: Setup) -> Any:
    """A transformer's residual sum and its layer norm. With an `offset`, the mean is far from zero."""
    shape = case.extent("n", 2), case.extent("d", 5), case.width
    x, skip = case.input("x", shape, normal(1, case.offset)), case.input("skip", shape)
    scale, bias = case.weight("scale", shape[2:], uniform(0.5, 1.5)), case.weight("bias", shape[2:])
    return F.layer_norm(x + skip, case.width, scale, bias, case.epsilon)
