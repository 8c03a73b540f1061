"""The reference of a saved program with many ops.

Paddle runs the program in float64. It then runs it again and again with every weight and every op's result moved by a
rounding error, so the budget follows how this very model passes errors on. docs/budget.md has the method.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from conformance.cases.point import Point
from conformance.cases.values import seed_of
from conformance.errors import Finding, gist_of
from conformance.oracle import budget, rows, sensitivity
from conformance.oracle.expected import Expected
from conformance.oracle.labels import Labels
from conformance.precision import Array, Precision, is_float
from conformance.program.flow import Flow
from conformance.program.model import Node, Value
from conformance.reference.data import Reference
from conformance.reference.in_paddle.decisions import Decisions
from conformance.reference.in_paddle.decoding import Decoding
from conformance.reference.in_paddle.interpreter import Around, Interpreter, plainly
from conformance.reference.in_paddle.one_op import REFUSALS
from conformance.reference.in_paddle.rounding import PartialSums, Rounding
from conformance.reference.in_paddle.traits import traits
from conformance.system import limits

PERTURBED_RUNS = 16
"""With 8, Student's t would make the limit on 1,000 elements twice as wide. With 32, it would be a quarter narrower."""
PROBES = 8
"""A tie that half of all probes tip is missed once in 256 times."""
_ROW_PROBES = (4 / 3, 8 / 3)
"""The errors with which further candidate rows are sought, as multiples of what an engine's may be."""
_STEP_PROBE = 4 * budget.DISCONTINUITY_PROBE
"""For an output that is quantized again. The noise of earlier quantize ops grows only with the root of the errors."""
_FP32_GAIN = 256.0
"""Errors so much larger stand well above float32's own, and are still small enough to act linearly."""
_NEAR = 1e-3
"""A run that is so near the exact one passes errors on in the same way. Float32 is usually a thousand times nearer."""
_FP32_MARGIN = 1.5
"""In fp32, an engine's kernel for one op can set the error of a whole output, and a program may have any op."""

Values = dict[Value, Array]
Head = Callable[[Interpreter, Around], list[Array]]
"""Runs the program up to its boundary. After the values there, it returns the scores of a decoder's choices."""


@dataclass
class _Runs:
    """The outputs of all the runs at one set of inputs."""

    exact: Values
    perturbed: list[Values] = dataclasses.field(default_factory=list)
    probes: list[tuple[Values, Values]] = dataclasses.field(default_factory=list)
    for_rows: list[tuple[float, int, Values]] = dataclasses.field(default_factory=list)
    """Further runs, each with the factor on its errors and the number of the perturbed run that they come from."""
    amplified: list[Callable[[float], Values]] = dataclasses.field(default_factory=list)
    """Where rows are picked, for each perturbed run a function that multiplies its errors."""
    labels: dict[Value, Labels] = dataclasses.field(default_factory=dict)
    smooth: dict[Value, sensitivity.Smooth] = dataclasses.field(default_factory=dict)
    """These outputs are in none of the lists above."""
    tie: int | None = None
    """The number of a decoder's first choice that rounding could change."""


