"""Records of the quantize and dequantize ops, and of the layers between them, in INT8 and in FP8."""

from collections.abc import Callable
from typing import Any

import numpy as np

from conformance.cases.record import Op
from conformance.ops import (
    ComputedWeights,
    ConstantOperands,
    F,
    Fill,
    HiddenShapes,
    Invalid,
    ReusedValues,
    Setup,
    Variant,
    integers,
    normal,
    op,
    paddle,
    uniform,
)
from conformance.precision import Array, Shape

_LARGEST = {"int8": 127, "fp8": 448}
_DTYPES = ("fp32", "fp16")
_PLAIN: dict[str, Any] = {
    "dtypes": _DTYPES,
    "wrong_in_float64": True,
    "without": [ComputedWeights, ConstantOperands, HiddenShapes, ReusedValues],
}
_SCALES = {"scales": ["tensor", "axis0", "axis1"]}
_BAD_SCALES = [
    Invalid("zero_scale", "scale", weights={"scale": 0.0}),
    Invalid("negative_scale", "scale", {"scales": "axis1"}, weights={"scale": -1.0}),
    Invalid("scale_of_wrong_length", "scale", {"scales": "axis1"}, attributes={"quant_axis": 0}),
]


def _fp32(*tensors: Any) -> list[Any]:
    """Paddle quantizes only float32, and a reference is computed in float64."""
    return [each.astype("float32") if each.dtype == paddle.float64 else each for each in tensors]


def _eager(kind: str, x: Any, scale: Any, largest: int, axis: int) -> Any:
    """Call what `paddle.nn.quant`'s layers call, since the saved ops have no eager form."""
    if largest != 127:
        layers = paddle.nn.quant.format
        return (layers.fake_fp8_quant if kind == "quantize_linear" else layers.fake_fp8_dequant)(x, scale, axis)
    attributes = ("quant_axis", axis, "bit_length", 8, "qmin", -128, "qmax", 127)
    return getattr(paddle._legacy_C_ops, kind)(x, scale, paddle.zeros(scale.shape), *attributes)


def _linear(kind: str, x: Any, scale: Any, largest: int, axis: int = -1) -> Any:
    x, scale = _fp32(x, scale)
    if paddle.in_dynamic_mode():
        return _eager(kind, x, scale, largest, axis)
    zero_point, for_training = paddle.zeros(scale.shape, "int32"), [paddle.zeros([]), paddle.zeros([])]
    settings = (axis, 8, -largest - (largest == 127), largest, 0, True, False)
    return getattr(paddle._C_ops, kind)(x, scale, zero_point, *for_training, *settings)[0]


def _through(x: Any, scale: Any, largest: int, axis: int = -1) -> Any:
    return _linear("dequantize_linear", _linear("quantize_linear", x, scale, largest, axis), scale, largest, axis)


def _observed(case: Setup) -> Any:
    """PaddleSlim leaves such a pair where it only measured a tensor's range. Eagerly, there is nothing to call."""
    x, scale = case.input("x", (3, 8)), paddle.full([1], 0.5)
    for kind in () if paddle.in_dynamic_mode() else ("quantize_linear", "dequantize_linear"):
        unused = paddle.zeros([1], "int32"), paddle.zeros([]), paddle.zeros([])
        x = getattr(paddle._C_ops, kind)(x, scale, *unused, -1, 8, -128, 127, 0, True, True)[0]
    return -x


def _codes(largest: int) -> Fill:
    return integers(-128, 128) if largest == 127 else _fp8_codes


def _fp8_codes(random: np.random.RandomState, shape: Shape) -> Array:
    return np.clip(random.normal(0, 150, shape), -448, 448).astype("float8_e4m3fn").astype(np.float64)


def _tensor_and_scale(case: Setup, fill: Fill) -> tuple[Any, Any, int]:
    """Declare a tensor and its scale. Its first two axes are not alike, so a scale fits only one of them."""
    axis = {"tensor": -1, "axis0": 0, "axis1": 1}[case.scales]
    shape = case.dims(case.shape, still=[axis] if axis >= 0 else [])
    scale = case.weight("scale", (case.shape[axis] if axis >= 0 else 1,), uniform(1.0, 4.0))
    return case.input("x", shape, fill), scale, axis


