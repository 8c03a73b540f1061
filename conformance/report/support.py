"""A table of which ops a target supports, from the results of a run."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence

from conformance.checks.result import Result
from conformance.precision import DTYPES
from conformance.report.exports import code
from conformance.results.runs import Run


def rows(run: Run) -> list[list[str]]:
    """Return a heading, and a row for each target and op. A cell says how the cases in one dtype went."""
    cases: dict[tuple[str, str], dict[str, dict[str, list[Result]]]] = defaultdict(lambda: defaultdict(dict))
    for result in run.results.values():
        if not (result.model or result.is_graph or result.invalid):
            cases[result.target, result.op][result.dtype or ""].setdefault(result.case, []).append(result)
    dtypes = [dtype for dtype in DTYPES if any(dtype in by_dtype for by_dtype in cases.values())]
    table = [
        [*key, *(_cell(list(by_dtype[dtype].values())) for dtype in dtypes)] for key, by_dtype in sorted(cases.items())
    ]
    return [["target", "op", *dtypes], *table]


def _cell(cases: Sequence[Sequence[Result]]) -> str:
    states = [_state(results) for results in cases]
    if len(set(states)) <= 1:
        return "".join(states[:1])
    return ", ".join(f"{states.count(state)} {state}" for state in sorted(set(states), key=states.count, reverse=True))


def _state(results: Sequence[Result]) -> str:
    """A case that a target need not support passes with a refusal, which is no support."""
    outcomes = {"unsupported" if (each.reason or "").startswith("refused: ") else each.outcome for each in results}
    if not outcomes.isdisjoint(("failed", "known")):
        return "wrong"
    if "unsupported" in outcomes:
        return "refused"
    compared = {each.check for each in results if each.outcome == "passed" and each.budget_used is not None}
    return "right" if compared - {"convert"} else "right on a CPU" if compared else "untried"


def as_markdown(table: Sequence[Sequence[str]]) -> str:
    heading, *body = table
    cells = [
        [
            code(cell).replace("|", "\\|") if title in ("target", "op") else cell
            for title, cell in zip(heading, row, strict=True)
        ]
        for row in body
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in (heading, ["---"] * len(heading), *cells))


def as_csv(table: Sequence[Sequence[str]]) -> str:
    """A spreadsheet would take a name that starts with one of four signs for a formula."""
    text = io.StringIO()
    safe = [[f"'{cell}" if cell.lstrip().startswith(tuple("=+-@")) else cell for cell in row] for row in table]
    csv.writer(text, lineterminator="\n").writerows(safe)
    return text.getvalue()
