"""The op records, with one module for each family of ops. This module exports everything that a record needs."""

from conformance.cases.lazy import F, custom_op, paddle
from conformance.cases.record import Fixed, Invalid, op
from conformance.cases.setup import Setup
from conformance.cases.values import Fill, integers, normal, uniform
from conformance.cases.variants import (
    ComputedWeights,
    ConstantOperands,
    EdgeValues,
    Excluded,
    FoldableValues,
    HiddenShapes,
    InBlocks,
    KeptInFp32,
    LongAxis,
    LongBatch,
    NhwcRegion,
    PaddedAxes,
    ReusedValues,
    SharedConstants,
    Tails,
    TensorAttributes,
    UnknownExtents,
    Variant,
    undefined,
)
from conformance.cases.variants.sizes import PAST_FP16, PAST_FP32, PAST_UINT16
from conformance.precision import FLOATS, INTEGERS

__all__ = [
    "FLOATS",
    "INTEGERS",
    "PAST_FP16",
    "PAST_FP32",
    "PAST_UINT16",
    "ComputedWeights",
    "ConstantOperands",
    "EdgeValues",
    "Excluded",
    "F",
    "Fill",
    "Fixed",
    "FoldableValues",
    "HiddenShapes",
    "InBlocks",
    "Invalid",
    "KeptInFp32",
    "LongAxis",
    "LongBatch",
    "NhwcRegion",
    "PaddedAxes",
    "ReusedValues",
    "Setup",
    "SharedConstants",
    "Tails",
    "TensorAttributes",
    "UnknownExtents",
    "Variant",
    "custom_op",
    "integers",
    "normal",
    "op",
    "paddle",
    "undefined",
    "uniform",
]
