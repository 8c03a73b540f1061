"""Reads what TensorRT's engine inspector says about the layers of an engine."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from conformance.oracle.sketch import Sketch

_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f[]|$)")
_PRECISIONS = {
    "fp8|e4m3": "fp8",
    "int8": "int8",
    "bf(loat)?16": "bf16",
    "half|fp16|float16": "fp16",
    "float|fp32": "fp32",
}
"""A layer has the first of these that one of its tensors has. Releases spell them differently."""


class FusedLayer(NamedTuple):
    name: str
    nodes: Sequence[str] = ()
    """The ONNX nodes that were fused into it. A layer that only changes the layout has none."""
    precision: str | None = None
    reads: Sequence[str] = ()
    results: Sequence[str] = ()
    """These and `reads` are TensorRT's own names."""
    microseconds: float = 0.0
    sketches: Sequence[Sketch] = ()
    """Of those results that hold floats, and were handed over."""
    plugin: str | None = None


def fused_layers(information: str, microseconds: Mapping[str, float], seen: Mapping[str, Sketch]) -> list[FusedLayer]:
    """Join the profiler's times and the debug tensors to the inspector's JSON, which needs a detailed build."""
    described = {layer.get("Name", ""): layer for layer in _layers(information)}
    layers = []
    for name in microseconds or described:
        layer = described.get(name, {})
        # A node in a branch or a loop is followed by ` | ` and its parents, of which the last is in the outer graph.
        paths = _ONNX_NODE.findall(layer.get("Metadata") or "")
        nodes = (re.sub(r"^.* \| (.*) \(\w+\)$", r"\1", path).removeprefix("node_of_") for path in paths)
        dtypes = _dtypes(layer, "Inputs") + _dtypes(layer, "Outputs")
        precision = next((short for pattern, short in _PRECISIONS.items() if re.search(pattern, dtypes)), None)
        reads, results = ([each.get("Name", "") for each in layer.get(side, ())] for side in ("Inputs", "Outputs"))
        sketches = [seen[each] for each in results if each in seen]
        time, plugin = microseconds.get(name, 0.0), layer.get("PluginType")
        layers.append(FusedLayer(name, list(dict.fromkeys(nodes)), precision, reads, results, time, sketches, plugin))
    return layers


def _dtypes(layer: Mapping[str, Any], side: str) -> str:
    fields = (field for tensor in layer.get(side, ()) for field in tensor.items())
    return "".join(f"{value} " for name, value in fields if "Datatype" in name).lower()


def in_eight_bits(information: str) -> list[bool]:
    """Return, for each layer that multiplies matrices, convolves or pools, whether it reads an 8-bit tensor."""
    answers = []
    for layer in _layers(information):
        kind = " ".join(str(layer.get(field)) for field in ("LayerType", "ParameterType", "TacticName"))
        if re.search("conv|gemm|matmul|correlation|fprop|pool", kind, re.IGNORECASE):
            answers.append(bool(re.search("int8|fp8|e4m3", _dtypes(layer, "Inputs"))))
    return answers


def _layers(information: str) -> list[dict[str, Any]]:
    try:  # not strictly, because a raw control character separates the names of fused layers
        layers = json.loads(information, strict=False).get("Layers", ())
    except (ValueError, TypeError):  # some releases write invalid JSON, which is no fault of the engine
        return []
    return [layer for layer in layers if isinstance(layer, dict)]


def from_inspector(information: str) -> list[str]:
    """Return the tactic of each layer, from the engine inspector's JSON.

    A fused layer that has no tactic's name is a generated kernel, which its own name describes. An engine that was
    built without detailed profiling has only the layers' names there, and so gives no tactics.
    """
    tactics = []
    for layer in _layers(information):
        kernel = layer.get("Name") if layer.get("LayerType") == "runtime_fusion" else None
        if tactic := layer.get("TacticName") or layer.get("TacticValue") or kernel:
            tactics.append(str(tactic))
    return tactics
