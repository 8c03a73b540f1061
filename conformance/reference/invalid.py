"""Edits a saved program into an invalid one. Paddle's own API would refuse to write most of them."""

import dataclasses
import json
from typing import Any

from conformance.errors import BadInput
from conformance.matrix.record import Invalid
from conformance.matrix.values import normal
from conformance.reference import pir
from conformance.reference.data import Point, Reference, Tensor


def spoil(reference: Reference, invalid: Invalid) -> Reference:
    document = json.loads(reference.program)
    unused = {*invalid.attributes, *invalid.shapes}
    reshaped: dict[int, list[int]] = {}  # by the number of the value
    for op in pir.ops_of(document):
        attributes = {each["N"]: each["AT"] for each in op["A"] if isinstance(each, dict)}
        if op["#"] == "1.scale" and op["I"][0]["%"] in reshaped:  # records wrap their inputs in scalings
            reshaped[op["O"][0]["%"]] = op["O"][0]["TT"]["D"][1] = reshaped[op["I"][0]["%"]]
        if op["#"] != "1.data":
            for name in attributes.keys() & invalid.attributes.keys():
                _assign(attributes[name], invalid.attributes[name])
                unused.discard(name)
        elif (name := attributes["name"]["D"]) in invalid.shapes:
            reshaped[op["O"][0]["%"]] = op["O"][0]["TT"]["D"][1] = attributes["shape"]["D"] = list(invalid.shapes[name])
            unused.discard(name)
    weights = {tensor.name: tensor for tensor in reference.weights}
    unused |= invalid.weights.keys() - weights.keys()
    if unused:
        raise BadInput(f"the invalid case {invalid.name!r} edits {min(unused)!r}, which its program does not have")
    inputs = [
        Tensor.generate(t.name, invalid.shapes[t.name], t.dtype, normal(), t.seed) if t.name in invalid.shapes else t
        for t in reference.points[0].inputs
    ]
    for name, value in invalid.weights.items():
        array = weights[name].array.astype("float32")
        array.flat[-1] = value
        weights[name] = Tensor.holding(name, array)
    program, valid = json.dumps(document).encode(), reference.sample(2).pack()
    return dataclasses.replace(
        reference, program=program, weights=list(weights.values()), points=[Point("opt", inputs, [])], unspoiled=valid
    )


def _assign(attribute: dict[str, Any], value: Any) -> None:
    is_array = attribute["#"] == "0.a_array"
    attribute["D"] = [{**attribute["D"][0], "D": item} for item in value] if is_array else value
