"""Edits a saved program into an invalid one. Paddle's own API would refuse to write most of them."""

import dataclasses

from conformance.cases.point import Point, Tensor
from conformance.cases.record import Invalid
from conformance.cases.values import normal
from conformance.errors import BadInput
from conformance.oracle.budget import FP32, Arithmetic
from conformance.program import pir
from conformance.reference.data import Reference


def corrupt(reference: Reference, invalid: Invalid) -> Reference:
    """Return `reference` with the edits of `invalid` applied, and with no expected outputs."""
    program, unused = pir.edited(reference.program, invalid.attributes, invalid.shapes)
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
    return dataclasses.replace(
        reference,
        program=program,
        weights=list(weights.values()),
        points=[Point("opt", inputs, [])],
        unspoiled=reference.sample(2, Arithmetic(FP32)).pack(),
    )
