"""Writes the report of a failure that can be filed with the makers of TensorRT, Paddle2ONNX or Paddle."""

import re
from collections.abc import Mapping

from conformance.checks.result import Result
from conformance.errors import SYMPTOMS

_OWN_VERSIONS = ("suite", "budget", "commit", "files")
_WHERE = {"convert": "in ONNX Runtime on a CPU", "build": "when TensorRT builds the engine"}


def report(failure: Result, environment: Mapping[str, str | None]) -> str:
    """Return Markdown with the versions, the expected and actual values, the program and the script."""
    subject = ", ".join(failure.op_pairs) if failure.reduced and failure.op_pairs else failure.case
    where = _WHERE.get(failure.check, "when the engine runs")
    versions = [f"{name}: {version}" for name, version in environment.items() if version and name not in _OWN_VERSIONS]
    symptom = SYMPTOMS.get(failure.symptom or "", "the check fails")
    sections = [
        f"# {' '.join(subject.split())} in {failure.dtype or 'fp32'}: {symptom}",
        f"A Paddle program, converted by `{failure.target}`, fails {where}. Expected values are Paddle's own on a CPU.",
        "## Versions",
        _block("\n".join(versions)),
        "## Expected and actual",
        _block(failure.reason or ""),
    ]
    if failure.reduced:
        sections += ["## The smallest program that fails", _block("\n".join(failure.reduced))]
    if failure.script:
        sections += ["## To reproduce", "Run this in the folder of the attached files.", _block(failure.script, "sh")]
    elif failure.replay:
        sections += ["## To reproduce", "With paddle-trt-conformance installed:", _block(failure.replay, "sh")]
    return "\n\n".join(sections) + "\n"


def _block(text: str, language: str = "") -> str:
    """Return a code block that nothing in the text can end."""
    fence = "`" * max([3, *(len(backticks) + 1 for backticks in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
