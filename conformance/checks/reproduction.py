"""Exports a failure as files and commands that need Polygraphy, but not this suite."""

import shlex
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from conformance import paths
from conformance.checks.trial import Trial
from conformance.errors import Verdict
from conformance.precision import Array, is_float
from conformance.reference import budget
from conformance.reference.budget import Arithmetic
from conformance.reference.data import Reference
from conformance.results.files import Result
from conformance.targets.base import Source, Target

SCRIPT = "reproduce.sh"


def export(trial: Trial, result: Result, folder: Path) -> Path | None:
    """Writes `folder`, unless Paddle gave no program to write."""
    try:
        reference, source = trial.reference, trial.source
    except Verdict:
        return None
    files, commands = source.saved_model(), []
    try:
        converted = trial.converted
    except Verdict:
        commands = [trial.target.convert_command(source) or f"# The converter itself fails: {result.replay}"]
    else:
        machine = trial.lab.machine
        setting = (result.check, trial.arithmetic, machine.edition == "tensorrt-rtx")
        try:
            more, commands = trial.builder.call(_polygraphy, trial.target, converted, source, reference, *setting)
            files |= more
        except Verdict as verdict:
            commands = [f"# There is no graph to run alone ({str(verdict).splitlines()[0]}): {result.replay}"]
    versions = ", ".join(f"{name} {version}" for name, version in trial.lab.environment.items() if version)
    notes = [f"{result.case}: {result.symptom} in {result.check} on {result.target}", result.reason or "", versions]
    lines = [f"# {line}" for line in "\n".join(notes).splitlines()]
    files[SCRIPT] = "\n".join(["#!/bin/sh", *lines, 'cd "$(dirname "$0")" || exit', *commands, ""]).encode()
    for name, content in files.items():
        with paths.replacing(folder / name) as file:
            file.write(content)
    (folder / SCRIPT).chmod(0o755)
    return folder.absolute()


def _polygraphy(
    target: Target,
    converted: bytes,
    source: Source,
    reference: Reference,
    check: str,
    arithmetic: Arithmetic,
    rtx: bool,
) -> tuple[dict[str, bytes], list[str]]:
    from polygraphy.comparator import IterationResult, RunResults
    from polygraphy.json import to_json

    model = target.as_onnx(converted, on_cpu=check == "convert")
    taken = {each.name: each.type.tensor_type.elem_type for each in model.graph.input}
    names, points = [each.name for each in model.graph.output], reference.points

    def fed(feeds: Mapping[str, Array]) -> dict[str, Array]:
        from conformance.tensors import dtype_of

        return {name: feeds[name].astype(dtype_of(code)) for name, code in taken.items()}

    files = {"model.onnx": model.SerializeToString(), "inputs.json": to_json([fed(p.feeds) for p in points]).encode()}
    words = (
        ["--onnxrt"] if check == "convert" else ["--strongly-typed", *["--tf32"] * (source.precision.name == "tf32")]
    )
    for at, bound in enumerate(("min", "opt", "max") if check != "convert" and len(points) > 1 else ()):
        words += [
            f"--trt-{bound}-shapes",
            *(f"{name}:{list(source.shapes[name][at])}".replace(" ", "") for name in taken),
        ]
    start = f"NVIDIA_TF32_OVERRIDE={int(source.precision.name == 'tf32')} " + "POLYGRAPHY_USE_TENSORRT_RTX=1 " * rtx
    if check == "build":
        return files, [start + shlex.join(["polygraphy", "convert", "model.onnx", "-o", "model.engine", *words])]

    words += ["--trt"] * (check != "convert") + ["--load-inputs", "inputs.json"]
    outputs = [output for point in points for output in point.outputs]
    if any(output.indices is not None for output in outputs):  # only a sample of Paddle's answer is at hand
        words += ["--onnxrt"] * (check != "convert")
    elif outputs and len(names) == len(points[0].outputs):
        iterations = []
        for point in points:
            arrays = [each.values.reshape(each.shape) for each in point.outputs]
            plain = [each.astype(np.float32) if is_float(each.dtype.name) else each for each in arrays]
            iterations.append(IterationResult(dict(zip(names, plain, strict=True)), runner_name="paddle"))
        files["expected.json"] = RunResults([("paddle", iterations)]).to_json().encode()
        words += ["--load-outputs", "expected.json"]
    # Polygraphy has one tolerance for an output, so it gets the widest budget of any element.
    widest = max((float(budget.per_element(each, arithmetic).max(initial=0)) for each in outputs), default=0)
    words += ["--atol", f"{widest:.3g}", "--rtol", "0", "--infinities-compare-equal"]
    return files, [start * (check != "convert") + shlex.join(["polygraphy", "run", "model.onnx", *words])]
