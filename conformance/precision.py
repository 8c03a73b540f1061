"""The precisions that a case can ask for."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]


@dataclass(frozen=True)
class Precision:
    name: str
    storage: str
    """The NumPy name of the dtype that holds its tensors."""
    bits: int
    """Significant bits in its arithmetic. TF32 has fewer than its storage."""

    @property
    def unit(self) -> float:
        """The unit roundoff: the largest relative error of one rounding to nearest."""
        return 2.0**-self.bits

    @property
    def smallest(self) -> float:
        """The smallest normal number. Below it, rounding errors no longer shrink."""
        return float(ml_dtypes.finfo(np.dtype(self.storage)).tiny)

    @property
    def largest(self) -> float:
        return float(ml_dtypes.finfo(np.dtype(self.storage)).max)


PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("fp32", "float32", 24),
        Precision("tf32", "float32", 11),
        Precision("fp16", "float16", 11),
        Precision("bf16", "bfloat16", 8),
    )
}


FLOATS = ("fp32", "fp16", "bf16")
"""TF32 differs from fp32 only in ops that multiply matrices."""
INTEGERS = ("int32", "int64")
MOST_AXES = 8
"""Of a tensor in TensorRT. An input of so few integers may give a shape."""
DTYPES = (*PRECISIONS, *INTEGERS, "bool")
"""Every dtype that a case can have. Any floats in an integer or bool case are fp32."""


def is_float(dtype: str) -> bool:
    return "float" in dtype
