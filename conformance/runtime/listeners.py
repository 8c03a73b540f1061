"""What TensorRT calls while an engine runs, to tell the times of its layers and the tensors between them."""

import ctypes
import math
from typing import Any

import numpy as np

from conformance.oracle.sketch import Sketch
from conformance.runtime import cuda
from conformance.runtime.bindings import dtype_name, trt


class Profiler(trt.IProfiler):
    """Adds up the time of each layer in one run. A layer in a loop is reported many times."""

    def __init__(self) -> None:
        trt.IProfiler.__init__(self)
        self.microseconds: dict[str, float] = {}

    def report_layer_time(self, name: str, milliseconds: float) -> None:
        self.microseconds[name] = self.microseconds.get(name, 0) + 1000 * milliseconds


class Watcher(trt.IDebugListener):
    """Keeps a sketch of each debug tensor of floats. They come in linear order, whatever their format in the engine."""

    def __init__(self) -> None:
        trt.IDebugListener.__init__(self)
        self.seen: dict[str, Sketch] = {}
        self._names: set[str] = set()

    def process_debug_tensor(self, address: int, location: Any, kind: Any, shape: Any, name: str, stream: int) -> bool:
        extents = tuple(shape)
        if name in self._names:  # it is in a loop, and no one round of it is a tensor of the outer graph
            self.seen.pop(name, None)
        elif kind.name in ("FLOAT", "HALF", "BF16") and (size := math.prod(extents) * kind.itemsize) > 0:
            is_on_host = location == trt.TensorLocation.HOST
            data = ctypes.string_at(address, size) if is_on_host else cuda.download(address, size).data
            self.seen[name] = Sketch.of(np.frombuffer(data, dtype_name(kind)).reshape(extents))
        self._names.add(name)
        return True
