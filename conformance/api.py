"""Checks a layer or a saved model from Python, for use in your own tests."""

import os
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import paddle_trt_pytest
from conformance.errors import BadInput
from conformance.precision import Array, Shape
from conformance.report import summary
from conformance.results.records import Result
from conformance.session import models
from conformance.session.settings import Settings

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
    dtypes: Sequence[str] = (),
    target: str | Sequence[str] = "builtin",
    inputs: Mapping[str, Array] | Sequence[AnyPath] | AnyPath = (),
    shapes: Mapping[str, Shape | Sequence[Shape]] | None = None,
    checks: Sequence[str] = (),
    route: str | None = None,
    plugins: Sequence[AnyPath] = (),
    known_failures: Sequence[AnyPath] = (),
    baseline: AnyPath | None = None,
    blame: bool = True,
    require_gpu: bool = False,
    seed: int = 0,
    jobs: int = 1,
    time_limit: float = 3600,
    paddle_python: AnyPath | None = None,
    results: AnyPath | None = None,
    report: AnyPath | None = None,
    in_parts: bool = False,
    onnx: AnyPath | None = None,
    engine: AnyPath | None = None,
    export: AnyPath | None = None,
    plugin_libraries: Sequence[AnyPath] = (),
    custom_ops: Sequence[AnyPath] = (),
    keep_fp32: str | Sequence[str] = (),
    max_error: float | None = None,
) -> ModelReport:
    """Check a saved model as `conformance check` does. The arguments are its options.

    `inputs` are arrays by name, or files. `shapes` gives an input one shape, or its smallest, optimal and
    largest. No result file or page is written unless `results` or `report` names one. A model or an argument that
    cannot be used raises `conformance.errors.BadInput`.
    """
    if shapes and inputs:
        raise BadInput("pass inputs or shapes, not both")
    settings = Settings(
        models=[Path(path)],
        dtypes=_listed(dtypes),
        targets=[] if (onnx or engine) and target == "builtin" else _listed(target),
        arrays={name: np.asarray(array) for name, array in inputs.items()} if isinstance(inputs, Mapping) else None,
        inputs=[] if isinstance(inputs, Mapping) else _paths(inputs),
        shapes={name: _shape_range(name, shape) for name, shape in (shapes or {}).items()},
        checks=_listed(checks),
        route=route,
        plugin_folders=_paths(plugins),
        known_failures=_paths(known_failures),
        baseline=_path(baseline),
        blame=blame,
        require_gpu=require_gpu,
        seed=seed,
        jobs=jobs,
        time_limit=time_limit,
        paddle_python=_path(paddle_python),
        results=_path(results),
        report=_path(report),
        in_parts=in_parts,
        onnx=_path(onnx),
        engine=_path(engine),
        export=_path(export),
        plugin_libraries=_paths(plugin_libraries),
        custom_ops=_paths(custom_ops),
        keep_fp32=_listed(keep_fp32),
        max_error=max_error,
    )
    recording = models.check(settings, write_files=False)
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
    target: str = "builtin",
    **options: Any,
) -> ModelReport:
    """Save a Paddle layer or function, check it on `inputs`, and raise `AssertionError` unless it conforms.

    `inputs` is a list with an array for each argument. `options` are those of `check_model`. With no GPU the verdict
    is at best `partial`, which does not raise: pytest shows the test as skipped once it has run to its end. Pass
    `require_gpu=True` to demand the GPU checks.
    """
    __tracebackhide__ = True  # pytest then shows the caller's line
    from conformance.reference import export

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


def _listed(given: Any) -> list[Any]:
    """Take a single name or path for a list of one."""
    return [given] if isinstance(given, str | os.PathLike) else list(given)


def _paths(given: Sequence[AnyPath] | AnyPath) -> list[Path]:
    if not all(isinstance(item, str | os.PathLike) for item in _listed(given)):
        raise BadInput("expected paths of files; pass arrays in a dict, by the names of the model's inputs")
    return [Path(item) for item in _listed(given)]


def _path(given: AnyPath | None) -> Path | None:
    return None if given is None else Path(given)


def _shape_range(name: str, given: Any) -> list[Shape]:
    shapes = list(given) if len(given) and np.ndim(given[0]) else [given]
    if len(shapes) not in (1, 3) or any(extent < 1 for shape in shapes for extent in shape):
        raise BadInput(f"the shape of {name} must be one shape of positive extents, or three, and not {given}")
    return [tuple(map(int, shape)) for shape in shapes]
