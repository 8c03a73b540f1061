"""Exports a failure as files and commands that need Polygraphy, but not this suite."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conformance.checks.result import Result
from conformance.errors import BadInput, CheckError
from conformance.oracle import budget
from conformance.oracle.budget import Arithmetic
from conformance.precision import Array, is_float
from conformance.reference.data import Reference
from conformance.runtime.edition import TF32_VARIABLE
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Source
from conformance.targets.protocols import ExportsOnnx, HasConvertCommand, supports

SCRIPT = "reproduce.sh"
_POLYGRAPHY_SEES = ("mismatch", "unwritten", "shape", "error", "refused", "abort", "hang", "cuda-error")
_MARGIN = 1.1
"""The tolerance and Paddle's outputs are rounded as they are written."""


def files(
    run: CaseRun, result: Result, environment: Mapping[str, str | None] | None = None, replays_here: bool = False
) -> dict[str, bytes]:
    """Return the files of the reproduction, which are none if there is no program. Its commands go into the result.

    `environment` is that of the failure, if it happened on another machine. Where no tool can repeat the check, the
    script runs the replay command: in the present folder, or with `replays_here` in its own.
    """
    try:
        model = run.source.saved_model()
    except (CheckError, BadInput):
        return {}
    environment = environment or run.workers.environment
    try:
        script_files, commands = _files_and_commands(run, result, environment.get("edition") == "tensorrt-rtx")
    except _NeedsTheSuite as why:
        replay = " ".join((result.replay or "").splitlines())
        go_back = [] if replays_here else [f"cd {shlex.quote(str(Path.cwd()))}"]
        script_files, commands = {}, [f"# This needs the suite, since {why}.", *go_back, replay]
    else:
        result.script = "\n".join(commands)
    versions = ", ".join(f"{name} {version}" for name, version in environment.items() if version)
    notes = [f"{result.case}: {result.symptom} in {result.check} on {result.target}", result.reason or "", versions]
    comments = [f"# {line}" for line in "\n".join(notes).splitlines()]
    script = "\n".join(["#!/bin/sh", *comments, "set -e", 'cd "$(dirname "$0")"', *commands, ""])
    return {**model, **script_files, SCRIPT: script.encode(errors="replace")}


class _NeedsTheSuite(Exception):
    """Says why no other tool can repeat the check."""


def _files_and_commands(run: CaseRun, result: Result, is_rtx: bool) -> tuple[dict[str, bytes], list[str]]:
    """Return the files that the script needs beside Paddle's model, and the script's commands."""
    converting = run.target.convert_command(run.source) if supports(run.target, HasConvertCommand) else None
    try:
        converted = run.converted
    except (CheckError, BadInput):
        if converting:
            return {}, [converting]
        raise _NeedsTheSuite("the converter itself fails") from None
    libraries = run.target.plugin_libraries
    if not supports(run.target, ExportsOnnx):
        raise _NeedsTheSuite(f"{run.target.name} makes no ONNX")
    if result.symptom not in _POLYGRAPHY_SEES or result.check not in ("convert", "build", "accuracy", "serialization"):
        raise _NeedsTheSuite(f"Polygraphy has no test for the symptom {result.symptom}")
    if result.symptom == "mismatch" and (result.largest_error or 0) <= _MARGIN * _tolerance(
        run.reference, run.arithmetic
    ):
        raise _NeedsTheSuite("Polygraphy takes one tolerance for all elements, and this failure would pass it")
    how = _How(result.check, is_rtx, bool(converting), libraries, run.tf32_override)
    try:
        files, commands = run.builder.call(
            _for_polygraphy, run.target, converted, run.source, run.reference, run.arithmetic, how
        )
    except CheckError as error:
        raise _NeedsTheSuite(str(error).splitlines()[0]) from None
    return files, [*filter(None, [converting]), *commands]


@dataclass(frozen=True)
class _How:
    check: str
    is_rtx: bool
    is_exported: bool
    """Whether the script makes the graph with the target's own tool, as `exported.onnx`."""
    libraries: Sequence[Path]
    tf32_override: str | None


