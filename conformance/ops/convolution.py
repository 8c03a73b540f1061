"""Records of convolutions, pooling and unfold."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    PAST_FP16,
    PAST_FP32,
    ComputedWeights,
    F,
    Fixed,
    LongAxis,
    Setup,
    TensorAttributes,
    Variant,
    normal,
    op,
    undefined,
)
from conformance.ops.families import DYNAMIC, image, in_layout, past_fp16, raw, refusable_tensor

PLANE: dict[str, list[Any]] = {
    "layout": ["NCHW", "NHWC"],
    "kernel": [(3, 3), (1, 1), (2, 5)],
    "stride": [(1, 1), (2, 2), (1, 3)],
    "pad": [(1, 1), (0, 0), (0, 2), (1, 0, 2, 1)],
    "padding": ["EXPLICIT", "SAME", "VALID"],
}
VOLUME: dict[str, list[Any]] = {
    "layout": ["NCDHW", "NDHWC"],
    "kernel": [(3, 3, 3), (1, 1, 1), (2, 1, 3)],
    "stride": [(1, 1, 1), (2, 2, 2), (1, 3, 2)],
    "pad": [(1, 1, 1), (0, 0, 0), (1, 0, 0, 0, 2, 1)],
    "padding": ["EXPLICIT", "SAME", "VALID"],
}


def _pad_matters(padding: str, pad: Sequence[int]) -> bool:
    return padding == "EXPLICIT" or set(pad) == {1}


def _dilation_matters(padding: str, kernel: Sequence[int], dilation: Sequence[int]) -> bool:
    return max(dilation) == 1 or (padding != "SAME" and max(kernel) > 1)


def _output_padding_matters(stride: Sequence[int], output_padding: bool) -> bool:
    return max(stride) > 1 or not output_padding


def _with_output_size(case: Setup) -> Any:
    """Ask a transposed convolution for a size that is `extra` pixels above its natural one."""
    rank = len(case.extra)
    size, kernel, stride = (4, 5, 3)[:rank], (3, 2, 3)[:rank], (3, 4, 2)[:rank]
    pads = [(1, 0), (2, 1), (0, 1)][:rank]
    per_axis = zip(size, kernel, stride, case.dilation, pads, case.extra, strict=True)
    wanted = [(n - 1) * s + (k - 1) * d + 1 - sum(pad) + extra for n, k, s, d, pad, extra in per_axis]
    case.sums(6 * int(np.prod(kernel)))
    x = case.input("x", image(case, 6, size, least=size))
    if "d" in case.dynamic:  # the size must stay the same, though the program does not know it
        x = x[:, :, : size[0], : size[1]]
    weight = case.weight("weight", (6, 2, *kernel), normal(0.2))
    function = F.conv3d_transpose if rank == 3 else F.conv2d_transpose
    padding = [amount for pad in pads for amount in pad]
    return function(x, weight, stride=stride, padding=padding, dilation=case.dilation, output_size=wanted)


def _with_dynamic_filter(case: Setup) -> Any:
    case.sums(4 * 6 * 6)
    filters = case.input("filters", (2, 4, case.extent("d", 3), case.extent("d", 2)))
    return F.conv2d(case.input("x", (1, 4, 8, 9)), filters, padding="SAME")


def _convolution_variants(name: str) -> list[Variant]:
    variants: list[Variant] = [ComputedWeights()]
    if name == "conv2d":
        variants.append(Variant("dynamic_filter", call=_with_dynamic_filter, values={"dynamic": "nd"}, may_refuse=True))
    if name == "depthwise_conv2d_transpose":
        variants.append(refusable_tensor("output_size"))
    if name == "conv3d_transpose":
        variants.append(Variant("output_size", call=_with_output_size, values={"extra": (2, 0, 1)}))
    if name == "conv2d_transpose":
        sized: dict[str, Any] = {"dtype": ["fp32", "bf16"], "dilation": [(1, 1), (2, 3)], "extra": [(0, 3), (2, 1)]}
        variants += [
            Variant("output_size", call=_with_output_size, over=sized),
            Variant("output_size", call=_with_output_size, values={"dynamic": "n", "extra": (1, 2)}),
            TensorAttributes(
                "tensor_output_size",
                operands=["output_size"],
                call=_with_output_size,
                over={"dynamic": [""], "extra": [(1, 2)]},
                may_refuse=True,
            ),
            ComputedWeights(values={"stride": (2, 2)}),
            ComputedWeights(values={"dilation": (2, 1)}),
            Variant("output_size", call=_with_output_size, values={"dynamic": "nd", "extra": (1, 2)}, may_refuse=True),
            ComputedWeights(values={"dtype": "bf16"}, may_refuse=True),
            ComputedWeights(values={"stride": (2, 2), "dilation": (2, 1)}, may_refuse=True),
        ]
    return variants


def convolution(name: str, groups: Sequence[Any], fixed: Sequence[Fixed] = ()) -> Op:
    """Return the record of the convolution op `name`. The name tells whether it is 3D, transposed or depthwise."""
    volume, transposed, depthwise = "3d" in name, "transpose" in name, "depthwise" in name

    def record(case: Setup) -> Any:
        size = (6, 5, 7) if volume else (9, 11)
        reach = [d * (k - 1) + 1 for d, k in zip(case.dilation, case.kernel, strict=True)]
        (inputs, outputs), count = case.channels, case.groups
        x = case.input("x", in_layout(case, image(case, inputs, size, [4] * 3 if transposed else reach)))
        terms = inputs // count * int(np.prod(case.kernel))
        case.sums(terms)
        shape = (inputs, outputs // count) if transposed else (outputs, inputs // count)
        weight = case.weight("weight", (*shape, *case.kernel), normal(terms**-0.5))
        given: dict[str, Any] = {"strides": list(case.stride), "paddings": list(case.pad)}
        if transposed:
            given |= {"output_padding": [each - 1 for each in case.stride] * case.output_padding, "output_size": []}
        last = [("groups", count), ("dilations", list(case.dilation))][:: -1 if name == "conv2d" else 1]
        given |= {"padding_algorithm": case.padding, **dict(last)}
        # A transposed convolution spells its layout NCHW or NHWC even in 3D.
        given["data_format"] = case.layout.replace("D", "") if transposed else case.layout
        return raw(name, {"Input": x, "Filter": weight}, given, "Output")

    axes: dict[str, Any] = {**(VOLUME if volume else PLANE), "groups": groups}
    axes["dilation"] = [(1, 1, 1), (2, 1, 2)] if volume else [(1, 1), (2, 2), (2, 1)]
    axes["channels"] = [(6, 6), (6, 12)] if depthwise else [(6, 12), (3, 5), (32, 16)]
    rules: list[Any] = [undefined(lambda channels, groups: channels[0] % groups == channels[1] % groups == 0)]
    matters: list[Any] = [_pad_matters, _dilation_matters]
    if transposed:
        axes["output_padding"] = [False, True]
        matters += [_output_padding_matters, lambda dtype: dtype != "bf16"]  # bf16 is converted in another way
    more: dict[str, Any] = {"invalid": [past_fp16("weight")], "variants": _convolution_variants(name)}
    more |= {"error": "products", "matters": matters}
    return op(name, axes=axes, dynamic=DYNAMIC, require=rules, fixed=fixed, **more)(record)


conv2d = convolution(
    "conv2d",
    [1, 2, 3],
    [
        Fixed("same_with_dilation", {"padding": "SAME", "dilation": (2, 2)}),  # SAME resets the dilation
        Fixed("valid_with_paddings", {"padding": "VALID", "pad": (1, 1)}),  # VALID resets the paddings
        Fixed("nhwc", {"layout": "NHWC"}),
        Fixed("sum4608", {"channels": (512, 16)}),
    ],
)
depthwise_conv2d = convolution("depthwise_conv2d", [6])
conv3d = convolution("conv3d", [1, 2])
conv2d_transpose = convolution("conv2d_transpose", [1, 2, 3], [Fixed("plain")])
depthwise_conv2d_transpose = convolution("depthwise_conv2d_transpose", [6])
conv3d_transpose = convolution("conv3d_transpose", [1, 2])


def pads_of(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """Expand Paddle's `paddings` attribute to a (before, after) pair for each spatial axis."""
    return [(pad[i], pad[i]) if len(pad) == rank else (pad[2 * i], pad[2 * i + 1]) for i in range(rank)]


