"""Paddle's saved program as nodes and values. The reference, the converters and the diagnosis all use these classes.

`parse` keeps every op as Paddle saved it. `read` also simplifies the program for conversion.
"""

import json
import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance.errors import InvalidProgram
from conformance.precision import Array, Shape
from conformance.program import pir

BOOKKEEPING = ("struct_name", "op_callstack")


@dataclass(eq=False)
class Value:
    name: str
    dtype: str
    """Empty if the value is not a dense tensor of real numbers."""
    shape: Shape
    """-1 stands for a dynamic extent."""
    constant: Array | None = None
    saved: dict[str, Any] = field(default_factory=dict, repr=False)
    """The value's JSON in the saved program. It is empty for a value that a pass has added."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def saved_rank(self) -> int:
        """Return the rank that the saved program declares, which a pass may have corrected since."""
        return len(declared[1]) if self.saved and (declared := pir.tensor_type(self.saved["TT"])) else self.rank

    @property
    def saved_dtype(self) -> str:
        return declared[0] if self.saved and (declared := pir.tensor_type(self.saved["TT"])) else self.dtype

    @property
    def complex_shape(self) -> Shape | None:
        """Return the shape of a complex tensor, and None for any other value."""
        return pir.complex_shape(self.saved["TT"]) if self.saved else None

    @property
    def is_list(self) -> bool:
        """Return whether a saved value is a list of a fixed number of tensors."""
        return self.saved["TT"].get("#") == pir.LIST

    @property
    def number(self) -> int:
        """Return the number by which the saved program refers to the value."""
        return self.saved["%"]


class MissingAttribute(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Any]
    """Each is a `Value`, a list of them, or None for an optional input that was left out."""
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)
    blocks: list["Program"] = field(default_factory=list)
    """The programs nested in the op: the branches of an `if`, or the body of a `while`."""
    saved: pir.Op = field(default_factory=dict, repr=False)
    """The op's JSON in the saved program. It is empty for a node that a pass has added."""

    def __getitem__(self, attribute: str) -> Any:
        if attribute not in self.attributes:
            names = ", ".join(name for name in self.attributes if name not in BOOKKEEPING) or "none"
            raise MissingAttribute(
                f"{self.kind} has no attribute {attribute!r}. Its attributes are: {names}. "
                f"It has {len(self.inputs)} inputs, and Paddle passes some settings as inputs"
            )
        return self.attributes[attribute]

    @property
    def operands(self) -> list[Value]:
        """Return all the values that the node reads, including those that its blocks read from outside."""
        direct = [value for operand in self.inputs if operand for value in _as_list(operand)]
        return direct + [value for block in self.blocks for value in block.captured()]

    @property
    def overwrites(self) -> Value | None:
        """Return the operand that a saved in-place op overwrites. Some update only their statistics, in training."""
        if not self.kind.endswith("_") or self.kind == "batch_norm_" or "quantize" in self.kind:
            return None
        return self.inputs[1 if self.kind == "assign_out_" else 0]

    @property
    def is_persistable(self) -> bool:
        """Return whether a parameter is in the parameter file. The scratch space of an RNN's dropout is not."""
        return pir.is_persistable(self.saved)

    @property
    def handles_lists(self) -> bool:
        """Return whether this is one of the built-in ops that only pack tensors into a list, or unpack them."""
        return self.saved.get("#") in ("0.combine", "0.split", "0.slice")

    def list_results(self, operands: list[Any]) -> list[Any]:
        """Return the results of an op that `handles_lists`, with Python's lists for Paddle's."""
        if self.kind == "combine":
            return [operands]
        return operands[0] if self.kind == "split" else [operands[0][self["index"]]]

    @property
    def is_standard(self) -> bool:
        """Return whether the op is from one of Paddle's ordinary dialects, and not a custom or engine op."""
        return re.match(r"p$|[012]\.", self.saved["#"]) is not None


