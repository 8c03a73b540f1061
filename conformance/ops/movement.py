"""Records of ops that change a tensor's shape or move its elements."""

import itertools
from typing import Any

from conformance.cases.record import Op
from conformance.ops import (
    FLOATS,
    INTEGERS,
    PAST_FP16,
    PAST_FP32,
    PAST_UINT16,
    ConstantOperands,
    F,
    Fixed,
    LongAxis,
    NhwcRegion,
    ReusedValues,
    Setup,
    TensorAttributes,
    UnknownExtents,
    Variant,
    op,
    paddle,
    undefined,
)
from conformance.ops import movement_forms as other
from conformance.ops.families import (
    DYNAMIC,
    EVERY,
    NUMBERS,
    SHAPES,
    as_tensors,
    can_vary,
    fits,
    image,
    in_layout,
    moved,
    refusable_tensor,
)

RANKS = [(2, 3, 4, 5), (7,), (3, 6)]
ALONG = {"shape": RANKS, "axis": [1, 0, -1, -3]}
_EVERY_AXIS = [0, 1, 2, 3, -1, -2, -3, -4]
_EACH_AS_CONSTANT = ConstantOperands(over=None)


def _as_tensors_and_lists(*operands: str, over: Any = None) -> list[Variant]:
    """Return the variants that give these attributes as one tensor each, and as lists of tensors."""
    return [
        as_tensors(*operands, over=over),
        TensorAttributes("tensor_lists", operands=operands, as_lists=True),
    ]


def _long_vector(length: int) -> dict[str, Any]:
    return {"shape": (length,)}


def moves(name: str, axes: dict[str, Any], *require: Any, dtypes: Any = EVERY, **more: Any) -> Any:
    """Return an `op` decorator with the settings of data movement: exact results, dynamic shapes and every dtype."""
    return op(name, axes=axes, dtypes=dtypes, dynamic=DYNAMIC, require=require, exact=True, **more)


@moves(
    "reshape",
    {"to": ["flat", "keep_two", "split_last", "add_ones", "computed", "tensor"]},
    variants=[
        _EACH_AS_CONSTANT,
        as_tensors("shape", over={"to": ["flat", "keep_two", "split_last", "add_ones"]}),
        TensorAttributes("tensor_lists", operands=["shape"], as_lists=True, over={"to": ["keep_two", "split_last"]}),
        NhwcRegion(over={"to": ["split_last", "tensor"]}),
    ],
)
def reshape(case: Setup) -> Any:
    x = moved(case, case.dims((2, 3, 4, 6), still=[3]))
    if case.to in ("computed", "tensor"):
        size = paddle.shape(x)
        return x.reshape([size[2], -1, size[0] * 2] if case.to == "computed" else size.flip(0))
    forms = {"flat": [-1], "keep_two": [0, 0, -1], "split_last": [0, -1, 2, 3], "add_ones": [1, -1, 1, 6, 1]}
    return x.reshape(forms[case.to])


@moves(
    "flatten",
    {"span": [(1, 3), (0, -1), (1, 2), (-2, -1), (2, 2), (0, 1)]},
    variants=[
        ConstantOperands(over={"span": [(1, 2), (0, -1)]}),
        NhwcRegion(over={"span": [(1, 3), (2, 2)]}),
        Variant("low_rank", call=other.flatten_low_rank, over={"rank": [0, 1]}),
    ],
)
def flatten(case: Setup) -> Any:
    return paddle.flatten(moved(case, case.dims((2, 3, 4, 5))), *case.span)


@moves(
    "squeeze",
    {"axis": [1, -2, (1, 3), (0, 1), None]},
    lambda axis, dynamic: not dynamic or axis in (1, -2, (1, 3)),
    variants=[
        _EACH_AS_CONSTANT,
        NhwcRegion(over={"axis": [1, 2]}),
        Variant("kept_axes", over={"axis": [2, (3, 2, -4)]}),
        Variant(
            "dynamic_one", call=other.squeeze_dynamic_one, values={"dynamic": "nd"}, over={"axis": [1, (1, 2), (3, 1)]}
        ),
        refusable_tensor("axis"),
    ],
)
def squeeze(case: Setup) -> Any:
    """Squeeze some axes. A listed axis whose extent is not 1 must stay."""
    return paddle.squeeze(moved(case, case.dims((2, 1, 3, 1, 4))), case.axis)


