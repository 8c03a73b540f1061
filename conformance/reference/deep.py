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
from conformance.matrix.values import seed_of
from conformance.precision import Array, Precision, is_float
from conformance.reference import budget, pir, tracing
from conformance.reference.data import Expected, Point, Reference
from conformance.reference.flow import Flow, named

SHAKES, MOST_SHAKES = 8, 32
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
_JUMPS = {"ceil", "floor", "floor_divide", "grid_sample", "remainder", "round", "sign", "thresholded_relu", "yolo_box"}
"""Beside these, every op that makes integers or truth values of floats can jump."""


class Model:
    def __init__(self, program: bytes, weights: Mapping[str, Array], precision: Precision) -> None:
        self._program, self._weights, self._precision = program, weights, precision
        self._prepare("float64")

    def run(self, feeds: Mapping[str, Array], amplitude: float = 0.0, seed: int = 0) -> list[Array]:
        """The outputs, with everything moved by up to `amplitude` rounding errors."""
        try:
            return self._run(feeds, amplitude, seed)
        except (RuntimeError, NotImplementedError) as error:
            if self.computed_in != "float64" or "float64" not in str(error) or "kernel" not in str(error):
                raise
        self._prepare("float32")
        return self._run(feeds, amplitude, seed)

    def expectations(self, feeds: Mapping[str, Array], seed: int) -> list[Expected]:
        exact, jumps = self.run(feeds), _can_jump(self._flow)
        for index, output in enumerate(exact):
            limits.check_tensor(f"output {index}", output.shape)
        # A reference in float32 has an error of its own, as large as that of an fp32 engine.
        scale = 2.0 if self.computed_in == "float32" and self._precision is budget.FP32 else 1.0
        amplitudes = [scale * budget.JUMP_SHAKE, -scale * budget.JUMP_SHAKE] if jumps else [scale]
        runs: list[list[list[Array]]] = []
        for count in (SHAKES, MOST_SHAKES):
            runs += [[self.run(feeds, each, seed_of(seed, n)) for each in amplitudes] for n in range(len(runs), count)]
            found = [
                self._measure(output, [[each[i] for each in run] for run in runs]) for i, output in enumerate(exact)
            ]
            if jumps or sum(each.size for each in exact) > _MANY or not any(map(_is_uneven, found)):
                break
        return found

    def _measure(self, exact: Array, runs: list[list[Array]]) -> Expected:
        runs = [[each if each.shape == exact.shape else exact for each in run] for run in runs]
        if len(runs[0]) == 2:
            return budget.measure_jumps(exact, [(up, down) for up, down in runs], self._precision)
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
        values = {number: moved(feeds[name]) for name, number in flow.feeds.items()}
        stages = self._staged(bool(amplitude))
        paddle.seed(seed % 2**31)
        with tracing.static():
            for stage in stages:
                given = {name: values[number] for name, number in stage.inputs.items()}
                given |= {_AMPLITUDE: np.array(amplitude, self.computed_in)} if amplitude else {}
                results = stage.executor.run(stage.program, given, stage.fetched, scope=self._scope)
                values.update(zip(stage.outputs, map(np.array, results), strict=True))
                values = {number: values[number] for number in stage.kept}
        return [values[number] for number in flow.fetches]

    def _staged(self, shaken: bool) -> list["_Stage"]:
        """The time that Paddle's executor takes to plan a program grows with the cube of its length."""
        if shaken not in self._stages:
            flow, before, stages = self._flow, list(self._flow.feeds.values()), []
            for after in [*map(flow.pending, list(flow.cuts())[_STAGE::_STAGE]), flow.fetches]:
                if outputs := [number for number in dict.fromkeys(after) if number not in before]:
                    read = {number for op in flow.needed(outputs, before) for number in pir.operands_of(op)}
                    stages.append(self._stage(named(read.intersection(before)), outputs, after, shaken))
                before = after
            self._stages[shaken] = stages
        return self._stages[shaken]

    def _stage(self, inputs: dict[str, int], outputs: list[int], kept: list[int], shaken: bool) -> "_Stage":
        with tracing.static() as (program, _), tempfile.TemporaryDirectory() as folder:
            Path(folder, "model.json").write_bytes(self._flow.part(outputs, inputs))
            paddle.base.core.deserialize_pir_program(f"{folder}/model.json", program)
            block = program.global_block()
            ops, fetches = block.ops[len(inputs) : -len(outputs)], block.ops[-len(outputs) :]
            if shaken:
                paddle.pir.set_insertion_point(block.ops[0])
                amplitude = paddle.static.data(_AMPLITUDE, [], self.computed_in)
                for op, saved in zip(ops, self._flow.needed(outputs, inputs.values()), strict=True):
                    self._add_noise(op, saved, amplitude)
                paddle.pir.reset_insertion_point_to_end()
            fetched = [op.operand_source(0) for op in fetches]
            for op in fetches:
                block.remove_op(op)
        return _Stage(program, paddle.static.Executor(paddle.CPUPlace()), inputs, outputs, fetched, kept)

    def _add_noise(self, op: Any, saved: pir.Op, amplitude: Any) -> None:
        if pir.kind_of(saved).rstrip("_") in _ROUND_NOTHING:
            return
        for value, number in zip(op.results(), (each["%"] for each in pir.results_of(saved)), strict=True):
            if number in self._flow.data and _holds_floats(self._flow, number) and (users := value.all_used_ops()):
                paddle.pir.set_insertion_point_after(op)
                moved = self._shaken(value, amplitude, _terms(self._flow, saved), _reduced(self._flow, saved))
                for operand in (operand for user in users for operand in user.operands()):
                    if operand.source().is_same(value):
                        operand.set_source(moved)

    def _shaken(self, value: Any, amplitude: Any, terms: int, reduced: int) -> Any:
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
    inputs: dict[str, int]
    outputs: list[int]
    fetched: list[Any]
    kept: list[int]
    """All that later stages read."""


