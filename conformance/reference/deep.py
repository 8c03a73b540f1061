"""The reference of a saved program with many ops. Only the reference worker imports this module.

Paddle runs the program in float64. It then runs it again and again with every weight and every op's result moved by a
rounding error, so the budget follows how this very model passes errors on. docs/budget.md has the method.
"""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import paddle

from conformance import limits
from conformance.matrix.point import Point
from conformance.matrix.values import seed_of
from conformance.oracle import budget
from conformance.oracle.expected import Expected
from conformance.precision import Array, Precision, is_float
from conformance.program import pir
from conformance.program.flow import Flow, named
from conformance.program.model import Node, Value
from conformance.reference import tracing
from conformance.reference.data import Reference

PERTURBED_RUNS = 8
MOST_PERTURBED_RUNS = 32
_UNEVEN = 8
"""Where some elements move this many times as far as the typical one, eight runs say too little about them."""
_MANY = 2**23
"""The further runs of outputs with more elements would not fit into memory."""

_AMPLITUDE = "conformance_amplitude"
_UNKNOWN_TERMS = 1024
_STAGE = 20
_ROUND_NOTHING = {
    *("assign", "concat", "expand", "flatten", "flip", "gather", "nearest_interp", "pad3d", "relu", "relu6"),
    *("reshape", "slice", "split", "split_with_num", "squeeze", "stack", "tile", "transpose", "unsqueeze"),
}
_REDUCTIONS = {"group_norm", "instance_norm", "layer_norm", "mean", "p_norm", "pool2d", "pool3d", "softmax", "sum"}
_DISCONTINUOUS = {
    "ceil",
    "floor",
    "floor_divide",
    "grid_sample",
    "remainder",
    "round",
    "sign",
    "thresholded_relu",
    "yolo_box",
}
"""Beside these, every op that turns floats into integers or booleans is discontinuous."""


class Model:
    def __init__(self, program: bytes, weights: Mapping[str, Array], precision: Precision) -> None:
        self._program, self._weights, self._precision = program, weights, precision
        self._prepare("float64")

    def run(self, feeds: Mapping[str, Array], amplitude: float = 0.0, seed: int = 0) -> list[Array]:
        """Return the outputs, with every input, weight and result perturbed by up to `amplitude` rounding errors."""
        try:
            return self._run(feeds, amplitude, seed)
        except (RuntimeError, NotImplementedError, ValueError) as error:  # one_hot, for one, gives only float32
            if self.computed_in != "float64" or "float64" not in str(error) or "kernel" not in str(error):
                raise
        self._prepare("float32")
        return self._run(feeds, amplitude, seed)

    def expectations(self, feeds: Mapping[str, Array], seed: int) -> list[Expected]:
        exact, discontinuous = self.run(feeds), _has_discontinuity(self._flow)
        for index, output in enumerate(exact):
            limits.check_tensor(f"output {index}", output.shape)
        # A reference in float32 has an error of its own, as large as that of an fp32 engine.
        scale = 2.0 if self.computed_in == "float32" and self._precision is budget.FP32 else 1.0
        amplitudes = (
            [scale * budget.DISCONTINUITY_PROBE, -scale * budget.DISCONTINUITY_PROBE] if discontinuous else [scale]
        )
        runs: list[list[list[Array]]] = []
        for count in (PERTURBED_RUNS, MOST_PERTURBED_RUNS):
            runs += [[self.run(feeds, each, seed_of(seed, n)) for each in amplitudes] for n in range(len(runs), count)]
            found = [
                self._measure(output, [[each[i] for each in run] for run in runs]) for i, output in enumerate(exact)
            ]
            if discontinuous or sum(each.size for each in exact) > _MANY or not any(map(_is_uneven, found)):
                break
        return found

    def _measure(self, exact: Array, runs: list[list[Array]]) -> Expected:
        runs = [[each if each.shape == exact.shape else exact for each in run] for run in runs]
        if len(runs[0]) == 2:
            return budget.measure_discontinuous(exact, [(up, down) for up, down in runs], self._precision)
        if is_float(exact.dtype.name):
            return budget.measure(exact, [run[0] for run in runs], runs[0][0], self._precision)
        return Expected(exact.shape, exact.dtype.name, exact.ravel())

    def _prepare(self, dtype: str) -> None:
        self.computed_in, self._flow = dtype, Flow(pir.retyped(self._program, dtype))
        self._scope = paddle.static.Scope()
        self._stages: dict[bool, list[_Stage]] = {}

    def _run(self, feeds: Mapping[str, Array], amplitude: float, seed: int) -> list[Array]:
        random, flow = np.random.default_rng(seed), self._flow

        def moved(array: Array) -> Array:
            if not is_float(array.dtype.name):
                return array
            result = array.astype(self.computed_in)
            if amplitude:
                result += result * (
                    (random.random(array.shape, np.float32) - 0.5) * (2 * amplitude * self._precision.unit)
                )
            return result

        for name, array in self._weights.items():
            self._scope.var(name).get_tensor().set(moved(array), paddle.CPUPlace())
        values = {value: moved(feeds[name]) for name, value in flow.feeds.items()}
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
        with tracing.static() as (program, _), tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.json").write_bytes(self._flow.part(outputs, inputs))
            paddle.base.core.deserialize_pir_program(f"{folder}/model.json", program)
            block = program.global_block()
            ops, fetches = block.ops[len(inputs) : -len(outputs)], block.ops[-len(outputs) :]
            if perturbed:
                paddle.pir.set_insertion_point(block.ops[0])
                amplitude = paddle.static.data(_AMPLITUDE, [], self.computed_in)
                for op, node in zip(ops, self._flow.needed(outputs, inputs.values()), strict=True):
                    self._add_noise(op, node, amplitude)
                paddle.pir.reset_insertion_point_to_end()
            fetched = [op.operand_source(0) for op in fetches]
            for op in fetches:
                block.remove_op(op)
        return _Stage(program, paddle.static.Executor(paddle.CPUPlace()), inputs, outputs, fetched, kept)

    def _add_noise(self, op: Any, node: Node, amplitude: Any) -> None:
        """Insert noise after each float result of Paddle's `op`. `node` is the same op in the parsed program."""
        if node.kind.rstrip("_") in _ROUND_NOTHING:
            return
        for value, parsed in zip(op.results(), node.outputs, strict=True):
            if self._flow.is_float_data(parsed) and (users := value.all_used_ops()):
                paddle.pir.set_insertion_point_after(op)
                moved = self._perturbed(value, amplitude, _terms(node), _reduced(node))
                for operand in (operand for user in users for operand in user.operands()):
                    if operand.source().is_same(value):
                        operand.set_source(moved)

    def _perturbed(self, value: Any, amplitude: Any, terms: int, reduced: int) -> Any:
        noise = paddle.uniform(paddle.shape(value), self.computed_in, -1.0, 1.0)
        if not terms:
            share = self._precision.unit + budget.Arithmetic(self._precision, reduced).accumulation / budget.SIGMAS
            return value * (noise * (amplitude * share) + 1)
        sums = budget.Arithmetic(self._precision, terms, budget.default_accumulator(self._precision))
        summing = value.square().mean().sqrt() * (sums.accumulation / budget.SIGMAS)
        # Truncation errs toward zero in every element alike, and so adds up from layer to layer.
        shrunk = value * (1 - amplitude * (sums.truncation / 2))
        return shrunk + noise * amplitude * (value.abs() * self._precision.unit + summing)


