"""Shows a saved program's outputs, and the shapes of its inner values."""

from collections.abc import Mapping, Sequence

from conformance.oracle.sketch import Sketch
from conformance.precision import Array, Shape
from conformance.program.flow import Flow
from conformance.program.model import Node
from conformance.reference.in_paddle.interpreter import Compute, Interpreter
from conformance.reference.in_paddle.one_op import Data

Runs = Sequence[Mapping[str, Array]]


def outputs(program: bytes, weights: Mapping[str, Array], runs: Runs) -> list[list[Array]]:
    """Return Paddle's own outputs in each run."""
    return list(map(Interpreter(Flow(program), weights).run, runs))


def shapes(program: bytes, weights: Mapping[str, Array], runs: Runs) -> dict[int, list[Shape]]:
    """Return the shape in each run of each tensor that is not constant or in a nested block, by its number."""
    flow = Flow(program)
    outermost = {value for node in flow.nodes for value in node.outputs} & flow.varying
    seen: dict[int, list[Shape]] = {}

    def note(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
        results = compute(operands)
        for value, result in zip(node.outputs, results, strict=True):
            if value in outermost and not isinstance(result, list):
                seen.setdefault(value.number, []).append(result.shape)
        return results

    interpreter = Interpreter(flow, weights)
    for feeds in runs:
        interpreter.run(feeds, note)
    return seen


def sketches(program: bytes, weights: Mapping[str, Array], runs: Runs) -> dict[int, Sketch]:
    """Return a sketch, in the first run, of each tensor of the outermost block that depends on the data."""
    flow = Flow(program)
    outermost = {value for node in flow.nodes for value in node.outputs} & flow.data
    seen: dict[int, Sketch] = {}

    def note(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
        results = compute(operands)
        for value, result in zip(node.outputs, results, strict=True):
            if value in outermost and value.dtype and not isinstance(result, list):
                seen[value.number] = Sketch.of(result)
        return results

    Interpreter(flow, weights).run(runs[0], note)
    return seen
