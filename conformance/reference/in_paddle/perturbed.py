"""Runs a saved program with rounding errors added."""

import contextlib
import dataclasses
import itertools
import math
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from conformance.cases.lazy import paddle
from conformance.oracle import budget
from conformance.precision import Array, Precision, Shape, is_float
from conformance.program import keeping, pir
from conformance.program.flow import Flow, named
from conformance.program.model import Node, Program, Value, parse
from conformance.program.quantized import formats
from conformance.reference.in_paddle import quantized, tracing
from conformance.reference.in_paddle.traits import Traits, traits

_AMPLITUDE = "conformance_amplitude"
_RESULT = "conformance_result"
_UNKNOWN_TERMS = 1024
_STAGE = 12
_NOISE_BLOCK = 16381
"""A prime, so that the blocks of a tensor's noise never line up with its rows or channels."""
_MOST_KEPT_BYTES = 2**22
_TIE_BREAK = 1e-30
_ROUNDINGS_PER_RADIAN = 4
_LARGEST_CANCELLED = 16
"""Past this, an activation is its input or a constant, to the last bit."""


def moved(array: Array, error: float, random: np.random.Generator) -> Array:
    """Return a float array with each element multiplied by a random factor within `1 ± error`."""
    if not error:
        return array
    noise = random.random(array.shape, np.float32)
    noise -= 0.5
    noise *= 2 * error
    return array + array * noise


