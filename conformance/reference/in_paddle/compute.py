"""Runs an op record in Paddle."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from conformance.cases.case import Subject
from conformance.cases.graphs.recipe import DrawnGraph
from conformance.cases.lazy import paddle
from conformance.cases.ops import OpSubject
from conformance.cases.point import Point, Tensor
from conformance.cases.setup import Declared, Setup
from conformance.cases.values import Fill, generator, seed_of
from conformance.cases.variants.base import Given
from conformance.errors import Finding
from conformance.oracle import budget, sensitivity
from conformance.oracle.expected import Expected
from conformance.precision import Array, is_float
from conformance.reference.data import Reference
from conformance.reference.in_paddle import custom_ops, deep, invalid, tracing

PERTURBED_RUNS = 8
_FEW = 16
"""An output with fewer elements is too small to estimate the typical sensitivity, so other inputs are drawn too."""
_GAIN = 256.0
_NEGLIGIBLE = 1e-27
"""The saved program's softmax is corrected by less than this."""

Change = Callable[[Declared, Array], Array]


def of_op(subject: OpSubject, seed: int, fill: Fill | None = None) -> Reference:
    """Return the op's reference. `fill` replaces the fill of every tensor that is drawn."""
    runs = [_Evaluation(subject, seed, point, fill) for point in subject.points]
    if subject.is_deep:
        reference = _of_many_ops(subject, subject, runs, seed)
    else:
        outputs = [run.expectations() for run in runs]
        if any(declared.coordinate for declared in runs[0].declared.values()):
            outputs = [[dataclasses.replace(output, steady=False) for output in each] for each in outputs]
        reference, model = _saved(subject, subject, runs)
        feeds = reference.points[-1].feeds
        try:
            _check_saved(model.run(feeds), runs[-1].exact, outputs[-1])
        except Finding:  # a cast to float32 rounds a large integer, but not in a program that runs in float64
            _check_saved(model.run(feeds, in_float32=True), runs[-1].exact, outputs[-1])
        reference = _with_outputs(reference, outputs, model, max(run.setup.terms for run in runs))
    return invalid.corrupt(reference, subject.invalid) if subject.invalid else reference


def of_graph(drawn: DrawnGraph) -> Reference:
    """The graph's id holds its seed, so the run's own plays no part."""
    return _of_many_ops(drawn.graph, drawn, [_Tensors(drawn.graph.id, 0, point) for point in drawn.points], 0)


def _of_many_ops(subject: Subject, traced: tracing.Traced, runs: Sequence["_Tensors"], seed: int) -> Reference:
    for run in runs:
        run.setup, run.declared = tracing.declarations(traced, run.point)
    reference, model = _saved(subject, traced, runs)
    outputs = [model.expectations(point.feeds, seed_of(subject.id, seed)) for point in reference.points]
    return _with_outputs(reference, outputs, model, 0)


def _saved(subject: Subject, traced: tracing.Traced, runs: Sequence["_Tensors"]) -> tuple[Reference, deep.Model]:
    """Return a reference that has no outputs yet, and its program ready to run."""
    program, weights = tracing.save(traced, [run.declared for run in runs]), runs[0].listed(weights=True)
    arrays, is_record = {tensor.name: tensor.array for tensor in weights}, isinstance(subject, OpSubject)
    model = deep.Model(program, arrays, subject.precision, sets_in_order=True, is_record=is_record)
    points = [Point(run.point, run.listed(weights=False), []) for run in runs]
    return Reference(program, weights, points, 0, transposes=runs[0].setup.most_transposes), model


def _with_outputs(reference: Reference, outputs: list[list[Expected]], model: deep.Model, terms: int) -> Reference:
    points = [Point(point.name, point.inputs, each) for point, each in zip(reference.points, outputs, strict=True)]
    return dataclasses.replace(reference, points=points, terms=terms, computed_in=model.computed_in)


def _check_saved(saved: list[Array], eager: list[Array], expected: list[Expected]) -> None:
    """Blame Paddle if its saved program disagrees with its eager answer. A target sees only the saved program."""
    for index, (first, second, choices) in enumerate(zip(saved, eager, (x.choices for x in expected), strict=True)):
        name = f"output {index} of the saved program"
        if first.shape != second.shape:
            raise Finding("reference", f"{name} has shape {first.shape}, but eagerly {second.shape}")
        slack = 1e-5 * np.median(np.abs(second[np.isfinite(second)], dtype=float)) if np.isfinite(second).any() else 0
        agrees = np.isclose(first.ravel(), second.ravel(), 1e-4, max(slack, _NEGLIGIBLE), equal_nan=True)
        if choices:  # the two may round a value at a tie in different ways
            agrees[choices.at[np.abs(first.ravel()[choices.at] - choices.values) <= choices.radius + slack]] = True
        if not agrees.all():
            at = int(agrees.argmin())
            place = [int(each) for each in np.unravel_index(at, first.shape)]
            raise Finding("reference", f"{name} is {first.flat[at]} at {place}, but eagerly {second.flat[at]}")


class _Tensors:
    """The inputs and weights at one shape, each drawn when it is first needed."""

    setup: Setup

    def __init__(self, subject_id: str, seed: int, point: str, fill: Fill | None = None) -> None:
        self._id, self._seed, self.point, self._fill = subject_id, seed, point, fill
        self.declared: dict[str, Declared] = {}
        self._tensors: dict[str, Tensor] = {}

    def listed(self, weights: bool) -> list[Tensor]:
        return [self._tensor(each) for each in self.declared.values() if each.is_weight == weights]

    def _tensor(self, declared: Declared) -> Tensor:
        name = declared.name
        if name not in self._tensors:
            seed = seed_of(self._id, self._seed, name, "" if declared.is_weight else self.point)
            self.declared[name] = declared
            fill = declared.fill if isinstance(declared.fill, Given) else self._fill or declared.fill
            self._tensors[name] = Tensor.generate(name, declared.shape, declared.dtype, fill, seed)
        return self._tensors[name]


class _Evaluation(_Tensors):
    """The record at one shape, in float64, on tensors already rounded to the case's dtype."""

    exact: list[Array]

    def __init__(self, subject: OpSubject, seed: int, point: str, fill: Fill | None) -> None:
        super().__init__(subject.id, seed, point, fill)
        self._subject = subject
        self._random = generator(seed_of(subject.id, seed, point))
        self.computed_in = "float64"

    def expectations(self) -> list[Expected]:
        record, precision = self._subject.op, self._subject.precision
        exact = self.exact = self._run()
        is_exact = record.exact or self._subject.rounds_once
        if record.jumps and not self._subject.rounds_once:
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
            other = _Evaluation(self._subject, seed_of(self._seed, draw), self.point, self._fill)
            exact, *perturbed = (other._run(change) for change in (None, other._perturb, other._perturb))
            moves.append(
                [
                    budget.rms(
                        np.array([sensitivity.change(output, run[i], self._subject.precision) for run in perturbed])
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
        perturbed = array * (1 + signs() * self._subject.precision.unit)
        if declared.sampled:  # a position that is off by a rounding takes in that share of a neighbour, on each axis
            axes = max(array.ndim - 2, 1)  # their errors are independent, and add up as squares
            perturbed += signs() * budget.FP32.unit * declared.sampled * budget.rms(array) * axes**0.5
        return perturbed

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
        if self._subject.precision != budget.FP32:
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
            self.setup, outputs = self._subject.call(self.point, make)
        arrays = [np.array(output.numpy()) for output in outputs]
        is_narrow = dtype == "float32"
        return [array.astype(np.float64) if is_narrow and is_float(array.dtype.name) else array for array in arrays]
