"""The search that narrows an effect down to the few items that cause it."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

T = TypeVar("T")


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
