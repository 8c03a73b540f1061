"""Loads and applies known-failure rules. Each rule says which checks fail, how, in which versions, and why."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import InvalidSpecifier, SpecifierSet

from conformance.checks import registry
from conformance.checks.result import Result
from conformance.errors import SYMPTOMS, VALUE_SYMPTOMS
from conformance.program.listing import split_pair
from conformance.system.yaml_files import Entry, read_entries

FORMAT = 1
ANY = "any"
"""The target of a rule that applies to all targets, because the fault is in Paddle itself."""
_USUAL_BUDGETS = {"fp32": 1000, "tf32": 10, "fp16": 10, "bf16": 3}
"""What a rule with a wildcard and no `most_budget` excuses: about 0.1% of an element in fp32, else 5 to 15%."""
_USUAL_ERROR = 0.05
"""The same for the relative L2 error, since a model's budget can be wide."""
PACKAGES = ("tensorrt", "tensorrt-rtx", "paddle", "paddle2onnx")


@dataclass(frozen=True)
class Rule:
    name: str
    cases: tuple[str, ...]
    target: str
    checks: tuple[str, ...]
    versions: Mapping[str, SpecifierSet]
    symptom: str
    reason: str
    where: str
    gpus: tuple[str, ...] = ("*",)
    message: str | None = None
    """A text that the failure's message must hold, in which `*` stands for any text."""
    ops: tuple[str, ...] = ()
    """The ops, or pairs such as `conv2d > relu`, that a graph or a model must all have. `|` parts choices."""
    url: str | None = None
    sometimes: bool = False
    """Whether the fault depends on the data, so that a check may also pass."""
    most_budget: float | None = None
    """The largest error that the rule excuses, as a multiple of the budget."""
    most_error: float | None = None
    """The same as a relative L2 error. A NaN or a wrong integer is any number of budgets, so only this bounds it."""
    line: str | None = None
    """A regular expression that some line of the listing of a graph or a model must hold."""

    def selects(self, case: str) -> bool:
        """Return whether the case id matches one of the rule's patterns."""
        return any(fnmatchcase(case, pattern) for pattern in self.cases)

    def applies(self, result: Result, environment: Mapping[str, str | None]) -> bool:
        """Return whether the rule expects this check to fail, on this GPU and with these versions."""
        if self.target not in (result.target, ANY) or result.check not in self.checks or not self.selects(result.case):
            return False
        if not any(fnmatchcase(environment.get("gpu") or "", pattern) for pattern in self.gpus):
            return False
        return self._has_ops(result) and self._matches_versions(environment)

    def resembles(self, failure: Result, environment: Mapping[str, str | None], listing: Sequence[str]) -> bool:
        """Return whether the failure is of the rule's kind, though its case, GPU or size may not be the rule's."""
        is_alike = failure.check in self.checks and self.describes(failure) and self._has_ops(failure)
        return is_alike and self.fits(listing) and self._matches_versions(environment)

    def fits(self, listing: Sequence[str]) -> bool:
        """Return whether the program with this listing has the line that the rule asks for, if it asks for one."""
        return self.line is None or any(re.search(self.line, line) for line in listing)

    def expects(self, failure: Result) -> bool:
        return self.describes(failure) and not self.excess(failure)

    def excess(self, failure: Result) -> str | None:
        """Return in what way the failure is larger than the rule excuses, or None."""
        size = failure.budgets
        if size > (self.most_budget or math.inf):
            return f"of up to {self.most_budget:g} budgets, but this is {size:.3g}"
        if (failure.error_l2 or 0) > (self.most_error or math.inf):
            return f"with a relative L2 error of up to {self.most_error:g}, but this has {failure.error_l2:.3g}"
        if self.most_budget or self.most_error:
            return None
        has_wildcard = any(set(pattern) & set("*?[") for pattern in self.cases)
        is_gross = size > _USUAL_BUDGETS.get(failure.dtype or "", 1) or (failure.error_l2 or 0) > _USUAL_ERROR
        if has_wildcard and is_gross and failure.symptom in VALUE_SYMPTOMS:
            return (
                f"in many cases, so it excuses only a small error, and this one is {size:.3g} budgets. "
                f"If it is that fault, add `most_budget: {math.ceil(2 * size)}` to the rule"
            )
        return None

    def describes(self, failure: Result) -> bool:
        """Return whether the failure has the rule's symptom and message."""
        parts = [re.escape(" ".join(part.split())) for part in (self.message or "").split("*")]
        in_order = "".join(f"(?>.*?{part})" for part in parts)
        # Which test notices a graph's wrong values first depends on the size of the output.
        is_alike = bool(self.ops) and {self.symptom, failure.symptom} <= {"mismatch", "bias", "noise"}
        has_message = re.match(in_order, " ".join((failure.reason or "").split()))
        return (is_alike or self.symptom == failure.symptom) and bool(has_message)

    def demands_failure(self, result: Result) -> bool:
        """Return whether a pass is unexpected. Of the graphs that have a cause's ops, only some meet the fault."""
        return not self.sometimes and (result.case in self.cases or not (self.ops or self.line or result.is_graph))

    def _has_ops(self, result: Result) -> bool:
        pairs = set(map(split_pair, result.op_pairs or ()))
        present = pairs | {(kind, "") for pair in pairs for kind in pair}
        return all(not present.isdisjoint(_choices(each)) for each in self.ops)

    def _matches_versions(self, environment: Mapping[str, str | None]) -> bool:
        edition = environment.get("edition")
        installed = {edition: environment.get("tensorrt")}
        installed |= {package: environment.get(package) for package in PACKAGES[2:]}  # all but TensorRT's editions
        ranges = dict(self.versions)
        if edition in ranges:  # a rule may give a range for each edition, and then only the installed one counts
            ranges = {package: allowed for package, allowed in ranges.items() if package in installed}
        for package, allowed in ranges.items():
            version = installed.get(package)
            if not version or not allowed.contains(version, prereleases=True):
                return False
        return True


