"""Draws a case's data again until its answer is worth comparing."""

import math

from conformance.cases.ops import OpSubject
from conformance.cases.values import seed_of
from conformance.oracle.budget import Arithmetic, default_accumulator
from conformance.oracle.evidence import blind_outputs
from conformance.reference.data import Reference
from conformance.reference.in_paddle import compute as one_draw

MOST_DRAWS = 24
MOST_SMALL_DRAWS = 240
"""The limit for a case with so few elements that a draw costs little, and that chance decides the answer."""
_SMALL = 256
_OWN_DRAWS = 8


def compute(subject: OpSubject, seed: int) -> Reference:
    """Return the reference of the first draw whose answer zeros or a constant would not pass for, or of the first draw.

    By chance, the ReLU of a scalar is zero half of the time, and that shows nothing about a converter.
    """
    first = one_draw.of_op(subject, seed)
    if subject.invalid or subject.is_deep or subject.has_constant_answer or _shows_something(first, subject):
        return first
    elements = sum(math.prod(tensor.shape) for tensor in [*first.weights, *first.points[0].inputs])
    for draw in range(1, MOST_SMALL_DRAWS if elements <= _SMALL else MOST_DRAWS):
        fill = subject.op.second_fill if draw >= _OWN_DRAWS else None
        reference = one_draw.of_op(subject, seed_of(seed, "draw", draw), fill)
        if _shows_something(reference, subject):
            return reference
    return first


def _shows_something(reference: Reference, subject: OpSubject) -> bool:
    arithmetic = Arithmetic(subject.precision, reference.terms, default_accumulator(subject.precision))
    return len(blind_outputs(reference.points, arithmetic)) < len(reference.points[0].outputs)
