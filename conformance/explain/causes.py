"""Groups failures that share a cause, and finds the nearest case that passes."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from conformance.checks import registry
from conformance.checks.result import Result

_MAX_COMBINATION_SIZE = 3
"""A cause is a combination of at most this many axis values."""

Labels = frozenset[tuple[int, str]]
"""A case's axis values, each as a pair of the axis's position and the value's label."""
_Combination = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class Cause:
    """A group of failures with the same op, target, check, symptom and kind of error message."""

    failures: list[Result]
    """One failure for each case. The simplest case comes first."""
    shared: list[str]
    """Axis values that all of the failures have, and that no passing case has together."""
    nearest: Result | None
    """The passing case that differs from the first failure in the fewest axes."""
    differences: list[str]
    """How the nearest passing case differs from the first failure."""

    @property
    def first(self) -> Result:
        return self.failures[0]

    @property
    def heading(self) -> str:
        first, count = self.first, len(self.failures)
        what = f"on {first.target}: {first.symptom} in {first.check}"
        if first.model and count == 1:
            return f"{first.case} {what}"
        start = f"{first.op} {what}"
        if first.is_graph:
            condition = f"reduced to {', '.join(self.shared)}" if self.shared else "that `conformance reduce` can group"
        elif not self.nearest:
            return f"{start}, in {'the only case' if count == 1 else f'{count} cases, and none passed'}"
        elif self.shared:
            condition = f"with {' and '.join(self.shared)}"
        else:
            condition = "with no axis value to tell them from the rest"
        return f"{start}, {count} {'cases' if count > 1 else 'case'} {condition}"

    @property
    def reproduction(self) -> str | None:
        """Return the folder of the first reproduction that was exported for one of the failures."""
        return next((failure.reproduction for failure in self.failures if failure.reproduction), None)


def causes(results: Iterable[Result]) -> list[Cause]:
    """Return the causes, those with the most failures first. A case counts once, for the first check that it fails."""
    passed: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    failed: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    counted = set()
    for result in sorted(results, key=lambda result: registry.position(result.check)):
        if result.outcome == "passed" and not result.invalid:
            passed[result.op, result.target, result.check].append(result)
        elif result.outcome == "failed" and (result.case, result.target) not in counted:
            counted.add((result.case, result.target))
            key = (result.op, result.target, result.check, result.symptom or "", result.signature or "")
            failed[key].append(result)
    all_causes: list[Cause] = []
    for (op, target, check, _, _), failures in failed.items():
        if failures[0].is_graph:
            all_causes += _split_by_reduced_ops(failures)
        else:
            all_causes += _split_by_axis_values(failures, passed[op, target, check])
    return sorted(all_causes, key=lambda cause: len(cause.failures), reverse=True)


def signature(failure: Result) -> tuple[str, str]:
    """Return what two failures share if they are the same one: the symptom, and how its message starts.

    Wrong values count as one symptom, since it depends on the size of an output which test notices them first.
    """
    symptom = "mismatch" if failure.symptom in ("bias", "noise") else failure.symptom
    return symptom or "", failure.signature or ""


def _labels(result: Result) -> Labels:
    axis_labels = result.axes or result.case.partition("-")[2]
    return frozenset(enumerate(axis_labels.split("-")))


def _split_by_reduced_ops(failures: list[Result]) -> Iterator[Cause]:
    """Group graphs by the ops that they were reduced to. Those that were not reduced form one group."""
    groups: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for failure in failures:
        groups[tuple(failure.op_pairs or ()) if failure.reduced else ()].append(failure)
    return (Cause(group, list(pairs), None, []) for pairs, group in groups.items())


def _split_by_axis_values(failures: list[Result], passes: list[Result]) -> Iterator[Cause]:
    """Yield causes until each failure has one.

    Each round takes the combination of axis values that the most remaining failures have and no passing case has.
    Among equals, it takes the one with the fewest values.
    """
    passing_combinations = {combination for result in passes for combination in _combinations(result)}
    while failures:
        shared = _most_common_combination(failures, passing_combinations) if passes else ()
        group = [failure for failure in failures if _labels(failure).issuperset(shared)]
        failures = [failure for failure in failures if not _labels(failure).issuperset(shared)]
        group.sort(key=_complexity)
        nearest = min(passes, key=lambda result: len(_labels(result) - _labels(group[0])), default=None)
        differences = _differences(nearest, group[0]) if nearest else []
        yield Cause(group, [label for _, label in shared], nearest, differences)


def _most_common_combination(failures: list[Result], excluded: set[_Combination]) -> _Combination:
    """Return the combination that the most failures have, or an empty one if all of theirs are `excluded`."""
    counts: Counter[_Combination] = Counter()
    for failure in failures:
        counts.update(combination for combination in _combinations(failure) if combination not in excluded)
    return max(counts, key=lambda combination: (counts[combination], -len(combination)), default=())


def _combinations(result: Result) -> Iterator[_Combination]:
    labels = sorted(_labels(result))
    for size in range(1, _MAX_COMBINATION_SIZE + 1):
        yield from itertools.combinations(labels, size)


def _complexity(result: Result) -> tuple[bool, bool, bool]:
    """Return a sort key that prefers results with recorded axis values, then static shapes, then fp32."""
    return result.axes is None, "static" not in result.case, "fp32" not in result.case


def _differences(passing: Result, failing: Result) -> list[str]:
    """Return a text such as `fp32 for fp16` for each axis in which the passing case has another value."""
    passing_labels = dict(_labels(passing))
    return [
        f"{passing_labels[position]} for {label}"
        for position, label in sorted(_labels(failing))
        if position in passing_labels and passing_labels[position] != label
    ]
