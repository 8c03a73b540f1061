"""The reference of a saved program with many ops. Only the reference worker imports this module.

Paddle runs the program in float64. It then runs it again and again with every weight and every op's result moved by a
rounding error, so the budget follows how this very model passes errors on. docs/budget.md has the method.
"""

import math
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from conformance.precision import Array, Precision, is_float
from conformance.reference import budget, pir, tracing
from conformance.reference.data import Expected

SHAKES, MOST_SHAKES = 8, 32
_UNEVEN = 8
"""Where some elements move this many times as far as the typical one, eight runs say too little about them."""

_AMPLITUDE = "conformance_amplitude"
_UNKNOWN_TERMS = 1024
_ROUND_NOTHING = {
    *("assign", "concat", "expand", "flatten", "flip", "gather", "nearest_interp", "pad3d", "relu", "relu6"),
    *("reshape", "slice", "split", "split_with_num", "squeeze", "stack", "tile", "transpose", "unsqueeze"),
}
_JUMPS = {"ceil", "floor", "floor_divide", "grid_sample", "remainder", "round", "sign", "thresholded_relu", "yolo_box"}
"""Beside these, every op that makes integers or truth values of floats can jump."""


class Model:
    def __init__(self, program: bytes, weights: Mapping[str, Array], precision: Precision) -> None:
        self._program, self._weights, self._precision = program, weights, precision
        self.computed_in, self._jumps = "float64", False
        self._runners: dict[bool, Any] = {}

    def run(self, feeds: Mapping[str, Array], amplitude: float = 0.0, seed: int = 0) -> list[Array]:
        """The outputs, with everything moved by up to `amplitude` rounding errors."""
        try:
            return self._run(feeds, amplitude, seed)
        except (RuntimeError, NotImplementedError) as error:
            if self.computed_in != "float64" or "float64" not in str(error) or "kernel" not in str(error):
                raise
        self.computed_in = "float32"
        self._runners.clear()
        return self._run(feeds, amplitude, seed)

    def expectations(self, feeds: Mapping[str, Array], seed: int) -> list[Expected]:
        exact, precision = self.run(feeds), self._precision
        # A reference in float32 has an error of its own, as large as that of an fp32 engine.
        scale = 2.0 if self.computed_in == "float32" and precision is budget.FP32 else 1.0
        runs: list[list[list[Array]]] = []
        self._runner(shaken=True)
        amplitudes = [budget.JUMP_SHAKE, -budget.JUMP_SHAKE] if self._jumps else [1.0]
        for count in (SHAKES, MOST_SHAKES):
            for draw in range(len(runs), count):
                runs.append([self.run(feeds, scale * each, (seed + draw) % 2**31) for each in amplitudes])
            found = []
            for index, output in enumerate(exact):
                shaken = [
                    [each[index] if each[index].shape == output.shape else output for each in run] for run in runs
                ]
                if self._jumps:
                    found.append(budget.measure_jumps(output, [(up, down) for up, down in shaken], precision))
                elif is_float(output.dtype.name):
                    found.append(budget.measure(output, [run[0] for run in shaken], shaken[0][0], precision))
                else:
                    found.append(Expected(output.shape, output.dtype.name, output.ravel()))
            if self._jumps or not any(map(_is_uneven, found)):
                break
        return found

    def _run(self, feeds: Mapping[str, Array], amplitude: float, seed: int) -> list[Array]:
        program, outputs, scope, executor = self._runner(shaken=bool(amplitude))
        given = {name: self._widened(array) for name, array in feeds.items()}
        given.update({_AMPLITUDE: np.array(amplitude, self.computed_in)} if amplitude else {})
        paddle.seed(seed)
        with tracing.static():
            return [np.array(each) for each in executor.run(program, given, outputs, scope=scope)]

    def _widened(self, array: Array) -> Array:
        return array.astype(self.computed_in) if is_float(array.dtype.name) else array

    def _runner(self, shaken: bool) -> tuple[Any, list[Any], Any, Any]:
        if shaken not in self._runners:
            with tracing.static() as (program, _), tempfile.TemporaryDirectory() as folder:
                Path(folder, "model.json").write_bytes(pir.retyped(self._program, self.computed_in))
                paddle.base.core.deserialize_pir_program(f"{folder}/model.json", program)
                if shaken:
                    self._add_noise(program)
                block, outputs, scope = program.global_block(), [], paddle.static.Scope()
                for op in [op for op in block.ops if op.name() == "pd_op.fetch"]:
                    outputs.append(op.operand_source(0))
                    block.remove_op(op)
                for name, array in self._weights.items():
                    scope.var(name).get_tensor().set(self._widened(array), paddle.CPUPlace())
                self._runners[shaken] = program, outputs, scope, paddle.static.Executor(paddle.CPUPlace())
        return self._runners[shaken]

    def _add_noise(self, program: Any) -> None:
        ops = list(program.global_block().ops)
        paddle.pir.set_insertion_point(ops[0])
        amplitude = paddle.static.data(_AMPLITUDE, [], self.computed_in)
        numeric: set[int] = set()  # the ops whose results depend on data, and not on shapes alone
        for op in ops:
            kind = op.name().rpartition(".")[2].rstrip("_")
            sources = [each for each in op.operands_source() if each.initialized()]
            fed = [each for each in sources if each.get_defining_op().id() in numeric]
            if kind in ("shape", "shape64", "numel", "fetch") or not (fed or kind in (*pir.FEEDS, "parameter")):
                continue
            numeric.add(op.id())
            makes_decision = any(map(_is_float, fed)) and any(map(_is_discrete, op.results()))
            self._jumps |= kind in _JUMPS or (makes_decision and kind != "dropout")
            for result in op.results() if kind not in _ROUND_NOTHING else ():
                if _is_float(result) and (uses := result.all_used_ops()):
                    paddle.pir.set_insertion_point_after(op)
                    moved = self._shaken(result, amplitude, _terms(kind, op))
                    numeric.add(moved.get_defining_op().id())
                    for operand in (operand for user in uses for operand in user.operands()):
                        if operand.source().is_same(result):
                            operand.set_source(moved)
        paddle.pir.reset_insertion_point_to_end()

    def _shaken(self, value: Any, amplitude: Any, terms: int) -> Any:
        noise = paddle.uniform(paddle.shape(value), self.computed_in, -1.0, 1.0) * amplitude
        if not terms:
            return value * (noise * self._precision.unit + 1)
        sums = budget.Arithmetic(self._precision, terms, budget.default_accumulator(self._precision))
        summing = value.square().mean().sqrt() * (sums.accumulation / budget.SIGMAS)
        # Truncation errs toward zero in every element alike, and so adds up from layer to layer.
        return value * (1 - amplitude * (sums.truncation / 2)) + noise * (value.abs() * self._precision.unit + summing)


def _terms(kind: str, op: Any) -> int:
    """The length of the op's sums."""
    if "conv" in kind:
        shape = op.operand_source(2 if kind == "deformable_conv" else 1).shape
        length = math.prod(shape[2:]) * (shape[0] // op.attrs()["groups"] if "transpose" in kind else shape[1])
    elif kind in ("matmul", "bmm"):
        shape = op.operand_source(1).shape
        length = shape[-1 if op.attrs().get("transpose_y") or len(shape) == 1 else -2]
    else:
        return 0
    return length if length > 0 else _UNKNOWN_TERMS


def _is_float(value: Any) -> bool:
    return value.initialized() and value.is_dense_tensor_type() and "FLOAT" in value.dtype.name


def _is_discrete(value: Any) -> bool:
    return value.initialized() and value.is_dense_tensor_type() and not _is_float(value) and not value.use_empty()


def _is_uneven(expected: Expected) -> bool:
    if expected.spread is None or not expected.spread.size:
        return False
    return float(expected.spread.max()) > _UNEVEN * budget.rms(expected.spread)