def answers(
    program: bytes, weights: Mapping[str, Array], precision: Precision, runs: list[Mapping[str, Array]], seed: int
) -> bytes:
    """A packed reference that holds only the outputs of each run."""
    model = Model(program, weights, precision)
    points = [Point("", [], model.expectations(feeds, seed)) for feeds in runs]
    return Reference(b"", [], points, 0, model.computed_in).pack()


def _terms(flow: Flow, op: pir.Op) -> int:
    """The length of the op's sums of products."""
    kind, attributes = pir.kind_of(op), pir.attributes_of(op)
    if "conv" not in kind and kind not in ("matmul", "bmm"):
        return 0
    shape = flow.type_of(pir.operands_of(op)[2 if kind == "deformable_conv" else 1])[1]
    if "conv" in kind:
        length = math.prod(shape[2:]) * (shape[0] // attributes["groups"] if "transpose" in kind else shape[1])
    else:
        length = shape[-1 if attributes.get("transpose_y") or len(shape) == 1 else -2]
    return length if length > 0 else _UNKNOWN_TERMS


def _reduced(flow: Flow, op: pir.Op) -> int:
    """For an op that sums along axes, the most elements that one of its sums can have."""
    if (kind := pir.kind_of(op)) not in _REDUCTIONS:
        return 0
    shape, attributes = flow.type_of(pir.operands_of(op)[0])[1], pir.attributes_of(op)
    if kind == "softmax" and shape:
        shape = [shape[attributes["axis"]]]
    elif kind == "layer_norm":
        shape = shape[attributes["begin_norm_axis"] :]
    else:
        sizes = math.prod(shape), math.prod(flow.type_of(op["O"][0]["%"])[1])
        shape = [-1 if -1 in shape else sizes[0] // max(sizes[1] if "_norm" not in kind else 1, 1)]
    return _UNKNOWN_TERMS if -1 in shape else min(math.prod(shape), 8 * _UNKNOWN_TERMS)


def _holds_floats(flow: Flow, number: int) -> bool:
    return is_float((flow.type_of(number) or [""])[0])


def _can_jump(flow: Flow) -> bool:
    for at, op in enumerate(flow.ops):
        if any(number in flow.data and _holds_floats(flow, number) for number in pir.operands_of(op)):
            results = [number for number in flow.used_results(at) if number in flow.data and flow.type_of(number)]
            if pir.kind_of(op).rstrip("_") in _JUMPS or not all(_holds_floats(flow, each) for each in results):
                return True
    return False


def _is_uneven(expected: Expected) -> bool:
    if expected.spread is None or not expected.spread.size:
        return False
    return float(expected.spread.max()) > _UNEVEN * budget.rms(expected.spread)
