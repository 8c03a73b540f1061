"""Lets ONNX Runtime stand in for Paddle, so that a GPU host with no Paddle can look for smaller failing programs.

What it finds is only a proposal. It counts once it has failed against Paddle's reference too.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from conformance.cases.point import FedProgram, Point
from conformance.errors import CheckError, Finding
from conformance.oracle import budget
from conformance.oracle.expected import Expected
from conformance.precision import Array, Precision, Shape, is_float
from conformance.program.flow import Flow
from conformance.reference.data import Reference
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.system.workers import Worker
from conformance.targets.base import Source
from conformance.targets.builtin import Builtin

Runs = Sequence[Mapping[str, Array]]
_LEAST_SPREAD = 4e-6
"""Relative to an output's RMS. ONNX Runtime computes in fp32, so it cannot show a smaller error."""


class StandIn:
    """Runs a program as our own converters write it in fp32."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker

    def outputs(self, program: bytes, weights: Mapping[str, Array], runs: Runs) -> list[list[Array]]:
        try:
            return self._worker.call(_evaluate, program, weights, runs)
        except CheckError as error:
            raise Finding("reference", f"ONNX Runtime cannot stand in for Paddle: {error}") from None

    def shapes(self, program: bytes, weights: Mapping[str, Array], runs: Runs) -> dict[int, list[Shape]]:
        flow = Flow(program)
        read = dict.fromkeys([*(value for node in flow.nodes for value in node.operands), *flow.fetches])
        values = [value for value in read if value.dtype and value in flow.varying]
        by_run = self.outputs(flow.part(values, flow.feeds), weights, runs)
        return {value.number: [arrays[at].shape for arrays in by_run] for at, value in enumerate(values)}

    def trial(self, run: CaseRun, subject: FedProgram) -> CaseRun:
        """Return a run of the program against a reference with one wide budget for all elements of an output."""
        weights = {tensor.name: tensor.array for tensor in subject.weights}
        by_run = self.outputs(subject.program, weights, [point.feeds for point in subject.points])
        points = [
            Point(point.name, point.inputs, [_roughly(array, run.precision) for array in arrays])
            for point, arrays in zip(subject.points, by_run, strict=True)
        ]
        return run.trial(subject, Reference(subject.program, subject.weights, points, 0, "float32"))


def _roughly(output: Array, precision: Precision) -> Expected:
    if not is_float(output.dtype.name):
        return Expected(output.shape, output.dtype.name, output.ravel())
    share = max(precision.unit / 2, _LEAST_SPREAD)
    spread = np.full(output.size, share * budget.rms(budget.finite(output)))
    return Expected(output.shape, precision.storage, output.ravel(), spread, lean=2 * share)


def _evaluate(program: bytes, weights: Mapping[str, Array], runs: Runs) -> list[list[Array]]:
    target = Builtin(folders.discover())
    return target.evaluate(target.convert(Source(program, weights, {}, {}, budget.FP32, None, ("model",))), runs)[0]
