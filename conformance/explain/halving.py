"""The search that narrows an effect down to the few items that cause it."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")

_MOST_TRIALS = 64


def culprits(
    guilty: Sequence[T], is_guilty: Callable[[Sequence[T]], bool], evenly: bool = False
) -> Iterator[Sequence[T]]:
    """Halve again and again, and yield each stretch that is guilty while neither of its halves is.

    The first culprit is followed to its end before the next. With `evenly`, all stretches shrink at the same pace,
    which suits a search that may be cut short.
    """
    waiting = deque([guilty])
    while waiting:
        stretch = waiting.popleft()
        middle = len(stretch) // 2
        halves = list(filter(is_guilty, [stretch[:middle], stretch[middle:]])) if middle else []
        if not halves:
            yield stretch
        elif evenly:
            waiting.extend(halves)
        else:
            waiting.extendleft(reversed(halves))


def fewest(kept: list[T], is_enough: Callable[[list[T]], bool], costly: Sequence[T] = ()) -> list[T]:
    """Drop each stretch of items that the rest can do without. The `costly` ones are tried first, one at a time."""
    trials = itertools.count(1)

    def is_needed(stretch: Sequence[T]) -> bool:
        nonlocal kept
        rest = [item for item in kept if item not in stretch]
        if next(trials) > _MOST_TRIALS or not (rest and is_enough(rest)):
            return True
        kept = rest
        return False

    for item in costly:
        is_needed([item])
    list(culprits(kept, is_needed, evenly=True))
    return kept