class Model:
    def __init__(
        self,
        program: bytes,
        weights: Mapping[str, Array],
        precision: Precision,
        sets_in_order: bool = False,
        is_record: bool = False,
    ) -> None:
        """With `sets_in_order`, detections must also come in Paddle's order, apart from near-ties.

        `is_record` says that the program is a fixed case of the matrix, whose ops are known to need no further margin.
        """
        self._is_record = is_record
        self._precision = precision
        self._sets_in_order = sets_in_order
        self._flow = Flow(program)
        self._exact = Interpreter(self._flow, weights)
        self._quick = Interpreter(self._flow, weights, quick=True)

    @property
    def computed_in(self) -> str:
        return self._exact.computed_in

    def run(self, feeds: Mapping[str, Array], in_float32: bool = False) -> list[Array]:
        return (self._quick if in_float32 else self._exact).run(feeds)

    def expectations(self, feeds: Mapping[str, Array], seed: int) -> list[Expected]:
        decoding = Decoding(self._decisions.decoding)
        runs = self._all_runs(feeds, seed, decoding)
        outputs = self._flow.fetches
        as_rows: dict[int, Expected] = {}
        for picker in self._pickers:
            as_rows |= self._as_rows(picker, runs)
        expected = [as_rows.get(index) or self._by_element(value, runs) for index, value in enumerate(outputs)]
        if (tie := runs.tie) is not None:
            diverted = [decoding.diverted(partial(self._exact.run, feeds), tie, further) for further in (0, 1)]
            for index, (value, *others) in enumerate(zip(outputs, *diverted, strict=True)):
                if self._decisions.origin(value).decoded and index not in as_rows:
                    expected[index] = decoding.until(tie, expected[index], runs.exact[value], others)
        return expected

    # Running.

    @cached_property
    def _rounding(self) -> Rounding:
        return Rounding(self._flow, self._precision)

    @cached_property
    def _decisions(self) -> Decisions:
        return Decisions(self._flow)

    @cached_property
    def _boundary(self) -> list[Value]:
        return self._decisions.boundary()

    @cached_property
    def _argmaxes(self) -> dict[Value, Node]:
        return {value: node for value in self._flow.fetches if (node := self._decisions.argmax_before(value))}

    @cached_property
    def _pickers(self) -> list[int]:
        """Return the positions of the ops that pick the rows of some output."""
        return sorted({self._decisions.origin(value).rows for value in self._flow.fetches} - {-1})

    @cached_property
    def _watched(self) -> list[Value]:
        """Return the outputs, and the inner values that show how they were decided."""
        of_argmaxes = [value for node in self._argmaxes.values() for value in (node.inputs[0], node.outputs[0])]
        of_pickers = [self._flow.used_results(at)[0] for at in self._pickers]
        return list(dict.fromkeys([*self._flow.fetches, *of_argmaxes, *of_pickers]))

    def _finish(
        self, feeds: Mapping[str, Array], boundary: Sequence[Array], amplitude: float = 0.0, seed: int = 0
    ) -> Values:
        """Run the tail. An input that an op overwrites is not at the boundary, so the tail reads it anew."""
        around = self._rounding.of(amplitude, seed_of(seed, "tail")) if amplitude else plainly
        known = dict(zip(self._boundary, boundary[:-1], strict=True))
        return dict(zip(self._watched, self._exact.run(feeds, around, self._watched, known), strict=True))

    def _perturbing(self, head: Head, exact: Sequence[Array], amplitude: float) -> Callable[[int], list[Array]]:
        """Return a function that gives, for a seed, the head's outputs with rounding errors of this amplitude.

        Only their distance from the exact ones matters, and float32 measures that much sooner. Errors as small as
        float32's own are made larger first, and their effect is scaled back.
        """
        gain = _FP32_GAIN if self._precision == budget.FP32 else 1.0
        sums = PartialSums()
        with contextlib.suppress(*REFUSALS):
            plain = head(self._quick, plainly)
            if all(map(_is_near, plain, exact)):

                def quickly(seed: int) -> list[Array]:
                    run = head(self._quick, self._rounding.of(gain * amplitude, seed, sums))
                    return [_moved_alike(*arrays, 1 / gain) for arrays in zip(exact, plain, run, strict=True)]

                return quickly
        return lambda seed: head(self._exact, self._rounding.of(amplitude, seed))

    def _all_runs(self, feeds: Mapping[str, Array], seed: int, decoding: Decoding) -> _Runs:
        def head(interpreter: Interpreter, around: Around) -> list[Array]:
            return decoding.led(partial(interpreter.run, feeds, outputs=self._boundary), around)

        boundary, scores = head(self._exact, plainly), []
        runs = _Runs(self._finish(feeds, boundary))
        for index, value in enumerate(self._flow.fetches):
            limits.check_tensor(f"output {index}", runs.exact[value].shape)
        runs.labels = dict(self._labels(runs.exact))
        # A reference in float32 has an error of its own, as large as that of an fp32 engine.
        scale = 2.0 if self.computed_in == "float32" and self._precision == budget.FP32 else 1.0
        if self._precision == budget.FP32 and not self._is_record:
            scale *= _FP32_MARGIN
        for value in self._flow.fetches:
            exact = runs.exact[value]  # for some ops, the program declares floats where Paddle gives none
            if is_float(exact.dtype.name) and exact.size and not self._decisions.origin(value).decided:
                runs.smooth[value] = sensitivity.Smooth(exact, self._precision)
        wanted = set(self._flow.fetches) - runs.smooth.keys()
        perturbed_head = self._perturbing(head, boundary, scale)
        probes = [budget.DISCONTINUITY_PROBE]
        if any(self._decisions.origin(value).requantized for value in wanted):
            probes.append(_STEP_PROBE)

        def amplified(perturbed: Sequence[Array], seed: int, factor: float) -> Values:
            """Run the tail alone, with the head's errors multiplied by `factor`."""
            inputs = [_moved_alike(exact, exact, run, factor) for exact, run in zip(boundary, perturbed, strict=True)]
            return self._finish(feeds, inputs, factor * scale, seed)

        def kept(values: Values) -> Values:
            return {value: values[value] for value in wanted}

        for number in range(PERTURBED_RUNS):
            run_seed = seed_of(seed, number)
            perturbed = perturbed_head(run_seed)
            scores.append(perturbed[-1])
            values = self._finish(feeds, perturbed, scale, run_seed)
            for value, labels in runs.labels.items():
                if values[value].shape == runs.exact[value].shape:
                    labels.add(values[value], values[self._argmaxes[value].inputs[0]])
            runs.perturbed.append(kept(values))
            for value, smooth in runs.smooth.items():
                smooth.add(values[value])
            again = partial(amplified, perturbed, run_seed)
            for probe in probes if number < PROBES and {*self._flow.fetches} - runs.labels.keys() else ():
                up, down = again(probe), again(-probe)
                runs.probes.append((kept(up), kept(down)))
                for (value, smooth), run in itertools.product(runs.smooth.items(), (up, down)):
                    smooth.add_probe(run[value])
            if self._pickers:
                factors = [multiple * budget.ENGINE_NOISE[self._precision.name] for multiple in _ROW_PROBES]
                runs.for_rows += [(each, number, kept(again(each))) for factor in factors for each in (factor, -factor)]
                runs.amplified.append(again)
        runs.tie = decoding.first_tie(boundary[-1], scores, self._precision)
        return runs

    # Measuring.

    def _labels(self, exact: Values) -> Iterator[tuple[Value, Labels]]:
        """Yield the outputs that are an argmax's own result, perhaps reshaped or cast."""
        for value, node in self._argmaxes.items():
            labels, scores = exact[value], exact[node.inputs[0]]
            if labels.size and np.array_equal(labels.ravel(), exact[node.outputs[0]].ravel()):
                axis = None if node["flatten"] else self._constant(node.inputs[1])
                if axis is not None or scores.size == max(scores.shape, default=1) or node["flatten"]:
                    yield value, Labels(labels, scores, axis)

    def _constant(self, value: Value) -> int | None:
        """Return the integer that a `full` op gives, or None if `value` is computed in another way."""
        given = self._flow.nodes[self._flow.defined_at(value)].attributes.get("value")
        return None if given is None else int(np.ravel(given)[0])

    def _by_element(self, value: Value, runs: _Runs) -> Expected:
        """Measure one output. A run in which it has another shape says nothing about its elements, and is left out."""
        if value in runs.labels:
            return runs.labels[value].expectation(self._precision)
        if value in runs.smooth:
            return runs.smooth[value].expectation()
        exact, origin = runs.exact[value], self._decisions.origin(value)
        perturbed = [run[value] for run in runs.perturbed if run[value].shape == exact.shape]
        probes = [(up[value], down[value]) for up, down in runs.probes]
        probes = [(up, down) for up, down in probes if up.shape == down.shape == exact.shape]
        if not is_float(exact.dtype.name):
            further = [run[value] for *_, run in runs.for_rows if run[value].shape == exact.shape]
            every = [*perturbed, *further, *(run for pair in probes for run in pair)]
            is_count = origin.rows >= 0 and traits(self._flow.nodes[origin.rows]).picks != "rows"
            return sensitivity.measure_integers(exact, every, labels=origin.picked and not is_count)
        if not exact.size:
            return Expected(exact.shape, self._precision.storage, exact.ravel())
        if not perturbed:
            raise ValueError(f"an output has shape {exact.shape}, and another one after any rounding error")
        if origin.only_quantized:
            return sensitivity.measure_quantized(exact, perturbed, probes, self._precision)
        return sensitivity.measure_decided(exact, perturbed, probes, self._precision)

    def _as_rows(self, picker: int, runs: _Runs) -> dict[int, Expected]:
        """Return the expectations of the outputs that hold the rows which the op at `picker` picked."""
        node = self._flow.nodes[picker]
        picked = list(runs.exact[self._flow.used_results(picker)[0]].shape) or [1]
        is_sorting = traits(node).picks == "rows"
        count = picked.pop(node["axis"] if is_sorting else 0)
        batch = picked if is_sorting else []
        if not (0 < count <= rows.MOST_ROWS and 0 < math.prod(batch) <= rows.MOST_ROWS):
            return {}
        others = [*((1.0, number, run) for number, run in enumerate(runs.perturbed)), *runs.for_rows]
        members: dict[int, tuple[Value, int]] = {}
        for index, value in enumerate(self._flow.fetches):
            exact = runs.exact[value]
            axis = rows.row_axis(exact.shape, batch, count)
            if self._decisions.origin(value).rows != picker or axis is None or value not in self._flow.data:
                continue
            if exact.size and exact.size <= rows.MOST_ROWS * count * math.prod(batch):
                members[index] = value, axis
        # An output that keeps its shape while the number of rows changes is a count of them, and not one of them.
        varying = {
            index: member
            for index, member in members.items()
            if any(run[member[0]].shape != runs.exact[member[0]].shape for *_, run in others)
        }
        members = varying or members
        if not members:
            return {}
        values, axes = [value for value, _ in members.values()], [axis for _, axis in members.values()]

        def table(run: Values) -> Array:
            return rows.table([run[value] for value in values], axes, batch)

        def perturbed(factor: float, draw: int, run: Values) -> rows.PerturbedTable:
            again = runs.amplified[draw]
            return rows.PerturbedTable(abs(factor), draw, table(run), lambda share: table(again(share * factor)))

        tables = [perturbed(*each) for each in others]
        layout = {"outputs": list(members), "axes": axes, "batch": batch}
        ordered = node.attributes.get("sorted", True) if is_sorting else self._sets_in_order
        measured = rows.measure(table(runs.exact), tables, self._precision, ordered, layout)
        expectations: dict[int, Expected] = {}
        for index, value in zip(members, values, strict=True):
            exact = runs.exact[value]
            dtype = self._precision.storage if is_float(exact.dtype.name) else exact.dtype.name
            first = measured if not expectations else None
            expectations[index] = Expected(exact.shape, dtype, exact.ravel(), rows=first, in_rows=True)
        return expectations


