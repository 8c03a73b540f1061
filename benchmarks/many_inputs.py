"""Measures what each further input costs in fp16, beside one run of Paddle and one of the converted graph.

    python -m benchmarks.many_inputs MODEL FOLDER

It checks the folder's files, and then ten times as many. It needs no GPU: ONNX Runtime stands in for the engine.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.machine import usage
from conformance.precision import Array
from conformance.reference.in_paddle import predicting
from conformance.reference.store import PaddleStore
from conformance.run.models.preparing import PreparedModels
from conformance.run.session import Session
from conformance.run.settings import Settings
from conformance.targets import onnx_cpu

COPIES = (1, 10)
TIMED = 50


def seconds_of_runs(
    program: bytes, weights: Mapping[str, Array], graph: bytes, runs: Sequence[predicting.Feeds]
) -> float:
    """In Paddle's worker, return the processor time of one run of its predictor and one of the graph."""
    both = predicting.predictor(program, weights, "onednn"), onnx_cpu.opened(graph)[0]
    for run in both:
        run(runs[0])
    start = time.process_time()
    for run in both:
        for feeds in runs:
            run(feeds)
    return (time.process_time() - start) / len(runs)


def by_hand(model: Path, files: Path) -> float:
    from benchmarks.many_inputs import seconds_of_runs  # a worker cannot find it in `__main__`

    selection = PreparedModels(Settings.of_models([model], dtypes=["fp16"], inputs=[files], checks=["convert"]))
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Session(selection, Path(folder))) as session:
        run, store = session.case_run(selection.jobs[0]), session.workers.store
        data = run.case.subject.data  # type: ignore[attr-defined]
        assert isinstance(store, PaddleStore)
        runs = [data.point(name).feeds for name in data.names[:TIMED]]
        return store.call(seconds_of_runs, *run.saved.for_paddle()[:2], run.converted, runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    model, files = arguments.model.absolute(), sorted(arguments.folder.absolute().iterdir())
    used = []
    for copies in COPIES:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "inputs").mkdir()
            for name, file in ((f"{copy}_{file.name}", file) for copy in range(copies) for file in files):
                Path(folder, "inputs", name).symlink_to(file)
            words = ["-m", "conformance", "check", str(model), "--dtype=fp16", "--inputs=inputs", "--checks=convert"]
            used.append(usage([sys.executable, *words], Path(folder), {"CONFORMANCE_CACHE": folder}))
        print(f"{copies * len(files)} inputs: {used[-1].seconds:.0f} s, {used[-1].gigabytes:.2f} GB", flush=True)
    each = (used[1].seconds - used[0].seconds) / (len(files) * (COPIES[1] - COPIES[0]))
    least = by_hand(model, arguments.folder)
    print(f"each further input: {1000 * each:.1f} ms, which is {each / least:.2f} times {1000 * least:.1f} ms")


if __name__ == "__main__":
    main()