def _halfway(largest: int) -> Fill:
    """Return a fill whose values lie exactly between two codes, or on one, when a step is 1/16."""

    def fill(random: np.random.RandomState, shape: Shape) -> Array:
        if largest == 127:
            return random.randint(-270, 271, shape) / 32
        return random.choice([-1, 1], shape) * random.randint(16, 32, shape) * 2.0 ** random.randint(-12, 1, shape)

    return fill


def _records(name: str) -> list[Op]:
    largest = _LARGEST[name]
    single = {"shape": [(6, 40), (3, 5, 4, 7), (8, 8, 3)], **_SCALES}

    def record(kind: str, **settings: Any) -> Callable[[Callable[[Setup], Any]], Op]:
        return op(f"{name}_{kind}", marks=[name], **_PLAIN, **settings)

    @record(
        "quantize",
        axes={**single, "data": ["usual", "saturating"], "then": ["dequantize", "nothing"]},
        dynamic=["nd"],
        invalid=_BAD_SCALES,
        jumps=True,
        saved_as="quantize_linear",
    )
    def quantize(case: Setup) -> Any:
        x, scale, axis = _tensor_and_scale(case, normal(0.6 if case.data == "usual" else 5.0))
        if case.then == "nothing":
            return _linear("quantize_linear", x, scale, largest, axis)
        return _through(x, scale, largest, axis)

    @record("ties", axes={"source": ["input", "weight"]}, dynamic=["nd"], exact=True, saved_as="quantize_linear")
    def ties(case: Setup) -> Any:
        """With a step that is a power of two, no rounding comes before the tie, so it must go to the even code."""
        scale, x = paddle.full([1], largest / 16), case.input("x", case.dims((6, 64), still=[1]), _halfway(largest))
        if case.source == "input":
            return _linear("quantize_linear", x, scale, largest)
        codes = _linear("quantize_linear", case.weight("weight", (64,), _halfway(largest)), scale, largest)
        return paddle.where(x > 0, codes, -codes)

    observers = [Variant("observed", call=_observed)] * (name == "int8")

    @record(
        "dequantize", axes=single, dynamic=["nd"], invalid=_BAD_SCALES, saved_as="dequantize_linear", variants=observers
    )
    def dequantize(case: Setup) -> Any:
        x, scale, axis = _tensor_and_scale(case, _codes(largest))
        return _linear("dequantize_linear", x, scale, largest, axis)

    def activation(case: Setup, tensor: str, x: Any, reach: float = 3.0) -> Any:
        return _through(x, case.weight(f"{tensor}_scale", (1,), uniform(0.8 * reach, reach)), largest)

    def weight(case: Setup, shape: Shape, axis: int, terms: int) -> Any:
        """Declare a weight that was saved as codes, or one that the program itself quantizes."""
        axis = axis if case.scales == "channel" else -1
        scale = case.weight("weight_scale", (shape[axis] if axis >= 0 else 1,), uniform(terms**-0.5, 3 * terms**-0.5))
        if case.weight_as == "codes":
            return _linear("dequantize_linear", case.weight("weight", shape, _codes(largest)), scale, largest, axis)
        return _through(case.weight("weight", shape, normal(terms**-0.5)), scale, largest, axis)

    def finish(case: Setup, y: Any) -> Any:
        return activation(case, "y", F.relu(y)) if case.then == "requantize" else y

    layer = {"scales": ["channel", "tensor"], "weight_as": ["codes", "floats"], "then": ["nothing", "requantize"]}

    @record(
        "matmul",
        axes={
            "sizes": [(16, 64, 32), (1, 32, 32), (5, 19, 7), (32, 256, 48)],
            "form": ["fc", "matmul", "batched"],
            **layer,
        },
        dynamic=["n"],
        deep=True,
    )
    def matmul(case: Setup) -> Any:
        rows, terms, columns = case.sizes
        batch = (2,) if case.form == "batched" else ()
        x = activation(case, "x", case.input("x", (*batch, case.extent("n", rows), terms)))
        y = paddle.matmul(x, weight(case, (terms, columns), 1, terms))
        return finish(case, y + case.weight("bias", (columns,), normal(0.3)) if case.form == "fc" else y)

    @record("attention_scores", axes={"size": [16, 64, 9], "then": layer["then"]}, dynamic=["nd"], deep=True)
    def attention_scores(case: Setup) -> Any:
        """Multiply two activations."""
        shape = (case.extent("n", 2), case.extent("d", 16), case.size)
        q, k = (activation(case, tensor, case.input(tensor, shape)) for tensor in "qk")
        return finish(case, paddle.matmul(q, k, transpose_y=True) * case.size**-0.5)

    @record(
        "conv2d",
        axes={
            "channels": [(16, 16), (3, 32), (32, 8)],
            "kernel": [3, 1],
            "stride": [1, 2],
            "form": ["plain", "depthwise", "transposed"],
            **layer,
        },
        dynamic=["n", "nd"],
        deep=True,
    )
    def conv2d(case: Setup) -> Any:
        (inputs, outputs), kernel = case.channels, (case.kernel, case.kernel)
        x = activation(case, "x", case.input("x", case.dims((2, inputs, 8, 9), least=3, still=[1])))
        outputs = inputs if case.form == "depthwise" else outputs
        bias, terms = case.weight("bias", (outputs,), normal(0.3)), case.kernel**2
        if case.form == "transposed":
            filters = weight(case, (inputs, outputs, *kernel), 1, inputs * terms)
            return finish(case, F.conv2d_transpose(x, filters, bias, case.stride))
        groups = inputs if case.form == "depthwise" else 1
        filters = weight(case, (outputs, inputs // groups, *kernel), 0, inputs // groups * terms)
        return finish(case, F.conv2d(x, filters, bias, case.stride, case.kernel // 2, groups=groups))

    @record("pool2d", axes={"pool": ["max", "average", "global"], "then": layer["then"]}, dynamic=["nd"], deep=True)
    def pool2d(case: Setup) -> Any:
        x = activation(case, "x", case.input("x", case.dims((2, 16, 8, 9), least=3, still=[1]), normal(1.0, 0.5)))
        if case.pool == "global":
            return finish(case, F.adaptive_avg_pool2d(x, 1))
        return finish(case, (F.max_pool2d if case.pool == "max" else F.avg_pool2d)(x, 3, 2, 1))

    @record("residual", axes={"branch": ["input", "conv2d"], **layer}, dynamic=["nd"], deep=True)
    def residual(case: Setup) -> Any:
        shape = case.dims((2, 16, 6, 7), still=[1])
        x = activation(case, "x", case.input("x", shape))
        if case.branch == "input":
            return finish(case, x + activation(case, "other", case.input("other", shape), 1.5))
        return finish(case, x + F.conv2d(x, weight(case, (16, 16, 3, 3), 0, 144), padding=1))

    return [quantize, ties, dequantize, matmul, attention_scores, conv2d, pool2d, residual]


INT8, FP8 = _records("int8"), _records("fp8")


def _with_stored_scale(kind: str, *arguments: Any) -> Op:
    """Return the record of an older op that is given its scale. `arguments` lie between that and the bit length."""

    def call(case: Setup) -> Any:
        x, scale = _fp32(case.input("x", case.dims((3, 5, 8)), normal(2.0)), case.weight("scale", (1,), uniform(1, 4)))
        return getattr(paddle._C_ops, kind)(x, scale, *arguments, case.bits, True, case.round_type)[0]

    def ties(case: Setup) -> Any:
        x, weight = _fp32(case.input("x", (3, 64)), case.weight("weight", (64,), _halfway(127)))
        scale = paddle.full([1], 127 / 16)
        codes = getattr(paddle._C_ops, kind)(weight, scale, *arguments, 8, True, case.round_type)[0]
        return paddle.where(x > 0, codes, -codes)

    axes = {"bits": [8, 4], "round_type": [1, 0]}
    more = {"variants": [Variant("weight_ties", call=ties, over=["round_type"], exact=True)], **_PLAIN}
    return op(kind, axes=axes, dynamic=["nd"], invalid=_BAD_SCALES[:1], jumps=True, marks=["int8"], **more)(call)


def _pruned(random: np.random.RandomState, shape: Shape) -> Array:
    """Draw a tensor in which one channel on each of the first two axes is zero, and so has a step of zero."""
    array = random.normal(size=shape)
    array[1], array[:, 2] = 0, 0
    return array


def _by_own_maximum(kind: str) -> Op:
    """Return the record of an older op whose scale is its input's largest magnitude."""

    def call(case: Setup) -> Any:
        x = case.input("x", case.dims((4, 6, 3, 5), still=[0, 1]))
        [tensor] = _fp32(x if case.source == "input" else case.weight("weight", (4, 6, 3, 5)))
        more = [case.axis] if "channel_wise" in kind else []
        result = getattr(paddle._C_ops, kind)(
            tensor, 8, 1, *more, *([False] if more and "dequantize" not in kind else [])
        )[0]
        return result if case.source == "input" else result * _fp32(x)[0]

    axes: dict[str, list[Any]] = {"source": ["weight", "input"], "axis": [0, 1] if "channel_wise" in kind else [0]}
    pruned = [Variant("pruned", fills={"weight": _pruned, "x": _pruned}, over=list(axes))] * ("channel_wise" in kind)
    return op(kind, axes=axes, jumps=True, marks=["int8"], variants=pruned, **_PLAIN)(call)


def _frozen_and_transposed(case: Setup) -> Any:
    """The weight is square, so that scales on its wrong axis would fit."""
    shape, weight_shape = ((2, 8), (8, 8)) if case.after == "matmul" else ((2, 8, 5, 6), (8, 8, 3, 3))
    x, scale = _fp32(case.input("x", shape), case.weight("scale", (1,), uniform(2, 3)))
    codes, steps = _fp32(
        case.weight("weight", weight_shape, integers(-127, 128)), case.weight("steps", (8,), uniform(0.2, 2))
    )
    y = paddle._C_ops.fake_quantize_range_abs_max(x, scale, None, 1, 8, True, 1)[0]
    y = paddle.matmul(y, codes, transpose_y=True) if case.after == "matmul" else F.conv2d_transpose(y, codes)
    return paddle._C_ops.fake_channel_wise_dequantize_max_abs(y, [steps, scale], [8, 8], 0, 1)


def _frozen_sequence(case: Setup) -> Any:
    """The channels of a sequence are on its last axis. The other extents are equal to it, so a wrong axis runs too."""
    x, scale = _fp32(case.input("x", (8, 8, 8)), case.weight("scale", (1,), uniform(2, 3)))
    codes, steps = _fp32(
        case.weight("weight", (8, 8), integers(-127, 128)), case.weight("steps", (8,), uniform(0.2, 2))
    )
    y = paddle._C_ops.fake_quantize_range_abs_max(x, scale, None, 1, 8, True, 1)[0]
    return paddle._C_ops.fake_channel_wise_dequantize_max_abs(paddle.matmul(y, codes), [steps, scale], [8, 8], 0, 2)


def _frozen(kind: str) -> Op:
    """Return the record of an older dequantize op, alone and after a layer that works on codes."""

    def call(case: Setup) -> Any:
        shape, weight_shape = ((2, 16), (16, 8)) if case.after == "matmul" else ((2, 8, 5, 6), (8, 8, 3, 3))
        x, scale = _fp32(case.input("x", case.dims(shape, still=[1])), case.weight("scale", (1,), uniform(2, 3)))
        y = paddle._C_ops.fake_quantize_range_abs_max(x, scale, None, 1, 8, True, 1)[0]
        if case.after != "nothing":
            [codes] = _fp32(case.weight("weight", weight_shape, integers(-127, 128)))
            y = paddle.matmul(y, codes) if case.after == "matmul" else F.conv2d(y, codes, padding=1)
        if kind == "fake_dequantize_max_abs":
            return paddle._C_ops.fake_dequantize_max_abs(y, scale, 127 * 300.0)
        scales = [*_fp32(case.weight("weight_scale", (8,), uniform(0.2, 0.6))), scale]
        return paddle._C_ops.fake_channel_wise_dequantize_max_abs(y, scales, [8, 8], 0, 1)

    axes = {"after": ["conv2d", "matmul", "nothing"]}
    transposed = Variant("transposed", call=_frozen_and_transposed, over={"after": ["conv2d", "matmul"]})
    variants = [transposed, Variant("sequence", call=_frozen_sequence)] * ("channel_wise" in kind)
    return op(kind, axes=axes, dynamic=["nd"], deep=True, marks=["int8"], variants=variants, **_PLAIN)(call)


OLDER = [
    _with_stored_scale("fake_quantize_range_abs_max", None, 10000),
    _with_stored_scale("fake_quantize_moving_average_abs_max", None, None, 0.9),
    _with_stored_scale("fake_quantize_dequantize_moving_average_abs_max", None, None, 0.9),
    _by_own_maximum("fake_quantize_abs_max"),
    _by_own_maximum("fake_quantize_dequantize_abs_max"),
    _by_own_maximum("fake_channel_wise_quantize_abs_max"),
    _by_own_maximum("fake_channel_wise_quantize_dequantize_abs_max"),
    _frozen("fake_dequantize_max_abs"),
    _frozen("fake_channel_wise_dequantize_max_abs"),
]
