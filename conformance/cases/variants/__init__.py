"""Variants run a record's op in other surroundings than its own cases do."""

from conformance.cases.variants.base import Variant
from conformance.cases.variants.excluded import Excluded, undefined
from conformance.cases.variants.hidden_shapes import HiddenShapes, UnknownExtents
from conformance.cases.variants.kept import KeptInFp32
from conformance.cases.variants.operands import ComputedWeights, ConstantOperands, ReusedValues
from conformance.cases.variants.padded_axes import PaddedAxes
from conformance.cases.variants.region import NhwcRegion
from conformance.cases.variants.sizes import LongAxis, LongBatch, Tails
from conformance.cases.variants.special_values import EdgeValues, FoldableValues
from conformance.cases.variants.surroundings import InBlocks, SharedConstants
from conformance.cases.variants.tensor_attributes import TensorAttributes

__all__ = [
    "ComputedWeights",
    "ConstantOperands",
    "EdgeValues",
    "Excluded",
    "FoldableValues",
    "HiddenShapes",
    "InBlocks",
    "KeptInFp32",
    "LongAxis",
    "LongBatch",
    "NhwcRegion",
    "PaddedAxes",
    "ReusedValues",
    "SharedConstants",
    "Tails",
    "TensorAttributes",
    "UnknownExtents",
    "Variant",
    "undefined",
]
