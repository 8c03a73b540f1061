"""Draws the graph that an id stands for.

Each step is tried in Paddle at all of the graph's shapes. It is kept if Paddle accepts it, and if its result has
values on which a comparison can show something.
"""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformance.cases import catalog
from conformance.cases.graphs import fitting
from conformance.cases.graphs.blocks import BLOCKS, WIDTHS, graph_input
from conformance.cases.graphs.fitting import Misfit
from conformance.cases.graphs.recipe import DrawnGraph, Recipe, Step
from conformance.cases.graphs.steering import is_single_op, storage_name
from conformance.cases.graphs.subjects import Draw, GeneratedGraph
from conformance.cases.lazy import paddle
from conformance.cases.point import Tensor
from conformance.cases.record import Op
from conformance.cases.setup import POINTS, Declared
from conformance.cases.values import Values, generator, integers, seed_of
from conformance.errors import Finding
from conformance.precision import PRECISIONS, Array, Shape, is_float
from conformance.reference.in_paddle import tracing
from conformance.system.folders import Folder

FEWEST_OPS, MOST_OPS = 2, 30
_MOST_ELEMENTS = 2**17
_MOST_WEIGHTS = 2**19
_LARGEST_FLOAT, _LEAST_DEVIATION = 100.0, 0.02
_LARGEST_INTEGER = 2**15
_MOST_RESULTS = 6
_MOST_REPEATS = 2
_FITS_PER_OP = 12
_DRAWS = 20
_THRESHOLD_MARGIN = 8
"""In roundings."""
_LEAST_STEP = 0.5
_NOT_COUNTED = ("pd_op.data", "pd_op.full", "pd_op.full_int_array")
_SIZES = (1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 16, 20)


def recipe(folders: tuple[Folder, ...], graph: GeneratedGraph, attempt: int = 0) -> Recipe:
    """Return the graph's recipe. Each `attempt` makes other draws."""
    for draw in range(_DRAWS):
        with contextlib.suppress(Misfit):
            drawing = _Drawing(graph.draw, records_of(folders), attempt * _DRAWS + draw)
            drawn = drawing.finish(needs_pair=draw < 5, for_the_pair=2 <= draw < 5)
            _trace_whole(DrawnGraph(graph, drawn, records_of(folders)))
            return drawn
    raise Finding("reference", "no graph could be drawn for this id")


def _trace_whole(graph: DrawnGraph) -> None:
    """Raise `Misfit` if Paddle refuses the steps together, at fixed shapes, though it accepted each by itself.

    A slice with computed bounds leaves extents unknown even then, and some ops cannot compare them with known ones.
    """
    try:
        tracing.declarations(graph, "opt")
    except Exception as error:
        raise Misfit from error


def records_of(folders: tuple[Folder, ...]) -> dict[str, Op]:
    single = {name: record for name, record in catalog.load(folders).ops.items() if is_single_op(record)}
    return single | BLOCKS | {graph_input.name: graph_input}


@dataclass
class _Result:
    """One result of a step, at each of the graph's shapes."""

    arrays: Mapping[str, Array]
    is_exact: bool
    """Whether an engine must give just these values."""
    is_final: bool
    """Whether a rounding error can change it by a step. No budget would hold after that, so nothing may read it."""
    declared: Shape
    """Its shape in a saved program, where Paddle leaves some extents unknown even though they never vary."""
    is_read: bool = False

    @property
    def shapes(self) -> dict[str, Shape]:
        return {point: array.shape for point, array in self.arrays.items()}


