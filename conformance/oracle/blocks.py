"""Checksums that cover a whole output of which a bundle holds only a sample.

Each block of consecutive elements is summed with random signs, so errors of any pattern add up like a random walk.
"""

import dataclasses
import math

import numpy as np

from conformance.oracle import budget
from conformance.oracle.budget import Arithmetic
from conformance.oracle.expected import Blocks, Expected
from conformance.precision import Array

_REACH = 6.0
"""By Hoeffding's bound, errors that are each within budget exceed this many times their RSS once in 30 million."""
_SUM_ERROR = 2.0**-40
"""Two machines may add a block's float64 terms in different orders."""


def sampled(expected: Expected, count: int, arithmetic: Arithmetic) -> Expected:
    """Return a sample of at most `count` elements, with checksums of all of them."""
    sample = expected.sample(count)
    if sample is expected:
        return expected
    with np.errstate(all="ignore"):
        values, allowed = expected.values.astype(np.float64), budget.per_element(expected, arithmetic).copy()
        if choices := expected.choices:
            np.maximum.at(allowed, choices.at, np.abs(choices.values - values[choices.at]) + choices.radius)
        left_out = expected.near_or_past_range | ~np.isfinite(allowed)
    values[left_out] = allowed[left_out] = 0
    length = math.ceil(2 * values.size / count)
    starts = np.arange(0, values.size, length)
    limits = np.minimum(np.add.reduceat(allowed, starts), _REACH * np.sqrt(np.add.reduceat(allowed**2, starts)))
    limits += _SUM_ERROR * np.add.reduceat(np.abs(values), starts)
    packed = np.packbits(left_out) if left_out.any() else None
    return dataclasses.replace(sample, blocks=Blocks(length, _sums(values, length), limits, packed))


def shares(flat: Array, blocks: Blocks) -> Array:
    """Return the share of its limit that each block of an output uses."""
    values = flat.astype(np.float64)
    if blocks.left_out is not None:
        values[np.unpackbits(blocks.left_out, count=flat.size).view(bool)] = 0
    error = np.abs(_sums(values, blocks.length) - blocks.sums)
    return np.where(error == 0, 0, np.nan_to_num(error / blocks.limits, nan=np.inf, posinf=np.inf))


def _sums(values: Array, length: int) -> Array:
    signs = np.random.RandomState(np.random.PCG64(values.size)).randint(0, 2, values.size, np.int8) * 2 - 1
    return np.add.reduceat(values * signs, np.arange(0, values.size, length))
