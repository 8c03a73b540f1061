"""How an engine returns a result whose size depends on the data.

TensorRT-RTX needs every shape before it runs. So such a result is padded to the most that it can hold. A further
output, whose name is the result's followed by `COUNT`, has the real extents of its axes, up to the last padded one.
"""

from collections.abc import Iterable, Mapping

from conformance.errors import Finding
from conformance.precision import Array

COUNT = "/count"
EXCEEDED = "/exceeded"
"""An engine has this output if it assumes a bound on some size. It is 0, or else the bound that the data went past."""


def results(names: Iterable[str]) -> list[str]:
    """Return the names of the outputs that are the model's own."""
    every = list(names)
    further = {EXCEEDED, *(name + COUNT for name in every)}
    return [name for name in every if name not in further]


def trimmed(outputs: Mapping[str, Array]) -> list[Array]:
    """Return the results, each without its padding."""
    if EXCEEDED in outputs and (bound := outputs[EXCEEDED].item()):
        problem = f"this input needs more than the {bound} rounds or elements that the engine has room for"
        raise Finding("shape", f"{problem}: pass a larger --max-length")
    arrays: list[Array] = []
    for name in results(outputs):
        array = outputs[name]
        counts = outputs[name + COUNT].tolist() if name + COUNT in outputs else []
        for axis, (count, room) in enumerate(zip(counts, array.shape, strict=False)):
            if not 0 <= count <= room:
                what = f"elements on axis {axis}" if axis else "rows"
                raise Finding("shape", f"output {len(arrays)} is said to have {count} {what}, of at most {room}")
        arrays.append(array[tuple(map(slice, counts))] if counts else array)
    return arrays
