"""How an engine returns a result whose number of rows depends on the data.

TensorRT-RTX needs every shape before it runs. So such a result is padded to the most rows that it can have, and a
further output, whose name is the result's followed by `COUNT`, says how many of them are real.
"""

from collections.abc import Iterable, Mapping

from conformance.errors import Finding
from conformance.precision import Array

COUNT = "/count"


def results(names: Iterable[str]) -> list[str]:
    """Return the names of the outputs that are not the count of another."""
    every = list(names)
    counts = {name + COUNT for name in every}
    return [name for name in every if name not in counts]


def trimmed(outputs: Mapping[str, Array]) -> list[Array]:
    """Return the results, each without its padding."""
    arrays: list[Array] = []
    for name in results(outputs):
        array = outputs[name]
        if name + COUNT in outputs:
            count = int(outputs[name + COUNT].item())
            if not 0 <= count <= len(array):
                raise Finding("shape", f"output {len(arrays)} is said to have {count} rows, of at most {len(array)}")
            array = array[:count]
        arrays.append(array)
    return arrays