class _Drawing:
    def __init__(self, graph: Draw, records: Mapping[str, Op], draw: int) -> None:
        self._graph = graph
        self._records = records
        self._random = generator(seed_of(str(graph), draw))
        self._points = POINTS if graph.dynamic else ("opt",)
        self._is_float = graph.dtype in PRECISIONS
        self._dtype = "float32" if self._is_float else graph.dtype
        self._steps: list[Step] = []
        self._results: list[_Result] = []
        self._ops = 0

    def finish(self, needs_pair: bool, for_the_pair: bool) -> Recipe:
        """Draw some ops, the id's pair, and more. `for_the_pair` starts with the pair, on an input that suits it."""
        random = self._random
        wanted = round(math.exp(random.uniform(math.log(FEWEST_OPS + 1), math.log(MOST_OPS))))
        first = self._records.get(self._graph.first)
        self._add_input(fitting.usual_shape(first, self._graph.dtype) if first and for_the_pair else None)
        if not for_the_pair:
            self._grow(random.randint(wanted - 1))
        if not self._add_pair() and needs_pair:
            raise Misfit
        self._grow(wanted)
        if self._ops < FEWEST_OPS:
            raise Misfit
        computed = list(enumerate(self._results))[1:]
        return Recipe(self._steps, [at for at, result in computed if not result.is_read or random.rand() < 0.12])

    def _add_input(self, like: Shape | None) -> None:
        """Draw the graph's first input. With `like`, it has that shape, and never shrinks."""
        random, graph = self._random, self._graph
        rank = len(like) if like else int(random.choice([1, 2, 3, 4, 5], p=[0.03, 0.12, 0.2, 0.58, 0.07]))
        channel_axis = rank - 1 if graph.layout == "nhwc" or rank < 4 else 1
        shape = [int(random.choice(_SIZES[: 8 if rank == 5 else None])) for _ in range(rank)]
        shape[0] = int(random.choice([1, 1, 2, 3]))
        shape[channel_axis] = int(random.choice(WIDTHS))
        extents = {}
        spreads: dict[int, dict[str, int]] = {}  # equal extents vary together, since a record cannot tell them apart
        for axis, size in enumerate(like or shape):
            extents["d", axis] = dict.fromkeys(POINTS, size)
            if (axis != channel_axis or rank == 1) and ("d" if axis else "n") in graph.dynamic:
                smallest = size if like else random.randint(1, size + 1)
                spread = {"min": smallest, "opt": size, "max": size + random.randint(2, 5), "odd": size + 1}
                extents["d", axis] = spreads.setdefault(size if axis else 0, spread)
        values = {"dtype": storage_name(graph.dtype), "dynamic": "nd", "shape": tuple(range(rank))}
        self._try(Step(graph_input.name, values, extents=extents))

    def _add_pair(self) -> bool:
        if not {self._graph.first, self._graph.second} <= self._records.keys():
            return False
        count = len(self._results)
        if not any(self._add(self._graph.first, at) for at in self._readable()[::-1][:3]):
            return False
        return any(self._add(self._graph.second, at) for at in self._readable() if at >= count)

    def _grow(self, wanted: int) -> None:
        random = self._random
        dtype = storage_name(self._graph.dtype)
        singles = [name for name, record in self._records.items() if dtype in record.axes["dtype"]]
        singles = sorted(set(singles) - {*BLOCKS, graph_input.name})
        block_share = random.choice([0.1, 0.5, 0.85]) if self._is_float else 0
        for _ in range(6 * wanted):
            if self._ops >= wanted:
                return
            readable = self._readable()
            at = readable[-1] if random.rand() < 0.7 else int(random.choice(readable))
            if random.rand() < 0.1:
                self._repeat_with_shared_weights()
            else:
                self._add(str(random.choice(sorted(BLOCKS) if random.rand() < block_share else singles)), at)

    def _readable(self) -> list[int]:
        results = enumerate(self._results)
        return [at for at, result in results if not result.is_final and result.arrays["opt"].dtype == self._dtype]

    def _add(self, name: str, at: int) -> bool:
        """Try to add a step of the named record that reads result `at`. Return whether that worked."""
        record, operand = self._records[name], self._results[at]
        if record.picks and any(np.unique(array).size < array.size for array in operand.arrays.values()):
            return False  # the order of equal elements is not specified
        for _ in range(_FITS_PER_OP):
            with contextlib.suppress(Misfit):
                fit = fitting.fit(record, self._graph.dtype, self._graph.layout, operand.shapes, self._random)
                step = dataclasses.replace(fit.step, label=len(self._steps), operands={fit.declared.name: at})
                if limits := _domain(fit.declared, operand):
                    step = dataclasses.replace(step, squashed={fit.declared.name: limits})
                self._try(self._with_other_operands(step, fit.written_in))
                return True
        return False

    def _repeat_with_shared_weights(self) -> None:
        """Apply an earlier step with weights to another result of the same shape."""
        steps = [step for step in self._steps[1:] if step.record in BLOCKS or "conv" in step.record]
        if not steps or sum(step.weights_label is not None for step in self._steps) >= _MOST_REPEATS:
            return
        step = steps[self._random.randint(len(steps))]
        name, before = next(iter(step.operands.items()))
        alike = [
            at for at in self._readable() if at != before and self._results[at].shapes == self._results[before].shapes
        ]
        if alike:
            owner = step.label if step.weights_label is None else step.weights_label
            operands = {**step.operands, name: alike[-1]}
            with contextlib.suppress(Misfit):
                self._try(dataclasses.replace(step, label=len(self._steps), operands=operands, weights_label=owner))

    def _with_other_operands(self, step: Step, written_in: Mapping[int, int]) -> Step:
        """Size the record's other tensors, and let some of them be earlier results, which joins two branches."""
        resized: dict[str, Mapping[int, int]] = {}
        shapes: dict[str, dict[str, Shape]] = {}
        joinable = set()

        def note(declared: Declared, point: str) -> Declared:
            name = declared.name.rpartition("_")[0]
            if name not in resized:
                resized[name] = fitting.resized(declared, written_in, self._random)
            shape = tuple(resized[name].get(axis, size) for axis, size in enumerate(declared.shape))
            shapes.setdefault(name, {})[point] = shape
            if not declared.is_weight and _takes_any_values(declared, self._graph.dtype):
                joinable.add(name)
            return dataclasses.replace(declared, shape=shape)

        results = {point: self._run(step, point, note) for point in self._points}
        operands = dict(step.operands)
        for name in sorted(joinable):
            alike = [at for at in self._readable() if self._results[at].shapes == shapes[name]]
            if alike and self._random.rand() < 0.85:
                operands[name] = int(self._random.choice(alike))
        size = float(np.sqrt(np.mean(np.square(results["opt"][0], dtype=np.float64)))) if results["opt"][0].size else 1
        gain = 1 / size if self._is_float and step.record not in BLOCKS and 2 < size < math.inf else 1.0
        return dataclasses.replace(step, resized=resized, operands=operands, gain=float(f"{gain:.2g}"))

    def _try(self, step: Step) -> None:
        """Add the step, or raise `Misfit`."""
        record = self._records[step.record]
        weights: dict[str, set[Shape]] = {}
        own: dict[str, dict[str, Shape]] = {}

        def note(declared: Declared, point: str) -> Declared:
            own.setdefault(declared.name, {})[point] = declared.shape
            if declared.is_weight:
                weights.setdefault(declared.name, set()).add(declared.shape)
            return declared

        runs = {point: self._run(step, point, note) for point in self._points}
        if len({len(run) for run in runs.values()}) > 1 or any(len(shapes) > 1 for shapes in weights.values()):
            raise Misfit
        results = [dict(zip(runs, arrays, strict=True)) for arrays in zip(*runs.values(), strict=True)]
        if len(results) > _MOST_RESULTS or not all(map(_is_telling, results)):
            raise Misfit
        kinds, declared_shapes = self._traced(step, own)
        if self._ops + len(kinds) > MOST_OPS:
            raise Misfit
        if not all(map(_agrees, results, declared_shapes)):
            raise Misfit
        operands = [self._results[at] for at in step.operands.values()]
        reads_exact = all(operand.is_exact for operand in operands) and not step.squashed
        may_count = any(-1 in shape for shape in declared_shapes)
        decides = not all(is_float(array.dtype.name) for array in runs["opt"])
        if decides and step.squashed:  # a sigmoid's saturated values meet others exactly
            raise Misfit
        if (decides or may_count) and not reads_exact and self._tests_equality(step, runs["opt"]):
            raise Misfit
        has_threshold = (decides or record.steps) and not record.jumps  # the reference's probes find the jumps
        if not reads_exact and self._tips_when_rounded(step, runs, has_threshold):
            raise Misfit
        self._ops += len(kinds)
        overwrites = any(kind.endswith("_") and kind != "pd_op.batch_norm_" for kind in kinds)
        self._steps.append(dataclasses.replace(step, copies=overwrites))
        for arrays, declared in zip(results, declared_shapes, strict=True):
            is_discrete = record.steps or not is_float(arrays["opt"].dtype.name)
            is_final = bool(record.jumps or record.picks or (is_discrete and not reads_exact))
            is_exact = reads_exact and (record is graph_input or not self._is_float or _only_moves(arrays, operands))
            self._results.append(_Result(arrays, is_exact, is_final, declared))
        for operand in operands:
            operand.is_read = True

    def _tips_when_rounded(self, step: Step, runs: Mapping[str, list[Array]], has_threshold: bool) -> bool:
        """Return whether the step's answer changes by a step when its operands are rounded, or move a little.

        A value may underflow to zero, meet another exactly, lie near a pole, or be saturated just at a threshold. A
        computed zero may have either sign. The reference's relative errors show none of these.
        """
        if not self._is_float:
            return False
        precision = PRECISIONS[self._graph.dtype]

        def rounded(array: Array) -> Array:
            return np.where(array == 0, -array, array.astype(precision.storage).astype(array.dtype))

        def moved(array: Array, sign: int) -> Array:
            """Zeros stay, since an engine gives those of a ReLU or a padding exactly."""
            distance = _THRESHOLD_MARGIN * precision.unit * (np.abs(array) + array.std()) * (array != 0)
            return np.asarray(array + sign * distance, array.dtype)

        changes: list[Callable[[Array], Array]] = [rounded]
        if has_threshold:
            changes += [partial(moved, sign=1), partial(moved, sign=-1)]
        for (point, results), change in itertools.product(runs.items(), changes):
            for result, other in zip(
                results, self._run(step, point, lambda declared, _: declared, change), strict=True
            ):
                if result.shape != other.shape or np.abs(result.astype(float) - other).max() >= _LEAST_STEP:
                    return True
        return False

    def _tests_equality(self, step: Step, results: list[Array]) -> bool:
        """Return whether the step asks if floats are exactly equal, as `equal`, `logical_and` and `unique` do.

        A rounding can make two values meet, and no perturbed run would show that. Such a step gives the same answer
        for any noisy input, or results of another shape for a coarse one.
        """
        if not self._is_float:
            return False

        def run(change: Callable[[Array], Array]) -> list[Array]:
            return self._run(step, "opt", lambda declared, point: declared, change)

        def with_noise(array: Array) -> Array:
            return array + self._random.normal(0, array.std(), array.shape).astype(array.dtype)

        first, second, coarse = run(with_noise), run(with_noise), run(np.round)
        if any(
            result.shape != other.shape for each in (first, coarse) for result, other in zip(results, each, strict=True)
        ):
            return True
        return all(map(np.array_equal, first, second))

    def _run(self, step: Step, point: str, note: Any, change: Callable[[Array], Array] = np.asarray) -> list[Array]:
        """Run the step eagerly, on the tensors that the graph's reference will have. `change` alters its operands."""

        def make(declared: Declared) -> Any:
            declared = note(declared, point)
            if math.prod(declared.shape) > (_MOST_WEIGHTS if declared.is_weight else _MOST_ELEMENTS):
                raise Misfit
            seed = seed_of(str(self._graph), 0, declared.name, "" if declared.is_weight else point)
            array = Tensor.generate(declared.name, declared.shape, declared.dtype, declared.fill, seed).array
            return paddle.to_tensor(array.astype(np.float32) if is_float(declared.dtype) else array)

        operands = {at: paddle.to_tensor(change(self._results[at].arrays[point])) for at in step.operands.values()}
        try:
            with paddle.no_grad():
                results = step.apply(self._records[step.record], point, operands, make)
            return [np.array(result.numpy()) for result in results]
        except Exception as error:  # Paddle, or the record, refuses these shapes
            raise Misfit from error

    def _traced(self, step: Step, own: Mapping[str, Mapping[str, Shape]]) -> tuple[list[str], list[Shape]]:
        """Return the ops that the step adds to a saved program, and the shapes that its results have there."""

        def declared_shape(shapes: Mapping[str, Shape]) -> list[int]:
            return [sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*shapes.values(), strict=True)]

        def make(declared: Declared) -> Any:
            if declared.is_weight and -1 in declared.shape:
                raise Misfit
            dtype = "float32" if is_float(declared.dtype) else declared.dtype
            return paddle.static.data(declared.name, declared_shape(own[declared.name]), dtype)

        try:
            with tracing.static() as (program, _):
                operands = {
                    at: paddle.static.data(f"operand{at}", self._results[at].declared, self._dtype)
                    for at in step.operands.values()
                }
                results = step.apply(self._records[step.record], "opt", operands, make)
                shapes = [tuple(result.shape) for result in results]
                kinds = [each.name() for each in program.global_block().ops]
        except Exception as error:
            raise Misfit from error
        return [kind for kind in kinds if kind not in _NOT_COUNTED and not kind.startswith("builtin.")], shapes


