"""Formats a run for CI systems, as a Markdown summary and as JUnit XML."""

import re
from xml.etree import ElementTree

from conformance.checks.result import Key
from conformance.report import summary
from conformance.results.history.assess import Assessment
from conformance.results.history.gates import KINDS, version_changes
from conformance.results.verdict import Verdict

_MAX_LIST_ITEMS = 5
_JUNIT_TAGS = {"passed": None, "failed": "failure"}
"""The child of a `testcase` element, by outcome. Any other outcome is `skipped`."""


def markdown(found: Assessment) -> str:
    """Return a short summary in Markdown: the verdict, what is new, what is not, and the table of outcomes."""
    run = found.run
    verdict, counts = summary.verdict(found)
    lines = [f"## {verdict}: {counts}", ""]
    if reasons := (*found.verdict.reasons, *found.verdict.covers):
        lines += [f"- {code(reason)}" for reason in reasons]
        lines.append("")
    for heading, groups in summary.sections(found):
        lines += [f"### {heading}", ""]
        for group in groups:
            lines += [f"**{group.status}: {group.title} ({len(group.changes)})** {code(group.cause)}", ""]
            lines += [*_short_list([_check_item(change.key, change.detail) for change in group.changes]), ""]
    listed = {change.key for change in (*found.changes, *found.states) if change.kind in ("failure", "flaky")}
    if failed := [result for key, result in run.results.items() if result.outcome == "failed" and key not in listed]:
        lines += ["### Failures", "", *_short_list([_check_item(result.key, result.symptom) for result in failed]), ""]
    lines += ["### The run", ""]
    if found.baseline:
        versions = "; ".join(version_changes(found.baseline, run)) or "no version changed"
        lines += [f"Against {code(found.baseline.id)}: {code(versions)}", ""]
    lines.append(f"Run {code(run.id)}: {code(summary.describe(run))}")
    if run.command:
        lines += ["", f"Command: {code(run.command)}"]
    if commit := run.environment.get("commit"):
        lines += ["", f"Commit: {code(commit)}"]
    lines += ["", *_outcome_table(found)]
    if remarks := [*summary.remarks(run), *found.notes]:
        lines.append("")
        lines += [f"- {code(remark)}" for remark in remarks]
    return "\n".join(lines) + "\n"


def code(text: str) -> str:
    """Return the text as a Markdown code span, so that markup, links and mentions in it have no effect."""
    text = summary.printable(text)[:400]
    if "`" not in text:
        return f"`{text}`"
    most_backticks = max(len(backticks) for backticks in re.findall("`+", text))
    fence = "`" * (most_backticks + 1)
    return f"{fence} {text} {fence}"


def _outcome_table(found: Assessment) -> list[str]:
    headings, *rows = summary.table(found)
    lines = [_table_row(headings), _table_row(["---"] * len(headings))]
    for target, check, *numbers in rows:
        names = [code(name).replace("|", "\\|") for name in (target, check)]
        lines.append(_table_row([*names, *numbers]))
    return lines


def _table_row(cells: list[str]) -> str:
    return "| " + " | ".join(cells) + " |"


def _check_item(key: Key, detail: str | None) -> str:
    case, target, check = key
    return code(case) + " " + code(f"{check} on {target}: {detail}")


def _short_list(items: list[str]) -> list[str]:
    """Return the first few items as a bulleted list, with a count of the rest."""
    lines = [f"- {item}" for item in items[:_MAX_LIST_ITEMS]]
    if len(items) > _MAX_LIST_ITEMS:
        lines.append(f"- and {len(items) - _MAX_LIST_ITEMS} more")
    return lines


def junit(found: Assessment) -> str:
    """Return JUnit XML with a test for each check and each regression, and one for the verdict."""
    suite = ElementTree.Element("testsuite", name="conformance")
    for change in sorted(found.regressions, key=lambda change: not change.is_new):
        case, target, check = change.key
        message = f"{KINDS[change.kind]}: {change.detail}, since {change.since}"
        _add_test(suite, f"gates.{change.kind}", f"{target}:{case}:{check}", "failure", message)
    shown, excused = summary.shown_outcomes(found), found.excused
    states = {state.key: f"{state.detail}, since {state.since}: " for state in found.states if state.worse}
    for key, result in found.run.results.items():
        fails = result.outcome == "failed" and key not in excused
        tag = "failure" if fails else _JUNIT_TAGS.get(shown[key], "skipped")
        message = f"{shown[key]}: {states.get(key, '')}{result.reason or ''}\n{result.replay or ''}"
        _add_test(suite, f"{result.target}.{result.op}", f"{result.case}:{result.check}", tag, message)
    _add_verdict(suite, found.verdict)
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=False)


def with_verdict(pytest_junit: bytes, verdict: Verdict) -> str:
    """Add the verdict to the JUnit XML that pytest wrote, in which a run of only skipped tests looks fine."""
    root = ElementTree.fromstring(pytest_junit)
    _add_verdict(next(root.iter("testsuite")), verdict)
    return ElementTree.tostring(root, encoding="unicode", xml_declaration=True)


def _add_verdict(suite: ElementTree.Element, verdict: Verdict) -> None:
    """Add the verdict as a property and as a test, and count the suite's tests again."""
    properties = suite.find("properties")
    if properties is None:
        properties = ElementTree.Element("properties")
        suite.insert(0, properties)
    ElementTree.SubElement(properties, "property", name="verdict", value=verdict.name)
    for line in verdict.covers:
        ElementTree.SubElement(properties, "property", name="covers", value=summary.printable(line))
    if verdict.exit_status:
        tag = "failure"
    elif verdict.name == "passed":
        tag = None
    else:
        tag = "skipped"
    _add_test(suite, "gates.run", f"verdict: {verdict.name}", tag, f"{verdict.name}: {'; '.join(verdict.reasons)}")
    for attribute, xpath in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(attribute, str(len(suite.findall(xpath))))


def _add_test(suite: ElementTree.Element, group: str, name: str, tag: str | None, message: str) -> None:
    """Add a `testcase`. `tag` is `failure` or `skipped`, or None for a test that passed, which gets no message."""
    test = ElementTree.SubElement(suite, "testcase", classname=summary.printable(group), name=summary.printable(name))
    if tag:
        lines = [summary.printable(line) for line in message.splitlines()] or [""]
        outcome = ElementTree.SubElement(test, tag, message=lines[0])
        outcome.text = "\n".join(lines)
