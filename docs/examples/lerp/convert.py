from conformance.convert.graph import Graph
from conformance.convert.program import Node
from conformance.convert.registry import converter
from conformance.errors import Unsupported


@converter("lerp", route="plugin")
def lerp(graph: Graph, node: Node) -> list[str]:
    x, y, weight = node.inputs
    if x.shape != y.shape or weight.constant is None or weight.constant.size != 1:
        raise Unsupported("lerp: the plugin takes two tensors of one shape, and a constant weight")
    share = float(weight.constant.item())

    def lowered(body: Graph, start: str, end: str) -> str:
        return body.op("Add", start, body.op("Mul", body.op("Sub", end, start), body.scalar(share, x)))

    return graph.plugin("Lerp", [x, y], node.outputs, {"share": share}, lowered)