def _only_moves(arrays: Mapping[str, Array], operands: list[_Result]) -> bool:
    """Return whether each element of a result is zero or an element of an operand, and so needs no rounding."""
    return all(
        np.isin(array, np.concatenate([[0], *(operand.arrays[point].ravel() for operand in operands)])).all()
        for point, array in arrays.items()
    )


def _agrees(arrays: Mapping[str, Array], declared: Shape) -> bool:
    """Return whether the shape that Paddle works out for a saved program is the one that its run gives."""
    return all(
        array.ndim == len(declared)
        and all(extent in (-1, true) for extent, true in zip(declared, array.shape, strict=True))
        for array in arrays.values()
    )


def _is_telling(arrays: Mapping[str, Array]) -> bool:
    """Return whether a result is of a moderate size, and has values that differ and are far from any overflow."""
    if len({array.ndim for array in arrays.values()}) > 1:
        return False
    if not all(0 < array.size <= _MOST_ELEMENTS and array.ndim <= 5 for array in arrays.values()):
        return False
    values = np.concatenate([array.ravel() for array in arrays.values()]).astype(np.float64)
    largest = _LARGEST_FLOAT if is_float(arrays["opt"].dtype.name) else _LARGEST_INTEGER
    if not (np.abs(values) <= largest).all():
        return False
    deviation = values.std() if values.size > 1 else abs(values[0])
    return bool(deviation >= _LEAST_DEVIATION * max(1, np.abs(values).mean()))


def _domain(declared: Declared, operand: _Result) -> tuple[float, float] | None:
    """Return the range into which the operand must be brought, if the record keeps its own input inside one."""
    fill = declared.fill
    if not is_float(declared.dtype) or (isinstance(fill, Values) and fill.distribution == "normal"):
        return None
    sample = np.asarray(fill(generator(0), (512,)))
    low, high = float(f"{sample.min():.2g}"), float(f"{sample.max():.2g}")
    is_inside = all(low <= array.min() and array.max() <= high for array in operand.arrays.values())
    return None if is_inside or (low < -3 and high > 3) else (low, high)


def _takes_any_values(declared: Declared, dtype: str) -> bool:
    """Return whether an input is data of the graph's dtype, and not a divisor, an index or a position."""
    if dtype in PRECISIONS:
        is_normal = isinstance(declared.fill, Values) and declared.fill.distribution == "normal"
        return is_float(declared.dtype) and is_normal and not declared.coordinate
    return declared.dtype == dtype and (dtype == "bool" or declared.fill == integers(-9, 10))