def answers(
    program: bytes, weights: Mapping[str, Array], runs: Sequence[Mapping[str, Array]], precision: Precision, seed: int
) -> bytes:
    """Return a packed reference that holds only the outputs of each run."""
    model = Model(program, weights, precision)
    points = []
    for feeds in runs:
        try:
            points.append(Point("", [], model.expectations(feeds, seed)))
        except REFUSALS as error:
            shapes = ", ".join(f"{name}={'x'.join(map(str, array.shape))}" for name, array in feeds.items())
            raise Finding("reference", f"at {shapes}: {gist_of(str(error))}") from error
    return Reference(b"", [], points, 0, model.computed_in).pack()


def _moved_alike(exact: Array, before: Array, after: Array, factor: float) -> Array:
    """Return `exact`, moved by `factor` times the change from `before` to `after`."""
    if not is_float(exact.dtype.name):
        return exact
    with np.errstate(invalid="ignore"):
        return exact + factor * budget.finite(after - before).astype(exact.dtype)


def _is_near(quick: Array, exact: Array) -> bool:
    """Return whether the run in float32 follows the exact one closely enough to stand in for it."""
    if quick.shape != exact.shape or not (exact.size and is_float(exact.dtype.name)):
        return np.array_equal(quick, exact)
    is_finite = np.isfinite(exact)
    if not np.array_equal(is_finite, np.isfinite(quick)):
        return False
    return budget.rms(quick[is_finite] - exact[is_finite]) <= _NEAR * budget.rms(exact[is_finite])