@dataclass
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]
    output_names: list[str] = field(default_factory=list)
    header: Any = None
    """The version and kind of a saved program, as they stand in its JSON."""

    @property
    def parameters(self) -> list[Value]:
        """Return the parameters of a program from `parse`."""
        return [node.outputs[0] for node in self.nodes if node.kind == "p" and node.is_persistable]

    def walk(self) -> Iterator[Node]:
        """Yield every node in order, each followed by the nodes of its blocks."""
        for node in self.nodes:
            yield node
            for block in node.blocks:
                yield from block.walk()

    def captured(self) -> list[Value]:
        """Return the values that this block reads from the blocks around it."""
        own = {*self.inputs, *(value for node in self.nodes for value in node.outputs)}
        read = [*(value for node in self.nodes for value in node.operands), *self.outputs]
        return list(dict.fromkeys(value for value in read if value not in own))

    def overwritten(self) -> list[Value]:
        """Return the values from the blocks around it that this block of a parsed program overwrites."""
        captured = self.captured()
        return [node.overwrites for node in self.walk() if node.overwrites and node.overwrites in captured]

    def producer(self, value: Value) -> Node | None:
        return next((node for node in self.nodes if value in node.outputs), None)

    def sole_consumer(self, value: Value) -> Node | None:
        """Return the node that uses `value`, or None if no node, a second node or an output uses it."""
        users = [node for node in self.nodes if value in node.operands]
        return users[0] if len(users) == 1 and value not in self.outputs else None

    def prune(self) -> None:
        """Drop the nodes that no output depends on, and such results of branches and loops."""
        needed = set(self.outputs)
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                if node.kind in ("if", "while"):
                    _keep_results(node, {at for at, value in enumerate(node.outputs) if value in needed})
                needed.update(node.operands)
                kept.append(node)
        self.nodes = kept[::-1]


def _keep_results(node: Node, wanted: set[int]) -> None:
    """A loop also keeps the values that its condition, or a wanted one, is computed from."""
    is_loop = node.kind == "while"

    def pruned(block: Program) -> Program:
        outputs = [value for at, value in enumerate(block.outputs, -is_loop) if at in wanted or at < 0]
        copy = Program(block.inputs, [replace(inner) for inner in block.nodes], outputs)
        copy.prune()
        return copy

    while True:
        blocks = list(map(pruned, node.blocks))
        read = {*(value for inner in blocks[0].nodes for value in inner.operands), *blocks[0].outputs}
        if not (more := {at for at, value in enumerate(blocks[0].inputs) if value in read} - wanted):
            break
        wanted |= more
    node.blocks, node.outputs = blocks, [node.outputs[at] for at in sorted(wanted)]
    if is_loop:
        blocks[0].inputs = [blocks[0].inputs[at] for at in sorted(wanted)]
        node.inputs = [node.inputs[0], *(node.inputs[at + 1] for at in sorted(wanted))]


def parse(text: bytes) -> Program:
    """Return the program with one node for each saved op, including feeds, fetches and parameters."""
    try:
        document = json.loads(text)
        return replace(_parse_block({"ops": pir.ops_of(document)}, {0: None}), header=document.get("base_code"))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidProgram(f"not a Paddle program in PIR JSON ({type(error).__name__}: {error})") from error


def read(text: bytes, weights: Mapping[str, Array]) -> Program:
    """Return the program in the form that converters take.

    Only the ops that compute remain. Parameters become constants, lists of tensors become Python lists, and an
    in-place op becomes an ordinary one whose result replaces its first input from then on. What a block overwrites
    outside itself becomes a result of its branch or loop.
    """
    try:
        return _simplify(parse(text), weights, ChainMap())
    except (LookupError, TypeError) as error:
        raise InvalidProgram(f"not a Paddle program in PIR JSON ({type(error).__name__}: {error})") from error


