"""The C++ host's functions and TensorRT's structures, for ctypes."""

import ctypes
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any

from conformance.runtime.compiled import toolchain

MOST_AXES = 8
MISSING_CAPABILITY = -9001
WROTE_PAST_ITS_SIZE = -9002


class Dims(ctypes.Structure):
    _fields_ = [("rank", c_int32), ("extents", c_int64 * MOST_AXES)]

    @classmethod
    def of(cls, shape: Iterable[int]) -> "Dims":
        extents = tuple(shape)
        return cls(len(extents), (c_int64 * MOST_AXES)(*extents))


class TensorDesc(ctypes.Structure):
    _fields_ = [("dims", Dims), ("type", c_int32), ("format", c_int32), ("scale", c_float)]

    @classmethod
    def of(cls, described: Any) -> "TensorDesc":
        """Copy a `PluginTensorDesc` of TensorRT's Python bindings."""
        return cls(Dims.of(described.dims), int(described.type), int(described.format), described.scale)


class DynamicTensorDesc(ctypes.Structure):
    _fields_ = [("desc", TensorDesc), ("min", Dims), ("max", Dims), ("opt", Dims)]

    @classmethod
    def of(cls, described: Any) -> "DynamicTensorDesc":
        return cls(TensorDesc.of(described.desc), *map(Dims.of, (described.min, described.max, described.opt)))


class Field(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("data", c_void_p), ("type", c_int32), ("length", c_int32)]


class FieldCollection(ctypes.Structure):
    _fields_ = [("count", c_int32), ("fields", POINTER(Field))]


class Node(ctypes.Structure):
    """One node of a shape expression. services.h describes the fields."""

    _fields_ = [("kind", c_int64), ("first", c_int64), ("second", c_int64)]


_RESULT_TYPES = {
    **dict.fromkeys(("logger_finder", "getLogger", "registered", "create_v3", "create_v2", "adopt_v2"), c_void_p),
    **dict.fromkeys(("plugin_address", "plugin_clone", "plugin_attach"), c_void_p),
    **dict.fromkeys(("registered_namespace", "creator_kind", "creator_identity", "plugin_identity"), c_char_p),
    "creator_fields": POINTER(FieldCollection),
    "plugin_workspace": c_size_t,
    "plugin_destroy": None,
}
"""All other functions return an `int`."""


@cache
def host() -> ctypes.CDLL:
    """Load the host. Raise `NotRun` if it cannot be compiled here.

    It is loaded globally, so that a plugin library which is opened later finds the host's `getPluginRegistry`.
    TensorRT must have been imported before, so that it keeps its own.
    """
    library = ctypes.CDLL(str(toolchain.host_library()), ctypes.RTLD_GLOBAL)
    for name, result_type in _RESULT_TYPES.items():
        getattr(library, name).restype = result_type
    return library


def array(element: Any, items: Sequence[Any]) -> Any:
    return (element * len(items))(*items)


def dotted(version: int) -> str:
    """Return a value of `NV_TENSORRT_VERSION` as major and minor version. Before TensorRT 10 it had four digits."""
    return (
        f"{version // 10000}.{version // 100 % 100}" if version >= 10000 else f"{version // 1000}.{version // 100 % 10}"
    )
