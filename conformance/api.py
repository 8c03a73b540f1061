"""Checks a layer or a saved model from Python, for use in your own tests."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import paddle_trt_pytest
from conformance.checks.result import Result
from conformance.errors import BadInput
from conformance.precision import Array, Shape
from conformance.report import summary
from conformance.run.models import checking
from conformance.run.settings import OF_CHECK, Settings, from_keywords

AnyPath = str | os.PathLike[str]

_UNTIMED_CHECKS = ("convert", "build", "accuracy", "serialization")


@dataclass(frozen=True)
class ModelReport:
    results: list[Result]
    verdict: str
    """`passed`, `partial`, `inconclusive`, `failed` or `incomplete`."""
    exit_status: int
    """What `conformance check` would exit with: 0 for `passed` and `partial`, and otherwise 1."""
    text: str
    """The verdict with its reasons, every failure, and why any check did not run."""


def check_model(
    path: AnyPath,
    *,
    inputs: Mapping[str, Array] | Sequence[AnyPath] | AnyPath = (),
    shapes: Mapping[str, Shape | Sequence[Shape]] | None = None,
    **options: Any,
) -> ModelReport:
    """Check a saved model as `conformance check` does. `options` are its options, as docs/api.md names them.

    `inputs` are arrays by name, or files. `shapes` gives an input one shape, or its smallest, optimal and
    largest. No result file or page is written unless `results` or `report` names one. A model or an argument that
    cannot be used raises `conformance.errors.BadInput`.
    """
    arrays = {name: np.asarray(array) for name, array in inputs.items()} if isinstance(inputs, Mapping) else None
    values = from_keywords({**options, "inputs": inputs if arrays is None else ()}, *OF_CHECK)
    ranges = tuple((name, _shape_range(name, shape)) for name, shape in (shapes or {}).items())
    settings = Settings.of_models([Path(path)], arrays=arrays, shapes=ranges, **values)
    recording = checking.check(settings, write_files=False)
    assessment = recording.assessment
    assert assessment
    all_results = list(recording.run.results.values())
    failures = [f"{result.case}: {summary.failure(result)}" for result in all_results if result.outcome == "failed"]
    drift = summary.drift(assessment)
    text = "\n".join([*summary.conclusion(assessment), *failures, *drift, *summary.remarks(assessment.run)])
    return ModelReport(all_results, assessment.verdict.name, assessment.verdict.exit_status, text)


def assert_conforms(
    layer_or_function: Callable[..., Any],
    inputs: Sequence[Any],
    dtypes: Sequence[str] = ("fp32",),
    target: str | Sequence[str] = (),
    **options: Any,
) -> ModelReport:
    """Save a Paddle layer or function, check it on `inputs`, and raise `AssertionError` unless it conforms.

    `inputs` is a list with an array for each argument. `options` are those of `check_model`. With no GPU the verdict
    is at best `partial`, which does not raise: pytest shows the test as skipped once it has run to its end. Pass
    `require_gpu=True` to demand the GPU checks.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    from conformance.reference.in_paddle import export

    if not isinstance(inputs, list | tuple) or not inputs:
        raise BadInput("inputs must be a list with one array for each argument")
    arrays = {f"x{index}": np.asarray(array) for index, array in enumerate(inputs)}
    options.setdefault("checks", _UNTIMED_CHECKS)
    with tempfile.TemporaryDirectory() as folder:
        prefix = export.save(layer_or_function, arrays, Path(folder))
        report = check_model(prefix, dtypes=dtypes, target=target, inputs=arrays, **options)
    if report.exit_status:
        raise AssertionError(report.text)
    accuracy = [result for result in report.results if result.check == "accuracy"]
    if skipped := next((result for result in accuracy if result.outcome == "not-run"), None):
        paddle_trt_pytest.skip_when_done(f"TensorRT computed nothing for {skipped.case}: {skipped.reason}")
    return report


def _shape_range(name: str, given: Any) -> list[Shape]:
    shapes = list(given) if len(given) and np.ndim(given[0]) else [given]
    if len(shapes) not in (1, 3) or any(extent < 1 for shape in shapes for extent in shape):
        raise BadInput(f"the shape of {name} must be one shape of positive extents, or three, and not {given}")
    return [tuple(map(int, shape)) for shape in shapes]