def _choices(pair: str) -> Iterable[tuple[str, ...]]:
    """Return the pairs that one such as `add|batch_norm > tanh` stands for."""
    return itertools.product(*([kind.strip() for kind in side.split("|")] for side in split_pair(pair)))


def load(paths: Iterable[Path], targets: Sequence[str]) -> list[Rule]:
    """Return the rules in the files. `targets` are the target names that a rule may use."""
    rules: dict[str, Rule] = {}
    for path in dict.fromkeys(path.resolve() for path in paths):
        for entry in read_entries(path, "rules", FORMAT):
            rule = _parse_rule(entry, targets)
            if rule.name in rules:
                raise entry.error(f"the name {rule.name!r} is taken by the rule at {rules[rule.name].where}")
            rules[rule.name] = rule
    return list(rules.values())


def apply(
    rules: Sequence[Rule], result: Result, environment: Mapping[str, str | None], listing: Sequence[str] = ()
) -> None:
    """Mark a failure as `known` if a rule applies to it and expects its symptom and message.

    If a rule applies and the check passes or fails in another way, the result is a failure that names the rule.
    `listing` holds the lines of the program, if the case is a graph or a model.
    """
    matching = [rule for rule in rules if rule.applies(result, environment) and rule.fits(listing)]
    expecting = [rule for rule in matching if rule.expects(result)]
    outgrown = [rule for rule in matching if result.outcome == "failed" and rule.describes(result)]
    rule = next(iter(expecting or outgrown or [rule for rule in matching if rule.demands_failure(result)]), None)
    if rule is None or result.outcome not in ("passed", "failed"):
        return
    result.rule = rule.name
    result.rule_url = rule.url
    expectation = f"the known failure {rule.name} ({rule.where}) expects {rule.symptom}"
    if result.outcome == "passed":
        result.fail("unexpected-pass", f"the check passed, but {expectation}: narrow or remove the rule")
    elif expecting:
        result.outcome = "known"
        result.reason = "\n".join(filter(None, [rule.reason, rule.url, result.reason]))
    elif outgrown:
        result.reason = f"{expectation} {rule.excess(result)}\n{result.reason}"
    elif rule.symptom == result.symptom:
        result.reason = f"{expectation} with the message {rule.message!r}, but this is another\n{result.reason}"
    else:
        result.reason = f"{expectation}, but the symptom is {result.symptom}\n{result.reason}"


def _parse_rule(entry: Entry, targets: Sequence[str]) -> Rule:
    optional = ["versions", "gpus", "message", "ops", "url", "sometimes", "most_budget", "most_error", "line"]
    fields = entry.fields(["name", "cases", "target", "checks", "symptom", "reason"], optional)
    if "url" in fields and not re.fullmatch(r"https?://\S+", fields["url"].text()):
        raise fields["url"].error("expected an address that starts with https:// or http://")
    versions = _parse_version_ranges(fields["versions"]) if "versions" in fields else {}
    return Rule(
        name=fields["name"].text(),
        cases=fields["cases"].texts(),
        target=fields["target"].text([*targets, ANY]),
        checks=fields["checks"].texts(registry.NAMES),
        versions=versions,
        symptom=fields["symptom"].text(SYMPTOMS),
        reason=fields["reason"].text(),
        where=entry.where,
        gpus=fields["gpus"].texts() if "gpus" in fields else Rule.gpus,
        message=fields["message"].text() if "message" in fields else None,
        ops=fields["ops"].texts() if "ops" in fields else (),
        url=fields["url"].text() if "url" in fields else None,
        sometimes="sometimes" in fields and fields["sometimes"].flag(),
        most_budget=fields["most_budget"].number(0, "20") if "most_budget" in fields else None,
        most_error=fields["most_error"].number(0, "0.5") if "most_error" in fields else None,
        line=_parse_expression(fields["line"]) if "line" in fields else None,
    )


def _parse_expression(entry: Entry) -> str:
    try:
        return re.compile(entry.text()).pattern
    except re.error as error:
        raise entry.error(f"this is not a regular expression: {error}") from None


def _parse_version_ranges(entry: Entry) -> dict[str, SpecifierSet]:
    ranges = {}
    for package, allowed in entry.fields([], PACKAGES).items():
        try:
            ranges[package] = SpecifierSet(allowed.text())
        except InvalidSpecifier:
            raise allowed.error(f'{allowed.text()!r} is not a version range, such as ">=1.4,<1.7"') from None
    return ranges
