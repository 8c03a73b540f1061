"""Judges DCNv2 as Paddle's own test does, and exits with 3 if that finds a fault.

Each case runs at one shape, against fixed tolerances, and a reloaded engine's output is thrown away. With no GPU,
ONNX Runtime stands in for the engine, as it does in the suite's `convert` check.
"""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from conformance.cases import catalog
from conformance.cases.case import Case
from conformance.errors import Finding, InvalidProgram, Unsupported
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.stages.workers import Workers
from conformance.system import folders
from conformance.targets import onnx_cpu
from conformance.targets.builtin import Builtin

RECORD = Path(__file__).with_name("baseline")
TOLERANCES = {"fp32": 1e-5, "fp16": 1e-2}


def passes(case_run: CaseRun) -> bool:
    point = next(each for each in case_run.reference.points if each.name == "opt")
    saved, target, feeds = case_run.built.saved, case_run.target, [point.feeds]
    if case_run.workers.machine.no_gpu:
        case_run.builder.call(_load_payloads, case_run.built.payloads)
        [[output]], _ = case_run.builder.call(onnx_cpu.evaluate, case_run.converted, feeds)
    else:
        [[output]] = case_run.builder.call(in_worker.run, target, saved, feeds).outputs
    [expected], tolerance = point.outputs, TOLERANCES[case_run.precision.name]
    found = output.astype(float).ravel()[slice(None) if expected.indices is None else expected.indices]
    return output.shape == expected.shape and np.allclose(found, expected.values, tolerance, tolerance)


def _load_payloads(payloads: Sequence[Any]) -> None:
    from conformance.runtime import host

    for payload in payloads:
        host.from_payload(payload)


def main(routes: list[str], bundle: str | None) -> int:
    plugins = folders.discover([RECORD])
    store = Bundle(Path(bundle)) if bundle else PaddleStore(plugins, 0, 300)
    with contextlib.closing(Workers(store, 300)) as workers:
        configs = catalog.load(plugins).subjects("paddles_own").values()
        try:
            return int(not all(passes(CaseRun(workers, Builtin(plugins), Case(c, r))) for r in routes for c in configs))
        except (Finding, InvalidProgram, Unsupported):  # not `NotRun`, which says nothing of the fault
            return 1


if __name__ == "__main__":
    from benchmarks.defects import paddles_method  # a worker cannot import `__main__`

    sys.exit(3 * paddles_method.main(sys.argv[1].split(","), next(iter(sys.argv[2:]), None)))
