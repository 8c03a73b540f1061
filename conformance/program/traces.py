"""The programs that the cases of a pattern's record save. The pattern is learned from them, with no need of Paddle."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Trace:
    program: str
    """It has static shapes, and each of the case's tensors is an input."""
    operands: tuple[str, ...]
    """The names of those tensors, in the order of their declaration."""
    weights: tuple[str, ...]
    """Those that the record declares as weights."""


@dataclass(frozen=True)
class Traces:
    name: str
    fingerprint: str
    """That of the record."""
    cases: tuple[Trace, ...]
