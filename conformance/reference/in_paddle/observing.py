"""Shows a saved program's inner values and their shapes."""

from collections.abc import Mapping, Sequence

from conformance.oracle.budget import FP32
from conformance.precision import Array, Shape
from conformance.program.flow import Flow
from conformance.reference.in_paddle.perturbed import PerturbedProgram

Runs = Sequence[Mapping[str, Array]]


def outputs(program: bytes, weights: Mapping[str, Array], runs: Runs) -> list[list[Array]]:
    """Return Paddle's own outputs in each run."""
    exact = PerturbedProgram(program, weights, FP32)
    return [exact.run(feeds) for feeds in runs]


def shapes(program: bytes, weights: Mapping[str, Array], runs: Runs) -> dict[int, list[Shape]]:
    """Return the shape that each tensor outside a nested block has in each run, by its number."""
    flow = Flow(program)
    exact = PerturbedProgram(program, weights, FP32, every_cut=True)
    seen: dict[int, list[Shape]] = {}
    for feeds in runs:
        exact.run(feeds)
        for number, shape in exact.shapes.items():
            seen.setdefault(number, []).append(shape)
        for name, value in flow.feeds.items():
            seen.setdefault(value.number, []).append(feeds[name].shape)
    return seen
