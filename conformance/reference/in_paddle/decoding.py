"""The reference of a greedy decoder, which is a loop that picks a label in each round and goes on from it.

After a near-tie, two right decoders go different ways. So every perturbed run is made to pick the labels of the exact
run, and its scores show in which round another label could first have won. Outputs are compared up to that round.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from conformance.oracle.expected import Choices, Expected
from conformance.oracle.labels import Labels
from conformance.precision import Array, Precision
from conformance.program.model import Node, Program
from conformance.reference.in_paddle.interpreter import Around, Compute, plainly
from conformance.reference.in_paddle.one_op import Data
from conformance.reference.in_paddle.traits import traits

_RIVALS = 4
"""The scores that are kept of each choice: the winner's, and those nearest to it."""

Run = Callable[[Around], list[Array]]


class _Choice(NamedTuple):
    labels: Array
    rivals: Array
    """For each label, that label and its rivals."""


class Decoding:
    def __init__(self, nodes: Sequence[Node]) -> None:
        """`nodes` are the decoder's loop, and the ops before it that pick a label."""
        self._pickers = {node for node in Program([], list(nodes), []).walk() if traits(node).picks == "label"}
        self._conditions = {node.blocks[0].outputs[0] for node in nodes if node.kind == "while"}
        self._choices: list[_Choice] = []

    def led(self, run: Run, around: Around = plainly) -> list[Array]:
        """Return a run's outputs, and then its scores. The first run picks the labels for all later ones."""
        scores: list[Array] = []

        def leading(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
            results = around(node, operands, compute)
            if node not in self._pickers:
                return results
            by_class = _by_class(node, operands)
            if len(scores) == len(self._choices):
                self._choices.append(_choice(results[0], by_class))
            choice = self._choices[len(scores)]
            scores.append(np.take_along_axis(by_class, choice.rivals, 1))
            return [choice.labels]

        return [*run(leading), np.concatenate([np.zeros((0, _RIVALS)), *scores])]

    def first_tie(self, exact: Array, perturbed: Sequence[Array], precision: Precision) -> int | None:
        """Return the number of the first choice that rounding could change, given the scores of the runs."""
        if not exact.size:
            return None
        winners = np.zeros(len(exact), np.int64)
        labels = Labels(winners, exact, 1)
        for scores in perturbed:
            labels.add(winners, scores)
        tied = labels.expectation(precision).choices
        assert tied
        rivals = np.concatenate([each.rivals for each in self._choices])
        rows = tied.at[rivals[tied.at, tied.values] != rivals[tied.at, 0]]
        ends = np.cumsum([len(each.rivals) for each in self._choices])
        return int(np.searchsorted(ends, rows.min(), "right")) if rows.size else None

    def diverted(self, run: Run, tie: int, further: int) -> list[Array]:
        """Return the outputs of a run that picks other labels from the tie on, and stops after `further` more."""
        numbers, is_over = itertools.count(), False

        def diverting(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
            nonlocal is_over
            results = compute(operands)
            if node in self._pickers and (number := next(numbers)) >= tie:
                is_over = number >= tie + further
                return [(results[0] + 1) % np.array(_by_class(node, operands).shape[1], results[0].dtype)]
            ends = [is_over and value in self._conditions for value in node.outputs]
            return [np.zeros_like(each) if end else each for each, end in zip(results, ends, strict=True)]

        return run(diverting)

    def until(self, tie: int, expected: Expected, exact: Array, diverted: Sequence[Array]) -> Expected:
        """Let any element have any value that the diverted runs change, or that comes after such a one."""
        is_open = np.zeros(exact.shape, bool)
        for other in diverted:
            differs = np.ones(exact.shape, bool)
            if other.ndim == exact.ndim:
                shared = tuple(map(slice, np.minimum(exact.shape, other.shape)))
                differs[shared] = exact[shared] != other[shared]
            is_open |= differs
        for axis in range(exact.ndim):
            is_open = np.maximum.accumulate(is_open, axis)
        at = np.flatnonzero(is_open)
        parts = [(at, np.zeros(at.size), np.full(at.size, np.inf))]
        parts += [dataclasses.astuple(expected.choices)] if expected.choices else []
        choices = Choices(*map(np.concatenate, zip(*parts, strict=True)))
        return dataclasses.replace(expected, choices=choices, decoded=[tie, len(self._choices)])


def _by_class(node: Node, operands: Sequence[Data]) -> Array:
    scores, axis = operands[0], int(operands[1].item())
    if node["flatten"] or not scores.ndim:
        return scores.reshape(1, -1)
    return np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis])


def _choice(labels: Array, by_class: Array) -> _Choice:
    winners = labels.reshape(-1, 1).astype(np.int64)
    with np.errstate(invalid="ignore"):
        nearest = np.abs(by_class - np.take_along_axis(by_class, winners, 1)).argsort(1)
    return _Choice(labels, np.concatenate([winners, nearest.take(range(_RIVALS - 1), 1, mode="clip")], 1))
