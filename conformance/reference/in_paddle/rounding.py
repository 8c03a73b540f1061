"""Adds to each op of a run the rounding errors that an engine may make in it. docs/budget.md describes each kind."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np

from conformance.cases.record import ErrorKind
from conformance.oracle import budget
from conformance.oracle.budget import FP32, SIGMAS, Arithmetic
from conformance.precision import Array, Precision, is_float
from conformance.program import keeping, pir
from conformance.program.flow import Flow
from conformance.program.model import Node, Value
from conformance.program.quantized import FP8_LARGEST
from conformance.reference.in_paddle.interpreter import Around, Compute
from conformance.reference.in_paddle.one_op import Data
from conformance.reference.in_paddle.traits import traits

_POOL, _BLOCK = 2**18, 16381
"""Drawing is slow, so noise is copied in blocks from a pool. A prime never lines up with a tensor's rows."""
_MOST_KEPT = 2**26
"""So many sizes of partial sums take 256 MiB."""
_UNKNOWN_TERMS = 1024
"""The length that is assumed for a sum whose op does not show it."""
_TIE_BREAK = 1e-30
"""It orders scores of zero, and is too small to matter to any other."""
_ROUNDINGS_PER_RADIAN = 4
"""Values that a few roundings have moved apart still share most of their error."""
_LARGEST_CANCELLED = 16
"""Past this, an activation is its input or a constant, to the last bit."""
_FINEST = 256
"""A number that is exact is a whole multiple of one in so many. A measured one hardly ever is."""
_FEW = 16
"""An input of at most so many whole numbers, each at least this large, is taken for the size of an image."""


class Noise:
    """Random errors of up to `amplitude` roundings. The opposite amplitude gives the opposite errors."""

    def __init__(self, amplitude: float, seed: int) -> None:
        self.amplitude = amplitude
        self._random = random.Random(seed)

    def like(self, array: Array, size: float = 1.0) -> Array:
        """Return uniform noise of up to `size` times the amplitude."""
        pool, start = _pool(), self._random.randrange(_POOL)
        noise = np.empty(array.size, array.dtype)
        for at in range(0, array.size, _BLOCK):
            block = noise[at : at + _BLOCK]
            np.multiply(pool[start : start + block.size], size * self.amplitude, block, dtype=block.dtype)
            start = (start * 1664525 + 1013904223) % _POOL  # a generator of full period, so no block comes twice
        return noise.reshape(array.shape)

    def moved(self, array: Array, share: float) -> Array:
        """Return the array with each element moved by up to this share of itself."""
        factors = self.like(array, share)
        factors += 1
        factors *= array
        return factors

    def shared(self, array: Array, unit: float) -> Array:
        """Return noise that is alike in elements of equal magnitude, as an engine's roundings of them are.

        It is a wave over the logarithm of the value, with a random phase.
        """
        position = np.log(np.abs(array).clip(FP32.smallest, FP32.largest))
        position /= 2.0 ** math.ceil(math.log2(abs(self.amplitude))) * unit * _ROUNDINGS_PER_RADIAN
        return np.asarray(self.amplitude * np.sin(position + self._random.uniform(0, 2 * math.pi)))


class PartialSums:
    """The length of each op's sums and the size of their parts. They are slow to work out, so runs can share them."""

    def __init__(self) -> None:
        self.known: dict[tuple[Node, int], tuple[float, Array | float]] = {}
        self._room = _MOST_KEPT

    def keep(self, call: tuple[Node, int], terms: float, squares: Array | float) -> None:
        if call not in self.known and np.size(squares) <= self._room:
            self.known[call] = terms, squares
            self._room -= np.size(squares)


@dataclass
class _Op:
    """One op in one perturbed run."""

    node: Node
    operands: list[Data]
    compute: Compute
    precision: Precision
    noise: Noise
    product_loss: float
    call: tuple[Node, int]
    """The op, and how often it has run before, as one in a loop does."""
    partial_sums: PartialSums