def _parse_block(block: dict[str, Any], values: dict[int, Any]) -> Program:
    """Parse one block. `values` holds every value seen so far, by number, and is added to."""
    arguments = [_value({"%": argument["#"], "TT": argument["TT"]}) for argument in block.get("args", ())]
    values.update({value.number: value for value in arguments})
    program = Program(arguments, [], [])
    for op in block["ops"]:
        inputs = [values[number] for number in pir.operands_of(op)]
        outputs = [_value(result) for result in pir.results_of(op)]
        blocks = [_parse_block(inner, values) for inner in pir.blocks_of(op)]
        node = Node(pir.kind_of(op), inputs, outputs, pir.attributes_of(op), blocks, op)
        values.update({value.number: value for value in outputs})
        program.nodes.append(node)
        if node.kind == "p" or node.kind in pir.FEEDS:
            outputs[0].name = node["name"]
        if node.kind in pir.FEEDS:
            program.inputs.append(outputs[0])
        elif node.kind in ("fetch", "yield"):
            program.outputs += inputs
            program.output_names += [node["name"]] if node.kind == "fetch" else []
    return program


def _simplify(parsed: Program, weights: Mapping[str, Array], replacements: ChainMap[Value, Any]) -> Program:
    """Simplify one block. `replacements` maps a saved value to the value or list that stands for it now."""
    program = Program(list(parsed.inputs), [], [], parsed.output_names)
    for node in parsed.nodes:
        inputs = [_current(value, replacements) for value in node.inputs]
        if node.handles_lists:
            replacements.update(zip(node.outputs, node.list_results(inputs), strict=True))
        elif node.kind == "p":
            if not node.is_persistable:
                node.outputs[0].constant = np.zeros([max(extent, 0) for extent in node.outputs[0].shape], "uint8")
                continue
            if node["name"] not in weights:
                raise InvalidProgram(f"the parameter {node['name']!r} has no value")
            node.outputs[0].constant = weights[node["name"]]
        elif node.kind in ("fetch", "yield"):
            program.outputs += inputs
        elif node.kind not in pir.FEEDS:
            results = [_unpacked(value) for value in node.outputs]
            inputs = inputs[:1] if node.kind == "assign_out_" else inputs  # the other is only overwritten
            replacements.update(zip(node.outputs, results, strict=True))
            outputs = [value for result in results for value in _as_list(result)]
            program.nodes.append(
                simple := Node(node.kind.rstrip("_"), inputs, outputs, node.attributes, [], node.saved)
            )
            _add_blocks(simple, node.blocks, weights, replacements)
            if target := node.overwrites:
                replacements[_current(target, replacements)] = results[0]
    return program


def _add_blocks(
    node: Node, blocks: list[Program], weights: Mapping[str, Array], replacements: ChainMap[Value, Any]
) -> None:
    changed = list(dict.fromkeys(_current(value, replacements) for block in blocks for value in block.overwritten()))
    for block in blocks:
        arguments = [replace(value, constant=None) for value in changed] if node.kind == "while" else []
        inside = replacements.new_child(dict(zip(changed, arguments, strict=False)))
        node.blocks.append(simple := _simplify(block, weights, inside))
        simple.inputs += arguments
        simple.outputs += [_current(value, inside) for value in changed]
    node.inputs += changed if node.kind == "while" else []
    for value in changed:
        replacements[value] = replace(value, constant=None)
        node.outputs.append(replacements[value])


def _current(value: Any, replacements: Mapping[Value, Any]) -> Any:
    while isinstance(value, Value) and replacements.get(value, value) is not value:
        value = replacements[value]
    return value


def _value(result: dict[str, Any]) -> Value:
    dtype, shape = pir.tensor_type(result["TT"]) or ("", ())
    return Value(f"%{result['%']}", dtype, shape, saved=result)


def results_of(node: Node) -> list[Value]:
    """Return an op's results as `read` gives them, with the elements of a list in its place."""
    return [each for value in node.outputs for each in _as_list(_unpacked(value))]


def _unpacked(value: Value) -> Value | list[Value]:
    """Return one new value for each element if `value` is a list of tensors, and `value` itself otherwise."""
    if not value.is_list:
        return value
    return [_value({"%": f"{value.number}.{index}", "TT": each}) for index, each in enumerate(value.saved["TT"]["D"])]


def _as_list(operand: Value | list[Value]) -> list[Value]:
    return operand if isinstance(operand, list) else [operand]
