"""Tells flaky checks from real failures and real fixes."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from conformance.checks.result import Key, Result
from conformance.errors import WRONG_ANSWERS
from conformance.results.history.gates import Change
from conformance.results.runs import Run

_STEADY = 3
"""A check that has failed every attempt in this many runs in a row is broken, whatever it did before."""


def flaky_checks(runs: Sequence[Run], keys: Iterable[Key]) -> Iterator[Change]:
    """Yield those of the checks that are flaky in the last of the runs, each with its rate."""
    for key in keys:
        latest = runs[-1].results[key]
        seen = [(run, run.results[key]) for run in runs if key in run.results]
        seen = [(run, result) for run, result in seen if result.ran and result.definition == latest.definition]
        failures = [result for _, result in seen if result.outcome == "failed"]
        if not (latest.ran and failures) or (latest.outcome == "failed" and latest.symptom in WRONG_ANSWERS):
            continue
        # Another symptom is another fault, and says nothing about this one.
        seen = [(run, result) for run, result in seen if result.outcome != "failed" or result.fails_like(failures[-1])]
        results = [result for _, result in seen]
        if is_flaky(results):
            failed_in = [run.id for run, result in seen if result.outcome == "failed"]
            detail = f"failed in {len(failed_in)} of {len(seen)} runs"
            if latest.passed_when_run_again:
                detail += f", and in {latest.failed_attempts} of {latest.attempts} attempts in this one"
            elif latest.outcome != "failed":
                detail += f", last in {failed_in[-1]}"
            # Earlier results hold the first failure, which may have left the window since.
            since = next(
                (
                    each.origins["flaky"][0]
                    for each in results[::-1]
                    if "flaky" in (each.origins or {}) and each.origins
                ),
                failed_in[0],
            )
            yield Change(key, "flaky", detail, since=since, is_new=not is_flaky(results[:-1]))


def is_flaky(results: Sequence[Result]) -> bool:
    """A check is flaky if it passed when run again, or if it failed in two separate spells and was not run again."""
    always_failed = [result.outcome == "failed" and not result.passed_when_run_again for result in results]
    if len(results) >= _STEADY and all(always_failed[-_STEADY:]):
        return False
    if any(result.passed_when_run_again for result in results):
        return True
    spells = [
        list(spell) for failed, spell in itertools.groupby(results, lambda each: each.outcome == "failed") if failed
    ]
    return sum(len(spell) < _STEADY and not spell[0].attempts for spell in spells) >= 2
