"""The commands that work on results: `compare`, `report` and `publish`."""

import argparse
from pathlib import Path
from typing import Any

from conformance.cli import history
from conformance.cli.output import say
from conformance.report import summary
from conformance.report.files import Reports
from conformance.results.history import accepted
from conformance.run import reviewing

_ONLY_NEW_HELP = "a failure that the baseline also has, or a flaky one, counts as known"
_RESULTS_HELP = "a result file, a folder of them, or a history"


def add_commands(commands: Any) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--accepted", action="append", type=Path, default=[], metavar="FILE", help="accepted changes")

    parser = commands.add_parser("compare", parents=[shared], help="apply the regression gates to two runs")
    parser.add_argument("old", type=Path, metavar="OLD", help=f"{_RESULTS_HELP}, which supplies its baseline")
    parser.add_argument("new", type=Path, nargs="+", metavar="NEW", help="a result file, or the shards of a run")
    parser.add_argument("--only-new", action="store_true", help=_ONLY_NEW_HELP)
    parser.set_defaults(command=_compare)

    parser = commands.add_parser("report", parents=[shared], help="write the HTML report of the latest run")
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help=_RESULTS_HELP)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the page to write")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write a short summary")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    parser.set_defaults(command=_report)

    parser = commands.add_parser(
        "publish", parents=[shared], help="the nightly job's last step: merge, judge and report"
    )
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help="the run's result files, or their folder")
    parser.add_argument("--history", type=Path, required=True, metavar="DIR", help="earlier runs; this one is added")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="for the HTML, XML and Markdown"
    )
    parser.add_argument("--first-run", action="store_true", help="a missing baseline is expected")
    parser.add_argument("--promote", action="store_true", help="make this run the baseline of later ones")
    parser.add_argument("--only-new", action="store_true", help=_ONLY_NEW_HELP)
    parser.add_argument("--replace", action="store_true", help="overwrite other results that have this run's name")
    parser.set_defaults(command=_publish)
    history.add_command(commands, shared)


def _compare(options: argparse.Namespace) -> int:
    assessment = reviewing.compare(options.old, options.new, accepted.load(options.accepted), options.only_new)
    say(*summary.conclusion(assessment), *summary.drift(assessment, most=50))
    return assessment.verdict.exit_status


def _report(options: argparse.Namespace) -> int:
    """Exit with 0 whatever the verdict: the job is to write the report, which matters most for a run that failed."""
    acceptances = accepted.load(options.accepted)
    assessment = reviewing.report(options.files, acceptances, Reports(options.output, options.markdown, options.junit))
    say(*summary.conclusion(assessment), f"report: {options.output.absolute()}")
    return 0


def _publish(options: argparse.Namespace) -> int:
    acceptances = accepted.load(options.accepted)
    assessment = reviewing.publish(
        options.files,
        acceptances,
        options.history,
        options.output,
        options.first_run,
        options.promote,
        options.only_new,
        options.replace,
    )
    say(*summary.conclusion(assessment), *summary.drift(assessment), *summary.terminal(assessment))
    say(f"report: {options.output.absolute() / 'report.html'}")
    return assessment.verdict.exit_status
