"""Reads a stored result. Earlier releases left some facts in the case's id or in the reason, which are now fields."""

import re
from typing import Any

import msgspec

from conformance.cases.graphs.subjects import Draw
from conformance.cases.models import Model
from conformance.checks.result import Result, signature_of
from conformance.precision import DTYPES

ADDED = frozenset(("model", "generated", "invalid", "signature"))


def result_of(fields: dict[str, Any]) -> Result:
    """Raise `msgspec.ValidationError` if a field is invalid. Fields that a later release added are ignored."""
    result = msgspec.convert(fields, Result)
    if ADDED.isdisjoint(fields):
        if result.op == Model.name:
            result.model = re.sub(r"\.part\d+$", "", result.case.partition("-")[2].partition("-")[0])
        result.generated = (result.is_graph and Draw.parse(result.case) is not None) or None
        result.invalid = "-invalid-" in result.case or None
        result.signature = signature_of(result.symptom, result.reason or "")
    return result


def dtype_of(result: Result) -> str:
    return result.dtype or next((label for label in result.case.split("-") if label in DTYPES), "other")
