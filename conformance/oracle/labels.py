"""The expectation of an argmax in a model: any class whose score is within rounding of the best one may win."""

import numpy as np

from conformance.oracle import budget, whole
from conformance.oracle.expected import Choices, Expected
from conformance.precision import Array, Precision


class Labels:
    """Gathers the perturbed runs one at a time, since the scores of a large image do not fit into memory many times."""

    def __init__(self, labels: Array, scores: Array, axis: int | None) -> None:
        """`axis` is the axis of the classes in `scores`, or None if all of it is one list."""
        self._labels = labels
        self._axis = axis
        self._scores = self._by_class(scores)
        self._gaps = self._gaps_of(scores)
        self._squares = np.zeros(self._gaps.shape)
        self._changed: list[float] = []

    def add(self, labels: Array, scores: Array) -> None:
        self._squares += budget.finite(self._gaps_of(scores) - self._gaps) ** 2
        self._changed.append(float(np.mean(labels != self._labels)))

    def expectation(self, precision: Precision) -> Expected:
        runs, labels = len(self._changed), self._labels.ravel()
        allowed = budget.deviations(precision, runs, labels.size) * np.sqrt(self._squares / runs)
        allowed += budget.SIGMAS * precision.unit * np.abs(budget.finite(self._scores))
        at, others = np.nonzero(np.abs(self._gaps) <= allowed)
        is_other = others != labels[at]
        at, others = at[is_other], others[is_other]
        choices = Choices(at, others, np.zeros(at.size, np.float32))
        variation = whole.variation_of(self._changed)
        return Expected(self._labels.shape, labels.dtype.name, labels, choices=choices, variation=variation)

    def _by_class(self, scores: Array) -> Array:
        if self._axis is None:
            return scores.reshape(1, -1)
        return np.moveaxis(scores, self._axis, -1).reshape(self._labels.size, -1)

    def _gaps_of(self, scores: Array) -> Array:
        """Return each score's distance from that of the class which Paddle picked. An error common to both cancels."""
        by_class = self._by_class(scores)
        with np.errstate(invalid="ignore"):
            return by_class - np.take_along_axis(by_class, self._labels.reshape(-1, 1).astype(np.int64), 1)
