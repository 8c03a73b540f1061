"""`conformance history`: works on an SQLite history, or on the folder that `publish` keeps."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.errors import BadInput
from conformance.report import summary
from conformance.results import files
from conformance.results.history import accepted, assess, sources, thinning
from conformance.results.history.store import History
from conformance.results.history.timeline import timeline
from conformance.results.runs import timestamp
from conformance.system import outputs
from conformance.system.outputs import kinds


def add_command(commands: Any, shared: argparse.ArgumentParser) -> None:
    parser = commands.add_parser("history", parents=[shared], help="keep runs; with no action, list them")
    add = parser.add_argument
    action_help = "add FILE..., list, steps, promote RUN, demote RUN, export FOLDER, or thin"
    add("action", nargs="?", default="list", choices=_ACTIONS, metavar="ACTION", help=action_help)
    add("operands", nargs="*", metavar="OPERAND", help="the files or runs that the action takes")
    default = Path(".conformance/history.sqlite")
    add("--db", "--history", type=Path, default=default, help="an SQLite file, or a folder (default: %(default)s)")
    add("--replace", action="store_true", help="let `add` overwrite a run of the same name")
    add("--keep-days", type=int, default=thinning.KEPT_DAYS, metavar="N", help="`thin` keeps all of the last N days")
    add("--dry-run", action="store_true", help="`thin` only lists what it would delete")
    parser.set_defaults(command=_history)


def _history(options: argparse.Namespace) -> int:
    action, min_operands, max_operands = _ACTIONS[options.action]
    if not min_operands <= len(options.operands) <= max_operands:
        expected = {0: "no operand", 1: "one operand"}.get(max_operands, "at least one operand")
        raise BadInput(f"`history {options.action}` takes {expected}")
    if options.action == "add":
        options.db.parent.mkdir(parents=True, exist_ok=True)
    elif not options.db.exists():
        raise BadInput(f"there is no history at {options.db}; `conformance history add FILE` starts one")
    with sources.opened(options.db, compress=action is _thin and not options.dry_run) as (history, _):
        if action is not _list:
            assess.judge_new(history, accepted.load(options.accepted))
        lines = list(action(history, options))
    say(*lines)
    return 0


def _add(history: History, options: argparse.Namespace) -> Iterable[str]:
    with history.writing():  # one transaction, so that either all of the files are added or none
        for path in sources.result_files(map(Path, options.operands)):
            name, changed = history.add(files.read(path), options.replace)
            yield f"{path}: {'added to' if changed else 'already in'} run {name}"
        assess.judge_new(history, accepted.load(options.accepted))


def _list(history: History, options: argparse.Namespace) -> Iterable[str]:
    for run in history.runs():
        states = {True: "passed its gates", False: "failed its gates", None: "not judged yet"}
        state = "incomplete" if run.gaps else states[run.passed]
        if run.promoted:
            state += ", promoted"
        yield f"{run.id}  {run.started[:16]}  {state}  {summary.describe(run)}"


def _steps(history: History, options: argparse.Namespace) -> Iterable[str]:
    history.read(history.files)
    past = timeline(history, history.load(sources.latest(history, [options.db])))
    for step in sorted(past.steps(), key=lambda step: step.at):
        versions = "; ".join(step.alongside) or "no version changed"
        yield f"{past.runs[step.at].id}  {':'.join(step.key)}  {step.size}  {versions}"


def _promote_or_demote(history: History, options: argparse.Namespace) -> Iterable[str]:
    [name], promotes = options.operands, options.action == "promote"
    run = history.load(name, only=())
    if promotes and run.gaps:
        raise BadInput(f"the run {name} is incomplete ({run.gaps[0]}), so it cannot be a baseline")
    history.set_promoted(name, timestamp() if promotes else None)
    return [f"{options.action}d {name}"]


def _export(history: History, options: argparse.Namespace) -> Iterable[str]:
    target = Path(options.operands[0])
    names = [sources.file_name(run.id, part) for run in history.runs() for part in history.parts(run.id, ())]
    stored = [options.db] if options.db.is_file() else [file for each in history.files.values() for file in each]
    outputs.claim([(target / name, kinds.RESULTS) for name in names], stored)
    for run in history.runs():
        sources.export(history, run.id, target)
        yield f"exported {run.id}"


def _thin(history: History, options: argparse.Namespace) -> Iterable[str]:
    if options.keep_days < 1:
        raise BadInput("--keep-days must be 1 or more")
    names = thinning.dispensable(history, options.keep_days)
    others = {run.id for run in history.runs()} - set(names)
    if not options.dry_run:
        history.remove(names)
    verb = "would delete" if options.dry_run else "deleted"
    return [*(f"{verb} {name}" for name in names), f"{verb} {len(names)} runs; {len(others)} remain"]


# For each action: its function, and the minimum and maximum number of operands.
_ACTIONS = {
    "add": (_add, 1, 10**9),
    "list": (_list, 0, 0),
    "steps": (_steps, 0, 0),
    "promote": (_promote_or_demote, 1, 1),
    "demote": (_promote_or_demote, 1, 1),
    "export": (_export, 1, 1),
    "thin": (_thin, 0, 0),
}
