"""Launches the kernels for one problem."""

import ctypes
from collections.abc import Sequence
from ctypes import c_int, c_uint64, c_void_p
from functools import cache, lru_cache
from pathlib import Path

from conformance.errors import Finding
from conformance.plugin.kernels import Defines, Device, Kernel

from .problem import Problem
from .tiling import Tiling, choose

HERE = Path(__file__).parent
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2}


class Arguments(ctypes.Structure):
    """`Problem` in common.cuh."""

    _fields_ = [
        *((name, c_void_p) for name in ("x", "offset", "mask", "weight", "bias", "y")),
        *((name, c_int) for name in ("n", "c", "h", "w", "o", "kh", "kw", "oh", "ow", "sh", "sw", "ph", "pw")),
        *((name, c_int) for name in ("dh", "dw", "groups", "dgroups", "channels_last", "has_mask")),
    ]


def kernel(file: str, name: str, dtype: str, defines: Defines = ()) -> Kernel:
    return Kernel(HERE / file, name, (("DTYPE", DTYPES[dtype]), *defines))


@lru_cache(1024)
def fused(problem: Problem, tiling: Tiling) -> Kernel:
    """It is compiled for the layer, which turns its divisions into constants, but serves every input shape."""
    fields = _arguments(problem, [0] * 6)
    names = [name for name, kind, *_ in Arguments._fields_ if kind is c_int and name not in ("n", "h", "w", "oh", "ow")]
    layer = ", ".join(f"p.{name} = {getattr(fields, name)}" for name in names)
    return kernel("fused.cu", "fused", problem.dtype, (("LAYER", layer), *tiling.defines))


def launch(
    problem: Problem, pointers: Sequence[int], workspace: int, stream: int, tiling: Tiling | None = None
) -> None:
    """`pointers` are those of x, offset, mask, weight, bias and the output, with 0 for none."""
    s, dtype, filters = problem.settings, problem.dtype, problem.weight[0]
    arguments = _arguments(problem, pointers)
    if not problem.pixels:
        return
    tiling = tiling or choose(problem, Device.current())
    if tiling is None or any(pointer % 16 for pointer in (arguments.x, arguments.weight, arguments.y, workspace)):
        grid = (-(-problem.pixels // 32), s.groups * -(-filters // s.groups // 32))
        kernel("general.cu", "general", dtype).launch(grid, 256, stream, arguments)
        return

    if not s.channels_last:
        (n, channels), area = problem.x[:2], problem.x[2] * problem.x[3]
        grid = (n * -(-area // 64), -(-channels * problem.item_bytes // 128))
        # Blocks that start early crowd onto the first free multiprocessors, unless each needs one to itself.
        moved = c_void_p(arguments.x), c_void_p(workspace), c_int(channels), c_int(area), c_int(tiling.blocks == 1)
        kernel("around.cu", "to_channels_last", dtype).launch(grid, 256, stream, *moved)
        arguments.x = workspace
    partial = c_void_p(workspace + problem.transposed_bytes)
    fused(problem, tiling).launch(
        tiling.grid(problem),
        tiling.threads,
        stream,
        _filter_map(problem, arguments.weight, tiling),
        arguments,
        partial,
        shared_bytes=tiling.shared_bytes(problem),
        overlap=not s.channels_last,
    )
    if tiling.shares > 1 and not tiling.clustered:
        quads = problem.pixels * filters // 4
        summed = partial, c_void_p(arguments.y), c_int(quads), c_int(tiling.shares)
        kernel("around.cu", "add_shares", dtype).launch([-(-quads // 256)], 256, stream, *summed, overlap=True)


def _arguments(problem: Problem, pointers: Sequence[int]) -> Arguments:
    s = problem.settings
    shapes = (*problem.x, *problem.weight[:3], *problem.out, *s.strides, *s.paddings, *s.dilations)
    return Arguments(*pointers, *shapes, s.groups, s.deformable_groups, s.channels_last, s.mask)


def _filter_map(problem: Problem, weight: int, tiling: Tiling) -> "ctypes.Array[ctypes.c_char]":
    """The weight's shape and a tile's, for Hopper's copy engine. A direct call lets us align the map."""
    room = ctypes.create_string_buffer(256)
    described = (ctypes.c_char * 128).from_buffer(room, -ctypes.addressof(room) % 128)
    if tiling.bulk:
        size, (filters, _, _, inputs) = problem.item_bytes, problem.weight
        status = _driver().cuTensorMapEncodeTiled(
            described,
            size // 2,  # the codes of uint16 and uint32
            3,
            c_void_p(weight),
            (c_uint64 * 3)(inputs, problem.taps, filters),
            (c_uint64 * 2)(inputs * size, problem.taps * inputs * size),
            (c_int * 3)(128 // size, 1, min(tiling.tile[0], 256)),
            (c_int * 3)(1, 1, 1),
            *(0, 3, 2, 0),  # no interleave, the 128-byte swizzle, 128-byte fetches into L2, and zeros past the end
        )
        if status:
            raise Finding("cuda-error", f"cuTensorMapEncodeTiled failed with status {status}")
    return described


@cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
