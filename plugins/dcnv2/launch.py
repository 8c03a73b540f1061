"""Chooses and launches the kernels for one problem."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.plugin.kernels import Kernel
from conformance.precision import Shape

HERE = Path(__file__).parent
DTYPES = {"float32": 0, "float16": 1, "bfloat16": 2}


@dataclass(frozen=True)
class Problem:
    settings: Any
    dtype: str
    x: Shape
    """As NCHW, whatever the layout."""
    weight: Shape


class Arguments(ctypes.Structure):
    """`Problem` in common.cuh."""

    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("x", "offset", "mask", "weight", "bias", "y")),
        *((name, ctypes.c_int) for name in ("n", "c", "h", "w", "o", "kh", "kw", "oh", "ow", "sh", "sw", "ph", "pw")),
        *((name, ctypes.c_int) for name in ("dh", "dw", "groups", "dgroups", "channels_last")),
    ]


def launch(problem: Problem, pointers: Sequence[int], workspace: int, stream: int) -> None:
    """`pointers` are those of x, offset, mask, weight, bias and the output, with 0 for none."""
    s, (o, *kernel, _) = problem.settings, problem.weight
    out = [s.extent(axis, problem.x[2 + axis], kernel[axis]) for axis in (0, 1)]
    numbers = (*problem.x, o, *kernel, *out, *s.strides, *s.paddings, *s.dilations, s.groups, s.deformable_groups)
    arguments = Arguments(*pointers, *numbers, s.channels_last)
    pixels = problem.x[0] * out[0] * out[1]
    if pixels:
        grid = (-(-pixels // 32), s.groups * -(-o // s.groups // 32))
        Kernel(HERE / "general.cu", "general", DTYPE=DTYPES[problem.dtype]).launch(grid, 256, stream, arguments)
