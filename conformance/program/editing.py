"""Edits that make a saved program smaller. Values keep their numbers, so that one edit can follow another."""

import json
from collections.abc import Mapping
from typing import Any

from conformance.program import pir
from conformance.program.flow import Flow
from conformance.program.model import Value


def bypassed(program: bytes, result: Value, operand: Value) -> bytes:
    """Return the program with `operand` read wherever `result` was, and without the ops that nothing then needs."""
    document = json.loads(program)
    ops = pir.ops_of(document)
    ops[:] = [pir.reading(op, {result.number: operand.number}) for op in ops]
    flow = Flow(json.dumps(document).encode())
    return flow.part(list(dict.fromkeys(flow.fetches)), flow.feeds)


def with_extents(program: bytes, extents: Mapping[int, int], keeps_weights: bool) -> bytes:
    """Return the program with each of `extents` replaced wherever it may be a size: in types, shapes and groups.

    A number may match by chance. Only Paddle's own run shows whether the program is still valid.
    """

    def replaced(numbers: list[int]) -> list[int]:
        return [extents.get(number, number) for number in numbers]

    def edit_type(described: dict[str, Any]) -> None:
        if pir.tensor_type(described):
            described["D"][1] = replaced(described["D"][1])
        elif described.get("#") == pir.LIST:
            for element in described["D"]:
                edit_type(element)

    document = json.loads(program)
    for op in pir.ops_of(document):
        if op["#"] == "p":
            if not keeps_weights:
                edit_type(op["O"]["TT"])
            continue
        if op["#"] != "1.full_int_array":
            for result in op["O"]:
                edit_type(result["TT"])
        for attribute in op["A"]:
            name, content = attribute["N"], attribute["AT"]
            if name == "shape" and op["#"] == "1.data":
                content["D"] = replaced(content["D"])
            elif name == "groups" and not keeps_weights:
                content["D"] = extents.get(content["D"], content["D"])
            elif name == "value" and op["#"] == "1.full_int_array" and len(content["D"]) > 2:
                for element in content["D"]:
                    element["D"] = extents.get(element["D"], element["D"])
    return json.dumps(document).encode()
