"""Hands over the ONNX model and the engine of each case that passed, for use with no part of this suite."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.checks.result import Result
from conformance.errors import CheckError
from conformance.precision import Precision
from conformance.results.runs import Run
from conformance.run.models.deploying import DESCRIPTION, ENGINE, ONNX, description
from conformance.runtime.edition import TF32_VARIABLE
from conformance.runtime.plan import EngineStep, Plan
from conformance.stages.case_run import CaseRun
from conformance.system import outputs, paths
from conformance.system.outputs import kinds
from conformance.targets.exported import Ports, ports_of
from conformance.targets.via_onnx import OnnxTarget

_FILES = (ONNX, ENGINE, DESCRIPTION)
CHECKS = ("convert", "build", "accuracy")
"""Nothing is handed over without these, as far as the machine can run them."""


@dataclass(frozen=True)
class Delivery:
    """The files of one case that the user asked for."""

    case: str
    target: str
    source: str
    """The case whose files are written. For fp32 on TensorRT-RTX, that is the TF32 one."""
    vouching: tuple[str, ...]
    """All the cases that must pass."""
    preprocessing: Callable[[], Mapping[str, Any] | None]


class Exporter:
    """Call `add` after the last check of each case."""

    def __init__(self, deliveries: Sequence[Delivery], folder: Path, inputs: Sequence[Path]) -> None:
        """Move an earlier export aside at once, so that it cannot be taken for this run's."""
        self._waiting = {
            each: folder / paths.file_name(f"{each.case}-{each.target}") if deliveries[1:] else folder
            for each in deliveries
        }
        files = [(place / name, kinds.EXPORT) for place in self._waiting.values() for name in _FILES]
        outputs.claim(outputs.with_previous(files), inputs)
        for file in files:
            outputs.set_aside(*file)
        self._results: dict[tuple[str, str], Sequence[Result]] = {}
        self._sources: dict[Delivery, CaseRun] = {}

    def add(self, run: CaseRun, results: Sequence[Result], record: Run) -> None:
        """Write the deliveries that were waiting for this case. What came of each goes into `record`."""
        self._results[run.case.id, run.target.name] = results
        for delivery, folder in list(self._waiting.items()):
            if (delivery.source, delivery.target) == (run.case.id, run.target.name):
                self._sources[delivery] = run
            keys = [(case, delivery.target) for case in delivery.vouching]
            if all(key in self._results for key in keys):
                del self._waiting[delivery]
                source, vouching = self._sources.pop(delivery), [self._results[key] for key in keys]
                if objection := next(_objections(vouching), None):
                    record.without_evidence.append(f"nothing of {delivery.case} was exported, since {objection}")
                else:
                    record.notes.append(
                        _write(source, folder, delivery, vouching) + "".join(_remarks(delivery, source, vouching))
                    )


def _objections(vouching: Sequence[Sequence[Result]]) -> Iterator[str]:
    for results in vouching:
        for result in results:
            if result.outcome in ("failed", "inconclusive", "unsupported"):
                state = "failed" if result.outcome == "failed" else f"is {result.outcome}"
                yield f"{result.check} of {result.case} {state}"
            if result.agreement and result.agreement.unread_count:
                yield "some of its inputs could not be checked: mend or remove those files"
        if not any(result.ran and result.budget_used is not None for result in results):
            yield f"no output of {results[0].case} was compared with Paddle's"


def _deployed(target: OnnxTarget, converted: bytes, precision: Precision) -> tuple[bytes, Ports]:
    """In a worker, return the ONNX file and its inputs and outputs."""
    model = target.for_deployment(converted, precision)
    return model.SerializeToString(), ports_of(model)


def _write(run: CaseRun, folder: Path, delivery: Delivery, vouching: Sequence[Sequence[Result]]) -> str:
    assert isinstance(run.target, OnnxTarget)
    content, ports = run.builder.call(_deployed, run.target, run.converted, run.precision)
    files, names = {ONNX: content}, []
    note = f"exported {folder / ONNX}"
    try:
        [step, *others] = Plan.unpack(run.built.saved).steps
    except CheckError as error:
        note += f", but no engine: {str(error).splitlines()[0]}"
    else:
        if others or not isinstance(step, EngineStep):
            note += ", but no engine: this TensorRT does not take its plugins, so they were hosted"
        else:
            files[ENGINE] = step.engine
            note += f" and {folder / ENGINE}"
        if names := sorted({payload.name for payload in run.built.payloads}):
            note += f". They need the plugins {', '.join(names)}"
            note += ". `conformance build-plugins` compiles DCNv2 into a library" if "DCNv2" in names else ""
    results = [result for each in vouching for result in each]
    files[DESCRIPTION] = description(run, ports, results, delivery.preprocessing(), names, ENGINE in files)
    outputs.write_files(folder, files, kinds.EXPORT)
    for name in _FILES:
        outputs.remove(outputs.previous(folder / name), kinds.EXPORT)
    return f"{note}. {folder / DESCRIPTION} says how to run and rebuild it"


def _remarks(delivery: Delivery, source: CaseRun, vouching: Sequence[Sequence[Result]]) -> Iterator[str]:
    results = [result for each in vouching for result in each]
    if delivery.source != delivery.case:
        yield f". It is a TF32 engine, checked as {delivery.source}: TensorRT-RTX gives true fp32 only in a process"
        yield f" that sets {TF32_VARIABLE}=0"
    if setting := os.environ.get(TF32_VARIABLE):
        yield f". It starts only where {TF32_VARIABLE}={setting}, as it is here"
    if source.workers.machine.no_gpu:
        yield ". It has not run on a GPU"
    if rules := sorted({result.rule or "" for result in results if result.outcome == "known"}):
        yield f". It has the known failure {', '.join(rules)}"
