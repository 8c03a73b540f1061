"""Compiles the kernels of a graph's plugins on a machine that has no GPU.

Only a plugin's `enqueue` knows which kernels it needs. So it is called with made-up pointers, while `Kernel.launch`
records its kernel and launches nothing.
"""

import contextlib
import sysconfig
import traceback
from collections.abc import Mapping
from typing import Any

import onnx

from conformance.errors import BadInput, Finding, NotRun
from conformance.plugin import kernels
from conformance.runtime import host
from conformance.runtime.build import Piece, Walk
from conformance.runtime.host import Span
from conformance.runtime.plugin_interface import InterfaceError

_POINTER = 1 << 20
"""It is aligned, as TensorRT's buffers are."""
_MISTAKES = (AttributeError, LookupError, NameError, NotImplementedError, TypeError)
_NEWER_ARCHITECTURES = ("sm_90a", "sm_100a", "sm_120a")


def compile_kernels(converted: bytes, inputs: Mapping[str, Span]) -> list[str]:
    """Compile every kernel that the plugins launch at the optimal shape, and return the dtypes that they declare.

    Raise `NotRun` if a plugin's `enqueue` cannot get to its end without a GPU.
    """
    launched, stopped_by = launched_kernels(converted, inputs, kernels.COMPILE_ONLY_DEVICE)
    for launch in dict.fromkeys(launched):
        _compile(launch)
    if stopped_by:
        raise NotRun(f"not every kernel could be compiled on this machine: {stopped_by}")
    return sorted({kernel.dtype for kernel, _ in launched if kernel.dtype})


def launched_kernels(
    converted: bytes, inputs: Mapping[str, Span], device: kernels.Device
) -> tuple[list[kernels.Launch], str | None]:
    """Return the kernels that the plugins would launch on `device`, and what stopped an `enqueue`, if anything did."""
    model = onnx.load_from_string(converted)
    walk = Walk(model, inputs)
    stopped_by = None
    if all(map(host.is_compiled, filter(host.is_plugin, model.graph.node))):
        return [], None
    with kernels.recording_launches(device) as launched:
        for node in (part for part in walk.parts(hosted=True) if not isinstance(part, Piece)):
            if host.is_compiled(node):  # its kernels were compiled with it
                continue
            configured, step = host.configure(node, walk.spans)
            spans = [walk.spans[name] for name in node.input]
            plugin = host.attach(host.from_payload(step.payload))
            try:
                _enqueue(plugin, step.tactic, spans, host.output_spans(configured, spans))
            except (BadInput, InterfaceError):
                raise
            except Exception as error:
                if _is_a_mistake(error):
                    raise
                stopped_by = f"{node.op_type} stopped at {type(error).__name__}: {str(error)[:200]}"
    return launched, stopped_by


def _is_a_mistake(error: Exception) -> bool:
    """Return whether the plugin's own code would raise this on a GPU too. CUDA's bindings answer None without one."""
    place = traceback.extract_tb(error.__traceback__)[-1].filename
    is_own = place.endswith(".py") and not place.startswith(sysconfig.get_path("purelib"))
    return is_own and isinstance(error, _MISTAKES) and "NoneType" not in str(error)


def _enqueue(plugin: Any, tactic: int, inputs: list[Span], outputs: list[Span]) -> None:
    described = [[host.describe(span.dtype, span.shapes[1]) for span in side] for side in (inputs, outputs)]
    host.change_shapes(plugin, *described)
    host.enqueue(plugin, tactic, *described, [_POINTER] * len(inputs), [_POINTER] * len(outputs), _POINTER, 0)


def _compile(launch: kernels.Launch) -> None:
    """Compile for the default GPU. A kernel that is written for a newer one only is not at fault."""
    with contextlib.suppress(Finding):  # this takes half as long, but some right kernels need the optimizer
        return launch.check(kernels.COMPILE_ONLY_DEVICE.architecture, optimize=False)
    errors = []
    for architecture in (kernels.COMPILE_ONLY_DEVICE.architecture, *_NEWER_ARCHITECTURES):
        try:
            launch.check(architecture)
            return
        except Finding as error:
            errors.append(error)
    raise errors[0]
