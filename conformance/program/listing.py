"""Describes a saved program in words: its ops by name, the pairs that they form, and a line for each."""

from collections.abc import Collection, Sequence

from conformance.program.flow import Flow
from conformance.program.model import Node, Value

_BOOKKEEPING = ("struct_name", "op_callstack", "stop_gradient")
_LONGEST_LINE = 300


def computing_ops(flow: Flow) -> list[int]:
    """Return the positions of the ops that work on data, and that an output needs."""
    needed = set(flow.needed(flow.fetches, flow.feeds.values()))
    return [at for at, node in enumerate(flow.nodes) if node in needed and flow.works_on_data(at)]


def name_of(flow: Flow, at: int) -> str:
    """Return a name by which a user can find the op in their model, such as `multiply number 1 in Norm`."""
    return name_among(flow.nodes, flow.nodes[at])


def name_among(nodes: Sequence[Node], node: Node) -> str:
    ordinal = sum(earlier.saved["#"] == node.saved["#"] for earlier in nodes[: nodes.index(node) + 1])
    return f"{node.kind} number {ordinal} in {layer}" if (layer := layer_of(node)) else f"{node.kind} number {ordinal}"


def layer_of(node: Node) -> str:
    """Return the path of the layer that the op was saved from, or an empty text."""
    return node.attributes.get("struct_name", "").strip("/")


def op_pairs(program: bytes, around: Collection[int] | None = None) -> list[str]:
    """Return each pair of ops in which the second reads the first. An op that is in no pair stands alone.

    With `around`, only those are returned that have an op at one of these positions.
    """
    flow = Flow(program)
    ops = computing_ops(flow)
    makers = {value: at for at in ops for value in flow.tensors_from(at)}
    edges = [
        (makers[value], at) for at in ops for value in flow.data_inputs(flow.nodes[at].operands) if value in makers
    ]
    paired = {at for edge in edges for at in edge}
    groups = [*edges, *((at,) for at in ops if at not in paired)]
    groups = [group for group in groups if around is None or any(at in around for at in group)]
    return sorted({" > ".join(flow.nodes[at].kind.rstrip("_") for at in group) for group in groups})


def split_pair(pair: str) -> tuple[str, str]:
    first, _, second = pair.partition(">")
    return first.strip(), second.strip()


def lines(program: bytes) -> list[str]:
    """Return a line for each input and each op, and a last one for the outputs. `?` is a dynamic extent."""
    flow = Flow(program)
    names = {value: f"x{index}" for index, value in enumerate(flow.feeds.values())}
    listed = [f"{name}: {_type(value)}" for value, name in names.items()]

    def operand(value: Value) -> str:
        node = flow.nodes[flow.defined_at(value)]
        if value in names:
            return names[value]
        if node.kind == "combine":
            return f"[{', '.join(map(operand, node.inputs))}]"
        if node.kind in ("full", "full_int_array"):
            return str(node["value"])
        return f"{'weight' if node.kind == 'p' else node.kind}{_shape(value)}"

    for at in computing_ops(flow):
        node, results = flow.nodes[at], flow.tensors_from(at)
        arguments = [operand(value) for value in node.inputs if value]
        arguments += [f"{name}={value}" for name, value in node.attributes.items() if name not in _BOOKKEEPING]
        for value in results:
            names[value] = f"t{len(names) - len(flow.feeds)}"
        left = ", ".join(f"{names[value]}: {_type(value)}" for value in results)
        line = f"{left} = {node.kind}({', '.join(arguments)})"
        listed.append(line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}…")
    return [*listed, f"return {', '.join(map(operand, flow.fetches))}"]


def _type(value: Value) -> str:
    return ("float" if "float" in value.dtype else value.dtype) + _shape(value)


def _shape(value: Value) -> str:
    return f"[{', '.join('?' if extent < 0 else str(extent) for extent in value.shape)}]"
