"""Writes the HTML report, a single file that needs no network."""

import base64
import dataclasses
import gzip
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from conformance.checks.result import OUTCOMES, Key, Result
from conformance.explain import upstream
from conformance.oracle.accuracy import percent
from conformance.oracle.expected import KINDS
from conformance.precision import DTYPES
from conformance.report import summary
from conformance.report.answers import answers
from conformance.results.history.assess import Assessment
from conformance.results.history.gates import version_changes
from conformance.results.history.timeline import Step, Timeline
from conformance.results.migration import dtype_of
from conformance.results.runs import Run
from conformance.results.verdict import agreements
from conformance.system import outputs, paths
from conformance.system.outputs import kinds

_MAX_REASON_LENGTH = 4000
# Earlier measurements are embedded as 16-bit logarithms. These are exact to 0.05%, and keep a year of results within a
# few megabytes.
_LOG_STEP = 0.001
_LOG_ZERO = 30000


def write(path: Path, found: Assessment, past: Timeline) -> None:
    """Write the report of the assessed run, with plots of its checks' history."""
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(paths.TEMPLATES), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    run = found.run
    steps = past.steps()
    sections = summary.sections(found)
    groups = [group for _, section in sections for group in section]
    text = templates.get_template("report.html").render(
        found=found,
        run=run,
        summary=summary,
        sections=sections,
        answers=answers(found),
        left_out=past.left_out,
        agreements=[each for each in agreements(run) if each[1].task != "none" or each[1].inputs > 1],
        percent=percent,
        versions=version_changes(found.baseline, run) if found.baseline else [],
        causes=summary.causes_new_first(run, found),
        grid=_outcome_grid(found),
        steps=_steps_by_run(steps, past),
        outcomes=(*OUTCOMES, "flaky", "regression"),
        data=_script_data(found, groups, past, steps),
        asset=lambda name: (paths.TEMPLATES / name).read_text(encoding="utf-8"),
    )
    outputs.write(path, kinds.PAGE, text)


def _outcome_grid(found: Assessment) -> dict[str, Any]:
    """Return the counts of outcomes, with a row for each op and a column for each target and dtype."""
    cells: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
    for key, outcome in summary.shown_outcomes(found).items():
        result = found.run.results[key]
        cells[result.op, result.target, dtype_of(result)][outcome] += 1
    for change in found.regressions:
        if (regressed := found.run.results.get(change.key)) and regressed.outcome == "passed":
            cells[regressed.op, regressed.target, dtype_of(regressed)]["regression"] += 1
    dtype_positions = {dtype: index for index, dtype in enumerate(DTYPES)}

    def column_order(column: tuple[str, str]) -> tuple[str, int, str]:
        target, dtype = column
        return target, dtype_positions.get(dtype, 9), dtype

    troubled = {op for (op, _, _), cell in cells.items() if cell.keys() - {"passed", "not-run"} or not cell["passed"]}
    quiet = {op for op, _, _ in cells} - troubled
    columns = sorted({(target, dtype) for _, target, dtype in cells}, key=column_order)
    failing = {op for (op, _, _), cell in cells.items() if cell["failed"] or cell["regression"]}
    worst_first = sorted(troubled, key=lambda op: (op not in failing, op))
    return {"troubled": worst_first, "quiet": sorted(quiet), "columns": columns, "cells": dict(cells)}


def _steps_by_run(steps: list[Step], past: Timeline) -> list[tuple[Run, list[Step]]]:
    """Group the steps by their run and the versions that came with them, with the latest run first."""
    by_run: dict[tuple[int, tuple[str, ...]], list[Step]] = defaultdict(list)
    for step in sorted(steps, key=lambda step: (-step.at, -step.ratio)):
        by_run[step.at, tuple(step.alongside)].append(step)
    return [(past.runs[index], run_steps) for (index, _), run_steps in by_run.items()]


def _script_data(found: Assessment, groups: list[summary.Group], past: Timeline, steps: list[Step]) -> dict[str, Any]:
    """Return the data that report.js reads. The rows in `past` are in the order of `results`."""
    runs = []
    for index, entry in enumerate(past.runs):
        versions = version_changes(past.runs[index - 1], entry) if index > 0 else []
        runs.append({"id": entry.id, "label": entry.started[5:10], "versions": versions})
    return {
        "results": _annotated_results(found, groups, steps),
        "groups": [[group.status, group.title, group.cause, group.is_new] for group in groups],
        "kinds": KINDS,
        "runs": runs,
        "outcomes": OUTCOMES,
        "past": _encode_timeline(past),
        "log": [_LOG_STEP, _LOG_ZERO],
    }


def _annotated_results(found: Assessment, groups: list[summary.Group], steps: list[Step]) -> list[dict[str, Any]]:
    """Return the run's results as JSON objects, each with its changes and steps."""
    annotations: dict[Key, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
    for number, group in enumerate(groups):
        for change in group.changes:
            annotations[change.key]["changes"].append([number, change.detail])
    for step in steps:
        annotations[step.key]["steps"].append(step.at)

    results = []
    for key, outcome in summary.shown_outcomes(found).items():
        fields = _result_fields(found.run.results[key], found.run)
        results.append({**fields, "outcome": outcome, **annotations.pop(key, {})})
    # The remaining annotations are for checks that the baseline has and this run lacks.
    for (case, target, check), annotation in annotations.items():
        op = case.partition("-")[0]
        results.append({"case": case, "op": op, "target": target, "check": check, "outcome": "missing", **annotation})
    return results


def _result_fields(result: Result, run: Run) -> dict[str, Any]:
    reason = result.reason or ""
    if (excess := len(reason) - _MAX_REASON_LENGTH) > 0:
        reason = f"{reason[:_MAX_REASON_LENGTH]}… ({excess:,} more characters are in the result file)"
    fields = result.to_json() | {"dtype": dtype_of(result)} | ({"reason": reason} if reason else {})
    for name in ("anchors", "origins", "agreement"):
        fields.pop(name, None)
    if result.outcome in ("failed", "known"):  # the page puts the reason back, so that it is held only once
        report = upstream.report(dataclasses.replace(result, reason=reason), run.environment)
        fields["upstream"] = report.split(reason) if reason else [report]
        fields["fails"] = result.outcome == "failed"
    return fields


def _encode_timeline(past: Timeline) -> str:
    """Return the outcomes and measurements, compressed with gzip and in base64. Code 0 means no measurement."""
    with np.errstate(divide="ignore"):
        logarithms = np.clip(np.rint(np.log(past.values) / _LOG_STEP) + _LOG_ZERO, 1, 65535)
    codes = np.nan_to_num(logarithms, nan=0).astype(np.uint16)
    # The high and the low bytes compress far better when they are stored apart.
    high_bytes = (codes >> 8).astype(np.uint8)
    low_bytes = codes.astype(np.uint8)
    data = past.outcomes.tobytes() + high_bytes.tobytes() + low_bytes.tobytes()
    return base64.b64encode(gzip.compress(data, compresslevel=4, mtime=0)).decode()
