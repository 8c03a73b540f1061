"""Marks the ops that a half-precision engine must compute in fp32.

The mark is an attribute in the saved program. So the converter and the budget see it, also in a bundle or a part.
"""

import difflib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

from conformance.errors import BadInput
from conformance.program import listing, pir
from conformance.program.flow import Flow
from conformance.program.model import Node, Program, Value, parse

MARK = "conformance_keep_fp32"


def is_kept(node: Node) -> bool:
    return MARK in node.attributes


def kept_names(program: bytes) -> list[str]:
    """Return the names by which the program's ops were marked."""
    if MARK.encode() not in program:
        return []
    return list(dict.fromkeys(node[MARK] for node in parse(program).walk() if is_kept(node)))


def unmarked(program: bytes) -> bytes:
    def edit(entry: pir.Op) -> pir.Op:
        if isinstance(entry.get("A"), list) and entry["#"] != "p":
            entry["A"] = [attribute for attribute in entry["A"] if attribute["N"] != MARK]
        return entry

    return json.dumps(json.loads(program, object_hook=edit)).encode()


def marked(program: bytes, names: Sequence[str]) -> bytes:
    """Mark the ops that the names select, the ops in their blocks, and those that compute their constants.

    A name is an op type such as `multiply`, one op such as `multiply:2`, or a layer.
    """
    flow = Flow(program)
    by_name = _ops_by_name(flow)
    marks: dict[Node, str] = {}
    for name in names:
        if name.strip("/") not in by_name:
            close = difflib.get_close_matches(name, by_name, 3)
            hint = f"did you mean {' or '.join(close)}?" if close else "`auto` finds the ops by itself"
            raise BadInput(f"--keep-fp32 {name}: the model has no op type, op or layer of that name; {hint}")
        for node in by_name[name.strip("/")]:
            helpers = flow.needed(node.operands, flow.data_inputs(node.operands)) if node in flow.nodes else []
            for each in Program([], [node, *helpers], []).walk():
                marks.setdefault(each, name)
    for node, name in marks.items():
        if node.kind not in ("p", "fetch", "yield", *pir.FEEDS) and not node.handles_lists and not is_kept(node):
            node.saved["A"].append({"N": MARK, "AT": {"#": "0.a_str", "D": name}})
    document = json.loads(program)
    pir.ops_of(document)[:] = [node.saved for node in flow.nodes]
    return json.dumps(document).encode()


def flag_names(flow: Flow, positions: Collection[int]) -> list[str]:
    """Return names that select just these ops. An op type or a layer stands for its ops if all of them are there."""
    wanted = {flow.nodes[at] for at in positions}
    computing = {flow.nodes[at] for at in listing.computing_ops(flow)} | wanted
    groups = {name: computing.intersection(nodes) for name, nodes in _ops_by_name(flow).items()}
    names, left = [], set(wanted)
    for name in sorted(groups, key=lambda name: (-len(groups[name]), ":" not in name)):
        if groups[name] <= wanted and groups[name] & left:
            names.append(name)
            left -= groups[name]
    return names


def own_names(flow: Flow) -> dict[Node, str]:
    """Return for each op the name that selects it alone, such as `multiply:2`."""
    names, counts = {}, Counter[str]()
    for node in flow.nodes:
        counts[node.saved["#"]] += 1
        if not node.handles_lists:
            names[node] = f"{node.kind}:{counts[node.saved['#']]}"
    return names


def _ops_by_name(flow: Flow) -> dict[str, list[Node]]:
    by_name = {name: [node] for node, name in own_names(flow).items()}
    for node in flow.walk():
        for name in dict.fromkeys((node.kind, node.kind.rstrip("_"), *_layer_names(node))):
            by_name.setdefault(name, []).append(node)
    return by_name


def _layer_names(node: Node) -> Iterator[str]:
    """Yield each stretch of the op's layer path, such as `Block`, `Norm` and `Block/Norm`."""
    parts = list(filter(None, listing.layer_of(node).split("/")))
    for start in range(len(parts)):
        yield from ("/".join(parts[start:end]) for end in range(start + 1, len(parts) + 1))


def narrow_values(flow: Flow) -> set[Value]:
    """Return the values that an engine holds in the case's precision.

    A value stays in fp32 if it comes from a weight or a kept op, and only kept ops read it.
    """
    narrow = [node for node in flow.walk() if not is_kept(node) and node.kind != "p"]
    return {value for node in narrow for value in (*node.inputs, *node.outputs) if value}
