"""Converts arrays to and from ONNX tensors. Before ONNX 1.19, its own helpers do not support bfloat16 or FP8."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from conformance.precision import Array

_NEWER_TYPES = {"bfloat16": TensorProto.BFLOAT16, "float8_e4m3fn": TensorProto.FLOAT8E4M3FN}


def onnx_type(dtype: str) -> int:
    """Return ONNX's element type for the name of a NumPy dtype."""
    return _NEWER_TYPES.get(dtype) or helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def dtype_of(code: int) -> str:
    """Return the name of the NumPy dtype for one of ONNX's element types."""
    newer = [name for name, other in _NEWER_TYPES.items() if other == code]
    return newer[0] if newer else helper.tensor_dtype_to_np_dtype(code).name


def to_tensor(array: Array, name: str = "") -> TensorProto:
    return TensorProto(name=name, dims=array.shape, data_type=onnx_type(array.dtype.name), raw_data=array.tobytes())


def to_array(tensor: TensorProto) -> Array:
    if tensor.raw_data:
        return np.frombuffer(tensor.raw_data, dtype_of(tensor.data_type)).reshape(tuple(tensor.dims))
    return numpy_helper.to_array(tensor).view(dtype_of(tensor.data_type))
