"""Writes known-failure rules that excuse just the failures of a run, and no larger ones."""

import glob
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import yaml

from conformance.checks.result import EXCUSED_GROWTH, Result
from conformance.errors import VALUE_SYMPTOMS
from conformance.oracle.comparison import LARGEST_SHARE
from conformance.results import known_failures
from conformance.results.runs import Run

_LONGEST_MESSAGE = 100


def proposed(run: Run) -> str:
    """Return a rule file. A check that passed against a rule's expectation needs no rule, and gets none."""
    checks: dict[tuple[str, ...], dict[str, list[Result]]] = defaultdict(dict)
    for result in run.results.values():
        if result.outcome == "failed" and result.symptom != "unexpected-pass":
            kind: tuple[str, ...] = result.op, result.target, result.symptom or "", result.signature or ""
            checks[kind].setdefault(result.case, []).append(result)
    groups: dict[tuple[str, ...], list[Result]] = defaultdict(list)
    for kind, by_case in checks.items():
        for failures in by_case.values():  # a rule expects each of its checks to fail in each of its cases
            groups[*kind, *sorted(each.check for each in failures)] += failures
    rules = list(_rules(run, list(groups.values())))
    text = yaml.safe_dump(
        {"format": known_failures.FORMAT, "rules": rules}, sort_keys=False, width=120, allow_unicode=True
    )
    return f"# Put the cause into each `reason`, and widen `versions` as far as the fault goes.\n{text}"


def _rules(run: Run, groups: Sequence[Sequence[Result]]) -> Iterator[dict[str, Any]]:
    installed = {run.environment.get("edition"): run.environment.get("tensorrt")} | run.environment
    taken = Counter[str]()
    for failures in groups:
        first = failures[0]
        taken[name := f"{first.target}-{first.op}-{first.symptom}"] += 1
        has_tensorrt = any(each.check != "convert" for each in failures)
        packages = [
            first.target,
            *(["tensorrt" if installed.get("edition") == "tensorrt" else "tensorrt-rtx"] * has_tensorrt),
        ]
        rule: dict[str, Any] = {
            "name": name if taken[name] == 1 else f"{name}-{taken[name]}",
            "cases": sorted({glob.escape(each.case) for each in failures}),
            "target": first.target,
            "checks": list(dict.fromkeys(each.check for each in failures)),
            "versions": {
                each: f"=={installed[each]}"
                for each in packages
                if each in known_failures.PACKAGES and installed.get(each)
            },
            "symptom": first.symptom,
            **(_bounds(failures) if first.symptom in VALUE_SYMPTOMS else {"message": _shared_message(failures)}),
            "sometimes": any(each.passed_when_run_again for each in failures),
            "reason": _own_words(first).partition("\n")[0] or "It fails.",
        }
        yield {field: value for field, value in rule.items() if value}


def _bounds(failures: Sequence[Result]) -> dict[str, float]:
    """A NaN or a wrong integer is any number of budgets, so only the relative error bounds that."""
    budgets, error = max(each.budgets for each in failures), max(each.error_l2 or 0 for each in failures)
    sizes = {"most_budget": budgets if budgets < LARGEST_SHARE or not error else 0, "most_error": error}
    return {name: float(f"{size * EXCUSED_GROWTH:.2g}") for name, size in sizes.items()}


def _own_words(failure: Result) -> str:
    """Return the message without what the search for the op at fault, or an earlier rule, has put before it."""
    message = (failure.reason or "").rpartition("in the whole model: ")[2]
    return message.partition("\n")[2] if failure.rule else message


def _shared_message(failures: Sequence[Result]) -> str:
    """Return the first line, with `*` for each word in which the failures differ."""
    lines = [_own_words(each).partition("\n")[0][:_LONGEST_MESSAGE].split() for each in failures]
    return " ".join(words[0] if len(set(words)) == 1 else "*" for words in zip(*lines, strict=False))
