"""Runs an op record in Paddle. Only the reference worker imports this module."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from conformance.matrix.case import Config
from conformance.matrix.setup import Declared, Setup
from conformance.matrix.values import generator, seed_of
from conformance.precision import Array, is_float
from conformance.reference import budget, invalid
from conformance.reference.data import Expected, Point, Reference, Tensor

SHAKES = 8


def compute(config: Config, seed: int) -> Reference:
    runs = [_Evaluation(config, seed, point) for point in config.points]
    points = [run.point() for run in runs]
    weights = [runs[0].tensors[name] for name, declared in runs[0].declared.items() if declared.is_weight]
    reference = Reference(_program(config, runs), weights, points, max(run.terms for run in runs))
    return invalid.spoil(reference, config.invalid) if config.invalid else reference


class _Evaluation:
    """The record at one shape, in float64, on tensors already rounded to the case's dtype."""

    def __init__(self, config: Config, seed: int, point: str) -> None:
        self._config, self._seed, self._point = config, seed, point
        self._random = generator(seed_of(config.id, seed, point))
        self.declared: dict[str, Declared] = {}
        self.tensors: dict[str, Tensor] = {}
        self.terms = 0

    def point(self) -> Point:
        precision = self._config.precision
        exact = self._run(lambda declared, array: array)
        if self._config.op.exact:
            shaken, values_only = [], exact
        else:
            shaken = [self._run(self._shake) for _ in range(SHAKES)]
            values_only = self._run(lambda d, array: array if d.coordinate else self._shake(d, array))
        outputs = []
        for index, output in enumerate(exact):
            if not is_float(output.dtype.name):
                outputs.append(Expected(output.shape, output.dtype.name, output.ravel()))
            elif not shaken:
                outputs.append(Expected(output.shape, precision.storage, output.ravel().astype(precision.storage)))
            else:
                outputs.append(budget.measure(output, [run[index] for run in shaken], values_only[index], precision))
        inputs = [self.tensors[name] for name, declared in self.declared.items() if not declared.is_weight]
        return Point(self._point, inputs, outputs)

    def _shake(self, declared: Declared, array: Array) -> Array:
        signs = self._random.randint(0, 2, array.shape, dtype=np.int8) * 2 - 1
        if declared.coordinate:
            return array + signs * budget.FP32.unit * (np.abs(array) + declared.coordinate)
        return array * (1 + signs * self._config.precision.unit)

    def _run(self, change: Callable[[Declared, Array], Array]) -> list[Array]:
        def make(declared: Declared) -> Any:
            name = declared.name
            if name not in self.tensors:
                seed = seed_of(self._config.id, self._seed, name, "" if declared.is_weight else self._point)
                self.declared[name] = declared
                self.tensors[name] = Tensor.generate(name, declared.shape, declared.dtype, declared.fill, seed)
            array = self.tensors[name].array
            return paddle.to_tensor(change(declared, array.astype(np.float64)) if is_float(declared.dtype) else array)

        setup = Setup(self._config.values, self._point, make)
        with paddle.no_grad():
            outputs = [output.numpy() for output in _listed(self._config.op.call(setup))]
        self.terms = setup.terms
        return outputs


def _program(config: Config, runs: list[_Evaluation]) -> bytes:
    """Trace the record into a saved program. An extent is dynamic there if it differs between the shapes."""
    inputs = []

    def make(declared: Declared) -> Any:
        dtype = "float32" if is_float(declared.dtype) else declared.dtype
        if declared.is_weight:
            zero = paddle.nn.initializer.Constant()  # the values travel beside the program
            return paddle.create_parameter(declared.shape, dtype, name=declared.name, default_initializer=zero)
        extents = zip(*(run.declared[declared.name].shape for run in runs), strict=True)
        inputs.append(paddle.static.data(declared.name, [e[0] if len(set(e)) == 1 else -1 for e in extents], dtype))
        return inputs[-1]

    paddle.enable_static()
    try:
        main, startup = paddle.static.Program(), paddle.static.Program()
        with (
            tempfile.TemporaryDirectory() as folder,
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.utils.unique_name.guard(),
            paddle.static.program_guard(main, startup),
        ):
            outputs = _listed(config.op.call(Setup(config.values, "opt", make)))
            executor = paddle.static.Executor(paddle.CPUPlace())
            executor.run(startup)
            paddle.static.save_inference_model(f"{folder}/model", inputs, outputs, executor, program=main)
            return Path(folder, "model.json").read_bytes()
    finally:
        paddle.disable_static()


def _listed(outputs: Any) -> list[Any]:
    return list(outputs) if isinstance(outputs, list | tuple) else [outputs]
