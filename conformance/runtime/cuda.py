"""The few CUDA driver calls that running an engine takes."""

import gc
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cuda.bindings import driver

from conformance.errors import Finding
from conformance.precision import Array, Shape

POISON = 0xFF
"""The byte that fills outputs before a run. In every float type it reads as NaN."""

LAUNCHED_DTYPES: set[str] = set()
"""The dtypes that the kernels launched so far were compiled for, where they declare one."""

_THREAD = threading.local()
_GUARD_BYTES = 1024
_GUARD_VALUE = 0xFE  # a huge number in every float type, so that a read past the end shows too


def call(name: str, *arguments: Any) -> Any:
    """Call the driver, and return what it returns beside its status."""
    status, *results = getattr(driver, name)(*arguments)
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise Finding(
            "out-of-memory", f"the GPU had no memory left for {name}; if it is shared, try fewer workers (-n)"
        )
    if status != driver.CUresult.CUDA_SUCCESS:
        raise Finding("cuda-error", f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def crowding() -> str | None:
    """Return a warning if most of the GPU's memory is taken. TensorRT's errors may not name a shortage."""
    if not hasattr(_THREAD, "stream"):  # this thread has not used a GPU, and there may be none
        return None
    status, free, total = driver.cuMemGetInfo()
    if status != driver.CUresult.CUDA_SUCCESS or 2 * free > total:
        return None
    return f"The GPU has {free >> 20:,} of {total >> 20:,} MiB free; if it is shared, try fewer workers (-n)"


def fault() -> str | None:
    """Wait for the GPU, and return the name of the error if its context has faulted."""
    if not hasattr(_THREAD, "stream"):
        return None
    [status] = driver.cuCtxSynchronize()
    return None if status == driver.CUresult.CUDA_SUCCESS else status.name


@cache
def attribute(name: str, device: int) -> int:
    return call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device)


def stream() -> int:
    """Return this thread's stream. It is non-blocking, so work put on the default stream by mistake is not hidden."""
    if not hasattr(_THREAD, "stream"):
        call("cuInit", 0)
        call("cuCtxSetCurrent", call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", 0)))
        _THREAD.stream = int(call("cuStreamCreate", driver.CUstream_flags.CU_STREAM_NON_BLOCKING))
    return _THREAD.stream


def switch_contexts() -> None:
    """Run some work in another context, as other processes do on a shared GPU.

    With several engines loaded, a kernel can be 6% slower until that happens. Flushing the L2 cache does not help.
    """
    if not hasattr(_THREAD, "stream"):
        return
    create = driver.cuCtxCreate if driver.CUDA_VERSION >= 13000 else driver.cuCtxCreate_v4
    status, context = create(None, 0, call("cuCtxGetDevice"))
    if status == driver.CUresult.CUDA_SUCCESS:  # it fails on a full or exclusive GPU, which can still be timed
        try:
            call("cuMemsetD8", call("cuMemAlloc", 1 << 20), 0, 1 << 20)
            call("cuCtxSynchronize")
        finally:
            call("cuCtxDestroy", context)


class Buffer:
    """Device memory between two guard zones."""

    def __init__(self, shape: Shape, dtype: str) -> None:
        self._base = 0
        self.shape = shape
        self.dtype = dtype
        self.size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        own_stream = stream()  # also makes the context current
        self._base = int(call("cuMemAlloc", self.size + 2 * _GUARD_BYTES))
        self.pointer = self._base + _GUARD_BYTES
        call("cuMemsetD8Async", self._base, _GUARD_VALUE, self.size + 2 * _GUARD_BYTES, own_stream)
        self.poison()

    def __del__(self) -> None:
        if self._base and driver is not None:
            driver.cuMemFree(self._base)

    @classmethod
    def holding(cls, array: Array) -> "Buffer":
        buffer = cls(array.shape, array.dtype.name)
        buffer.write(array)
        return buffer

    def write(self, array: Array) -> None:
        data = np.ascontiguousarray(array)
        call("cuMemcpyHtoDAsync", self.pointer, data.ctypes.data, self.size, stream())
        call("cuStreamSynchronize", stream())

    def poison(self, byte: int = POISON) -> None:
        call("cuMemsetD8Async", self.pointer, byte, self.size, stream())

    def read(self) -> Array:
        return download(self.pointer, self.size).view(self.dtype).reshape(self.shape)

    def check_guards(self, name: str) -> None:
        for side, start in (("before", self._base), ("after", self.pointer + self.size)):
            if changed := np.count_nonzero(download(start, _GUARD_BYTES) != _GUARD_VALUE):
                raise Finding("overrun", f"{changed} guard bytes {side} {name} were overwritten")


def download(pointer: int, size: int) -> Array:
    data = np.empty(size, np.uint8)
    call("cuMemcpyDtoHAsync", data.ctypes.data, pointer, size, stream())
    call("cuStreamSynchronize", stream())
    return data


class Graph:
    """A CUDA graph of the work that `enqueue` puts on the stream. Replaying it involves no Python."""

    def __init__(self, enqueue: Callable[[], None], repeats: int = 1) -> None:
        self._graph = None
        self._repeats = repeats
        self._enqueue = enqueue  # keeps alive the buffers that the graph points to
        call("cuStreamBeginCapture", stream(), driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        gc.disable()  # freeing a buffer now would invalidate the capture
        try:
            for _ in range(repeats):
                enqueue()
        finally:
            gc.enable()
            captured = call("cuStreamEndCapture", stream())
        self._graph = call("cuGraphInstantiate", captured, 0)
        call("cuGraphDestroy", captured)

    def __del__(self) -> None:
        if self._graph is not None and driver is not None:
            driver.cuGraphExecDestroy(self._graph)

    def launch(self) -> None:
        call("cuGraphLaunch", self._graph, stream())

    def microseconds(self, replays: int = 15) -> float:
        """Return the median GPU time of one `enqueue`."""
        return microseconds(self.launch, replays) / self._repeats


def microseconds(launch: Callable[[], None], repeats: int = 15) -> float:
    """Return the median time from the end of one launch to the end of the next, by the GPU's clock."""
    events = [call("cuEventCreate", 0) for _ in range(repeats + 1)]
    for _ in range(3):  # warms up, and lets the host get ahead of the GPU
        launch()
    for event in events:
        launch()
        call("cuEventRecord", event, stream())
    call("cuStreamSynchronize", stream())
    times = [call("cuEventElapsedTime", events[i], events[i + 1]) for i in range(repeats)]
    for event in events:
        call("cuEventDestroy", event)
    return float(np.median(times)) * 1000
