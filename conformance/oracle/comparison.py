"""What a comparison of outputs with the reference found."""

from dataclasses import dataclass, field
from typing import Any

from conformance.errors import Finding
from conformance.oracle.accuracy import Measured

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
    visible_in_channel: dict[str, float] = field(default_factory=dict)
    """The same for an error in only one channel or column: the one in which the least can be seen."""
    undecided: float = 0.0
    """The largest share of an output's elements or rows that had more than one right answer."""

    def flag(self, symptom: str, message: str) -> None:
        self.finding = self.finding or Finding(symptom, message)

    def note_bias(self, used: float) -> None:
        self.bias_used = max(self.bias_used, min(float(used), LARGEST_SHARE))
