"""Runs a saved program in float64, with rounding errors added. Only the reference worker imports this module."""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from conformance.oracle import budget
from conformance.precision import Array, Precision, is_float
from conformance.program import pir
from conformance.program.flow import Flow, named
from conformance.program.model import Node, Value
from conformance.reference import tracing
from conformance.reference.traits import Traits, traits

_AMPLITUDE = "conformance_amplitude"
_UNKNOWN_TERMS = 1024
_STAGE = 20
_TIE_BREAK = 1e-30


def moved(array: Array, error: float, random: np.random.Generator) -> Array:
    """Return a float array with each element multiplied by a random factor within `1 ± error`."""
    return array + array * ((random.random(array.shape, np.float32) - 0.5) * (2 * error)) if error else array


class PerturbedProgram:
    def __init__(self, program: bytes, weights: Mapping[str, Array], precision: Precision) -> None:
        used = pir.parameters(program)
        self._program = program
        self._weights = {name: array for name, array in weights.items() if name in used}
        self._precision = precision
        self._prepare("float64")

    def run(self, feeds: Mapping[str, Array], amplitude: float = 0.0, seed: int = 0) -> list[Array]:
        """Return the outputs, with every weight and result perturbed by up to `amplitude` rounding errors."""
        try:
            return self._run(feeds, amplitude, seed)
        except (RuntimeError, NotImplementedError, ValueError) as error:  # one_hot, for one, gives only float32
            if self.computed_in != "float64" or "float64" not in str(error) or "kernel" not in str(error):
                raise
        self._prepare("float32")
        return self._run(feeds, amplitude, seed)

    def _prepare(self, dtype: str) -> None:
        self.computed_in, self._flow = dtype, Flow(pir.retyped(self._program, dtype))
        self._scope = paddle.static.Scope()
        self._stages: dict[bool, list[_Stage]] = {}

    def _run(self, feeds: Mapping[str, Array], amplitude: float, seed: int) -> list[Array]:
        random, flow = np.random.default_rng(seed), self._flow
        for name, array in self._weights.items():
            if is_float(array.dtype.name):
                array = moved(array.astype(self.computed_in), amplitude * self._precision.unit, random)
            self._scope.var(name).get_tensor().set(array, paddle.CPUPlace())
        values = {
            value: feeds[name].astype(self.computed_in) if is_float(feeds[name].dtype.name) else feeds[name]
            for name, value in flow.feeds.items()
        }
        stages = self._staged(bool(amplitude))
        paddle.seed(seed % 2**31)
        with tracing.static():
            for stage in stages:
                given = {name: values[value] for name, value in stage.inputs.items()}
                given |= {_AMPLITUDE: np.array(amplitude, self.computed_in)} if amplitude else {}
                results = stage.executor.run(stage.program, given, stage.fetched, scope=self._scope)
                values.update(zip(stage.outputs, map(np.array, results), strict=True))
                values = {value: values[value] for value in stage.kept}
        return [values[value] for value in flow.fetches]

    def _staged(self, perturbed: bool) -> list["_Stage"]:
        """Cut the program into short stages, because Paddle's executor takes cubic time to plan a program."""
        if perturbed not in self._stages:
            flow, before, stages = self._flow, list(self._flow.feeds.values()), []
            for after in [*map(flow.live_after, list(flow.cuts())[_STAGE::_STAGE]), flow.fetches]:
                if outputs := [value for value in dict.fromkeys(after) if value not in before]:
                    read = {value for node in flow.needed(outputs, before) for value in node.operands}
                    stages.append(
                        self._stage(named(value for value in before if value in read), outputs, after, perturbed)
                    )
                before = after
            self._stages[perturbed] = stages
        return self._stages[perturbed]

    def _stage(self, inputs: dict[str, Value], outputs: list[Value], kept: list[Value], perturbed: bool) -> "_Stage":
        nodes = [(node, traits(node)) for node in self._flow.needed(outputs, inputs.values())]
        with tracing.static() as (program, _), tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.json").write_bytes(self._flow.part(outputs, inputs))
            paddle.base.core.deserialize_pir_program(f"{folder}/model.json", program)
            block = program.global_block()
            ops, fetches = block.ops[len(inputs) : -len(outputs)], block.ops[-len(outputs) :]
            if perturbed:
                paddle.pir.set_insertion_point(block.ops[0])
                amplitude = paddle.static.data(_AMPLITUDE, [], self.computed_in)
                for op, (node, of_op) in zip(ops, nodes, strict=True):
                    self._add_noise(op, node, of_op, amplitude)
                paddle.pir.reset_insertion_point_to_end()
            fetched = [op.operand_source(0) for op in fetches]
            for op in fetches:
                block.remove_op(op)
        return _Stage(program, paddle.static.Executor(paddle.CPUPlace()), inputs, outputs, fetched, kept)

    def _add_noise(self, op: Any, node: Node, of_op: Traits, amplitude: Any) -> None:
        """Insert noise after each float result of Paddle's `op`. `node` is the same op in the parsed program."""
        if of_op.picks == "rows" and self._flow.is_float_data(node.inputs[0]):
            paddle.pir.set_insertion_point(op)
            scores = op.operand_source(0)  # the order of equal scores is not specified, so it must vary too
            untied = scores * (1 + self._noise(scores) * (amplitude * self._precision.unit / 2))
            op.operand(0).set_source(untied + self._noise(scores) * (amplitude * _TIE_BREAK))
        if not of_op.rounds:
            return
        for value, parsed in zip(op.results(), node.outputs, strict=True):
            # Floats that come from shapes alone may be sizes, which must stay exact, or a table of positions.
            is_table = of_op.recorded and is_float(parsed.dtype) and parsed.rank >= 2
            if (self._flow.is_float_data(parsed) or is_table) and (users := value.all_used_ops()):
                paddle.pir.set_insertion_point_after(op)
                perturbed = self._rounded(value, op, node, of_op, amplitude)
                for operand in (operand for user in users for operand in user.operands()):
                    if operand.source().is_same(value):
                        operand.set_source(perturbed)

    def _rounded(self, value: Any, op: Any, node: Node, of_op: Traits, amplitude: Any) -> Any:
        """Return one result of `op` with a random error."""
        share, noise = self._precision.unit, self._noise(value)
        if of_op.sums and not of_op.multiplies:
            share += budget.Arithmetic(self._precision, _reduced(node)).accumulation / budget.SIGMAS
        if not (of_op.multiplies or of_op.samples):
            return value * (noise * (amplitude * share) + 1)
        size = value.abs() * share
        if of_op.samples:  # a position that is off by a rounding takes in that share of a neighbour
            extent = paddle.shape(op.operand_source(0))[1:].max().astype(self.computed_in)
            slip = extent * budget.FP32.unit
            size = size + value.square().mean().sqrt() * (2 * slip)
            for axis in range(1, value.ndim):  # a whole row or column shares its position, and so its error
                along = [paddle.shape(value)[axis] if other == axis else 1 for other in range(value.ndim)]
                value = value * (paddle.uniform(along, self.computed_in, -1.0, 1.0) * (amplitude * slip) + 1)
        if of_op.multiplies:
            terms, partial_squared = self._products(value, op, node)
            sums = budget.Arithmetic(self._precision, terms, budget.default_accumulator(self._precision))
            size = size + (partial_squared + value * value).sqrt() * (sums.accumulation / budget.SIGMAS / 2**0.5)
            # Truncation errs toward zero in every element alike, and so adds up from layer to layer.
            value = value * (1 - amplitude * (sums.truncation / 2))
        return value + noise * amplitude * size

    def _noise(self, like: Any) -> Any:
        return paddle.uniform(paddle.shape(like), self.computed_in, -1.0, 1.0)

    def _products(self, value: Any, op: Any, node: Node) -> tuple[Any, Any]:
        """Return the length of the op's sums of products, and the square of the typical partial sum.

        That size is taken for each column or output channel, so that large ones do not make small ones noisy.
        """
        x = op.operand_source(0)
        if "conv" in node.kind:
            weight = op.operand_source(2 if "deformable" in node.kind else 1)
            if "transpose" not in node.kind and min(weight.shape) > 0:
                channels_last = node.attributes.get("data_format", "NCHW").endswith("C")
                norms = weight.square().sum(list(range(1, weight.ndim)))
                norms = norms.reshape([-1] if channels_last else [-1] + [1] * (weight.ndim - 2))
                return math.prod(weight.shape[1:]), norms * x.square().mean()
            terms = math.prod(weight.shape[2:]) * weight.shape[0] // node["groups"]
            return terms if terms > 0 else _UNKNOWN_TERMS, value.square().mean()
        if node.kind in ("matmul", "bmm"):
            y = op.operand_source(1)
            turn_x, turn_y = (node.attributes.get(name, False) for name in ("transpose_x", "transpose_y"))
            terms = paddle.shape(y)[-1 if turn_y else -2].astype(self.computed_in)
            return terms, paddle.matmul(x.square(), y.square(), turn_x, turn_y)
        return _UNKNOWN_TERMS, value.square().mean()


class _Stage(NamedTuple):
    program: Any
    executor: Any
    inputs: dict[str, Value]
    outputs: list[Value]
    fetched: list[Any]
    kept: list[Value]
    """The values that later stages read."""


def _reduced(node: Node) -> int:
    """Return the largest number of elements that an op which sums, but does not multiply, adds up."""
    shape, result = node.operands[0].shape, node.outputs[0].shape
    if "begin_norm_axis" in node.attributes:
        shape = shape[node["begin_norm_axis"] :]
    elif shape == result and shape and isinstance(node.attributes.get("axis"), int):
        shape = (shape[node["axis"]],)
    elif -1 not in shape and shape != result:
        shape = (math.prod(shape) // max(math.prod(result), 1),)
    return _UNKNOWN_TERMS if -1 in shape else min(math.prod(shape), 8 * _UNKNOWN_TERMS)