class PerturbedProgram:
    """It computes in float64 if Paddle can. If `quick`, it computes in float32, with oneDNN's convolutions."""

    def __init__(
        self,
        program: bytes,
        weights: Mapping[str, Array],
        precision: Precision,
        quick: bool = False,
        every_cut: bool = False,
    ) -> None:
        """With `every_cut`, each op is a stage of its own, so that `shapes` has all results."""
        self.shapes: dict[int, Shape] = {}
        """The shapes of the values that passed between the stages of the last run, by their numbers."""
        self.alter: Callable[[int, Array], Array] = lambda number, array: array
        """Is given the number and the array of each weight and of each value between stages, and may change it."""
        self._every_cut = every_cut
        self._stages: dict[bool, list[_Stage]] = {}
        used = pir.parameters(program)
        self.program = program
        self._weights = {name: array for name, array in weights.items() if name in used}
        self._precision = precision
        self._quick = quick
        self._has_fp8 = "fp8" in formats(program)
        needs_float32 = any(traits(node).wrong_in_float64 for node in parse(program).walk())
        self._prepare("float32" if quick or needs_float32 else "float64")

    def run(self, feeds: Mapping[str, Array], amplitude: float = 0.0, seed: int = 0) -> list[Array]:
        """Return the outputs, with every weight and result perturbed by up to `amplitude` rounding errors."""
        try:
            return self._run(feeds, amplitude, seed)
        except (
            RuntimeError,
            NotImplementedError,
            ValueError,
            OSError,
        ) as error:  # one_hot, for one, gives only float32
            lacks_kernel = "kernel" in str(error) and ("float64" in str(error) or "output args (0)" in str(error))
            has_custom_ops = not all(node.is_standard for node in self._flow.nodes)  # those may refuse in any words
            if self.computed_in != "float64" or not (lacks_kernel or has_custom_ops):
                raise
        self._prepare("float32")
        return self._run(feeds, amplitude, seed)

    def run_once(self, feeds: Mapping[str, Array]) -> list[Array]:
        """Return the exact outputs, and free the executors, which keep many of a large model's tensors."""
        outputs = self.run(feeds)
        self._stages.clear()
        self._scope = paddle.static.Scope()
        return outputs

    def _prepare(self, dtype: str) -> None:
        self.computed_in, self._flow = dtype, Flow(pir.retyped(self.program, dtype))
        self._unsaved = [node["name"] for node in self._flow.nodes if node.kind == "p" and not node.is_persistable]
        self._scope = paddle.static.Scope()
        self._stages = {}
        self._numbers = {node["name"]: node.outputs[0].number for node in self._flow.nodes if node.kind == "p"}
        readers = [node for node in self._flow.nodes if not keeping.is_kept(node)]
        self._rounded_weights = {value.name for node in readers for value in node.operands}

    def _run(self, feeds: Mapping[str, Array], amplitude: float, seed: int) -> list[Array]:
        random, flow = np.random.default_rng(seed), self._flow
        for name, array in self._weights.items():
            if is_float(array.dtype.name):
                unit = (self._precision if name in self._rounded_weights else budget.FP32).unit
                array = self.alter(self._numbers[name], array.astype(self.computed_in, copy=False))
                array = moved(array, amplitude * unit, random)
            self._scope.var(name).get_tensor().set(array, paddle.CPUPlace())
        for name in self._unsaved:
            self._scope.var(name).get_tensor().set(np.zeros(1, "uint8"), paddle.CPUPlace())
        values = {
            value: feeds[name].astype(self.computed_in) if is_float(feeds[name].dtype.name) else feeds[name]
            for name, value in flow.feeds.items()
        }
        stages = self._staged(bool(amplitude))
        paddle.seed(seed % 2**31)
        with tracing.static():
            for stage in stages:
                given = {name: values[value] for name, value in stage.inputs.items()}
                given |= {_AMPLITUDE: np.array(amplitude, self.computed_in)} if stage.is_perturbed else {}
                with _onednn(stage.is_convolution):
                    results = stage.run(given, self._scope)
                for name in stage.inputs:
                    self._scope.var(name).get_tensor()._clear()
                for value, result in zip(stage.outputs, results, strict=True):
                    values[value] = self.alter(value.number, np.asarray(result))
                self.shapes.update({value.number: values[value].shape for value in stage.outputs})
                values = {value: values[value] for value in stage.kept}
        return [values[value] for value in flow.fetches]

    def _staged(self, perturbed: bool) -> list["_Stage"]:
        """Cut the program into short stages, because Paddle's executor takes cubic time to plan a program."""
        if perturbed not in self._stages:
            flow, before, stages = self._flow, list(self._flow.feeds.values()), []
            for after in [*flow.live_at_cuts(self._cuts()), flow.fetches]:
                if outputs := [value for value in dict.fromkeys(after) if value not in before]:
                    stages += self._stages_between(before, outputs, after, perturbed)
                before = after
            self._stages[perturbed] = stages
        return self._stages[perturbed]

    def _cuts(self) -> list[int]:
        cuts = list(self._flow.cuts())
        chosen = set(cuts if self._every_cut else cuts[_STAGE::_STAGE])
        for before, at in itertools.pairwise([-1, *cuts]):
            if self._is_quick_convolution(self._flow.nodes[at]):
                chosen.update((before, at))
        if not self._every_cut:  # a stage rounds all its outputs, so an fp32 value must not pass from one to the next
            chosen.difference_update(self._flow.inside(keeping.is_kept))
        return sorted(chosen - {-1})

    def _is_quick_convolution(self, node: Node) -> bool:
        return (
            self._quick and node.kind.endswith("conv2d") and node["data_format"] == "NCHW" and not keeping.is_kept(node)
        )

    def _stages_between(
        self, before: list[Value], outputs: list[Value], kept: list[Value], perturbed: bool
    ) -> list["_Stage"]:
        """Return the stages that compute `outputs`. oneDNN runs a whole stage, so a convolution's noise has its own."""
        nodes = self._flow.needed(outputs, before)
        read = {value for node in nodes for value in node.operands}
        inputs = named(value for value in before if value in read)
        computing = [node for node in nodes if node.kind != "p"]
        if len(computing) != 1 or not self._is_quick_convolution(computing[0]):
            return [self._stage(inputs, outputs, kept, perturbed)]
        plain = self._stage(inputs, outputs, [*kept, *inputs.values()] if perturbed else kept, False)
        stages = [dataclasses.replace(plain, is_convolution=True)]
        return [*stages, self._stage(inputs, outputs, kept, True, only_noise=True)] if perturbed else stages

    def _stage(
        self,
        inputs: dict[str, Value],
        outputs: list[Value],
        kept: list[Value],
        perturbed: bool,
        only_noise: bool = False,
    ) -> "_Stage":
        """With `only_noise`, the outputs of the stage's one op are fed too, and the op does not run again."""
        nodes = self._flow.needed(outputs, inputs.values())
        # Reading a record traces it, which cannot be done while another program is being written.
        traits_of = {node: traits(node) for node in Program([], nodes, []).walk()}
        with tracing.static() as (program, _), tempfile.TemporaryDirectory() as folder, _without_stacks():
            Path(folder, "model.json").write_bytes(self._flow.part(outputs, inputs, any_shapes=True))
            paddle.base.core.deserialize_pir_program(f"{folder}/model.json", program)
            block = program.global_block()
            ops, fetches = block.ops[len(inputs) : -len(outputs)], block.ops[-len(outputs) :]
            if perturbed:
                paddle.pir.set_insertion_point(block.ops[0])
                amplitude = paddle.static.data(_AMPLITUDE, [], self.computed_in)
                results = [paddle.static.data(_RESULT, outputs[0].shape, self.computed_in)] if only_noise else []
                for op, node in zip(ops, nodes, strict=True):
                    self._add_noise(op, node, traits_of, amplitude)
                paddle.pir.reset_insertion_point_to_end()
                if only_noise:
                    ops[-1].replace_all_uses_with(results)
                    block.remove_op(ops[-1])
                    inputs = inputs | {_RESULT: outputs[0]}
            if any("quantize" in node.kind for node in traits_of):
                quantized.mend(block)
            fetched = [op.operand_source(0) for op in fetches]
            for op in fetches:
                block.remove_op(op)
        return _Stage(program, inputs, outputs, fetched, kept, perturbed)

    def _add_noise(self, op: Any, node: Node, traits_of: Mapping[Node, Traits], amplitude: Any) -> None:
        """Insert noise after each float result of Paddle's `op`. `node` is the same op in the parsed program."""
        of_op = traits_of[node]
        for block, parsed_block in zip(op.blocks() if node.blocks else (), node.blocks, strict=True):
            for inner, parsed_op in zip(block.ops, parsed_block.nodes, strict=True):
                self._add_noise(inner, parsed_op, traits_of, amplitude)
        for position, parsed in enumerate(node.inputs if of_op.picks in ("rows", "set") else ()):
            if parsed and self._flow.is_float_data(parsed) and (of_op.picks == "rows" or "nms" in node.kind):
                paddle.pir.set_insertion_point(op)
                scores = op.operand_source(position)  # the order of equal scores is not specified, so it must vary too
                untied = scores * (1 + self._noise(scores) * (amplitude * self._precision.unit / 2))
                op.operand(position).set_source(untied + self._noise(scores) * (amplitude * _TIE_BREAK))
        if of_op.sums and "epsilon" in node.attributes:
            # A norm's mean is off by a random walk of fp32 roundings, which shows even if all its terms are equal.
            paddle.pir.set_insertion_point(op)
            x, walk = op.operand_source(0), math.sqrt(_reduced(node)) * budget.FP32.unit / 2
            op.operand(0).set_source(x * (self._noise(x) * (amplitude * walk) + 1))
        is_kept = keeping.is_kept(node)
        if _is_reduction(node, of_op) and self._flow.is_float_data(node.operands[0]) and not is_kept:
            paddle.pir.set_insertion_point(op)
            op.operand(0).set_source(self._with_shared_errors(op.operand_source(0), amplitude))
        if not (of_op.rounds or is_kept):
            return
        for value in list(self._rounded_results(op, node, of_op)):
            if users := value.all_used_ops():
                paddle.pir.set_insertion_point_after(value.get_defining_op())
                perturbed = self._rounded(
                    value, op, node, of_op, amplitude, budget.FP32 if is_kept else self._precision
                )
                # What is kept in fp32 is rounded where an op that is not kept reads it.
                narrow = (
                    perturbed * (self._noise(value) * (amplitude * self._precision.unit) + 1) if is_kept else perturbed
                )
                for user in users:
                    for operand in user.operands():
                        if operand.source().is_same(value):
                            operand.set_source(perturbed if user.has_attr(keeping.MARK) else narrow)

    def _rounded_results(self, op: Any, node: Node, of_op: Traits) -> Iterator[Any]:
        """Yield the float results of `op`. A list, such as an RNN's last states, stands for its elements."""
        for value, parsed in zip(op.results(), node.outputs, strict=True):
            # Floats that come from shapes alone may be sizes, which must stay exact, or a table of positions.
            is_table = of_op.recorded and is_float(parsed.dtype) and parsed.rank >= 2
            if self._flow.is_float_data(parsed) or is_table:
                yield value
            elif parsed.is_list and parsed in self._flow.data:
                unpacking = [user for user in value.all_used_ops() if user.name() in ("builtin.split", "builtin.slice")]
                yield from (part for user in unpacking for part in user.results() if paddle.is_floating_point(part))

    def _rounded(self, value: Any, op: Any, node: Node, of_op: Traits, amplitude: Any, precision: Precision) -> Any:
        """Return one result of `op` with a random error."""
        share, noise = precision.unit, self._noise(value)
        if of_op.sums and not of_op.multiplies:
            share += budget.Arithmetic(precision, _reduced(node)).accumulation / budget.SIGMAS
        if node.kind.rstrip("_") == "cumsum" and value.ndim:
            value = value + self._carried_errors(value, op, node, amplitude)
        if not (of_op.multiplies or of_op.samples or of_op.cancels):
            return value * (noise * (amplitude * share) + 1)
        size = value.abs() * share
        if of_op.cancels:  # an engine works such a formula out in fp32
            cancelled = op.operand_source(0).abs().clip(1, _LARGEST_CANCELLED)
            is_reduced = node.operands[0].shape != node.outputs[-1].shape
            size = size + (cancelled.max() if is_reduced else cancelled) * (budget.FP32.unit / 2)
        if of_op.samples:  # a position that is off by a rounding takes in that share of a neighbour
            extent = paddle.shape(op.operand_source(0))[1:].max().astype(self.computed_in)
            slip = extent * budget.FP32.unit
            size = size + value.square().mean().sqrt() * (2 * slip)
            for axis in range(1, value.ndim):  # a whole row or column shares its position, and so its error
                along = [paddle.shape(value)[axis] if other == axis else 1 for other in range(value.ndim)]
                value = value * (paddle.uniform(along, self.computed_in, -1.0, 1.0) * (amplitude * slip) + 1)
        if of_op.multiplies:
            terms, partial_squared = self._products(value, op, node)
            sums = budget.Arithmetic(precision, terms, budget.default_accumulator(precision))
            summing = sums.accumulation + (budget.FP8_SUMS if self._has_fp8 else budget.SPLIT)
            size = size + (partial_squared + value * value).sqrt() * (summing / budget.SIGMAS / 2**0.5)
            # Truncation errs toward zero in every element alike, and so adds up from layer to layer.
            value = value * (1 - amplitude * (sums.truncation / 2))
        return value + noise * amplitude * size

    def _carried_errors(self, sums: Any, op: Any, node: Node, amplitude: Any) -> Any:
        """Return the errors of a cumulative sum. Each addition is rounded to fp32, and all later sums inherit that.

        Adding the same term again and again rounds the same way each time, and adding zero is exact.
        """
        terms = op.operand_source(0).flatten() if node["flatten"] else op.operand_source(0)
        size = sums.abs().clip(max=budget.FP32.largest) * (amplitude * budget.FP32.unit / 2)
        errors = size * self._shared_noise(terms, amplitude) * terms.sign()
        axis = 0 if node["flatten"] else op.operand_source(1)
        return paddle._C_ops.cumsum(errors, axis, False, node["exclusive"], node["reverse"])

    def _with_shared_errors(self, x: Any, amplitude: Any) -> Any:
        """Return `x` with errors that are alike in equal elements, and unrelated in others.

        An engine rounds equal values alike, so their errors add up in a reduction, where independent ones would cancel.
        """
        return x * (self._shared_noise(x, amplitude) * (amplitude * self._precision.unit / 2) + 1)

    def _shared_noise(self, x: Any, amplitude: Any) -> Any:
        """Return noise from -1 to 1 that is alike where the elements of `x` have the same magnitude.

        It is a wave over the logarithm of the value, with a random phase. It is long enough that values which
        the other noise has moved apart still share it.
        """
        unit = amplitude * self._precision.unit
        position = x.abs().clip(budget.FP32.smallest, budget.FP32.largest).log() / (unit * _ROUNDINGS_PER_RADIAN)
        return paddle.sin(position + paddle.uniform([], self.computed_in, 0.0, 2 * math.pi))

    def _noise(self, like: Any) -> Any:
        """Return uniform noise from -1 to 1. Drawing is slow, so a large tensor repeats one block with random signs."""
        shape = paddle.shape(like)
        if min(like.shape, default=0) >= 0 and math.prod(like.shape) <= _NOISE_BLOCK:
            return paddle._C_ops.uniform(shape, like.dtype, -1.0, 1.0, 0, paddle.CPUPlace())
        count = paddle.numel(like)
        block = paddle.uniform([1, count.clip(max=_NOISE_BLOCK)], self.computed_in, -1.0, 1.0)
        signs = paddle.uniform([count // _NOISE_BLOCK + 1, 1], self.computed_in, -1.0, 1.0).sign()
        return paddle.slice(paddle.matmul(signs, block).flatten(), [0], [0], [count]).reshape(shape)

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
            axis = -1 if turn_y or y.ndim == 1 else -2
            terms = y.shape[axis] if y.shape[axis] > 0 else paddle.shape(y)[axis].astype(self.computed_in)
            return terms, paddle.matmul(x.square(), y.square(), turn_x, turn_y)
        if node.kind == "einsum":
            operands = x.get_defining_op().operands_source()
            terms = paddle._C_ops.einsum([paddle.ones_like(each) for each in operands], node["equation"])[0]
            return terms, paddle._C_ops.einsum([each.square() for each in operands], node["equation"])[0]
        if node.kind == "rnn":
            return max(x.shape[-1], 0) + node["hidden_size"], value.square().mean()
        return _UNKNOWN_TERMS, value.square().mean()


@dataclasses.dataclass
class _Stage:
    program: Any
    inputs: dict[str, Value]
    outputs: list[Value]
    fetched: list[Any]
    kept: list[Value]
    """The values that later stages read."""
    is_perturbed: bool
    is_convolution: bool = False
    executor: Any = None

    def run(self, feeds: dict[str, Array], scope: Any) -> list[Any]:
        """An executor keeps its plan, and also its last inputs and outputs. So one with large tensors is dropped."""
        executor = self.executor or paddle.static.Executor(paddle.CPUPlace())
        results = executor.run(self.program, feeds, self.fetched, scope=scope)
        size = sum(np.asarray(array).nbytes for array in (*feeds.values(), *results))
        self.executor = executor if size <= _MOST_KEPT_BYTES else None
        return results


@contextlib.contextmanager
def _without_stacks() -> Iterator[None]:
    """Keep Paddle from recording Python's stack in each op that is added, which takes longer than adding it."""
    sys.tracebacklimit = 0
    try:
        yield
    finally:
        del sys.tracebacklimit


@contextlib.contextmanager
def _onednn(wanted: bool) -> Iterator[None]:
    """Let Paddle use oneDNN. It is several times as fast at convolutions, but other ops of it are less reliable."""
    paddle.set_flags({"FLAGS_use_mkldnn": wanted})
    try:
        yield
    finally:
        paddle.set_flags({"FLAGS_use_mkldnn": False})


def _is_reduction(node: Node, of_op: Traits) -> bool:
    """Return whether each result of the op combines many elements of its first operand, as a mean or a product does."""
    if not of_op.sums or of_op.multiplies or of_op.samples or node.operands[0].is_list:
        return False
    return "pooling_type" in node.attributes or node.operands[0].shape != node.outputs[0].shape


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
