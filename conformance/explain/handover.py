"""Groups reduced failures by cause, and writes for each a reproduction, a report, a fixed case and a rule."""

import dataclasses
import hashlib
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import yaml

from conformance.cases.graphs.subjects import FixedGraph
from conformance.checks import registry
from conformance.checks.result import EXCUSED_GROWTH, Result
from conformance.errors import VALUE_SYMPTOMS
from conformance.explain import fixed_cases, reproduction, upstream
from conformance.explain.causes import signature
from conformance.explain.reducer import Reduction
from conformance.explain.shrinking import size
from conformance.program import listing
from conformance.results import known_failures
from conformance.stages.case_run import CaseRun
from conformance.system import outputs

_LONGEST_NAME = 60


def write(reductions: Iterable[Reduction], run_of: Callable[[Reduction], CaseRun], folder: Path) -> Iterator[str]:
    """Write a folder for each cause, and yield lines that describe them. The commonest cause comes first."""
    causes: dict[tuple[object, ...], list[Reduction]] = {}
    for reduction in reductions:
        failure, pairs = reduction.failure, listing.op_pairs(reduction.subject.program)
        causes.setdefault((failure.target, failure.check, *signature(failure), *pairs), []).append(reduction)
    for key, group in sorted(causes.items(), key=lambda cause: -len(cause[1])):
        smallest = min(group, key=lambda reduction: size(reduction.subject))
        pairs = listing.op_pairs(smallest.subject.program)
        ops = "_".join(dict.fromkeys(re.findall(r"\w+", " ".join(pairs))))[:_LONGEST_NAME]
        name = f"{ops}_{hashlib.sha256(repr(key).encode()).hexdigest()[:6]}"
        result, files = _cause_files(name, smallest, run_of(smallest), group)
        written = outputs.write_new_folder(folder / name, files)
        yield f"{result.symptom} in {result.check} on {result.target}: {', '.join(pairs)} ({len(group)} failing)"
        yield f"  {(result.reason or '').partition(chr(10))[0][:200]}"
        yield from (f"  {line}" for line in result.reduced or ())
        yield f"  written to {written}"


def _cause_files(
    name: str, smallest: Reduction, run: CaseRun, group: list[Reduction]
) -> tuple[Result, dict[str, bytes]]:
    subject = smallest.subject
    case = FixedGraph(name, run.precision.name, subject).id
    result = dataclasses.replace(smallest.result, case=case, dtype=run.precision.name)
    result.op_pairs, result.reduced = listing.op_pairs(subject.program), listing.lines(subject.program)
    result.replay = f"conformance run --regressions=regressions.yaml --case {case} --target={result.target}"
    files = reproduction.files(run, result, smallest.environment, replays_here=True)
    files["report.md"] = upstream.report(result, smallest.environment).encode(errors="replace")
    note = f"{result.symptom} in {result.check} on {result.target}, reduced from {smallest.failure.case}"
    files |= fixed_cases.of_graph(name, run.precision.name, subject, note)
    rules = [_rule(name, result, group, smallest.environment)]
    text = yaml.safe_dump({"format": known_failures.FORMAT, "rules": rules}, sort_keys=False, default_flow_style=None)
    return result, files | {"known-failures.yaml": text.encode()}


def _rule(
    name: str, result: Result, group: list[Reduction], environment: Mapping[str, str | None]
) -> dict[str, object]:
    """Return a rule for the fixed case, and for programs of the same dtypes in which the same ops fail alike."""
    failures = [reduction.failure for reduction in group]
    cases = [f"{each.op}-{each.dtype}-*" if each.is_graph else each.case for each in failures]
    stage = registry.position(result.check)
    # A step that raises an error fails all the checks after it too. Wrong values fail only the check that compares.
    later = [check for check in ("build", "accuracy", "serialization") if registry.position(check) > stage]
    checks = [result.check, *(later if result.budget_used is None else [])]
    if result.check == "convert" and result.budget_used is not None:
        checks.append("accuracy")
    rule: dict[str, object] = {"name": name, "cases": list(dict.fromkeys([result.case, *cases]))}
    rule |= {"ops": result.op_pairs, "target": result.target, "checks": checks}
    package = result.target if result.check == "convert" else environment.get("edition")
    version = environment.get(result.target if result.check == "convert" else "tensorrt")
    if package in known_failures.PACKAGES and version:
        rule["versions"] = {package: f"=={version}"}
    if result.check not in ("convert", "build") and environment.get("gpu"):
        rule["gpus"] = [environment["gpu"]]
    rule["symptom"] = result.symptom
    if result.symptom in VALUE_SYMPTOMS:
        rule["most_budget"] = math.ceil(EXCUSED_GROWTH * max(each.budgets for each in (result, *failures)))
    if result.signature:  # names and numbers differ from graph to graph
        words = (result.reason or "").partition("\n")[0].split()[:16]
        rule["message"] = re.sub(r"( ?\* ?)+", "*", " ".join("*" if re.search(r"[\d/_]", w) else w for w in words))
    return rule | {"reason": "Say here what is wrong, and add the `url` of the report once it is filed."}
