"""Launches the DCNv2 kernels for one problem."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_uint64, c_void_p
from functools import cache, lru_cache
from pathlib import Path

from conformance.errors import Finding
from conformance.plugin.kernels import Defines, Device, Kernel

from .problem import Problem, ceil_div
from .tiling import Tiling, choose

HERE = Path(__file__).parent
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2}
"""The value of the kernels' DTYPE macro for each dtype."""

_SHAPE_DEPENDENT_FIELDS = ("n", "h", "w", "oh", "ow")


class Arguments(ctypes.Structure):
    """The kernels' parameter block. It must match `struct Problem` in common.cuh."""

    _fields_ = [
        *((name, c_void_p) for name in ("x", "offset", "mask", "weight", "bias", "y")),
        *((name, c_int) for name in ("n", "c", "h", "w", "o", "kh", "kw", "oh", "ow", "sh", "sw", "ph", "pw")),
        *((name, c_int) for name in ("dh", "dw", "groups", "dgroups", "channels_last", "has_mask")),
    ]


def kernel(file: str, name: str, dtype: str, defines: Defines = ()) -> Kernel:
    """Return the kernel `name` from a source file in this folder, specialized for `dtype`."""
    return Kernel(HERE / file, name, (("DTYPE", DTYPES[dtype]), *defines), dtype)


@lru_cache(1024)
def fused(problem: Problem, tiling: Tiling) -> Kernel:
    """Return the fused kernel, specialized for the problem's layer and for `tiling`.

    The layer's attributes become compile-time constants, and so do the divisors computed from them. The batch and
    image sizes remain arguments, so the kernel serves every input shape.
    """
    arguments = _arguments(problem, [0] * 6)
    assignments = [
        f"p.{name} = {getattr(arguments, name)}"
        for name, c_type, *_ in Arguments._fields_
        if c_type is c_int and name not in _SHAPE_DEPENDENT_FIELDS
    ]
    return kernel("fused.cu", "fused", problem.dtype, (("LAYER", ", ".join(assignments)), *tiling.defines))


def launch(
    problem: Problem, pointers: Sequence[int], workspace: int, stream: int, tiling: Tiling | None = None
) -> None:
    """Enqueue the kernels that compute `problem` on `stream`. Without `tiling`, one is chosen for the current GPU.

    `pointers` holds the addresses of x, offset, mask, weight, bias and the output, with 0 for an absent input.
    """
    settings = problem.settings
    dtype = problem.dtype
    filters = problem.weight[0]
    arguments = _arguments(problem, pointers)
    if not problem.pixels:
        return
    tiling = tiling or choose(problem, Device.current())
    if tiling is None or any(pointer % 16 for pointer in (arguments.x, arguments.weight, arguments.y, workspace)):
        filters_per_group = ceil_div(filters, settings.groups)
        grid = (ceil_div(problem.pixels, 32), settings.groups * ceil_div(filters_per_group, 32))
        kernel("general.cu", "general", dtype).launch(grid, 256, stream, arguments)
        return

    # Blocks of the fused kernel that start early crowd onto the first free multiprocessors. So they may start early
    # only if each needs a multiprocessor to itself.
    start_early = tiling.blocks == 1
    if not settings.channels_last:
        batch, channels, height, width = problem.x
        area = height * width
        grid = (batch * ceil_div(area, 64), ceil_div(channels * problem.item_bytes, 128))
        kernel("transpose_reduce.cu", "to_channels_last", dtype).launch(
            grid,
            256,
            stream,
            c_void_p(arguments.x),
            c_void_p(workspace),
            c_int(channels),
            c_int(area),
            c_int(start_early),
        )
        arguments.x = workspace
    partial_sums = c_void_p(workspace + problem.transposed_bytes)
    fused(problem, tiling).launch(
        tiling.grid(problem),
        tiling.threads,
        stream,
        _filter_tensor_map(problem, arguments.weight, tiling),
        arguments,
        partial_sums,
        shared_bytes=tiling.shared_bytes(problem),
        overlap=start_early or not settings.channels_last,
    )
    if tiling.shares > 1 and not tiling.clustered:
        quads = problem.pixels * filters // 4  # each thread adds four neighbouring elements
        kernel("transpose_reduce.cu", "add_shares", dtype).launch(
            [ceil_div(quads, 256)],
            256,
            stream,
            partial_sums,
            c_void_p(arguments.y),
            c_int(quads),
            c_int(tiling.shares),
            overlap=True,
        )


def _arguments(problem: Problem, pointers: Sequence[int]) -> Arguments:
    settings = problem.settings
    return Arguments(
        *pointers,
        *problem.x,
        *problem.weight[:3],
        *problem.out,
        *settings.strides,
        *settings.paddings,
        *settings.dilations,
        settings.groups,
        settings.deformable_groups,
        settings.channels_last,
        settings.mask,
    )


def _filter_tensor_map(problem: Problem, weight: int, tiling: Tiling) -> "ctypes.Array[ctypes.c_char]":
    """Return the CUtensorMap that gives Hopper's TMA the shapes of the weight and of one tile.

    It stays zeroed if the tiling does not use TMA. The driver is called through ctypes, so that we can align the map.
    """
    buffer = ctypes.create_string_buffer(256)
    tensor_map = (ctypes.c_char * 128).from_buffer(buffer, -ctypes.addressof(buffer) % 128)
    if tiling.bulk:
        item_bytes = problem.item_bytes
        filters, _, _, channels = problem.weight
        status = _driver().cuTensorMapEncodeTiled(
            tensor_map,
            item_bytes // 2,  # the data type: 1 is uint16, and 2 is uint32
            3,  # the rank
            c_void_p(weight),
            (c_uint64 * 3)(channels, problem.taps, filters),  # the weight's extents, innermost first
            (c_uint64 * 2)(channels * item_bytes, problem.taps * channels * item_bytes),  # its strides in bytes
            (c_int * 3)(128 // item_bytes, 1, min(tiling.tile[0], 256)),  # the extents of one copy
            (c_int * 3)(1, 1, 1),  # the element strides
            0,  # no interleave
            3,  # the 128-byte swizzle
            2,  # 128-byte fetches into L2
            0,  # zeros for elements out of bounds
        )
        if status:
            raise Finding("cuda-error", f"cuTensorMapEncodeTiled failed with status {status}")
    return tensor_map


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
