"""A run in a few lines."""

from collections import Counter
from collections.abc import Iterator

from conformance.results.files import OUTCOMES, Run


def describe(run: Run) -> str:
    found = run.environment
    tensorrt = f"{found.get('edition')} {found['tensorrt']}" if found.get("tensorrt") else "no TensorRT"
    gpu = f"{run.gpu} (driver {found.get('driver')})" if run.gpu else "no GPU"
    return f"{tensorrt}, {gpu}, Paddle {found.get('paddle')}; tier {run.tier}, seed {run.seed}"


def table(run: Run) -> list[list[str]]:
    """Outcomes by target and check, under a row of headings."""
    counts: dict[tuple[str, str], Counter[str]] = {}
    worst: dict[tuple[str, str], float] = {}
    for result in run.results.values():
        counts.setdefault((result.target, result.check), Counter())[result.outcome] += 1
        if result.outcome == "passed" and result.budget_used is not None:
            worst[result.target, result.check] = max(worst.get((result.target, result.check), 0), result.budget_used)
    rows = [
        [*key, *(str(count[outcome]) for outcome in OUTCOMES), f"{worst[key]:.2f}" if key in worst else ""]
        for key, count in counts.items()
    ]
    return [["target", "check", *OUTCOMES, "most budget used"], *rows]


def remarks(run: Run) -> Iterator[str]:
    """Each reason is given once, however many checks it stopped."""
    yield from (f"incomplete: {gap}" for gap in run.gaps)
    for outcome in ("not-run", "unsupported"):
        reasons = Counter(result.reason for result in run.results.values() if result.outcome == outcome)
        yield from (f"{outcome} ({count}): {reason}" for reason, count in reasons.most_common(10))
    for rule, count in Counter(result.rule for result in run.results.values() if result.outcome == "known").items():
        yield f"known failure {rule}: {count} checks"
    executions = {(result.case, result.execution) for result in run.results.values() if result.execution}
    if counted := Counter(execution for _, execution in executions):
        yield "plugin cases were built as: " + ", ".join(f"{how} ({count})" for how, count in counted.items())
    yield from (f"note: {note}" for note in run.notes)


def terminal(run: Run) -> Iterator[str]:
    yield describe(run)
    rows = table(run)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = [cell.ljust(w) if i < 2 else cell.rjust(w) for i, (cell, w) in enumerate(zip(row, widths, strict=True))]
        yield "  ".join(cells).rstrip()
    yield from remarks(run)
