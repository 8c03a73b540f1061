"""What a comparison of outputs with the reference found."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from conformance.errors import Finding
from conformance.oracle.accuracy import Measured
from conformance.precision import Array

LARGEST_SHARE = 1e9
"""It stands for infinity, which JSON cannot hold."""


@dataclass
class Comparison:
    """The worst of each measure over all outputs and runs, and the first thing found wrong."""

    budget_used: float = 0.0
    bias_used: float = 0.0
    """The largest share of its limit that a test of a whole output or channel used."""
    error_l2: float = 0.0
    largest_error: float = 0.0
    measured: list[Measured] = field(default_factory=list)
    sampled: bool = False
    unchecked: bool = False
    """Whether some elements were in no sample and in no checksum, as with a bundle of format 1 or 2."""
    error_map: dict[str, Any] | None = None
    finding: Finding | None = None
    kinds: set[str] = field(default_factory=set)
    """The kinds of expectation that applied."""
    visible: dict[str, float] = field(default_factory=dict)
    """For each output, the smallest relative error of all its elements that would have failed in some run."""
    channels: dict[str, dict[int, Array]] = field(default_factory=dict)
    """The same for an error in each channel or column alone, by their number. It is NaN for one that is all zeros."""
    undecided: float = 0.0
    """The largest share of an output's elements or rows that had more than one right answer."""
    decoded: list[int] | None = None
    """The `decoded` of the run whose near-tie came first."""

    def flag(self, symptom: str, message: str) -> None:
        self.finding = self.finding or Finding(symptom, message)

    def note_bias(self, used: float) -> None:
        self.bias_used = max(self.bias_used, min(float(used), LARGEST_SHARE))

    def note_channels(self, output: str, visible: Array) -> None:
        """A fault in one channel is there in every run, so the run in which it shows best counts."""
        by_count = self.channels.setdefault(output, {})
        by_count[visible.size] = np.fmin(by_count.get(visible.size, np.nan), visible)

    @property
    def visible_in_channel(self) -> dict[str, float]:
        """Return for each output the figure of the channel in which the least can be seen."""
        return {
            output: min(float(np.nan_to_num(each).max()) for each in by_count.values())
            for output, by_count in self.channels.items()
        }
