"""Variants run a record's op in other surroundings than its own cases do. docs/extending.md describes each."""

from conformance.matrix.variants.base import Variant
from conformance.matrix.variants.excluded import Excluded, undefined
from conformance.matrix.variants.hidden_shapes import HiddenShapes
from conformance.matrix.variants.operands import ComputedWeights, ConstantOperands, ReusedValues
from conformance.matrix.variants.region import NhwcRegion
from conformance.matrix.variants.sizes import LongAxis, LongBatch, Tails
from conformance.matrix.variants.tensor_attributes import TensorAttributes

__all__ = [
    "ComputedWeights",
    "ConstantOperands",
    "Excluded",
    "HiddenShapes",
    "LongAxis",
    "LongBatch",
    "NhwcRegion",
    "ReusedValues",
    "Tails",
    "TensorAttributes",
    "Variant",
    "undefined",
]