@undefined
def windows_touch_input(kernel: Any, stride: Any, pad: Any, ceil: bool, padding: str) -> bool:
    """Return whether every window overlaps the input. A window entirely in the padding has no defined result."""
    pads = pads_of(pad, len(kernel)) if padding == "EXPLICIT" else [(0, 0)] * len(kernel)
    return all(
        before < k and after + (s - 1) * ceil < k for k, s, (before, after) in zip(kernel, stride, pads, strict=True)
    )


def _window_matters(window: str, stride: Sequence[int], pad: Sequence[int], exclusive: bool) -> bool:
    return window == "sliding" or (max(stride) == 1 and set(pad) == {1} and exclusive)


def _divisor_matters(kind: str, exclusive: bool) -> bool:
    return kind == "avg" or exclusive


def _ceil_matters(ceil: bool, stride: Sequence[int]) -> bool:
    return max(stride) > 1 or not ceil


def pooling(name: str, fixed: Sequence[Fixed] = (), variants: Sequence[Variant] = ()) -> Op:
    """Return the record of `pool2d` or `pool3d`."""

    def record(case: Setup) -> Any:
        x = case.input("x", in_layout(case, image(case, 3, case.size, least=case.kernel)), normal(1.0, -0.5))
        case.sums(int(np.prod(case.kernel if case.window == "sliding" else case.size)))
        given: dict[str, Any] = {"ksize": list(case.kernel), "strides": list(case.stride), "paddings": list(case.pad)}
        given |= {"ceil_mode": case.ceil, "exclusive": case.exclusive, "data_format": case.layout}
        given |= {"pooling_type": case.kind, "global_pooling": case.window == "global"}
        y = raw(name, {"X": x}, given | {"adaptive": case.window == "adaptive", "padding_algorithm": case.padding})
        if case.window == "sliding" and case.padding == "EXPLICIT" and not case.dynamic:
            outputs = y.shape[1:-1] if case.layout.endswith("C") else y.shape[2:]
            for size, out, s, (before, _) in zip(
                case.size, outputs, case.stride, pads_of(case.pad, len(outputs)), strict=True
            ):
                if (out - 1) * s - before >= size:
                    raise ValueError(f"{out} outputs for {size} inputs: the last window starts outside the input")
        return y

    axes: dict[str, Any] = {**(VOLUME if name == "pool3d" else PLANE), "kind": ["avg", "max"]}
    axes["size"] = [(6, 5, 7)] if name == "pool3d" else [(7, 10), (6, 11)]
    axes |= {"ceil": [False, True], "exclusive": [True, False], "window": ["sliding", "global", "adaptive"]}
    rules: list[Any] = [windows_touch_input]
    rules.append(lambda window, padding, ceil: window == "sliding" or (padding, ceil) == ("EXPLICIT", False))
    rules.append(lambda window, kind: (window, kind) != ("adaptive", "max"))  # Paddle has a separate op for that
    more: dict[str, Any] = {
        "error": "sum",
        "forms": {("pooling_type", "max"): {"error": "exact"}},
        "variants": variants,
        "matters": [_pad_matters, _window_matters, _divisor_matters, _ceil_matters],
        "constant": [lambda size: size == (400, 400)],  # the mean of so many pixels must not overflow
    }
    return op(name, axes=axes, dtypes=FLOATS, dynamic=DYNAMIC, require=rules, fixed=fixed, **more)(record)


