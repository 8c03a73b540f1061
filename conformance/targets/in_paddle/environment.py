"""Finds out whether this Paddle can build TensorRT engines, and in which precisions."""

from __future__ import annotations

import ctypes
import importlib
import importlib.util
import inspect
from typing import Any, Sequence

from conformance.targets.in_paddle.errors import first_line

_LIBRARY = "libnvinfer.so"
_PLUGIN_LIBRARY = "libnvinfer_plugin.so"


def version() -> str:
    import paddle

    return paddle.__version__


def is_legacy() -> bool:
    """Return whether this is Paddle 2.x."""
    return version().startswith("2.")


def rounding_problem() -> str | None:
    """Return how this Paddle's `round` differs from that of later ones, which round halves to even."""
    import paddle

    half = paddle.to_tensor([2.5], place=paddle.CPUPlace())
    return "it rounds halves away from zero, and not to even" if paddle.round(half).numpy()[0] == 3 else None


def about() -> dict[str, Any]:
    """Return Paddle's `version`, and as `lack` the first reason why it cannot build engines, or None."""
    lack = gpu_problem()
    if not lack and not is_legacy():
        lack = converter_problem()
    return {"version": version(), "lack": lack or library_problem() or _running_problem()}


def gpu_problem() -> str | None:
    import paddle

    if not (paddle.is_compiled_with_cuda() and any(paddle.inference.get_trt_compile_version())):
        return f"{_this_paddle()} was built without TensorRT: install paddlepaddle-gpu"
    if not paddle.device.cuda.device_count():
        return f"no GPU: {_this_paddle()} sees none"
    return None


def converter_problem() -> str | None:
    """Return what keeps Paddle 3.x's converter from starting. It is written in Python, on TensorRT's bindings."""
    if importlib.util.find_spec("paddle.tensorrt") is None:
        return f"{_this_paddle()} has no paddle.tensorrt: install a paddlepaddle-gpu that was built with TensorRT"
    advice = "install the tensorrt package there, in the version of TensorRT that Paddle was built for"
    try:
        bindings = importlib.import_module("tensorrt").__version__
    except Exception as error:
        return f"{_this_paddle()} needs Python's tensorrt, which does not import ({first_line(error)}): {advice}"
    if not (8, 5) <= _release(bindings) < (11, 0):
        return f"{_this_paddle()} needs Python's tensorrt 8.5 to 10.x, and finds {bindings}: {advice}"
    return None


def library_problem() -> str | None:
    """Return why Paddle cannot use TensorRT's shared libraries. It opens them by their unversioned names."""
    import paddle

    built_for = paddle.inference.get_trt_compile_version()
    advice = f"put the lib folder of TensorRT {_dotted(built_for[:2])} on LD_LIBRARY_PATH"

    def cannot_open(name: str, error: Exception) -> str:
        link = f"TensorRT's wheels lack this name, so link it to their {name}.{built_for[0]}"
        return f"{_this_paddle()} cannot open {name} ({first_line(error)}): {advice}. {link}"

    try:
        found = _library_version()
    except RuntimeError as error:
        return cannot_open(_LIBRARY, error)
    try:
        ctypes.CDLL(_PLUGIN_LIBRARY)
    except OSError as error:
        return cannot_open(_PLUGIN_LIBRARY, error)

    if found[0] != built_for[0]:
        return f"{_this_paddle()} was built for another TensorRT than the {_dotted(found)} that it finds: {advice}"
    if is_legacy():
        return None
    # The bindings build the plan and the library loads it, and a plan loads only in the version that built it.
    bindings = importlib.import_module("tensorrt").__version__
    if _release(bindings) != found[:2]:
        versions = f"Python's tensorrt {bindings} but {_LIBRARY} {_dotted(found)}"
        return f"{_this_paddle()} finds {versions}: install the same version of both"
    return None


def precision_problem(precision: str, capability: Sequence[int]) -> str | None:
    """Return why Paddle would not build in `precision` on a GPU of this compute capability.

    In most of these cases it would build in another precision, with a warning or in silence.
    """
    capability = tuple(capability)
    gpu = f"a GPU of compute capability {_dotted(capability)}"
    if precision == "bf16" and is_legacy():
        return "Paddle 2.x has no TensorRT engines in bf16"
    if precision == "bf16":
        return "Paddle 3.x builds no engine in bf16: it raises on TensorRT 9 and later, and builds fp16 on earlier ones"
    if precision == "tf32" and capability < (8, 0):
        return f"{gpu} has no TF32, so Paddle would build in fp32"
    if precision == "fp16" and (capability < (5, 3) or capability == (6, 1)):
        return f"{gpu} has no fast fp16, so Paddle would build in fp32"
    return None


def _running_problem() -> str | None:
    """Try what every case would need: Paddle's converter, and a kernel on the GPU."""
    import paddle

    if not is_legacy():
        try:
            export = importlib.import_module("paddle.tensorrt.export")
        except Exception as error:
            cause = f"{type(error).__name__}: {first_line(error)}"
            return f"{_this_paddle()} cannot import paddle.tensorrt ({cause}): install the tensorrt it was built for"
        if "warmup_data" not in inspect.signature(export.Input).parameters:
            return f"{_this_paddle()} takes no warm-up data for its converter: install a later paddlepaddle-gpu"
    try:
        (paddle.ones([1]) + 1).numpy()
    except Exception as error:
        return f"{_this_paddle()} cannot use the GPU ({first_line(error)}): install the CUDA and cuDNN it was built for"
    return None


def _library_version() -> tuple[int, ...]:
    """Return the major and minor version of the library that Paddle itself opens."""
    import paddle

    major, minor, _ = paddle.inference.get_trt_runtime_version()
    if major >= 100:  # Paddle splits TensorRT 10's version number as it did 8's, so 10.13 comes as 101.3
        return divmod(major * 10 + minor, 100)
    return major, minor


def _release(text: str) -> tuple[int, ...]:
    return tuple(int(part) for part in text.split(".")[:2])


def _dotted(numbers: Sequence[int]) -> str:
    return ".".join(map(str, numbers))


def _this_paddle() -> str:
    return f"Paddle {version()} in --paddle-python"
