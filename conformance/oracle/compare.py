"""Compares outputs with the reference: count, shape and dtype first, then each element, then the whole."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from conformance.errors import Finding
from conformance.oracle import accuracy
from conformance.oracle.budget import Arithmetic
from conformance.oracle.compare_elements import compare_elements
from conformance.oracle.compare_rows import compare_rows
from conformance.oracle.comparison import Comparison
from conformance.oracle.expected import KINDS, Expected
from conformance.precision import Array, Shape

__all__ = ["Comparison", "ExpectedRun", "check_dtypes", "compare"]


class ExpectedRun(Protocol):
    @property
    def label(self) -> str: ...

    @property
    def outputs(self) -> Sequence[Expected]: ...


def check_dtypes(dtypes: Sequence[str], expected: Sequence[Expected]) -> None:
    if len(dtypes) != len(expected):
        raise Finding("shape", f"there are {len(dtypes)} outputs, and Paddle has {len(expected)}")
    for index, (dtype, wanted) in enumerate(zip(dtypes, expected, strict=True)):
        if dtype != wanted.dtype:
            raise Finding("dtype", f"output {index} is {dtype}, not {wanted.dtype}")


def compare(runs: Sequence[Sequence[Array]], points: Sequence[ExpectedRun], arithmetic: Arithmetic) -> Comparison:
    """Compare the outputs of each run with those of its point. Call `check_dtypes` first."""
    comparison = Comparison()
    for number, (outputs, point) in enumerate(zip(runs, points, strict=True)):
        in_run = f" in run {number + 1} ({point.label})" if len(points) > 1 else ""
        for index, (output, expected) in enumerate(zip(outputs, point.outputs, strict=True)):
            where = f"output {index}{in_run}"
            if expected.decoded and output.ndim == len(expected.shape):
                comparison.decoded = min(filter(None, (comparison.decoded, expected.decoded)))
                output = _in_shape(output, expected.shape)
            if output.shape != expected.shape and not (expected.in_rows and output.ndim == len(expected.shape)):
                raise Finding("shape", f"{where} has shape {output.shape}, and Paddle's has {expected.shape}")
            comparison.kinds.add(expected.kind)
            was_right = comparison.finding is None
            with np.errstate(all="ignore"):
                if expected.rows:
                    compare_rows(comparison, outputs, point.outputs, expected.rows, arithmetic, in_run)
                elif output.size and not expected.in_rows:
                    compare_elements(comparison, output, expected, arithmetic, where, index)
            if was_right and (finding := comparison.finding) and expected.kind != "budget":
                message = f"{finding.message}\nit was compared {KINDS[expected.kind]}"
                comparison.finding = Finding(finding.symptom, message)
    _test_accuracy(comparison, arithmetic)
    return comparison


def _in_shape(output: Array, shape: Shape) -> Array:
    """Cut the output, or fill it up with zeros."""
    fitted, shared = np.zeros(shape, output.dtype), tuple(map(slice, np.minimum(shape, output.shape)))
    fitted[shared] = output[shared]
    return fitted


def _test_accuracy(comparison: Comparison, arithmetic: Arithmetic) -> None:
    scaled = list(zip(comparison.measured, accuracy.scales(comparison.measured, arithmetic.probabilities), strict=True))
    error, where = max(((each.error / scale, each.where) for each, scale in scaled if scale), default=(0.0, ""))
    limit = arithmetic.max_error
    if limit < np.inf and scaled and not comparison.finding:
        comparison.error_l2 = error
    comparison.note_bias(error / limit)
    if {each.output for each, scale in scaled if each.size == scale} == {each.output for each, _ in scaled}:
        comparison.visible = {name: min(visible, limit + error) for name, visible in comparison.visible.items()}
    if error > limit:
        comparison.flag("inaccurate", accuracy.too_large(where, error, limit, arithmetic.precision.name))
