"""Paddle's saved program (PIR JSON) as a list of nodes that passes can rewrite."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from conformance.errors import InvalidProgram, Unsupported
from conformance.precision import Array, Shape

_DTYPES = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i8": "int8",
    "ui8": "uint8",
    "i16": "int16",
    "i32": "int32",
    "i64": "int64",
    "bool": "bool",
}


@dataclass(eq=False)
class Value:
    name: str
    dtype: str
    shape: Shape
    """-1 stands for a dynamic extent."""
    constant: Array | None = None


@dataclass(eq=False)
class Node:
    kind: str
    inputs: list[Any]
    """Each is a `Value`, or None for an optional input that was left out."""
    outputs: list[Value]
    attributes: dict[str, Any] = field(default_factory=dict)


@dataclass
class Program:
    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def producer(self, value: Value) -> Node | None:
        return next((node for node in self.nodes if value in node.outputs), None)

    def sole_consumer(self, value: Value) -> Node | None:
        """The one node that uses `value`, if nothing else does."""
        users = [node for node in self.nodes if value in node.inputs]
        return users[0] if len(users) == 1 and value not in self.outputs else None

    def prune(self) -> None:
        """Drop the nodes that no output depends on."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def read(text: bytes, weights: Mapping[str, Array]) -> Program:
    try:
        return _read(json.loads(text)["program"]["regions"][0]["blocks"][0]["ops"], weights)
    except (ValueError, LookupError, TypeError) as error:
        raise InvalidProgram(f"not a Paddle program in PIR JSON ({type(error).__name__}: {error})") from error


def _read(ops: list[dict[str, Any]], weights: Mapping[str, Array]) -> Program:
    program = Program([], [], [])
    values: dict[int, Value | None] = {0: None}
    for op in ops:
        kind = op["#"].rpartition(".")[2]
        results = [op["O"]] if kind == "p" else op["O"]
        outputs = [_value(kind, result) for result in results]
        values.update({result["%"]: output for result, output in zip(results, outputs, strict=True)})
        if kind == "p":
            outputs[0].name = op["A"][3]
            if outputs[0].name not in weights:
                raise InvalidProgram(f"the parameter {outputs[0].name!r} has no value")
            outputs[0].constant = weights[outputs[0].name]
            continue
        attributes = {each["N"]: _attribute(each["AT"]) for each in op["A"]}
        inputs: list[Any] = [values[each["%"]] for each in op["I"]]
        if kind == "data":
            outputs[0].name = attributes["name"]
            program.inputs.append(outputs[0])
        elif kind == "fetch":
            program.outputs.append(inputs[0])
        else:
            program.nodes.append(Node(kind, inputs, outputs, attributes))
    return program


def _value(kind: str, result: dict[str, Any]) -> Value:
    container, content = result["TT"]["#"], result["TT"].get("D")
    dtype = _DTYPES.get(content[0]["#"].removeprefix("0.t_")) if container == "0.t_dtensor" else None
    if dtype is None:
        raise Unsupported(f"{kind}: its result is not a dense tensor of real numbers")
    return Value(f"%{result['%']}", dtype, tuple(content[1]))


def _attribute(attribute: dict[str, Any]) -> Any:
    if "VD" in attribute:  # JSON has no infinity or NaN
        return float(attribute["VD"])
    if attribute["#"] == "0.a_array":
        return [_attribute(item) for item in attribute["D"]]
    return attribute.get("D")
