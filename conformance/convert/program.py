"""Paddle's saved program (PIR JSON) as a list of nodes that passes can rewrite."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.errors import InvalidProgram
from conformance.precision import Array, Shape
from conformance.reference import pir


@dataclass(eq=False)
class Value:
    name: str
    dtype: str
    """Empty for what is no dense tensor of real numbers."""
    shape: Shape
    """-1 stands for a dynamic extent."""
    constant: Array | None = None

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Any]
    """Each is a `Value`, a list of them, or None for an optional input that was left out."""
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    @property
    def operands(self) -> list[Value]:
        """All the values that it reads."""
        return [value for each in self.inputs if each for value in (each if isinstance(each, list) else [each])]


@dataclass
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def producer(self, value: Value) -> Node | None:
        return next((node for node in self.nodes if value in node.outputs), None)

    def sole_consumer(self, value: Value) -> Node | None:
        """The one node that uses `value`, if nothing else does."""
        users = [node for node in self.nodes if value in node.operands]
        return users[0] if len(users) == 1 and value not in self.outputs else None

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs) or node.attributes.get("has_blocks"):
                needed.update(node.operands)
                kept.append(node)
        self.nodes = kept[::-1]


def read(text: bytes, weights: Mapping[str, Array]) -> Program:
    try:
        return _read(pir.ops_of(json.loads(text)), weights)
    except (ValueError, LookupError, TypeError) as error:
        raise InvalidProgram(f"not a Paddle program in PIR JSON ({type(error).__name__}: {error})") from error


def _read(ops: list[pir.Op], weights: Mapping[str, Array]) -> Program:
    program = Program([], [], [])
    values: dict[int, Any] = {0: None}
    for op in ops:
        kind, attributes = pir.kind_of(op), pir.attributes_of(op)
        inputs = [values[number] for number in pir.operands_of(op)]
        results: list[Any]
        # A list of tensors is a value of its own in Paddle, and a plain list here.
        if op["#"] in ("0.combine", "0.split", "0.slice"):
            results = (
                [inputs] if kind == "combine" else inputs[0] if kind == "split" else [inputs[0][attributes["index"]]]
            )
        else:
            results = [_value(f"%{result['%']}", result["TT"]) for result in pir.results_of(op)]
            if kind == "p":
                if attributes["name"] not in weights:
                    raise InvalidProgram(f"the parameter {attributes['name']!r} has no value")
                results[0].name, results[0].constant = attributes["name"], weights[attributes["name"]]
            elif kind in pir.FEEDS:
                results[0].name = attributes["name"]
                program.inputs.append(results[0])
            elif kind == "fetch":
                program.outputs.append(inputs[0])
            else:
                outputs = [value for each in results for value in (each if isinstance(each, list) else [each])]
                attributes.update({"has_blocks": True} if op.get("regions") else {})
                program.nodes.append(Node(kind.rstrip("_"), inputs, outputs, attributes))
                if kind.endswith("_") and kind != "batch_norm_":  # in place: later readers see the result
                    values[pir.operands_of(op)[0]] = results[0]
        values.update({each["%"]: result for each, result in zip(pir.results_of(op), results, strict=True)})
    return program


def _value(name: str, described: dict[str, Any]) -> Any:
    if described.get("#") == "0.t_vec":
        return [_value(f"{name}.{index}", each) for index, each in enumerate(described["D"])]
    return Value(name, *(pir.tensor_type(described) or ("", ())))
