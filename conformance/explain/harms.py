"""Finds where half precision harms a saved program. It runs in the reference worker.

Paddle runs the program one op at a time. One harm is done to the results of some ops, and the effect on
the outputs is measured. A group of ops that has an effect is halved, until single ops are left.
"""

import contextlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.explain.halving import culprits
from conformance.precision import Array, Precision, is_float
from conformance.program import keeping
from conformance.program.flow import Flow
from conformance.program.model import Node
from conformance.reference.in_paddle.decisions import Decisions
from conformance.reference.in_paddle.interpreter import Compute, Interpreter
from conformance.reference.in_paddle.one_op import REFUSALS, Data

Runs = Sequence[Mapping[str, Array]]
_NOTICEABLE = {"overflow": 4, "underflow": 4, "lost digits": 20}
"""In rounding errors, how far a harm to one op must move an output."""
_MOST_TRIALS = 96
_FITS_FLOAT32 = 1e15
"""If no value is larger, the trials run in float32, where even its square fits."""


@dataclass(frozen=True)
class Harm:
    kind: str
    """`overflow`, `underflow` or `lost digits`."""
    number: int
    """That of the value in the saved program."""
    magnitude: float
    """Its largest element, or for an underflow a typical one of those that are too small."""
    effect: float
    """The relative error that this alone causes in an output."""


@dataclass(frozen=True)
class Survey:
    harms: list[Harm]
    too_large: list[int]
    """The values that overflow, whether or not that matters."""
    ideal: list[list[Array]] | None
    """The outputs of each run when every op is exact, and then rounded."""
    is_cut_short: bool


def largest_values(program: bytes, weights: Mapping[str, Array], runs: Runs, precision: Precision) -> dict[int, float]:
    """Return the largest finite magnitude of each value that the engine holds in `precision`, by its number."""
    return _Experiment(program, weights, runs, precision, only_largest=True).largest


def survey(program: bytes, weights: Mapping[str, Array], runs: Runs, precision: Precision) -> Survey:
    experiment = _Experiment(program, weights, runs, precision)
    too_large = [number for number, largest in experiment.largest.items() if largest > precision.largest]
    candidates = {"overflow": too_large, "underflow": list(experiment.tiny), "lost digits": list(experiment.largest)}
    harms = [harm for kind, numbers in candidates.items() for harm in experiment.harms(kind, numbers)]
    ideal = experiment.run(lambda array: array.astype(precision.storage).astype(array.dtype), experiment.largest, runs)
    return Survey(harms, too_large, ideal, experiment.is_cut_short)


