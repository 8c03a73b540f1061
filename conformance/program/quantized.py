"""Tells whether a saved program is quantized, and to what."""

from conformance.program.model import parse

FP8_LARGEST = 448
"""Paddle marks FP8 (E4M3) by giving a quantize op this `qmax`."""


def formats(program: bytes) -> set[str]:
    """Return those of `int8` and `fp8` that the program uses."""
    if b"quantize" not in program:
        return set()
    nodes = [node for node in parse(program).walk() if "quantize" in node.kind]
    return {"fp8" if node.attributes.get("qmax") == FP8_LARGEST else "int8" for node in nodes}


def has_int8_convolution(program: bytes) -> bool:
    """Return whether a convolution reads an activation that was quantized to INT8."""
    if "int8" not in formats(program):
        return False
    nodes = list(parse(program).walk())
    results = {value for node in nodes if "quantize" in node.kind for value in node.outputs}
    return any("conv" in node.kind and node.inputs[0] in results for node in nodes)
