"""The commands that work on results: `compare`, `report`, `history` and `publish`."""

import argparse
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from conformance.errors import BadInput
from conformance.history import accepted, assess, sources
from conformance.history.store import History, is_history
from conformance.history.timeline import timeline
from conformance.report import exports, page, summary
from conformance.results import files

_RESULTS = "a result file, a folder of them, or a history"


def add_commands(commands: Any) -> None:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--accepted", action="append", type=Path, default=[], metavar="FILE", help="accepted changes")

    parser = commands.add_parser("compare", parents=[shared], help="apply the regression gates to two runs")
    parser.add_argument("old", type=Path, metavar="OLD", help=f"{_RESULTS}, which supplies its baseline")
    parser.add_argument("new", type=Path, nargs="+", metavar="NEW", help="a result file, or the shards of a run")
    parser.set_defaults(command=_compare)

    parser = commands.add_parser("report", parents=[shared], help="write the HTML report of the latest run")
    parser.add_argument("files", type=Path, nargs="+", metavar="FILE", help=_RESULTS)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write a short summary")
    parser.set_defaults(command=_report)

    parser = commands.add_parser("history", parents=[shared], help="keep runs in SQLite; with no action, list them")
    actions = "add FILE..., list, steps, promote RUN, demote RUN, or export FOLDER"
    parser.add_argument("action", nargs="?", default="list", choices=_ACTIONS, metavar="ACTION", help=actions)
    parser.add_argument("operands", nargs="*", metavar="OPERAND")
    parser.add_argument("--db", type=Path, default=Path(".conformance/history.sqlite"), help="default: %(default)s")
    parser.add_argument("--replace", action="store_true", help="let `add` overwrite a run of the same name")
    parser.set_defaults(command=_history)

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
    parser.set_defaults(command=_publish)


def _compare(options: argparse.Namespace) -> int:
    rules = accepted.load(options.accepted)
    with closing(sources.gather([options.old], rules)) as history, closing(sources.gather(options.new, rules)) as new:
        sources.latest(history, [options.old])
        old = history.runs()
        named = history.load(old[0].id) if len(old) == 1 and not is_history(options.old) else None
        parts = new.parts(sources.latest(new, options.new))
        name = [sources.add_beside(history, part) for part in parts][-1]
        found = assess.assess(history, name, rules, named)
    _say(
        [
            ": ".join(summary.verdict(found)),
            *(f"incomplete: {gap}" for gap in found.run.gaps),
            *summary.drift(found, 50),
        ]
    )
    return 0 if found.passes_gates else 1


def _report(options: argparse.Namespace) -> int:
    rules = accepted.load(options.accepted)
    if {path.resolve() for path in options.files} & {p.resolve() for p in (options.output, options.markdown) if p}:
        raise BadInput("the report would overwrite one of its own inputs")
    with closing(sources.gather(options.files, rules)) as history:
        found = assess.assess(history, sources.latest(history, options.files), rules)
        page.write(options.output, found, timeline(history, found.run))
    if options.markdown:
        page.save(options.markdown, exports.markdown(found))
    _say([": ".join(summary.verdict(found)), f"report: {options.output.absolute()}"])
    return 0


def _publish(options: argparse.Namespace) -> int:
    rules = accepted.load(options.accepted)
    with closing(sources.gather([options.history] * options.history.exists(), rules)) as history:
        names, problems = set(), []
        for path in sources.result_files(options.files):
            try:
                names.add(history.add(files.read(path), replace=True)[0])  # a job may be run again
            except BadInput as error:  # the other shards are still worth reporting
                problems.append(str(error))
        if len(names) > 1:
            raise BadInput(f"the results are of several runs ({', '.join(sorted(names))}); give shards one --run-id")
        if not names:
            names.add(
                history.add(files.Run(files.fresh_id(), files.timestamp(), "nightly", 0, {}, gaps=["no results"]))[0]
            )
            problems.append("no shard left any results")
        found = assess.assess(history, name := names.pop(), rules)
        found.problems += problems
        if found.baseline is None and not options.first_run:
            found.problems.append(
                f"{options.history} has no baseline for this GPU; if that is expected, pass --first-run"
            )
        history.set_passed(name, found.passes_gates)
        if options.promote and not found.run.gaps:
            history.set_promoted(name, files.timestamp())
        if found.run.results:
            sources.export(history, name, options.history)
        page.write(options.output / "report.html", found, timeline(history, found.run))
    page.save(options.output / "summary.md", exports.markdown(found))
    page.save(options.output / "junit.xml", exports.junit(found))
    _say([": ".join(summary.verdict(found)), *summary.terminal(found.run), *summary.drift(found)])
    _say([f"report: {options.output.absolute() / 'report.html'}"])
    return 0 if found.is_clean else 1


def _history(options: argparse.Namespace) -> int:
    action, least, most = _ACTIONS[options.action]
    if not least <= len(options.operands) <= most:
        raise BadInput(f"`history {options.action}` takes {'no' if not most else 'one' if most == 1 else 'an'} operand")
    if options.action == "add":
        options.db.parent.mkdir(parents=True, exist_ok=True)
    elif not options.db.exists():
        raise BadInput(f"there is no history at {options.db}; `conformance history add FILE` starts one")
    with closing(History(options.db)) as history:
        _say(action(history, options))
    return 0


def _add(history: History, options: argparse.Namespace) -> Iterable[str]:
    rules, lines = accepted.load(options.accepted), []
    with history.writing():  # all of the files, or none
        for path in sources.result_files(map(Path, options.operands)):
            name, changed = history.add(files.read(path), options.replace)
            lines.append(f"{path}: {'added to' if changed else 'already in'} run {name}")
        assess.judge_new(history, rules)
    return lines


def _list(history: History, options: argparse.Namespace) -> Iterable[str]:
    for run in history.runs():
        state = "incomplete" if run.gaps else "passed its gates" if run.passed else "failed its gates"
        yield f"{run.id}  {run.started[:16]}  {state}{', promoted' * bool(run.promoted)}  {summary.describe(run)}"


def _steps(history: History, options: argparse.Namespace) -> Iterable[str]:
    past = timeline(history, history.load(sources.latest(history, [options.db])))
    for step in sorted(past.steps(), key=lambda step: step.at):
        versions = "; ".join(step.alongside) or "no version changed"
        yield f"{past.runs[step.at].id}  {':'.join(step.key)}  x{step.ratio:.3g}  {versions}"


def _promote(history: History, options: argparse.Namespace) -> Iterable[str]:
    run, promoting = history.load(options.operands[0], ()), options.action == "promote"
    if run.gaps and promoting:
        raise BadInput(f"the run {run.id} is incomplete ({run.gaps[0]}), so it cannot be a baseline")
    history.set_promoted(run.id, files.timestamp() if promoting else None)
    return [f"{options.action}d {run.id}"]


def _export(history: History, options: argparse.Namespace) -> Iterable[str]:
    for run in history.runs():
        sources.export(history, run.id, Path(options.operands[0]))
        yield f"exported {run.id}"


_ACTIONS = {  # with the least and the most operands
    "add": (_add, 1, 10**9),
    "list": (_list, 0, 0),
    "steps": (_steps, 0, 0),
    "promote": (_promote, 1, 1),
    "demote": (_promote, 1, 1),
    "export": (_export, 1, 1),
}


def _say(lines: Iterable[str]) -> None:
    for line in lines:
        print(summary.printable(line))
