"""Writes `deploy.json`, which says all that is needed to run an exported engine or to build it again."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from conformance import __version__
from conformance.checks.result import Result
from conformance.onnx_tools import padded
from conformance.stages.case_run import CaseRun
from conformance.targets.exported import Ports

FORMAT = 1
ONNX, ENGINE, DESCRIPTION = "model.onnx", "model.engine", "deploy.json"
_VERSIONS = ("edition", "tensorrt", "paddle", "driver")


def description(
    run: CaseRun,
    ports: Ports,
    results: Sequence[Result],
    preprocessing: Mapping[str, Any] | None,
    plugins: Sequence[str],
    has_engine: bool,
) -> bytes:
    """`results` are those of all the checks that vouch for the files."""
    environment, shapes, values = run.workers.environment, run.source.shapes, run.source.values
    unproved = [each.unproved or f"{each.check}: {each.reason}" for each in results if each.unproved or not each.ran]
    unproved += [f"{each.check} has the known failure {each.rule}" for each in results if each.outcome == "known"]
    inputs = [
        {"name": port.name, "dtype": port.dtype, **dict(zip(("min", "opt", "max"), shapes[port.name], strict=True))}
        for port in ports.inputs
    ]
    outputs = [
        {"name": port.name, "dtype": port.dtype, "shape": port.shape, **_meaning(port.name, ports)}
        for port in ports.outputs
    ]
    document = {
        "format": FORMAT,
        "case": run.case.id,
        "onnx": ONNX,
        "engine": ENGINE if has_engine else None,
        "precision": run.precision.name,
        "inputs": [
            each | ({"values": values[name]} if (name := str(each["name"])) in values else {}) for each in inputs
        ],
        "outputs": outputs,
        "preprocessing": preprocessing,
        "kept_fp32": next((each.kept_fp32 for each in results if each.kept_fp32), []),
        "barriers": run.target.barriers,
        "plugins": plugins,
        "libraries": [path.name for path in run.target.plugin_libraries] if plugins else [],
        "versions": {"conformance": __version__, **{name: environment.get(name) for name in _VERSIONS}},
        "gpu": environment.get("gpu"),
        "verdict": "partial" if unproved else "passed",
        "unproved": list(dict.fromkeys(unproved)),
        "warnings": list(dict.fromkeys(line for each in results for line in each.diagnosis or ())),
        "build": shlex.join(_build_command(run, ports, bool(plugins))),
    }
    return json.dumps(document, indent=1, ensure_ascii=False, default=str).encode() + b"\n"


def _meaning(name: str, ports: Ports) -> dict[str, str]:
    if name == padded.EXCEEDED:
        return {"meaning": "0, or else the bound that this input went past. The other outputs are then cut short"}
    if name in padded.results(port.name for port in ports.outputs):
        return {}
    result = name.removesuffix(padded.COUNT)
    return {"count_of": result, "meaning": f"the real extents of the first axes of {result}. The rest is padding"}


def _build_command(run: CaseRun, ports: Ports, has_plugins: bool) -> Iterator[str]:
    """The graph's own dtypes decide the precision, so there is no `--fp16`. TensorRT-RTX has no other way."""
    environment, shapes = run.workers.environment, run.source.shapes
    is_rtx = environment.get("edition") == "tensorrt-rtx"
    yield from ("tensorrt_rtx" if is_rtx else "trtexec", f"--onnx={ONNX}", f"--saveEngine={ENGINE}")
    yield from ["--stronglyTyped"] if (environment.get("tensorrt") or "").startswith("10.") else ()
    yield from ["--noTF32"] if not is_rtx and run.precision.name != "tf32" else ()
    names = [port.name for port in ports.inputs if -1 in (port.shape or ())]
    if dynamic := {name: f"'{name}'" if ":" in name else name for name in names}:
        for at, end in enumerate(("min", "opt", "max")):
            listed = (f"{spelled}:{'x'.join(map(str, shapes[name][at]))}" for name, spelled in dynamic.items())
            yield f"--{end}Shapes={','.join(listed)}"
    yield from (f"--dynamicPlugins={path.name}" for path in run.target.plugin_libraries if has_plugins)
