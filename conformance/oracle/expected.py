"""What one output is expected to be. The field names are part of the reference's file format."""

import dataclasses
from dataclasses import dataclass

import numpy as np

from conformance.precision import Array, Shape, is_float

KINDS = {
    "exact": "exactly",
    "budget": "within a budget",
    "one-of": "as one of a set",
    "rows": "as a set of rows",
}
"""The kinds of expectation, and the words that complete "the output was compared"."""


@dataclass(frozen=True)
class Choices:
    """The other answers that elements at a tie or a threshold may have. An element may be listed several times."""

    at: Array
    """The element's position in `Expected.values`."""
    values: Array
    radius: Array
    """How far the output may be from that answer."""


@dataclass(frozen=True)
class Variation:
    """How an output of a deep model varied as a whole over the perturbed runs."""

    runs: int
    noise: float
    """The mean of each run's noise level. `whole.noise` defines it."""
    noise_deviation: float
    """The standard deviation of that level."""
    correlated: list[Array] = dataclasses.field(default_factory=list)
    """For each axis, the correlated error of each slice along it."""


@dataclass(frozen=True)
class Rows:
    """Outputs whose rows are picked or sorted by value, and so may come in another order or be other rows.

    The rows of all the outputs are joined side by side into one table. A group is one list of rows, such as the
    detections of one image.
    """

    outputs: list[int]
    axes: list[int]
    """For each output, the axis that runs over a group's rows. See `rows.table`."""
    batch: list[int]
    """The shape of the groups."""
    group: Array
    """For each candidate row, its group. Paddle's own rows come first, and then those of the perturbed runs."""
    values: Array
    spread: Array
    required: Array
    """Whether the candidate was there in every run."""
    places: Array | None
    """The first and last place at which each candidate stood in its group. It is None if the order is free."""
    counts: list[int]
    """The least and the most rows that a group had."""
    strays: int
    """How many rows may match no candidate. It is 0 unless so many rows tie that the runs did not show them all."""
    variation: Variation
    lean: float


@dataclass(frozen=True)
class Blocks:
    """A checksum of each block of consecutive elements of an output. `blocks.py` makes and tests them."""

    length: int
    sums: Array
    limits: Array
    left_out: Array | None
    """A bit for each element, which is set where a right output may hold NaN or an infinity."""


@dataclass(frozen=True)
class Expected:
    """One output of Paddle, flattened. docs/budget.md says how the fields become a budget."""

    shape: Shape
    dtype: str
    """The dtype that the target's output must have."""
    values: Array
    spread: Array | None = None
    """Each element's sensitivity: how far it moves when the inputs are rounded. None if it must be exact."""
    partial: float = 0.0
    """The typical size of a partial sum, before its terms cancel."""
    lean: float = 0.0
    """The correlated error: how far rounding the inputs moves the output as a whole."""
    indices: Array | None = None
    """The positions of `values` in the output, if they are only a sample of it."""
    typical: float | None = None
    """The sensitivity of a typical element, where that is not the RMS of `spread`."""
    steady: bool = False
    """Whether a small `spread` shows that the element is insensitive. It does not where the op samples an image: a
    position that is off by a little more than in any run may cross into the next pixel."""
    choices: Choices | None = None
    variation: Variation | None = None
    rows: Rows | None = None
    """The set of rows that this output is the first part of."""
    in_rows: bool = False
    """Whether the output is a part of a set of rows."""
    blocks: Blocks | None = None
    """What covers the elements outside a sample."""
    decoded: list[int] | None = None
    """For a decoder with a near-tie, the number of its choices before that, and in all. The output may then have
    another length, and the elements that come after the tie have `choices` of infinite radius."""

    @property
    def kind(self) -> str:
        """Return the key in `KINDS`."""
        if self.in_rows:
            return "rows"
        if self.choices is not None:
            return "one-of"
        return "exact" if self.spread is None else "budget"

    @property
    def is_labels(self) -> bool:
        """Return whether it holds integers that are picked by value. Those have no size, and so no relative error."""
        return self.spread is None and self.choices is not None

    @property
    def places(self) -> Array:
        """Return the position of each of `values` in the flattened output."""
        return np.arange(self.values.size) if self.indices is None else self.indices

    @property
    def near_or_past_range(self) -> Array:
        """Return for each of `values` whether a right output may hold NaN or an infinity there."""
        if not is_float(self.dtype):
            return np.zeros(self.values.size, bool)
        with np.errstate(over="ignore"):
            return np.asarray(~np.isfinite((self.values.astype(np.float64) * 2).astype(self.dtype)))

    def sample(self, count: int) -> "Expected":
        """Return at most `count` elements, spread evenly over the output. A set of rows is kept whole."""
        if self.values.size <= count or self.indices is not None or self.in_rows:
            return self
        size = self.values.size
        random = np.random.RandomState(np.random.PCG64(size))
        chosen = ((np.arange(count) + random.random_sample(count)) * (size / count)).astype(np.int64)
        chosen[[0, -1]] = 0, size - 1  # off-by-one mistakes show at the ends
        if self.near_or_past_range.any():  # the most extreme one, or a NaN, tells the comparison of the others
            chosen[count // 2] = np.abs(self.values.astype(np.float64)).argmax()
        elif (self.values[chosen] == self.values[0]).all():  # a sparse output must not look constant
            chosen[count // 2] = (self.values != self.values[0]).argmax()
        return self._at(chosen)

    def _at(self, chosen: Array) -> "Expected":
        """Return the elements at these positions, which must be in order."""
        chosen = np.unique(chosen)
        choices = self.choices
        if choices is not None:
            kept = np.isin(choices.at, chosen)
            choices = Choices(np.searchsorted(chosen, choices.at[kept]), choices.values[kept], choices.radius[kept])
        spread = None if self.spread is None else self.spread[chosen]
        indices = chosen.astype(np.uint32)
        return dataclasses.replace(self, values=self.values[chosen], spread=spread, indices=indices, choices=choices)
