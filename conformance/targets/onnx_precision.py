"""Finds out whether an ONNX graph really computes in half precision, and casts one to it."""

import difflib
from collections import Counter
from collections.abc import Collection, Sequence

import onnx

from conformance.errors import BadInput
from conformance.onnx_tools import subgraphs
from conformance.onnx_tools.tensors import onnx_type
from conformance.targets.onnx_cpu import change_types_to_fp32

_NAMES = {onnx.TensorProto.FLOAT: "fp32", onnx.TensorProto.FLOAT16: "fp16", onnx.TensorProto.BFLOAT16: "bf16"}
_MATRIX_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def dtype_of_file(model: onnx.ModelProto) -> tuple[str | None, str]:
    """Return the precision of a user's graph, or else None and why it is not clear.

    Only tensors on the way from the inputs to the outputs count, and one sign of half precision is never enough.
    """
    graph = onnx.shape_inference.infer_shapes(model).graph
    graphs = list(subgraphs.every_graph(graph))
    declared = [info for each in graphs for info in (*each.input, *each.value_info, *each.output)]
    floats = {info.name: _NAMES[code] for info in declared if (code := info.type.tensor_type.elem_type) in _NAMES}
    inputs = {info.name for info in graph.input} - {tensor.name for tensor in graph.initializer}
    live = {info.name for info in graph.output}
    subgraphs.live_nodes(graph.node, live)
    live.update(name for body in graphs[1:] for node in body.node for name in node.output)
    varying, nodes = {info.name for body in graphs[1:] for info in body.input} | inputs, []
    for node in (node for each in graphs for node in each.node):
        if varying.intersection(subgraphs.reads(node)) and live.intersection(node.output):
            varying.update(node.output)
            nodes.append(node)
    signs = {
        "inputs": inputs,
        "outputs": [info.name for info in graph.output],
        "matrix products": [node.output[0] for node in nodes if node.op_type in _MATRIX_PRODUCTS],
        "other ops": [node.output[0] for node in nodes if node.op_type not in (*_MATRIX_PRODUCTS, "Cast", "Identity")],
    }
    counts = {sign: Counter(floats[name] for name in names if name in floats) for sign, names in signs.items()}
    halves = sorted({floats[name] for name in varying & floats.keys()} - {"fp32"})
    if not halves:
        return "fp32", ""
    votes = [max(count, key=lambda name: (count[name], name != "fp32")) for count in counts.values() if count]
    computing = counts["matrix products"] or counts["other ops"]
    if len(halves) == 1 and (votes.count(halves[0]) >= 2 or set(computing) == set(halves)):
        return halves[0], ""
    return None, f"some tensors are in {' and '.join(halves)}, but most are not"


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


def kept_nodes(model: onnx.ModelProto, names: Sequence[str]) -> list[onnx.NodeProto]:
    """Return the nodes that have one of these names or types."""
    nodes = [node for each in subgraphs.every_graph(model.graph) for node in each.node]
    known = {name for node in nodes for name in (name_of(node), node.op_type)}
    for name in set(names) - known - {"auto"}:
        close = difflib.get_close_matches(name, known, 3)
        hint = f"did you mean {' or '.join(close)}?" if close else "`auto` finds the nodes by itself"
        raise BadInput(f"--keep-fp32 {name}: the ONNX file has no node of that name or type; {hint}")
    return [node for node in nodes if name_of(node) in names or node.op_type in names]


def name_of(node: onnx.NodeProto) -> str:
    """A node that has no name goes by its first result."""
    return node.name or next(iter(node.output), "")


def in_fp16(model: onnx.ModelProto, keep_fp32: Sequence[str]) -> onnx.ModelProto:
    """Cast the model with ONNX Runtime's converter, as its users do."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    for graph in subgraphs.every_graph(model.graph):
        change_types_to_fp32(graph)
        for node in graph.node:
            node.name = name_of(node)
    kept = [node.name for node in kept_nodes(model, keep_fp32)]
    model = convert_float_to_float16(model, keep_io_types=True, node_block_list=kept)
    subgraphs.sort(model.graph)
    _join(model.graph, set(kept))
    return model


def _join(graph: onnx.GraphProto, kept: Collection[str]) -> None:
    """The converter casts to fp16 and back between two nodes that it keeps in fp32, and that may overflow."""
    results = {name: name for node in graph.node if node.name in kept for name in node.output}
    for node in graph.node:
        to = next((attribute.i for attribute in node.attribute if attribute.name == "to"), None)
        if node.name in kept:
            node.input[:] = [results.get(name, name) for name in node.input]
        elif node.op_type == "Cast" and node.input[0] in results:
            is_the_converters = to == onnx.TensorProto.FLOAT16 or results[node.input[0]] != node.input[0]
            results |= {node.output[0]: results[node.input[0]]} if is_the_converters and to in _NAMES else {}
    subgraphs.set_nodes(graph, subgraphs.live_nodes(graph.node, {info.name for info in graph.output}))
