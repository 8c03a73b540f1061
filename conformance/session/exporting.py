"""Writes the ONNX model and the engine that were checked, for use with no part of this suite."""

from pathlib import Path

from conformance import paths
from conformance.checks.case_run import CaseRun
from conformance.errors import CheckError
from conformance.runtime.plan import EngineStep, Plan
from conformance.targets.via_onnx import OnnxTarget


def write(run: CaseRun, folder: Path) -> str:
    """Write `model.onnx` and `model.engine` into `folder`, as far as they can be made. Return a note for the user."""
    onnx_file, engine_file = folder / "model.onnx", folder / "model.engine"
    for earlier in (onnx_file, engine_file):  # one from an earlier run must not pass for this run's
        earlier.unlink(missing_ok=True)
    if not isinstance(run.target, OnnxTarget):
        return f"nothing of {run.case.id} was exported, since {run.target.name} makes no ONNX model"
    try:
        paths.write(onnx_file, run.converted)
    except CheckError:
        return f"nothing of {run.case.id} was exported, since it does not convert"
    try:
        built = run.built
    except CheckError as error:
        return f"exported {onnx_file}, but no engine: {str(error).splitlines()[0]}"
    [step, *others] = Plan.unpack(built.saved).steps
    if others or not isinstance(step, EngineStep):
        return f"exported {onnx_file}, but no engine: this TensorRT does not take its plugins, so they were hosted"
    paths.write(engine_file, step.engine)
    if not built.execution:
        return f"exported {onnx_file} and {engine_file}"
    names = sorted({payload.name for payload in built.payloads})
    advice = ". `conformance build-plugins` compiles DCNv2 into a library" if "DCNv2" in names else ""
    return f"exported {onnx_file} and {engine_file}, which need the plugins {', '.join(names)}".strip() + advice
