"""Checks what converters have assumed about dynamic extents, at the shapes for which the engine is built."""

from collections.abc import Mapping, Sequence

import onnx

from conformance.convert.graph import Assumption
from conformance.errors import Unsupported
from conformance.precision import Shape


def check(model: onnx.ModelProto, assumptions: Sequence[Assumption], shapes: Mapping[str, Sequence[Shape]]) -> None:
    """Raise `Unsupported` if an assumption is false at the smallest, optimal or largest `shapes` of the inputs.

    An extent that ONNX cannot infer is taken on trust.
    """
    for input_shapes in zip(*shapes.values(), strict=True) if assumptions else ():
        inferred = _inferred_shapes(model, dict(zip(shapes, input_shapes, strict=True)))
        for assumption in assumptions:
            shape = inferred.get(assumption.tensor)
            if shape and shape[assumption.axis] and (shape[assumption.axis] == 1) != assumption.is_one:
                raise Unsupported(f"{assumption.otherwise}, and axis {assumption.axis} can be {shape[assumption.axis]}")


def _inferred_shapes(model: onnx.ModelProto, input_shapes: Mapping[str, Shape]) -> dict[str, list[int]]:
    """Return the shape of each tensor, with 0 for an unknown extent."""
    static = onnx.ModelProto()
    static.CopyFrom(model)
    for info in static.graph.input:
        for axis, extent in enumerate(input_shapes[info.name]):
            info.type.tensor_type.shape.dim[axis].dim_value = extent
    graph = onnx.shape_inference.infer_shapes(static, data_prop=True).graph
    return {
        info.name: [dimension.dim_value for dimension in info.type.tensor_type.shape.dim]
        for info in (*graph.input, *graph.value_info, *graph.output)
    }
