"""What half precision does to a program, as Paddle's runs with real roundings show it."""

from dataclasses import dataclass

from conformance.precision import Array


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
