"""Starts a compiled plugin at given shapes, to see whether it refuses them.

An IPluginV3 must refuse before `enqueue`. An IPluginV2 may refuse there, since its `configurePlugin` returns nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.precision import Shape
from conformance.runtime import cuda, host
from conformance.runtime.compiled.plugin import has_gpu
from conformance.runtime.host import Span
from conformance.runtime.plugin_errors import PluginRefusal

_SLACK = 1 << 16
"""A plugin that accepts wrong shapes reads past its inputs. That should break the rule, and not end the process."""


def start(plugin: Any, dtypes: Sequence[str], shapes: Sequence[Shape]) -> int:
    """Build, save and load a clone of `plugin` for these static inputs. Raise `PluginRefusal` if it refuses.

    An IPluginV2 is then run on zeros, and the status of that is returned. With no GPU, its tensors are in the host's
    memory, where no kernel can be launched on them.
    """
    built = host.clone(plugin)
    inputs = [Span(dtype, (shape,) * 3) for dtype, shape in zip(dtypes, shapes, strict=True)]
    spans = [*inputs, *host.output_spans(built, inputs)]
    linear = ["LINEAR"] * len(spans)
    if not all(host.supports_format(built, position, spans, linear, len(inputs)) for position in range(len(spans))):
        raise PluginRefusal(f"{plugin.plugin_name} offers no format for inputs of shapes {list(shapes)}")
    workspace, _ = host.prepare(built, spans, linear, len(inputs))
    running = host.attach(host.from_payload(host.to_payload(built)))
    described = [host.describe(span.dtype, span.shapes[1]) for span in spans]
    sides = described[: len(inputs)], described[len(inputs) :]
    host.change_shapes(running, *sides)
    if not plugin.is_v2:
        return 0

    sizes = [int(np.prod(span.shapes[1])) * np.dtype(span.dtype).itemsize for span in spans]
    memory: list[Any] = [np.zeros(size + _SLACK, np.uint8) for size in [*sizes, workspace]]
    if has_gpu():
        memory = list(map(cuda.Buffer.holding, memory))
    *pointers, scratch = (each.pointer if has_gpu() else each.ctypes.data for each in memory)
    stream = cuda.stream() if has_gpu() else 0
    status = running.enqueue_status(*sides, pointers[: len(inputs)], pointers[len(inputs) :], scratch, stream)
    if has_gpu():
        cuda.call("cuCtxSynchronize")
    return status
