"""Runs an op record in Paddle. Only the reference worker imports this module."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import paddle

from conformance.errors import Finding
from conformance.graphs.recipe import DrawnConfig
from conformance.matrix.case import Config
from conformance.matrix.point import Point, Tensor
from conformance.matrix.setup import Declared, Setup
from conformance.matrix.values import Fill, generator, seed_of
from conformance.oracle import budget, sensitivity
from conformance.oracle.expected import Expected
from conformance.precision import Array, is_float
from conformance.reference import custom_ops, deep, invalid, tracing
from conformance.reference.data import Reference

PERTURBED_RUNS = 8
_FEW = 16
"""An output with fewer elements is too small to estimate the typical sensitivity, so other inputs are drawn too."""
_GAIN = 256.0

Change = Callable[[Declared, Array], Array]


def compute(config: Config, seed: int, fill: Fill | None = None) -> Reference:
    """Return the case's reference. `fill` replaces the fill of every tensor."""
    runs = [_Evaluation(config, seed, point, fill) for point in config.points]
    if config.op.deep:
        for run in runs:
            run.declare()
    else:
        outputs = [run.expectations() for run in runs]
        if any(declared.coordinate for declared in runs[0].declared.values()):
            outputs = [[dataclasses.replace(output, steady=False) for output in each] for each in outputs]
    program = tracing.save(config, [run.declared for run in runs])
    weights, inputs = runs[0].listed(weights=True), [run.listed(weights=False) for run in runs]
    model = deep.Model(
        program,
        {tensor.name: tensor.array for tensor in weights},
        config.precision,
        sets_in_order=True,
        is_record=not isinstance(config, DrawnConfig),
    )
    feeds = [{tensor.name: tensor.array for tensor in each} for each in inputs]
    if config.op.deep:
        outputs = [model.expectations(each, seed_of(config.id, seed)) for each in feeds]
    else:
        _check_saved(model.run(feeds[-1]), runs[-1].exact, outputs[-1])
    points = [Point(*each) for each in zip(config.points, inputs, outputs, strict=True)]
    terms = 0 if config.op.deep else max(run.setup.terms for run in runs)
    reference = Reference(program, weights, points, terms, model.computed_in, transposes=runs[0].setup.most_transposes)
    return invalid.corrupt(reference, config.invalid) if config.invalid else reference


def _check_saved(saved: list[Array], eager: list[Array], expected: list[Expected]) -> None:
    """Blame Paddle if its saved program disagrees with its eager answer. A target sees only the saved program."""
    for index, (first, second, choices) in enumerate(zip(saved, eager, (x.choices for x in expected), strict=True)):
        name = f"output {index} of the saved program"
        if first.shape != second.shape:
            raise Finding("reference", f"{name} has shape {first.shape}, but eagerly {second.shape}")
        slack = 1e-5 * np.median(np.abs(second[np.isfinite(second)], dtype=float)) if np.isfinite(second).any() else 0
        agrees = np.isclose(first.ravel(), second.ravel(), 1e-4, slack, equal_nan=True)
        if choices:  # the two may round a value at a tie in different ways
            agrees[choices.at[np.abs(first.ravel()[choices.at] - choices.values) <= choices.radius + slack]] = True
        if not agrees.all():
            at = int(agrees.argmin())
            place = [int(each) for each in np.unravel_index(at, first.shape)]
            raise Finding("reference", f"{name} is {first.flat[at]} at {place}, but eagerly {second.flat[at]}")