@moves(
    "unsqueeze",
    {"shape": SHAPES[:4], "axis": [0, -1, (0, 1), (0, 0), (-1, 0), (0, -2)]},
    can_vary,
    variants=[
        _EACH_AS_CONSTANT,
        Variant("orders", over={"axis": [(2, 0), (1, 1, -1), (-3, 3)]}),
        NhwcRegion(over={"axis": [0, -1]}),
        refusable_tensor("axis"),
    ],
)
def unsqueeze(case: Setup) -> Any:
    """Insert axes. If there are several, Paddle inserts them one at a time."""
    return paddle.unsqueeze(moved(case, case.dims(case.shape)), case.axis)


@moves(
    "transpose",
    {"perm": [(0, 2, 3, 1), (0,), (1, 0), (2, 0, 1), (-1, 0, -2), (4, 2, 0, 3, 1)]},
    variants=[
        _EACH_AS_CONSTANT,
        NhwcRegion(over={"perm": list(itertools.permutations(range(4)))}),
        NhwcRegion(
            over={"perm": [(0, -1, 1, 2), (0, 2, -1, 1), (0, 2, 1), (2, 0, 1), (0, 4, 1, 2, 3), (0, 2, 3, 4, 1)]}
        ),
        ReusedValues(over={"perm": [(0, 2, 3, 1), (0,)]}),
    ],
)
def transpose(case: Setup) -> Any:
    return paddle.transpose(moved(case, case.dims((2, 3, 4, 5, 2)[: len(case.perm)])), list(case.perm))


@moves(
    "concat",
    {**ALONG, "count": [2, 1, 3]},
    fits,
    variants=[
        ConstantOperands(over=["axis"]),
        NhwcRegion(any_layout=True, over={"axis": _EVERY_AXIS}),
        NhwcRegion(any_layout=True, over={"shape": [(2, 3, 4), (2, 3, 2, 3, 2)], "axis": [1, -1]}),
        Variant("many", call=other.concat_many),
        refusable_tensor("axis"),
    ],
)
def concat(case: Setup) -> Any:
    shape = case.dims(case.shape)
    shapes = [[size + i * (axis == case.axis % len(shape)) for axis, size in enumerate(shape)] for i in range(3)]
    return paddle.concat([moved(case, shapes[i], f"x{i}") for i in range(case.count)], case.axis)


@moves(
    "stack",
    {"shape": SHAPES[:4], "axis": [0, -1, 1, -2], "count": [2, 1, 3]},
    can_vary,
    undefined(lambda shape, axis: -len(shape) - 1 <= axis <= len(shape)),
    variants=[_EACH_AS_CONSTANT, NhwcRegion(over={"axis": [1, -1]})],
)
def stack(case: Setup) -> Any:
    return paddle.stack([moved(case, case.dims(case.shape), f"x{i}") for i in range(case.count)], case.axis)


@moves(
    "split",
    {"shape": [(6, 6, 2, 6), (6,)], "axis": [1, 0, -1], "sections": [(2, 4), (1, -1, 2), (-1, 1)]},
    fits,
    variants=[
        NhwcRegion(any_layout=True, over={"axis": _EVERY_AXIS[:6]}),
        NhwcRegion(any_layout=True, values={"dynamic": "nd", "sections": (1, -1, 2)}),
        Variant("last_section", values={"sections": (3, 1, -1)}),
        LongAxis(at=_long_vector, values={"axis": 0, "sections": (1, -1, 2), "dtype": "fp16"}),
        refusable_tensor("sections"),
        refusable_tensor("axis"),
    ],
)
def split(case: Setup) -> Any:
    shape = case.dims(case.shape, least=4, still=[] if -1 in case.sections else [case.axis])
    return paddle.split(moved(case, shape), list(case.sections), case.axis)


@moves(
    "split_with_num",
    {**ALONG, "parts": [2, 1, 3]},
    fits,
    variants=[NhwcRegion(any_layout=True, over={"axis": _EVERY_AXIS[:6]}), refusable_tensor("axis")],
)
def split_with_num(case: Setup) -> Any:
    shape = list(case.dims(case.shape))
    shape[case.axis] *= case.parts
    return paddle.split(moved(case, shape), case.parts, case.axis)


