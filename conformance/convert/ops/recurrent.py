"""The converter for LSTM, GRU and plain recurrent layers. They compute in fp32, since errors add up over the steps."""

from typing import Any, NamedTuple

from conformance.convert.graph import Graph
from conformance.convert.ops.movement import cut
from conformance.convert.registry import converter
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.program import keeping
from conformance.program.model import Node, Value


class _Cell(NamedTuple):
    onnx_op: str
    gates: list[int]
    """For each of ONNX's gates, its position among Paddle's."""
    activation: str | None = None


_CELLS = {
    "LSTM": _Cell("LSTM", [0, 3, 1, 2]),
    "GRU": _Cell("GRU", [1, 0, 2]),
    "RNN_TANH": _Cell("RNN", [0], "Tanh"),
    "RNN_RELU": _Cell("RNN", [0], "Relu"),
}


@converter("rnn")
def rnn(graph: Graph, node: Node) -> list[Term]:
    """Convert `rnn`, whose results are the output, the state of its dropout, and each kind of final state."""
    x, first_states, parameters, lengths = node.inputs[:4]
    if node["dropout_prob"] and not node["is_test"] and node["num_layers"] > 1:
        raise Unsupported("it is in training mode")
    cell, hidden = _CELLS[node["mode"]], node["hidden_size"]
    directions = 2 if node["is_bidirec"] else 1
    attributes: dict[str, Any] = {"hidden_size": hidden, "direction": "bidirectional" if directions == 2 else "forward"}
    if cell.activation:
        attributes["activations"] = [cell.activation] * directions
    if cell.onnx_op == "GRU":
        attributes["linear_before_reset"] = 1

    def stacked(values: list[Value]) -> Term:
        """Return one parameter of each direction as one tensor, with the gates in ONNX's order."""
        rows = [gate * hidden + row for gate in cell.gates for row in range(hidden)]
        parts = [graph.wide(value).then("Gather", rows).then("Unsqueeze", [0]) for value in values]
        return graph.op("Concat", *parts, axis=0)

    # Each layer and direction has a weight for its input and one for its state. The biases follow in the same order.
    weights, biases = parameters[: len(parameters) // 2], parameters[len(parameters) // 2 :]
    # TensorRT-RTX cannot build a layer that steps through a cast, or through a constant unless it is given lengths.
    output = graph.wide(x)
    output = output if graph.dtype(x) == "float32" and not keeping.is_kept(node) else output.at_least(output)
    steps = lengths and graph.cast(lengths, "int32")
    if x.constant is not None and not steps:
        steps = graph.constant([x.shape[0]] * x.shape[1], "int32")
    last_states = []
    for layer in range(node["num_layers"]):
        first, end = layer * directions, (layer + 1) * directions
        of_input, of_state = slice(2 * first, 2 * end, 2), slice(2 * first + 1, 2 * end, 2)
        bias = graph.op("Concat", stacked(biases[of_input]), stacked(biases[of_state]), axis=1)
        states = [cut(graph.wide(state), 0, first, end) for state in first_states]
        operands = [
            stacked(weights[of_input]),
            stacked(weights[of_state]),
            bias,
            steps,
        ]
        output, *states = graph.multi(cell.onnx_op, 1 + len(states), output, *operands, *states, **attributes)
        output = output.then("Transpose", perm=[0, 2, 1, 3]).reshape(0, 0, directions * hidden)
        last_states.append(states)
    unused = graph.constant(0, graph.dtype(node.outputs[1]))
    return [output, unused, *(graph.op("Concat", *states, axis=0) for states in zip(*last_states, strict=True))]
