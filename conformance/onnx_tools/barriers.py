"""Barriers to fusion. TensorRT must write an output to memory, so it fuses little across a tensor that is one."""

from collections.abc import Sequence

import onnx

from conformance.onnx_tools import padded, subgraphs


def possible(model: onnx.ModelProto) -> dict[str, onnx.ValueInfoProto]:
    """Return the inner tensors that can be declared as outputs, which takes a known dtype and rank."""
    inferred = onnx.shape_inference.infer_shapes(model, data_prop=True).graph.value_info
    ends = {info.name for info in model.graph.output}
    return {info.name: info for info in inferred if info.name not in ends and info.type.tensor_type.HasField("shape")}


def added(model: onnx.ModelProto, tensors: Sequence[str]) -> onnx.ModelProto:
    """Make these tensors further outputs of the model, each under a name that ends in `padded.BARRIER`."""
    if tensors:
        infos = possible(model)
        model.graph.output.extend(infos[name] for name in tensors)
        subgraphs.rename(model.graph, {name: name + padded.BARRIER for name in tensors})
    return model
