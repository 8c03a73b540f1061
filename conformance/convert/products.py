"""Convolutions and matrix products that are kept in fp32, for a TensorRT that multiplies fp32 numbers as TF32.

TF32 has the digits of fp16, so such a product would gain only range. Each factor is therefore split into a high part,
which TF32 holds exactly, and the rest. Three products of those parts give about 17 bits.
"""

import math
from collections.abc import Callable

import numpy as np

from conformance.convert.graph import Graph
from conformance.convert.term import Term
from conformance.precision import is_float
from conformance.program.model import Value

Factor = Value | Term


def product(graph: Graph, multiply: Callable[[Factor, Factor], Term], x: Factor, y: Factor) -> Term:
    """Return `multiply(x, y)`, which must be linear in each factor."""
    is_kept = graph.is_half and graph.precision.name == "fp32"
    if not (is_kept and graph.multiplies_in_tf32) or not is_float(x.dtype):
        return multiply(x, y)
    (x_high, x_low), (y_high, y_low) = _split(graph, x), _split(graph, y)
    rest = multiply(x_low, y_high) + multiply(x_high, y_low)
    return multiply(x_high, y_high) + rest.where(rest.then("Abs") < math.inf, 0)  # an infinity has no low part


def _split(graph: Graph, factor: Factor) -> tuple[Term, Term]:
    if isinstance(factor, Value) and factor.constant is not None:
        whole = factor.constant.astype(np.float32)
        rounded = whole.astype("bfloat16").astype(np.float32)
        return graph.term(rounded), graph.term(whole - rounded)
    high = graph.cast(factor, "bfloat16").to("float32")
    return high, graph.term(factor) - high
