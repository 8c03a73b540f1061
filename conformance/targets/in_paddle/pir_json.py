"""Reads a saved PIR program as plain JSON, since `conformance.program` cannot be imported here."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, Iterator


def read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes())


def write(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document))


def blocks(owner: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the blocks of a program or an op, and all blocks nested in them."""
    for region in owner.get("regions", ()):
        for block in region["blocks"]:
            yield block
            for op in block["ops"]:
                yield from blocks(op)


def ops(document: dict[str, Any], *kinds: str) -> list[dict[str, Any]]:
    """Return the ops of these kinds, or all ops. `p` is a parameter, and `1.` starts an ordinary op's kind."""
    return [op for block in blocks(document["program"]) for op in block["ops"] if not kinds or op["#"] in kinds]


def attributes(op: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the op's attributes by name. Each has its type under `#`, and its value under `D`."""
    return {each["N"]: each["AT"] for each in op["A"]}


def input_names(document: dict[str, Any]) -> list[str]:
    return [attributes(op)["name"]["D"] for op in ops(document, "1.data", "1.feed")]


def parameter_names(document: dict[str, Any]) -> list[str]:
    return [op["A"][3] for op in ops(document, "p")]


def parameter(name: str, number: int, tensor_type: dict[str, Any]) -> dict[str, Any]:
    """Return an op that declares the value `number` as a persistable parameter."""
    return {"#": "p", "A": [0, 1, 1, name], "O": {"%": number, "TT": tensor_type}, "OA": [1, 1, 0], "DA": [], "QA": []}


def value_types(document: dict[str, Any]) -> dict[int, dict[str, Any]]:
    """Return the type of each value, by the value's number."""
    types = {}
    for block in blocks(document["program"]):
        types.update({argument["#"]: argument["TT"] for argument in block["args"]})
        for op in block["ops"]:
            results = [op["O"]] if op["#"] == "p" else op["O"]
            types.update({result["%"]: result["TT"] for result in results})
    return types