class _Experiment:
    def __init__(
        self, program: bytes, weights: Mapping[str, Array], runs: Runs, precision: Precision, only_largest: bool = False
    ) -> None:
        flow = Flow(program)
        self._interpreter = Interpreter(flow, weights, quick=only_largest)
        self._runs, self._precision = runs, precision
        decisions = Decisions(flow)
        self._is_smooth = [is_float(value.dtype) and not decisions.origin(value).decided for value in flow.fetches]
        held = {value for node in flow.nodes for value in node.outputs if value in flow.varying or node.kind == "p"}
        narrow = {value.number for value in (held & keeping.narrow_values(flow)).difference(flow.feeds.values())}
        narrow -= {value.number for value in flow.varying - flow.data if value.rank <= 1}  # arithmetic on shapes
        # The converter dequantizes in front of a layer that works on codes, so the engine never holds such sums.
        narrow -= {node.inputs[0].number for node in flow.nodes if node.kind.endswith("dequantize_max_abs")}
        self.largest: dict[int, float] = {}
        self.tiny: dict[int, float] = {}
        """For each value with elements below the normal range, a typical one of those."""
        self.is_cut_short = False

        def observe(number: int, array: Array) -> Array:
            if number in narrow and is_float(array.dtype.name):
                sizes = np.abs(array)
                if not np.isfinite(largest := sizes.max(initial=0)):
                    largest = sizes.max(initial=0, where=np.isfinite(sizes))
                self.largest[number] = max(self.largest.get(number, 0), float(largest))
                if not only_largest and (small := sizes[(sizes > 0) & (sizes < precision.smallest)]).size:
                    self.tiny[number] = float(np.median(small))
            return array

        self._exact = self._altered(observe, runs)
        if not only_largest and max(self.largest.values(), default=0) < _FITS_FLOAT32:
            with contextlib.suppress(*REFUSALS):
                quick = Interpreter(flow, weights, quick=True)
                self._interpreter, self._exact = quick, list(map(quick.run, runs))

    def _altered(self, alter: Callable[[int, Array], Array], runs: Runs) -> list[list[Array]]:
        """Return the outputs of each run. `alter` is given the number and the array of each value."""

        def around(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
            results = zip(node.outputs, compute(operands), strict=True)
            return [each if isinstance(each, list) else alter(value.number, each) for value, each in results]

        return [self._interpreter.run(feeds, around) for feeds in runs]

    def run(self, harm: Callable[[Array], Array], numbers: Collection[int], runs: Runs) -> list[list[Array]] | None:
        """Return the outputs with the harm done to these values, or None if Paddle then refuses to go on."""
        try:
            with np.errstate(all="ignore"):
                return self._altered(
                    lambda number, array: np.asarray(harm(array)) if number in numbers else array, runs
                )
        except REFUSALS:  # as for an index that came from a NaN
            return None

    def harms(self, kind: str, numbers: list[int]) -> list[Harm]:
        """Return the values to which this harm alone makes a noticeable difference."""
        harm = {"overflow": self._overflowed, "underflow": self._underflowed, "lost digits": self._shortened}[kind]
        effects: dict[tuple[int, ...], float] = {}

        def effect(group: Sequence[int], at: int) -> float:
            runs = self.run(harm, set(group), self._runs[at : at + 1])
            return self._effect(runs[0], self._exact[at], only_smooth=kind == "lost digits") if runs else math.inf

        if not numbers:
            return []
        # The search has many trials, so it uses only the run that suffers most.
        effects[tuple(numbers)], worst = max((effect(numbers, at), at) for at in range(len(self._runs)))

        def is_noticeable(group: Sequence[int]) -> bool:
            if len(effects) >= _MOST_TRIALS:
                self.is_cut_short = True
                return False
            if tuple(group) not in effects:
                effects[tuple(group)] = effect(group, worst)
            return effects[tuple(group)] > _NOTICEABLE[kind] * self._precision.unit

        groups = culprits(numbers, is_noticeable) if is_noticeable(numbers) else ()
        sizes = self.tiny if kind == "underflow" else self.largest
        return [Harm(kind, group[0], sizes[group[0]], effects[tuple(group)]) for group in groups if len(group) == 1]

    def _overflowed(self, array: Array) -> Array:
        return np.where(np.isinf(array.astype(self._precision.storage)), np.copysign(np.inf, array), array)

    def _underflowed(self, array: Array) -> Array:
        is_tiny = np.abs(array) < self._precision.smallest
        return np.where(is_tiny, array.astype(self._precision.storage).astype(array.dtype), array)

    def _shortened(self, array: Array) -> Array:
        """Round to the precision's digits, with no limit on the range, by Veltkamp's splitting."""
        raised = array * (2.0 ** (np.finfo(array.dtype).nmant + 1 - self._precision.bits) + 1)
        return np.where(np.isfinite(raised), raised - (raised - array), array)

    def _effect(self, outputs: list[Array], exact_outputs: list[Array], only_smooth: bool) -> float:
        """Return the largest relative L2 error of any output, or for integers the share that changed.

        Any rounding can tip a decision between near-ties, so `only_smooth` leaves out what depends on one.
        """
        pairs = zip(outputs, exact_outputs, self._is_smooth, strict=True)
        return max((_distance(*pair) for *pair, is_smooth in pairs if is_smooth or not only_smooth), default=0.0)


def _distance(output: Array, exact: Array) -> float:
    if output.shape != exact.shape:
        return math.inf
    if not is_float(exact.dtype.name):
        return float(np.mean(output != exact)) if exact.size else 0.0
    is_finite = np.isfinite(exact)
    error, size = np.linalg.norm(output[is_finite] - exact[is_finite]), np.linalg.norm(exact[is_finite])
    return math.inf if np.isnan(error) else float(error / size) if size else float(error)
