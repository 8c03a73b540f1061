"""Measures which errors the budget catches in saved models. It needs no GPU: ONNX Runtime stands in for the engine.

    python -m benchmarks.power MODEL... [--layers N] [--seed N]

Each model's folder holds its inputs as `in.npz`. The first test scales one channel or column of one output at a time,
by 5% in fp16 and by 0.1% in fp32. The second scales the weights of one layer at a time, by 2% in fp16.
"""

import argparse
import contextlib
import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from conformance.checks.registry import perform
from conformance.oracle.compare import compare
from conformance.precision import Array, is_float
from conformance.run.models.preparing import PreparedModels
from conformance.run.session import Session
from conformance.run.settings import Settings
from conformance.stages.case_run import CaseRun
from conformance.targets.builtin import Builtin

COLUMN_ERRORS = {"fp32": 0.001, "fp16": 0.05}
WEIGHT_ERROR = 0.02


def case_runs(model: Path, dtypes: Sequence[str] = tuple(COLUMN_ERRORS), seed: int = 0) -> Iterator[CaseRun]:
    settings = Settings.of(paths=[model], dtypes=list(dtypes), inputs=[model / "in.npz"], checks=["convert"])
    selection = PreparedModels(settings.but(time_limit=3600, seed=seed))
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Session(selection, Path(folder))) as session:
        yield from map(session.case_run, selection.jobs)


def evaluate(run: CaseRun, weights: dict[str, Array]) -> list[Array]:
    """Return the outputs of the converted model, with `weights` in place of its own."""
    assert isinstance(run.target, Builtin)
    source = dataclasses.replace(run.source, weights={**run.source.weights, **weights})
    outputs, _ = run.builder.call(run.target.evaluate, run.builder.call(run.target.convert, source), run.feeds)
    return outputs[0]


def is_caught(run: CaseRun, outputs: Sequence[Array]) -> bool:
    return compare([outputs], run.reference.points, run.arithmetic).finding is not None


def column_errors(run: CaseRun, outputs: Sequence[Array], error: float) -> Iterator[bool]:
    """Yield whether it is caught, for the error in each channel or column that is not all zeros, in each direction."""
    for index, output in enumerate(outputs):
        if not is_float(output.dtype.name):
            continue
        axis = 1 if output.ndim >= 4 else output.ndim - 1
        for column in range(output.shape[axis]):
            for gain in (1 + error, 1 - error) if output.take(column, axis).any() else ():
                wrong = output.copy()
                np.moveaxis(wrong, axis, 0)[column] *= gain
                yield is_caught(run, [*outputs[:index], wrong, *outputs[index + 1 :]])


def weight_errors(run: CaseRun, count: int) -> Iterator[bool]:
    """Yield whether it is caught, for the error in each of `count` layers that are spread evenly over the model."""
    matrices = [(name, array) for name, array in run.source.weights.items() if array.ndim >= 2]
    for at in np.unique(np.linspace(0, len(matrices) - 1, count).round().astype(int)):
        name, array = matrices[at]
        yield is_caught(run, evaluate(run, {name: array * array.dtype.type(1 + WEIGHT_ERROR)}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--layers", type=int, default=8, help="how many layers to try in each model")
    parser.add_argument("--seed", type=int, default=0, help="seeds the perturbed runs that the budget comes from")
    arguments = parser.parse_args()
    print("| model | dtype | outcome | says that it sees, in a channel | column errors caught | layers caught |")
    print("| --- | --- | --- | --- | --- | --- |")
    for model in arguments.models:
        for run in case_runs(model, seed=arguments.seed):
            result, dtype = perform(run, "convert"), run.precision.name
            cells = [model.name, dtype, result.outcome]
            if result.outcome == "passed":
                columns = list(column_errors(run, evaluate(run, {}), COLUMN_ERRORS[dtype]))
                layers = list(weight_errors(run, arguments.layers)) if dtype == "fp16" else []
                cells.append(f"{result.visible_channel_error:.3%}" if result.visible_channel_error else "")
                cells += [f"{sum(caught)} of {len(caught)}" if caught else "" for caught in (columns, layers)]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
