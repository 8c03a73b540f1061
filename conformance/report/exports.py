"""The report's short forms, for CI systems: Markdown and JUnit XML."""

import re
from xml.etree import ElementTree

from conformance.history.assess import Assessment
from conformance.history.gates import KINDS, version_changes
from conformance.report import summary

_MOST = 5


def markdown(found: Assessment) -> str:
    run, (word, counts) = found.run, summary.verdict(found)
    lines = [f"## {word}: {counts}", "", f"Run {code(run.id)}: {code(summary.describe(run))}"]
    lines += ["", f"Command: {code(run.command)}"] * bool(run.command)
    if commit := run.environment.get("commit"):
        lines += ["", f"Commit: {code(commit)}"]
    headings, *rows = summary.table(run)
    lines += ["", "| " + " | ".join(headings) + " |", "|" + " --- |" * len(headings)]
    lines += ["| " + " | ".join([*(code(c).replace("|", "\\|") for c in row[:2]), *row[2:]]) + " |" for row in rows]
    if remarks := [*found.problems, *summary.remarks(run), *found.notes]:
        lines += ["", *(f"- {code(remark)}" for remark in remarks)]
    if failed := [result for result in run.results.values() if result.outcome == "failed"]:
        lines += ["", "### Failures", ""]
        lines += _shortened([f"{code(each.case)} {code(f'{each.check}: {each.symptom}')}" for each in failed])
    if found.baseline:
        versions = "; ".join(version_changes(found.baseline, run)) or "no version changed"
        lines += ["", f"### Against {code(found.baseline.id)}", "", code(versions)]
    for group in summary.groups(found):
        lines += ["", f"**{group.status}: {group.title} ({len(group.changes)})** {code(group.cause)}", ""]
        lines += _shortened([f"{code(each.key[0])} {code(f'{each.key[2]}: {each.detail}')}" for each in group.changes])
    return "\n".join(lines) + "\n"


def code(text: str) -> str:
    """A code span, in which no markup, link or mention is live."""
    text = summary.printable(text)[:400]
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"


def _shortened(items: list[str]) -> list[str]:
    return [f"- {item}" for item in items[:_MOST]] + [f"- and {len(items) - _MOST} more"] * (len(items) > _MOST)


def junit(found: Assessment) -> str:
    """A test for each check, and one more for each regression and each reason why the run is incomplete."""
    suite = ElementTree.Element("testsuite", name="conformance")

    def add(group: str, name: str, element: str | None, message: str) -> None:
        case = ElementTree.SubElement(
            suite, "testcase", classname=summary.printable(group), name=summary.printable(name)
        )
        if element:
            lines = [summary.printable(line) for line in message.splitlines()] or [""]
            ElementTree.SubElement(case, element, message=lines[0]).text = "\n".join(lines)

    for result in found.run.results.values():
        element = {"passed": None, "failed": "failure"}.get(result.outcome, "skipped")
        message = f"{result.outcome}: {result.reason}\n{result.replay or ''}"
        add(f"{result.target}.{result.op}", f"{result.case}:{result.check}", element, message)
    for change in found.regressions:
        add(
            f"gates.{change.kind}",
            "{1}:{0}:{2}".format(*change.key),
            "failure",
            f"{KINDS[change.kind]}: {change.detail}",
        )
    for problem in [*found.run.gaps, *found.problems]:
        add("gates.run", problem, "failure", problem)
    for name, pattern in (("tests", "testcase"), ("failures", "*/failure"), ("skipped", "*/skipped")):
        suite.set(name, str(len(suite.findall(pattern))))
    return ElementTree.tostring(suite, encoding="unicode", xml_declaration=False)
