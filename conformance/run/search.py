"""Implements `-m fuzz`: Hypothesis draws configurations from a record, and shrinks the first that fails."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Any

import hypothesis
from hypothesis import strategies
from hypothesis.errors import NoSuchExample, Unsatisfiable

from conformance.cases.ops import OpSubject
from conformance.cases.record import Op
from conformance.checks.result import Result

_SHRINK_TIME_FACTOR = 5
"""Once a failure is found, shrinking gets this many times the search's time limit in addition."""
_SETTINGS = hypothesis.settings(
    max_examples=25, database=None, deadline=None, suppress_health_check=list(hypothesis.HealthCheck)
)


def search(
    record: Op, attempt: Callable[[OpSubject], Result | None], seconds: float, seed: int | None
) -> tuple[int, tuple[OpSubject, Result] | None]:
    """Return how many configurations were tried, and the smallest one that fails, with its failure.

    `attempt` checks one configuration and returns its failure, if it has one.
    """
    tried: dict[str, tuple[OpSubject, Result] | None] = {}
    start = None

    def out_of_time() -> bool:
        has_failure = any(tried.values())
        time_limit = seconds * (1 + _SHRINK_TIME_FACTOR) if has_failure else seconds
        return start is not None and time.monotonic() - start > time_limit

    def fails(values: dict[str, Any]) -> bool:
        nonlocal start
        subject = OpSubject(record, record.id_of(values), values)
        if subject.id not in tried and not out_of_time():
            failure = attempt(subject)
            tried[subject.id] = (subject, failure) if failure else None
            if start is None:  # the clock starts after the first attempt, which also starts the workers
                start = time.monotonic()
        return bool(tried.get(subject.id))

    any_values = strategies.fixed_dictionaries({axis: _axis_strategy(values) for axis, values in record.axes.items()})
    generator = random.Random(seed)
    while not out_of_time():
        tried_before = len(tried)
        try:
            smallest = hypothesis.find(any_values.filter(record.allows), fails, settings=_SETTINGS, random=generator)
        except (NoSuchExample, Unsatisfiable):
            if len(tried) == tried_before:  # the record has no new configurations left
                break
        else:
            return len(tried), tried[record.id_of(smallest)]
    return len(tried), None


def _axis_strategy(values: Sequence[Any]) -> strategies.SearchStrategy[Any]:
    """Return a strategy that draws the axis's values and, for integers and tuples of them, the values in between."""
    alternatives = [strategies.sampled_from(values)]
    if integers := [value for value in values if type(value) is int]:
        alternatives.append(_integer_strategy(integers))
    tuples = [value for value in values if type(value) is tuple and all(type(item) is int for item in value)]
    for length in sorted({len(value) for value in tuples} - {0}):
        same_length = [value for value in tuples if len(value) == length]
        item_strategies = [_integer_strategy(items) for items in zip(*same_length, strict=True)]
        alternatives.append(strategies.tuples(*item_strategies))
    return strategies.one_of(alternatives)


def _integer_strategy(integers: Sequence[int]) -> strategies.SearchStrategy[int]:
    """Return a strategy for the whole range that the integers span, or only for themselves if that range is wide."""
    low = min(integers)
    high = max(integers)
    return strategies.integers(low, high) if high - low <= 64 else strategies.sampled_from(integers)
