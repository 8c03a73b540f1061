"""Arrays to and from ONNX tensors. Before 1.19, ONNX's own helpers do not know NumPy's bfloat16."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from conformance.precision import Array


def onnx_type(dtype: str) -> int:
    return TensorProto.BFLOAT16 if dtype == "bfloat16" else helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def dtype_of(code: int) -> str:
    return "bfloat16" if code == TensorProto.BFLOAT16 else helper.tensor_dtype_to_np_dtype(code).name


def to_tensor(array: Array, name: str = "") -> TensorProto:
    return TensorProto(name=name, dims=array.shape, data_type=onnx_type(array.dtype.name), raw_data=array.tobytes())


def to_array(tensor: TensorProto) -> Array:
    if tensor.raw_data:
        return np.frombuffer(tensor.raw_data, dtype_of(tensor.data_type)).reshape(tuple(tensor.dims))
    return numpy_helper.to_array(tensor).view(dtype_of(tensor.data_type))