class Rounding:
    def __init__(self, flow: Flow, precision: Precision) -> None:
        self._flow, self._precision = flow, precision
        self._narrow = keeping.narrow_values(flow)
        has_fp8 = any(node.attributes.get("qmax") == FP8_LARGEST for node in flow.walk())
        self._product_loss = budget.FP8_SUMS if has_fp8 else budget.SPLIT

    def of(self, amplitude: float, seed: int, sums: PartialSums | None = None) -> Around:
        """Only runs whose values differ by no more than their errors can share `sums`."""
        noise, calls = Noise(amplitude, seed), defaultdict[Node, Iterator[int]](itertools.count)

        def around(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
            precision, call = FP32 if keeping.is_kept(node) else self._precision, (node, next(calls[node]))
            op = _Op(node, operands, compute, precision, noise, self._product_loss, call, sums or PartialSums())
            with np.errstate(all="ignore"):
                may_be_exact = not (node.blocks or traits(node).picks or traits(node).quantizes)
                if may_be_exact and _is_exact(operands, precision) and _is_exact(plain := compute(operands), precision):
                    return plain
                self._move_operands(op)
                results = zip(node.outputs, compute(op.operands), strict=True)
                return [self._rounded(op, value, result) for value, result in results]

        return around

    def _move_operands(self, op: _Op) -> None:
        node, noise, unit, of_op = op.node, op.noise, self._precision.unit, traits(op.node)
        if of_op.picks in ("rows", "place") or (of_op.picks and "nms" in node.kind):
            for at, value in enumerate(node.inputs):  # the order of equal scores is not specified, so it must vary too
                if value and self._flow.is_float_data(value):
                    op.operands[at] = noise.moved(op.operands[at], unit / 2) + noise.like(op.operands[at], _TIE_BREAK)
        if of_op.quantizes and _is_exact(op.operands[0], op.precision):  # its division by the scale is rounded
            op.operands[0] = noise.moved(op.operands[0], unit)
        if of_op.error == "norm":  # its mean is off by a random walk of fp32 roundings, even if all terms are equal
            op.operands[0] = noise.moved(op.operands[0], math.sqrt(_summed(node)) * FP32.unit / 2)
        if _reduces(node) and self._flow.is_float_data(node.inputs[0]) and not keeping.is_kept(node):
            op.operands[0] = op.operands[0] * (1 + noise.shared(op.operands[0], unit) * (unit / 2))

    def _rounded(self, op: _Op, value: Value, result: Data) -> Data:
        if isinstance(result, list):  # such as an RNN's last states
            return [self._rounded(op, value, each) for each in result] if value.is_list else result
        node, of_op = op.node, traits(op.node)
        if result.dtype.kind == "c":
            parts = np.stack([result.real, result.imag])
            real, imaginary = _KINDS["products" if of_op.multiplies else "rounded"](op, parts)
            return np.asarray(real + 1j * imaginary)
        if result.dtype.kind != "f" or not result.size:
            return result
        if node.kind in pir.FEEDS:
            is_size = result.size <= _FEW and result.min() >= _FEW and not (result % 1).any()
            return result if is_size else op.noise.moved(result, op.precision.unit)
        if node.kind == "p":
            return op.noise.moved(result, (op.precision if value in self._narrow else FP32).unit)
        # Floats that come from shapes alone may be sizes, which must stay exact, or a table of positions.
        if value not in self._flow.data and not (of_op.recorded and is_float(value.dtype) and value.rank >= 2):
            return result
        rounded = _KINDS[of_op.error](op, result)
        if of_op.cancels:
            rounded = rounded + _cancellation(op, result)
        if keeping.is_kept(node) and value in self._narrow:
            rounded = op.noise.moved(rounded, self._precision.unit)
        return np.asarray(rounded)


def _is_exact(data: Data | None, precision: Precision) -> bool:
    """Return whether these are numbers of so few digits that nothing rounds them, as masks and positions are.

    Noise in them would change an index that is cast from them, or be multiplied by a mask's -1e4.
    """
    if isinstance(data, list):
        return all(_is_exact(each, precision) for each in data)
    if data is None or data.dtype.kind != "f":
        return data is None or data.dtype.kind != "c"
    parts = data.flat[:1], data  # the first element settles it for most tensors
    return not any((part * _FINEST % 1).any() or (np.frexp(part)[0] / precision.unit % 1).any() for part in parts)


def _sum(op: _Op, result: Array) -> Array:
    return op.noise.moved(result, op.precision.unit + Arithmetic(op.precision, _summed(op.node)).accumulation / SIGMAS)


def _norm(op: _Op, result: Array) -> Array:
    """The error of the mean shifts a whole group. Moving the inputs cannot, since the op centres them again."""
    node, x = op.node, op.operands[0]
    if not node.kind.endswith(("layer_norm", "group_norm", "instance_norm")):
        return _sum(op, result)
    first = -1 if node.attributes.get("data_format", "NCHW").endswith("C") else 1
    x = np.moveaxis(x, first, 1) if x.ndim > 2 else x
    count = node["groups"] * len(x) if "groups" in node.attributes else None
    groups = x.reshape(count or math.prod(x.shape[: node.attributes.get("begin_norm_axis", 2)]), -1)
    shifts = groups.mean(1, keepdims=True) / np.sqrt(groups.var(1, keepdims=True) + node["epsilon"])
    shifts *= op.noise.like(shifts, FP32.unit * (1 if op.operands[1] is None else budget.rms(op.operands[1])))
    shift = np.broadcast_to(budget.finite(shifts).astype(x.dtype), groups.shape).reshape(x.shape)
    return _sum(op, result + (np.moveaxis(shift, 1, first) if x.ndim > 2 else shift))


def _running_sum(op: _Op, sums: Array) -> Array:
    """Each addition is rounded to fp32, and all later sums inherit that. Adding zero is exact."""
    terms = op.operands[0]
    errors = np.abs(sums).clip(max=FP32.largest).reshape(terms.shape) * (FP32.unit / 2)
    errors *= op.noise.shared(terms, op.precision.unit) * np.sign(terms)
    return _sum(op, sums + op.compute([errors, *op.operands[1:]])[0])


def _products(op: _Op, result: Array) -> Array:
    terms, partial_squared = op.partial_sums.known.get(op.call) or _partial_sums(op, result)
    op.partial_sums.keep(op.call, terms, partial_squared)
    sums = Arithmetic(op.precision, terms, budget.default_accumulator(op.precision))
    size = np.asarray(np.square(result))
    size += partial_squared
    np.sqrt(size, size)
    size *= (sums.accumulation + op.product_loss) / SIGMAS / math.sqrt(2)
    size += np.abs(result) * op.precision.unit
    size *= op.noise.like(result)
    # Truncation errs toward zero in every element alike, and so adds up from layer to layer.
    size += result * (1 - op.noise.amplitude * sums.truncation / 2)
    return size


def _slipped(op: _Op, result: Array) -> Array:
    """A position that is off by an fp32 rounding takes in that share of a neighbour."""
    slip, rms = max(op.operands[0].shape[1:]) * FP32.unit, budget.rms(result)
    for axis in range(1, result.ndim):  # a whole row or column shares its position, and so its error
        along = [extent if other == axis else 1 for other, extent in enumerate(result.shape)]
        result = result * op.noise.moved(np.ones(along, result.dtype), slip)
    return result + op.noise.like(result, 2 * slip * rms)


_KINDS: dict[ErrorKind, Callable[[_Op, Array], Array]] = {
    "exact": lambda op, result: result,
    "rounded": lambda op, result: op.noise.moved(result, op.precision.unit),
    "sum": _sum,
    "norm": _norm,
    "running_sum": _running_sum,
    "products": _products,
    "interpolation": lambda op, result: op.noise.moved(_slipped(op, result), op.precision.unit),
    "sampled_products": lambda op, result: _products(op, _slipped(op, result)),
}


def _cancellation(op: _Op, result: Array) -> Array:
    """An engine works out a formula that cancels in fp32, so it errs by a rounding of the numbers that cancel."""
    cancelled = np.abs(op.operands[0]).clip(1, _LARGEST_CANCELLED)
    return op.noise.like(result, FP32.unit / 2) * (cancelled if cancelled.shape == result.shape else cancelled.max())


def _partial_sums(op: _Op, result: Array) -> tuple[float, Array | float]:
    """Return the length of the op's sums of products, and the square of the typical partial sum.

    That size is taken for each column or output channel, so that large ones do not make small ones noisy.
    """
    node, x = op.node, op.operands[0]
    if node.outputs[0].complex_shape is not None:
        return _UNKNOWN_TERMS, _mean_square(result)
    if node.kind in ("matmul", "bmm"):
        y = op.operands[1]
        return y.shape[-1 if y.ndim == 1 or node.attributes.get("transpose_y") else -2], op.compute([x * x, y * y])[0]
    if node.kind == "einsum":
        terms = op.compute([[np.ones_like(each) for each in x]])[0].max()
        return float(terms), op.compute([[each * each for each in x]])[0]
    if "conv" not in node.kind:
        return x.shape[-1] + node["hidden_size"] if node.kind == "rnn" else _UNKNOWN_TERMS, _mean_square(result)
    weight = op.operands[2 if "deformable" in node.kind else 1]
    if "transpose" in node.kind:
        return weight[:, 0].size // node["groups"], _mean_square(result)
    filters = weight.reshape(len(weight), -1)
    after = 0 if node.attributes.get("data_format", "NCHW").endswith("C") else weight.ndim - 2
    return filters.shape[1], np.einsum("ij,ij->i", filters, filters).reshape(-1, *[1] * after) * _mean_square(x)


def _mean_square(array: Array) -> float:
    return float(np.vdot(array, array)) / max(array.size, 1)


def _reduces(node: Node) -> bool:
    """Return whether each result of the op combines many elements of its first operand, as a mean or a product does."""
    if traits(node).error not in ("sum", "norm", "running_sum") or node.inputs[0].is_list:
        return False
    return "pooling_type" in node.attributes or node.inputs[0].shape != node.outputs[0].shape


def _summed(node: Node) -> int:
    """Return the largest number of elements that an op which sums, but does not multiply, adds up."""
    shape, result = node.inputs[0].shape, node.outputs[0].shape
    if "begin_norm_axis" in node.attributes:
        shape = shape[node["begin_norm_axis"] :]
    elif shape == result and node.attributes.get("axis") in range(-len(shape), len(shape)):
        shape = (shape[node["axis"]],)
    elif -1 not in shape and shape != result:
        shape = (math.prod(shape) // max(math.prod(result), 1),)
    return _UNKNOWN_TERMS if -1 in shape else min(math.prod(shape), 8 * _UNKNOWN_TERMS)


@cache
def _pool() -> Array:
    half = np.random.default_rng(0).uniform(-1, 1, _POOL // 2).astype(np.float32)
    return np.concatenate([half, -half[::-1], half[:_BLOCK]])
