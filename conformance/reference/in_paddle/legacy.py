"""Writes and translates programs in Paddle 2.x's `.pdmodel` format."""

import importlib
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from conformance.cases.lazy import paddle
from conformance.ops.families import raw
from conformance.reference.in_paddle import tracing
from conformance.reference.in_paddle.tracing import Traced

_UNARY_OPS = "abs acosh atanh ceil cos cosh exp floor log logical_not round rsqrt sigmoid sign sin sinh sqrt tanh"
"""These functions have a 2.x op of the same name."""
_BINARY_OPS = {
    "multiply": "elementwise_mul",
    "maximum": "elementwise_max",
    "minimum": "elementwise_min",
    "bmm": "bmm",
    "greater_than": "greater_than",
    "logical_and": "logical_and",
    "logical_or": "logical_or",
    "logical_xor": "logical_xor",
}
"""The name of the 2.x op for each function."""


def trace(traced: Traced) -> bytes:
    """Return the record's program as a `.pdmodel`. The process must have been started with FLAGS_enable_pir_api=0."""
    for name, function in _replacement_functions().items():
        for module in (importlib.import_module("paddle"), paddle.nn.functional):
            if hasattr(module, name):
                setattr(module, name, function)
    tensors_at_points = []
    for point in traced.points:
        _, tensors = tracing.declarations(traced, point)
        tensors_at_points.append(tensors)
    return tracing.save(traced, tensors_at_points)


def _replacement_functions() -> dict[str, Callable[..., Any]]:
    """Return replacements for the functions that, in Paddle 3.3, can write only PIR."""

    def add_op(kind: str, *tensors: Any, **attributes: Any) -> Any:
        return raw(kind, dict(zip("XY", tensors, strict=False)), attributes)

    def reduction(kind: str, x: Any, axis: Any, keepdim: bool) -> Any:
        if kind == "reduce_sum" and not paddle.is_floating_point(x):
            x = x.astype("int64")
        return add_op(kind, x, dim=_as_list(axis), keep_dim=keepdim, reduce_all=axis is None)

    def arg_reduction(kind: str, x: Any, axis: int | None, keepdim: bool, dtype: str) -> Any:
        dtype_code = paddle.base.framework.convert_np_dtype_to_proto_type(dtype)
        return add_op(kind, x, axis=axis or 0, keepdims=keepdim, flatten=axis is None, dtype=dtype_code)

    def matmul(x: Any, y: Any, transpose_x: bool = False, transpose_y: bool = False) -> Any:
        return add_op("matmul_v2", x, y, trans_x=transpose_x, trans_y=transpose_y)

    def grid_sample(x: Any, grid: Any, mode: str, padding: str, corners: bool) -> Any:
        attributes = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        return raw("grid_sampler", {"X": x, "Grid": grid}, attributes, "Output")

    return {
        **{name: partial(add_op, name) for name in _UNARY_OPS.split()},
        **{name: partial(add_op, kind) for name, kind in _BINARY_OPS.items()},
        **{name: partial(reduction, f"reduce_{name}") for name in ("all", "any", "sum")},
        "argmax": partial(arg_reduction, "arg_max"),
        "argmin": partial(arg_reduction, "arg_min"),
        "isnan": partial(add_op, "isnan_v2"),
        "gelu": lambda x, approximate=False: add_op("gelu", x, approximate=approximate),
        "softplus": lambda x, beta, threshold: add_op("softplus", x, beta=beta, threshold=threshold),
        "roll": lambda x, shifts, axis: add_op("roll", x, shifts=_as_list(shifts), axis=_as_list(axis)),
        "expand_as": lambda x, y: add_op("expand_as_v2", x, y, target_shape=list(y.shape)),
        "matmul": matmul,
        "grid_sample": grid_sample,
    }


def _as_list(value: Any) -> list[int]:
    """Return None, one integer or a tuple of integers as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, tuple) else [value]


def inventory(program: bytes) -> tuple[list[str], list[str]]:
    """Return the kinds of the program's ops, and the names of the tensors in its parameter file."""
    blocks = paddle.base.proto.framework_pb2.ProgramDesc.FromString(program).blocks
    types = paddle.base.proto.framework_pb2.VarType
    unsaved_types = (types.FEED_MINIBATCH, types.FETCH_LIST, types.READER, types.RAW)
    names = [
        variable.name for variable in blocks[0].vars if variable.persistable and variable.type.type not in unsaved_types
    ]
    return [op.type for block in blocks for op in block.ops], names


def unknown(kinds: list[str]) -> list[str]:
    """Return the kinds of op that this Paddle does not have."""
    return sorted(set(kinds) - set(paddle.base.core.get_all_op_names()))


def translate(program: bytes) -> bytes:
    """Return the program as PIR JSON."""
    with tempfile.TemporaryDirectory() as folder:
        translated = paddle.pir.translate_to_pir(paddle.base.core.ProgramDesc(program))
        paddle.base.core.serialize_pir_program(translated, f"{folder}/model.json")
        return Path(folder, "model.json").read_bytes()