def _for_polygraphy(
    target: ExportsOnnx,
    converted: bytes,
    source: Source,
    reference: Reference,
    arithmetic: Arithmetic,
    how: _How,
) -> tuple[dict[str, bytes], list[str]]:
    """In a worker, return the files and the Polygraphy command that repeat the check.

    `convert` is repeated in ONNX Runtime, and all other checks in TensorRT.
    """
    from polygraphy.json import to_json

    from conformance.targets.onnx_cpu import wide

    uses_tensorrt = how.check != "convert"
    model = target.as_onnx(converted, on_cpu=not uses_tensorrt)
    graph_file = "exported.onnx" if how.is_exported else "model.onnx"
    input_types = {info.name: info.type.tensor_type.elem_type for info in model.graph.input}
    output_names = [info.name for info in model.graph.output]
    points = reference.points
    inputs = [_cast_feeds(point.feeds, input_types) for point in points]
    if how.is_exported:  # the exporter keeps the inputs of an fp16 model in fp32
        inputs = [{name: wide(array) for name, array in feeds.items()} for feeds in inputs]
    files = {"model.onnx": model.SerializeToString(), "inputs.json": to_json(inputs).encode()}

    if uses_tensorrt:
        variables = [f"{TF32_VARIABLE}=0"] if how.tf32_override == "0" else []
        if how.is_rtx:
            variables.append("POLYGRAPHY_USE_TENSORRT_RTX=1")
        options = _build_options(source, input_types.keys(), is_dynamic=len(points) > 1)
        if how.libraries:
            options += ["--plugins", *map(str, how.libraries)]
    else:
        variables = []
        options = ["--onnxrt"]
    if how.check == "build":
        command = [*variables, "polygraphy", "convert", graph_file, "-o", "model.engine", *options]
        return files, [shlex.join(command)]

    if uses_tensorrt:
        options.append("--trt")
    options += ["--load-inputs", "inputs.json"]
    outputs = [output for point in points for output in point.outputs]
    if any(output.indices is not None for output in outputs) or len(output_names) != len(points[0].outputs):
        # Only a sample of Paddle's output is available, or the graph's is padded.
        # So TensorRT is compared with ONNX Runtime instead.
        if uses_tensorrt:
            options.append("--onnxrt")
    elif outputs:
        files["expected.json"] = _expected_outputs(reference, output_names)
        options += ["--load-outputs", "expected.json"]
    options += ["--atol", f"{_tolerance(reference, arithmetic):.3g}", "--rtol", "0", "--infinities-compare-equal"]
    return files, [shlex.join([*variables, "polygraphy", "run", graph_file, *options])]


def _tolerance(reference: Reference, arithmetic: Arithmetic) -> float:
    """Polygraphy has one tolerance, so it gets the largest budget of any element."""
    outputs = [output for point in reference.points for output in point.outputs]
    return max((float(budget.per_element(output, arithmetic).max(initial=0)) for output in outputs), default=0)


def _cast_feeds(feeds: Mapping[str, Array], onnx_types: Mapping[str, int]) -> dict[str, Array]:
    """Return the inputs that the ONNX graph takes, each in the type that the graph declares."""
    from conformance.onnx_tools.tensors import dtype_of

    return {name: feeds[name].astype(dtype_of(onnx_type)) for name, onnx_type in onnx_types.items()}


def _build_options(source: Source, input_names: Collection[str], is_dynamic: bool) -> list[str]:
    """Return Polygraphy's options for the engine's precision and its optimization profile."""
    options = ["--strongly-typed"]
    if source.precision.name == "tf32":
        options.append("--tf32")
    if is_dynamic:
        for index, bound in enumerate(("min", "opt", "max")):
            options.append(f"--trt-{bound}-shapes")
            options += [f"{name}:{list(source.shapes[name][index])}".replace(" ", "") for name in input_names]
    return options


def _expected_outputs(reference: Reference, output_names: Sequence[str]) -> bytes:
    """Return Paddle's outputs as a file for Polygraphy's `--load-outputs`, with all floats in fp32."""
    from polygraphy.comparator import IterationResult, RunResults

    iterations = []
    for point in reference.points:
        arrays = {}
        for name, output in zip(output_names, point.outputs, strict=True):
            array = output.values.reshape(output.shape)
            arrays[name] = array.astype(np.float32) if is_float(array.dtype.name) else array
        iterations.append(IterationResult(arrays, runner_name="paddle"))
    return RunResults([("paddle", iterations)]).to_json().encode()
