from typing import Any

from conformance.plugin.base import DeviceTensor
from conformance.plugin.generic import array_function


@array_function("add_relu", shapes=lambda shapes, attributes: [shapes[0]])
def add_relu(inputs: list[DeviceTensor], outputs: list[DeviceTensor], stream: int, attributes: Any) -> None:
    import cupy

    with cupy.cuda.ExternalStream(stream):
        x, skip, y = map(cupy.asarray, (*inputs, *outputs))
        cupy.maximum(cupy.add(x, skip, out=y), 0, out=y)
