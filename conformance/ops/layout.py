"""Channels-last graphs that test the NHWC pass.

TensorRT's convolution is channels-first, so the converter must add transposes. They should appear only at the edges
of a channels-first region, and each graph limits their number.
"""

from collections.abc import Callable
from typing import Any

from conformance.ops import FLOATS, F, Fixed, Setup, Variant, normal, op, paddle, uniform
from conformance.ops.families import DYNAMIC

CHANNELS = 4

Conv = Callable[..., Any]


def residual(case: Setup, x: Any, conv: Conv) -> Any:
    """Apply two residual blocks, so that the first addition lies inside the region."""
    for _ in range(2):
        x = F.relu(conv(F.relu(conv(x))) + x)
    return conv(x)


def bias(case: Setup, x: Any, conv: Conv) -> Any:
    """Add a constant bias from the right and another from the left."""
    return conv(case.weight("left", (1, 1, 1, CHANNELS)) + (conv(x) + case.weight("right", (CHANNELS,))))


def bias_input(case: Setup, x: Any, conv: Conv) -> Any:
    """Add inputs with at most one extent above 1, which need only a reshape to enter the region."""
    return conv(conv(x) + case.input("vector", (CHANNELS,)) + case.input("scalar", ()))


def broadcast(case: Setup, x: Any, conv: Conv) -> Any:
    """Broadcast constants. Height, width and channels are equal, so an operand on the wrong axis would still fit."""
    y = F.adaptive_avg_pool2d(conv(x), CHANNELS, data_format="NHWC")
    for index, shape in enumerate([(CHANNELS, 1), (CHANNELS, 1, 1), (CHANNELS, CHANNELS), (CHANNELS,) * 3]):
        y = y + case.weight(f"term{index}", shape)
    return conv(y)


def second_input(case: Setup, x: Any, conv: Conv) -> Any:
    """Add a second input, which needs a transpose of its own."""
    case.transposes(3)
    return conv(conv(x) + case.input("other", (1, 1, case.extent("d", 6), CHANNELS)))


def excitation(case: Setup, x: Any, conv: Conv) -> Any:
    y = conv(x)
    return conv(y * F.hardsigmoid(conv(y.mean([1, 2], keepdim=True))))


def branches(case: Setup, x: Any, conv: Conv) -> Any:
    """Apply two convolutions to x, which must share one transpose, then concat, split, slice and softmax."""
    left, right = paddle.split(paddle.concat([conv(x), F.swish(conv(x))], -1), [3, 5], 3)
    return conv(F.softmax(paddle.concat([right[:, :, :, 1:3], left[:, :, :, :2]], 3), -1))


def layers(case: Setup, x: Any, conv: Conv) -> Any:
    statistics = [case.weight(name, (CHANNELS,), uniform(0.5, 1.5)) for name in ("mean", "variance", "scale", "shift")]
    y = F.prelu(F.batch_norm(conv(x), *statistics, data_format="NHWC"), case.weight("slope", (CHANNELS,)), "NHWC")
    y = F.max_pool2d(F.interpolate(y * 0.5, scale_factor=2.0, data_format="NHWC"), 2, data_format="NHWC")
    return conv(y - x)


def two_outputs(case: Setup, x: Any, conv: Conv) -> Any:
    """Return a tensor from inside the region as well, which needs one more transpose."""
    case.transposes(3)
    y = conv(x)
    return y, conv(y + x)


def computed_filter(case: Setup, x: Any, conv: Conv) -> Any:
    """Convolve with a computed filter. It is OIHW in any layout, even if a channels-last convolution produces it."""
    case.transposes(4)
    filters = conv(case.input("source", (CHANNELS,) * 4, normal(0.15))) + case.weight("term", (CHANNELS,), normal(0.1))
    return F.conv2d(x, filters, padding=2, data_format="NHWC")


GRAPHS = [
    residual,
    bias,
    bias_input,
    broadcast,
    second_input,
    excitation,
    branches,
    layers,
    two_outputs,
    computed_filter,
]


def _meeting_the_region(case: Setup) -> Any:
    """Put one op between two convolutions. Each form meets the region's edge in another way."""

    def conv(x: Any, name: str) -> Any:
        return F.conv2d(x, case.weight(name, (CHANNELS, CHANNELS, 1, 1), normal(0.5)), data_format="NHWC")

    n, height, width = case.dims((2, 3, 5) if case.dynamic else (CHANNELS,) * 3)
    y = conv(case.input("x", (n, height, width, CHANNELS)), "first")
    others = {
        "left": (n, height, width, CHANNELS),
        "joined": (n, height, width, CHANNELS),
        "pixels": (n, height, width, 1),
        "rows": (height, 1, 1),
        "images": (n, 1, 1, CHANNELS),
        "plane": (width, CHANNELS),
    }
    case.transposes(2)
    if case.form in others:
        other = case.input("other", others[case.form])
        if case.form in ("left", "joined", "plane") or (case.dynamic and case.form == "pixels"):
            case.transposes(3)
        y = paddle.concat([other, y], 2) if case.form == "joined" else other - y
    elif case.form == "own_transposes":
        y = F.pad(y.transpose([0, 3, 1, 2]), [1, 0, 0, 2]).transpose([0, 2, 3, 1])
    elif case.form in ("shape", "older_shape"):
        shape = paddle.shape(y) if case.form == "shape" else paddle._C_ops.shape(y)
        y = F.interpolate(y, shape[1:3] + 1, data_format="NHWC")
    elif case.form == "with_itself":
        y = paddle.concat([y * y, y], 1)
    elif case.form == "two_ranks":
        case.transposes(5)
        line = F.prelu(case.input("line", (height, width, CHANNELS)), case.weight("slope", (CHANNELS,)), "NHWC")
        y = y - line
    elif case.form == "higher_rank":
        case.transposes(4)
        y = (y - case.input("other", (CHANNELS, 1, 1, 1, CHANNELS))).sum(0)
    return conv(y, "second")


_FORMS = ["left", "joined", "pixels", "rows", "images", "plane", "own_transposes", "shape", "with_itself"]
_FORMS += ["older_shape", "two_ranks", "higher_rank"]


@op(
    "nhwc_region",
    axes={"graph": [each.__name__ for each in GRAPHS], "layout": ["NHWC"]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    fixed=[Fixed("residual", tier="smoke"), Fixed("computed_filter", {"graph": "computed_filter"})],
    marks=["nhwc_pass"],
    deep=True,
    variants=[Variant("edge", call=_meeting_the_region, over={"dynamic": ["", "nd"], "form": _FORMS})],
)
def nhwc_region(case: Setup) -> Any:
    names = (f"filter{index}" for index in range(9))

    def conv(x: Any) -> Any:
        weight = case.weight(next(names), (CHANNELS, CHANNELS, 3, 3), normal(0.17))
        return F.conv2d(x, weight, padding=1, data_format="NHWC")

    case.transposes(2)
    x = case.input("x", (case.extent("n", 2), case.extent("d", 5, 4), case.extent("d", 6, 4), CHANNELS))
    return next(each for each in GRAPHS if each.__name__ == case.graph)(case, x, conv)