class _Evaluation:
    """The record at one shape, in float64, on tensors already rounded to the case's dtype."""

    setup: Setup
    exact: list[Array]

    def __init__(self, config: Config, seed: int, point: str, fill: Fill | None) -> None:
        self._config, self._seed, self._point, self._fill = config, seed, point, fill
        self._random = generator(seed_of(config.id, seed, point))
        self.declared: dict[str, Declared] = {}
        self._tensors: dict[str, Tensor] = {}
        self.computed_in = "float64"

    def declare(self) -> None:
        """Find the record's tensors, and compute nothing."""
        self.setup, self.declared = tracing.declarations(self._config, self._point)

    def listed(self, weights: bool) -> list[Tensor]:
        return [self._tensor(each) for each in self.declared.values() if each.is_weight == weights]

    def expectations(self) -> list[Expected]:
        record, precision = self._config.op, self._config.precision
        exact = self.exact = self._run()
        is_exact = record.exact or self._config.rounds_once
        if record.jumps and not self._config.rounds_once:
            pairs = [self._opposites() for _ in range(PERTURBED_RUNS)]
            floats = [name for name, declared in self.declared.items() if is_float(declared.dtype)]
            single = [self._opposites(name) for name in floats] if len(floats) > 1 else []

            def of_output(probes: list[tuple[list[Array], list[Array]]], i: int) -> sensitivity.Probes:
                return [(up[i], down[i]) for up, down in probes]

            return [
                sensitivity.measure_discontinuous(output, of_output(pairs, i), precision, of_output(single, i))
                for i, output in enumerate(exact)
            ]
        rounded = [not is_exact and is_float(output.dtype.name) for output in exact]
        if any(rounded):
            perturbed = [self._run(self._perturb) for _ in range(PERTURBED_RUNS)]
            values_only = self._run(lambda d, array: array if d.coordinate else self._perturb(d, array))
            typical = self._typical() if min(output.size for output in exact) < _FEW else [0.0] * len(exact)
        outputs = []
        for i, output in enumerate(exact):
            if rounded[i]:
                outputs.append(
                    sensitivity.measure(output, [r[i] for r in perturbed], values_only[i], precision, typical[i])
                )
            else:
                dtype = precision.storage if is_float(output.dtype.name) else output.dtype.name
                outputs.append(Expected(output.shape, dtype, output.ravel().astype(dtype)))
        return outputs

    def _typical(self) -> list[float]:
        """Return each output's RMS sensitivity over other random inputs, as a large output would show it."""
        moves = []
        for draw in range(PERTURBED_RUNS + 1):
            other = _Evaluation(self._config, seed_of(self._seed, draw), self._point, self._fill)
            exact, *perturbed = (other._run(change) for change in (None, other._perturb, other._perturb))
            moves.append(
                [
                    budget.rms(
                        np.array([sensitivity.change(output, run[i], self._config.precision) for run in perturbed])
                    )
                    for i, output in enumerate(exact)
                ]
            )
        return [budget.rms(each) for each in np.transpose(moves)]

    def _opposites(self, only: str | None = None) -> tuple[list[Array], list[Array]]:
        """Return two runs with opposite errors, in every tensor or `only` in the one of that name."""

        def run(roundings: float) -> list[Array]:
            return self._run(
                lambda declared, array: (
                    self._perturb(declared, array, roundings) if only in (None, declared.name) else array
                )
            )

        state = self._random.get_state(legacy=False)
        up = run(budget.DISCONTINUITY_PROBE)
        self._random.set_state(state)
        return up, run(-budget.DISCONTINUITY_PROBE)

    def _perturb(self, declared: Declared, array: Array, roundings: float = 1) -> Array:
        def signs() -> Array:
            return roundings * (self._random.randint(0, 2, array.shape, dtype=np.int8) * 2 - 1)

        if declared.coordinate:
            return array + signs() * budget.FP32.unit * (np.abs(array) + declared.coordinate)
        perturbed = array * (1 + signs() * self._config.precision.unit)
        if declared.sampled:  # a position that is off by a rounding takes in that share of a neighbour
            perturbed += signs() * budget.FP32.unit * declared.sampled * budget.rms(array)
        return perturbed

    def _tensor(self, declared: Declared) -> Tensor:
        name = declared.name
        if name not in self._tensors:
            seed = seed_of(self._config.id, self._seed, name, "" if declared.is_weight else self._point)
            self.declared[name] = declared
            fill = self._fill or declared.fill
            self._tensors[name] = Tensor.generate(name, declared.shape, declared.dtype, fill, seed)
        return self._tensors[name]

    def _run(self, change: Change | None = None) -> list[Array]:
        if self.computed_in == "float64":
            try:
                return self._run_in("float64", change)
            except (RuntimeError, ValueError, OSError):
                if not custom_ops.names():
                    raise
            self.computed_in = "float32"  # a custom op need not have a float64 kernel
        return self._run_in_float32(change)

    def _run_in_float32(self, change: Change | None) -> list[Array]:
        """Float32 would round an fp32 case's perturbation away. So that is made larger, and its effect scaled back."""
        plain = self._run_in("float32", None)
        if change is None:
            return plain
        if self._config.precision != budget.FP32:
            return self._run_in("float32", change)
        moved = self._run_in("float32", lambda declared, array: array + _GAIN * (change(declared, array) - array))
        # The effect counts twice, since this reference errs as much as an fp32 engine does.
        return [
            before + (after - before) * (2 / _GAIN) if is_float(before.dtype.name) else before
            for before, after in zip(plain, moved, strict=True)
        ]

    def _run_in(self, dtype: str, change: Change | None) -> list[Array]:
        def make(declared: Declared) -> Any:
            array = self._tensor(declared).array
            if is_float(declared.dtype):
                array = array.astype(np.float64)
                array = np.asarray(change(declared, array) if change else array, dtype)
            return paddle.to_tensor(array)

        with paddle.no_grad():
            self.setup, outputs = self._config.call(self._point, make)
        arrays = [np.array(output.numpy()) for output in outputs]
        is_narrow = dtype == "float32"
        return [array.astype(np.float64) if is_narrow and is_float(array.dtype.name) else array for array in arrays]
