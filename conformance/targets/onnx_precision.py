"""Finds out whether an ONNX graph really computes in half precision."""

import onnx

from conformance import subgraphs
from conformance.tensors import onnx_type

_MATRIX_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def computes_in(model: onnx.ModelProto, dtype: str) -> bool:
    """Return whether the graph uses `dtype` anywhere but at its ends.

    A converter may compute one op's formula in fp32 and round the result. So it is enough that one op runs in
    `dtype`, or that one inner result is rounded to it. But if there are matrix products, one of those must be in it.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    code = onnx_type(dtype)
    graphs = list(subgraphs.every_graph(graph))
    declared = [info for each in graphs for info in (*each.input, *each.value_info, *each.output)]
    narrow = {info.name for info in declared if info.type.tensor_type.elem_type == code}
    narrow |= {tensor.name for tensor in graph.initializer if tensor.data_type == code}

    varying = {info.name for each in graphs for info in each.input} - {tensor.name for tensor in graph.initializer}
    computed: set[str] = set()
    rounded: set[str] = set()  # the computed values that have been in `dtype`
    products_in_dtype = []
    uses_dtype = False
    for node in (node for each in graphs for node in each.node):
        if not varying.intersection(subgraphs.reads(node)):
            continue
        varying.update(node.output)
        if node.op_type not in ("Cast", "Identity"):
            computed.update(node.output)
            uses_dtype |= bool(narrow.intersection(node.output) or rounded.intersection(node.input))
        elif node.input[0] in computed:
            computed.update(node.output)
            if node.input[0] in rounded or node.output[0] in narrow:
                rounded.update(node.output)
        if node.op_type in _MATRIX_PRODUCTS:
            products_in_dtype.append(bool(narrow.intersection(node.input)))
    return any(products_in_dtype) if products_in_dtype else uses_dtype