class _Stage(NamedTuple):
    program: Any
    executor: Any
    inputs: dict[str, Value]
    outputs: list[Value]
    fetched: list[Any]
    kept: list[Value]
    """The values that later stages read."""


def answers(
    program: bytes, weights: Mapping[str, Array], precision: Precision, runs: list[Mapping[str, Array]], seed: int
) -> bytes:
    """Return a packed reference that holds only the outputs of each run."""
    model = Model(program, weights, precision)
    points = [Point("", [], model.expectations(feeds, seed)) for feeds in runs]
    return Reference(b"", [], points, 0, model.computed_in).pack()


def _terms(node: Node) -> int:
    """Return the length of the op's sums of products, or 0 if it has none."""
    if "conv" not in node.kind and node.kind not in ("matmul", "bmm"):
        return 0
    shape = node.inputs[2 if node.kind == "deformable_conv" else 1].shape
    if "conv" in node.kind:
        length = math.prod(shape[2:]) * (shape[0] // node["groups"] if "transpose" in node.kind else shape[1])
    else:
        length = shape[-1 if node.attributes.get("transpose_y") or len(shape) == 1 else -2]
    return length if length > 0 else _UNKNOWN_TERMS


def _reduced(node: Node) -> int:
    """Return the largest number of elements that a reduction sums, or 0 if the op is not one."""
    if node.kind not in _REDUCTIONS:
        return 0
    shape = node.inputs[0].shape
    if node.kind == "softmax" and shape:
        shape = [shape[node["axis"]]]
    elif node.kind == "layer_norm":
        shape = shape[node["begin_norm_axis"] :]
    elif -1 not in shape and "_norm" not in node.kind:
        shape = [math.prod(shape) // max(math.prod(node.outputs[0].shape), 1)]
    return _UNKNOWN_TERMS if -1 in shape else min(math.prod(shape), 8 * _UNKNOWN_TERMS)


def _has_discontinuity(flow: Flow) -> bool:
    for at, node in enumerate(flow.nodes):
        if any(map(flow.is_float_data, node.operands)):
            results = [value for value in flow.used_results(at) if value in flow.data and value.dtype]
            if node.kind.rstrip("_") in _DISCONTINUOUS or not all(is_float(value.dtype) for value in results):
                return True
    return False


def _is_uneven(expected: Expected) -> bool:
    if expected.spread is None or not expected.spread.size:
        return False
    return float(expected.spread.max()) > _UNEVEN * budget.rms(expected.spread)