@moves("unbind", ALONG, fits, variants=[NhwcRegion(over={"axis": [1, -1]})], without=[UnknownExtents])
def unbind(case: Setup) -> Any:
    return paddle.unbind(moved(case, case.dims(case.shape, still=[case.axis])), case.axis)


@moves(
    "slice",
    {"axes": [(1,), (0,), (-1,), (2, 0)], "span": [(1, 3), (-3, -1), (2, 1000), (-1000, 2), (0, 2**31 - 1)]}
    | {"bounds": ["constant", "computed"], "shape": [(4, 5, 6)]},
    fixed=[
        Fixed("negative_bounds", {"dynamic": "nd", "span": (-3, -1)}, ["fp32"]),
        Fixed("end_past_extent", {"dynamic": "nd", "span": (2, 1000)}, ["fp32"]),
    ],
    variants=[
        *_as_tensors_and_lists("starts", "ends", over=["axes", "span"]),
        as_tensors("starts", name="tensor_starts", over=["span"]),
        ConstantOperands(over={"axes": [(1,), (2, 0)]}),
        NhwcRegion(
            any_layout=True,
            values={"shape": (4, 4, 4, 4)},
            over={"axes": [(0,), (1,), (2,), (3,), (-1,), (-3,), (3, 1)]},
        ),
        NhwcRegion(any_layout=True, values={"shape": (3, 4, 5, 6), "dynamic": "nd", "bounds": "computed"}),
        Variant("each_axis", call=other.slice_each_axis, over={"dynamic": ["", "nd"]}),
        Variant("int64_limits", over={"dynamic": ["", "nd"], "span": [(1, 2**63 - 1), (-(2**40), 2)]}),
        LongAxis(
            at=lambda n: {"shape": (n,), "span": (n - 70, n - 3)},
            lengths=[PAST_UINT16, PAST_FP32],
            values={"axes": (0,)},
        ),
    ],
)
def slice_(case: Setup) -> Any:
    x, (start, end) = moved(case, case.dims(case.shape, least=3)), case.span
    ends = [end if case.bounds == "constant" else paddle.shape(x)[axis] - 1 + start // 2 % 2 for axis in case.axes]
    return paddle.slice(x, list(case.axes), [start] * len(ends), ends)


@moves(
    "getitem",
    {"index": ["first", "last", "middle", "all", "mixed"]},
    variants=[
        as_tensors("starts", "ends"),
        NhwcRegion(over={"index": ["middle", "last", "mixed"]}),
        Variant("kept_axis", call=other.slice_with_kept_axis),
    ],
)
def getitem(case: Setup) -> Any:
    """Index with integers, which gives slices that drop their axis."""
    x = moved(case, case.dims((2, 3, 4), least=2))
    forms = {"first": 0, "last": (..., -1), "middle": (slice(None), 1), "all": (1, -2, 0)}
    return x[forms.get(case.index, (slice(1, None), -1, None))]


@moves(
    "strided_slice",
    {"axes": [(1,), (0,), (2, 0)], "span": [(0, 5, 2), (1, 1000, 3), (-1, 0, -1), (-2, -1000, -2), (1000, 1, -3)]},
    variants=[
        as_tensors("starts", "ends"),
        NhwcRegion(over={"axes": [(1,), (2,)]}),
        Variant("each_axis", call=other.strided_slice_each_axis, over={"dynamic": ["", "nd"]}),
        refusable_tensor("strides"),
    ],
)
def strided_slice(case: Setup) -> Any:
    x = moved(case, case.dims((5, 6, 7), least=4))
    return paddle.strided_slice(x, list(case.axes), *([each] * len(case.axes) for each in case.span))


def assignment(name: str, tensor: bool) -> Op:
    """Return the record of `x[index] = value`. The value is a tensor if `tensor` is set, and otherwise a number."""

    def record(case: Setup) -> Any:
        x, every = moved(case, case.dims((4, 5, 3), least=4, still=[2])), slice(None)
        index = {"rows": slice(1, 3), "steps": (every, slice(None, None, 2)), "one": (-1, slice(1, -1))}.get(
            case.index, (slice(None, None, -2), 2)
        )
        value = moved(case, (3,), "value") if tensor else 3
        if not paddle.in_dynamic_mode():
            return paddle.static.setitem(x, index, value)
        x[index] = value
        return x

    call = other.assign_tensor if tensor else other.assign_numbers
    variants = [
        as_tensors("starts", "ends"),
        Variant("broadcast", call=call, over={"form": list(other.ASSIGNMENTS)}),
        Variant("new_axis", call=call, values={"form": "new_axis"}, may_refuse=True),
        refusable_tensor("steps"),
    ]
    if not tensor:
        variants.append(
            LongAxis(
                at=_long_vector, lengths=[PAST_UINT16, PAST_FP32], call=other.assign_near_end, values={"dtype": "fp16"}
            )
        )
    return moves(name, {"index": ["rows", "steps", "one", "backward"]}, dtypes=NUMBERS, variants=variants)(record)


set_value, set_value_with_tensor = assignment("set_value", False), assignment("set_value_with_tensor", True)


@moves(
    "tile",
    {"shape": [(2, 3), (3,), (2, 1, 3, 2)], "times": [(2, 3), (2,), (1, 1), (2, 1, 1, 2, 1)]},
    fixed=[Fixed("new_axis", {"shape": (3,)}, ["fp32"])],
    variants=[*_as_tensors_and_lists("repeat_times", over=["shape", "times"]), ConstantOperands(over=["times"])],
)
def tile(case: Setup) -> Any:
    return paddle.tile(moved(case, case.dims(case.shape)), list(case.times))


@moves(
    "expand",
    {"to": [(-1, 4, -1), (2, -1, 3, -1), (-1, 1, -1), "computed"]},
    variants=[
        as_tensors("shape", over={"to": [(-1, 4, -1), (2, -1, 3, -1), (-1, 1, -1)]}),
        TensorAttributes("tensor_lists", operands=["shape"], as_lists=True, over={"to": [(-1, 4, -1), (2, -1, 3, -1)]}),
    ],
)
def expand(case: Setup) -> Any:
    x = moved(case, case.dims((2, 1, 3)))
    size = paddle.shape(x)
    return paddle.expand(x, [size[0], size[2], size[2]] if case.to == "computed" else list(case.to))


@moves(
    "expand_as",
    {"source": ["middle", "vector", "scalar", "same"]},
    variants=[Variant("target_shape", call=other.expand_to_target_shape)],
    constant=[lambda source: source == "scalar"],
)
def expand_as(case: Setup) -> Any:
    a, b, c = case.dims((2, 3, 4))
    x = moved(case, {"middle": (a, 1, c), "vector": (c,), "scalar": (), "same": (a, b, c)}[case.source])
    return paddle.expand_as(x, moved(case, (a, b, c), "y"))


@moves(
    "flip",
    {"shape": RANKS, "axis": [1, 0, -1, (0, -1), (3, 1, 2)]},
    fits,
    variants=[
        ConstantOperands(over={"axis": [1, (0, -1)]}),
        NhwcRegion(over={"axis": [1, -1]}),
        LongAxis(at=_long_vector, lengths=[PAST_UINT16, PAST_FP32], values={"axis": 0, "dtype": "fp16"}),
    ],
)
def flip(case: Setup) -> Any:
    return paddle.flip(moved(case, case.dims(case.shape)), case.axis)


@moves(
    "roll",
    {"shape": RANKS, "axis": [1, 0, -1, (0, -1), None], "shift": [1, -2, 0, 11]},
    fits,
    dtypes=NUMBERS,
    fixed=[Fixed("past_extent", {"shape": (3,), "axis": 0, "shift": 4}, ["fp32"])],
    variants=[
        NhwcRegion(over={"axis": [1, -1]}),
        Variant("far", over={"dynamic": ["", "nd"], "shift": [-14, 100_003]}),
        LongAxis(
            at=lambda n: {"shape": (n,), "shift": 5 - n},
            lengths=[PAST_UINT16, PAST_FP32],
            values={"axis": 0, "dtype": "fp16"},
        ),
        refusable_tensor("shifts"),
    ],
)
def roll(case: Setup) -> Any:
    shifts = (case.shift, 1 - case.shift) if isinstance(case.axis, tuple) else case.shift
    return paddle.roll(moved(case, case.dims(case.shape)), shifts, case.axis)


@moves(
    "pad3d",
    {
        "layout": ["NCDHW", "NDHWC"],
        "mode": ["constant", "reflect", "replicate", "circular"],
        "pads": [(1, 2, 0, 1, 2, 0), (0, 0, 2, 1, 0, 1)],
        "value": [-1.5, 0.0],
        "size": [(3, 4, 5)],
    },
    dtypes=FLOATS,
    fixed=[Fixed("value", dtypes=["fp32"])],
    routes=["lowered", "plugin"],
    marks=["generic_plugin"],
    variants=[
        Variant("unequal", values={"pads": (3, 4, 2, 3, 1, 2)}, over=["mode"]),
        Variant(
            "wider_than_input",
            values={"pads": (7, 12, 5, 9, 8, 4)},
            over={"mode": ["circular", "replicate"]},
            routes=["lowered"],
        ),
        Variant("rounded_value", values={"value": 0.3}, over={"dtype": ["fp16", "bf16"]}),
        LongAxis(at=lambda n: {"size": (1, 1, n)}, values={"pads": (3, 70, 0, 0, 0, 0), "mode": "reflect"}),
        LongAxis(
            at=lambda n: {"size": (1, 1, n // 6)},
            lengths=[PAST_FP32],
            values={"dtype": "fp16", "pads": (1, 2, 0, 0, 0, 0)},
            routes=["plugin"],
        ),
        refusable_tensor("paddings"),
    ],
)
def pad3d(case: Setup) -> Any:
    x = case.input("x", in_layout(case, image(case, 3, case.size, least=(3, 3, 3))))
    # The scalings are exact. They put a native TensorRT layer on each side of the plugin.
    return F.pad(x * 2.0, list(case.pads), case.mode, case.value, case.layout) * -0.5


@moves(
    "temporal_shift",
    {"layout": ["NCHW", "NHWC"], "frames": [3, 1, 2], "ratio": [0.25, 0.15, 0.4]},
    dtypes=FLOATS,
    variants=[
        NhwcRegion(over=["layout"]),
        Variant("ratios", over={"ratio": [0.05, 0.35, 0.49]}),
        Variant("dynamic_channels", call=other.shift_dynamic_channels, values={"dynamic": "nd"}, may_refuse=True),
    ],
)
def temporal_shift(case: Setup) -> Any:
    n, *rest = image(case, 10, (2, 3))
    return F.temporal_shift(
        case.input("x", in_layout(case, (n * case.frames, *rest))), case.frames, case.ratio, data_format=case.layout
    )


@moves(
    "shape",
    {"shape": [each for each in SHAPES if each]},
    saved_as="shape64",
    variants=[
        NhwcRegion(values={"dynamic": "nd"}, over={"shape": [(2, 3, 4), (2, 3, 4, 5), (2, 3, 4, 5, 6)]}),
        LongAxis(at=lambda n: {"shape": (2, n)}, values={"dtype": "fp16"}),
        Variant(
            "arithmetic",
            call=other.shape_arithmetic,
            values={"dtype": "fp16"},
            over={"dynamic": ["", "nd"], "older": [False, True]},
        ),
    ],
)
def shape(case: Setup) -> Any:
    return paddle.shape(moved(case, case.dims(case.shape)))


@moves(
    "numel",
    {"shape": SHAPES},
    can_vary,
    variants=[
        LongAxis(at=_long_vector, lengths=[PAST_FP32], values={"dtype": "fp16"}),
        ReusedValues(values={"dynamic": "nd"}),
    ],
)
def numel(case: Setup) -> Any:
    return paddle.numel(moved(case, case.dims(case.shape)))


@moves(
    "arange",
    {"start": [0, -3], "step": [1, 2, -1], "shape": [(5,)]},
    dtypes=[*FLOATS, *INTEGERS],
    variants=[
        as_tensors("start", "step", over={"dtype": ["fp32", "int32"], "start": [-3], "step": [2, -1]}),
        LongAxis(at=_long_vector, lengths=[PAST_FP16], values={"dtype": "fp16"}, over={"dynamic": ["", "n"]}),
        Variant("uneven", call=other.arange_uneven, over={"dtype": ["fp32", "int64"], "step": [3, -4]}),
        Variant("uneven", call=other.arange_uneven, over={"step": [0.75, -1.25]}),
    ],
    without=[NhwcRegion],
)
def arange(case: Setup) -> Any:
    """Count the positions along an axis, as position embeddings do."""
    x = case.input("x", case.dims(case.shape))
    end = case.start + paddle.shape(x)[0] * case.step
    return paddle.maximum(paddle.arange(case.start, end.astype(x.dtype), case.step, dtype=x.dtype), x)