HALVING = {"kernel": (2, 2), "stride": (2, 2), "pad": (0, 0), "ceil": True}
pool2d = pooling(
    "pool2d",
    [
        Fixed("ceil_edge_divisor", {**HALVING, "size": (3, 3)}),
        Fixed("ceil_edge_divisor_inclusive", {**HALVING, "size": (3, 3), "exclusive": False}),
        Fixed("ceil_dynamic", {**HALVING, "dynamic": "nd"}),
        Fixed("ceil_dynamic_max", {**HALVING, "dynamic": "nd", "kind": "max"}),
        Fixed("ceil_window_outside", {**HALVING, "size": (6, 7), "kernel": (1, 1)}, ["fp32"]),
        Fixed("smaller_than_window", {**HALVING, "ceil": False, "size": (1, 5)}),
        Fixed("smaller_than_window_max", {**HALVING, "ceil": False, "size": (1, 5), "kind": "max", "dynamic": "nd"}),
        Fixed("sum_past_fp16", {"window": "global", "size": (400, 400)}, ["fp16"]),
        Fixed("adaptive_uneven", {"window": "adaptive"}, ["fp32"]),
        Fixed("resnet_stem", {"kind": "max", "stride": (2, 2)}),
    ],
    [
        # Bins that divide both extents, one or neither; one bin along an axis; and more bins than pixels.
        Variant(
            "bins",
            values={"window": "adaptive", "size": (6, 10)},
            over={"kernel": [(3, 2), (3, 4), (4, 5), (1, 5), (4, 1), (1, 1), (8, 13)]},
        ),
        Variant("bins", values={"window": "adaptive", "size": (6, 10), "kernel": (3, 2), "dynamic": "nd"}),
        # The divisor of a last window that is cut short depends on all of these.
        Variant(
            "last_window",
            values={"ceil": True, "kernel": (4, 5), "stride": (2, 3)},
            over={
                "dynamic": ["", "nd"],
                "pad": [(1, 1), (0, 2), (1, 0, 2, 1), (0, 2, 1, 2)],
                "exclusive": [True, False],
            },
        ),
        Variant(
            "small_input",
            values={"kernel": (5, 4), "stride": (3, 2), "size": (2, 2)},
            over={"pad": [(1, 1), (1, 0, 0, 1)], "kind": ["avg", "max"]},
        ),
        LongAxis(
            at=lambda n: {"size": (2, n)},
            lengths=[PAST_FP16],
            values={"dtype": "fp16", "window": "adaptive", "kernel": (2, 5)},
        ),
        refusable_tensor("kernel_size"),
    ],
)
pool3d = pooling(
    "pool3d", variants=[Variant("bins", values={"window": "adaptive"}, over={"kernel": [(2, 5, 7), (4, 2, 3)]})]
)


@op(
    "unfold",
    axes={name: PLANE[name] for name in ("kernel", "stride", "pad")} | {"dilation": [(1, 1), (2, 1)], "size": [(6, 7)]},
    dtypes=FLOATS,
    dynamic=DYNAMIC,
    routes=["lowered", "plugin"],
    marks=["generic_plugin"],
    exact=True,
    variants=[
        Variant("unequal", values={"kernel": (2, 3), "stride": (3, 2), "dilation": (1, 3), "pad": (2, 1, 0, 3)}),
        LongAxis(at=lambda n: {"size": (1, n)}, values={"kernel": (1, 2), "pad": (0, 1)}),
        LongAxis(
            at=lambda n: {"size": (1, n // 8)},
            lengths=[PAST_FP32],
            values={"dtype": "fp16", "kernel": (1, 2), "pad": (0, 1)},
            routes=["plugin"],
        ),
    ],
)
def unfold(case: Setup) -> Any:
    x = case.input("x", image(case, 2, case.size, least=(5, 5))) * 2.0
    return F.unfold(x, list(case.kernel), list(case.stride), list(case.pad), list(case.dilation)) * -0.5
