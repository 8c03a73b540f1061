"""`conformance history`: works on an SQLite history, or on the folder that `publish` keeps."""

import argparse
from collections.abc import Collection, Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from conformance import outputs
from conformance.cli.output import say
from conformance.errors import BadInput
from conformance.history import accepted, assess, folder, sources, thinning
from conformance.history.folder import HistoryFolder
from conformance.history.store import History
from conformance.history.timeline import timeline
from conformance.outputs import kinds
from conformance.report import summary
from conformance.results import files
from conformance.results.records import timestamp


def add_command(commands: Any, shared: argparse.ArgumentParser) -> None:
    parser = commands.add_parser("history", parents=[shared], help="keep runs; with no action, list them")
    add = parser.add_argument
    action_help = "add FILE..., list, steps, promote RUN, demote RUN, export FOLDER, or thin"
    add("action", nargs="?", default="list", choices=_ACTIONS, metavar="ACTION", help=action_help)
    add("operands", nargs="*", metavar="OPERAND")
    default = Path(".conformance/history.sqlite")
    add("--db", "--history", type=Path, default=default, help="an SQLite file, or a folder (default: %(default)s)")
    add("--replace", action="store_true", help="let `add` overwrite a run of the same name")
    add("--keep-days", type=int, default=thinning.KEPT_DAYS, metavar="N", help="`thin` keeps all of the last N days")
    add("--dry-run", action="store_true", help="`thin` only lists what it would delete")
    parser.set_defaults(command=_history)


class _Place:
    """Where the history is kept. A database is changed in place, and a folder's files are written back."""

    def __init__(self, options: argparse.Namespace, kept: HistoryFolder | None) -> None:
        self.options, self.folder = options, kept
        self.accepted = accepted.load(options.accepted)

    @contextmanager
    def opened(self, names: Collection[str] | None = None) -> Iterator[History]:
        """Open the history. Of a folder, only the named runs are read."""
        if self.folder:
            every = [run.id for run in self.folder.index.runs]
            history = self.folder.load(every if names is None else names, self.accepted)
        else:
            history = History(self.options.db)
        with closing(history):
            yield history

    def save(self, history: History, name: str) -> None:
        if self.folder:
            self.folder.save(history, name)


def _history(options: argparse.Namespace) -> int:
    action, min_operands, max_operands = _ACTIONS[options.action]
    if not min_operands <= len(options.operands) <= max_operands:
        expected = {0: "no operand", 1: "one operand"}.get(max_operands, "at least one operand")
        raise BadInput(f"`history {options.action}` takes {expected}")
    if options.action == "add":
        options.db.parent.mkdir(parents=True, exist_ok=True)
    elif not options.db.exists():
        raise BadInput(f"there is no history at {options.db}; `conformance history add FILE` starts one")
    if options.db.is_dir():
        with folder.opened(options.db) as kept:
            say(*action(_Place(options, kept)))
    else:
        say(*action(_Place(options, None)))
    return 0


def _add(place: _Place) -> Iterable[str]:
    paths = list(sources.result_files(map(Path, place.options.operands)))
    names = {part.id for part in map(files.read_ends, paths) if part} if place.folder else set()
    lines, added = [], []
    with place.opened(names | place.folder.index.recent() if place.folder else None) as history:
        with history.writing():  # one transaction, so that either all of the files are added or none
            for path in paths:
                name, changed = history.add(files.read(path), place.options.replace)
                lines.append(f"{path}: {'added to' if changed else 'already in'} run {name}")
                if changed and name not in added:
                    added.append(name)
            assess.judge_new(history, place.accepted)
        for name in added:
            place.save(history, name)
    return lines


def _list(place: _Place) -> Iterable[str]:
    with place.opened(()) as history:
        runs = place.folder.index.runs if place.folder else history.runs()
    for run in runs:
        states = {True: "passed its gates", False: "failed its gates", None: "not judged yet"}
        state = "incomplete" if run.gaps else states[run.passed]
        if run.promoted:
            state += ", promoted"
        yield f"{run.id}  {run.started[:16]}  {state}  {summary.describe(run)}"


def _steps(place: _Place) -> Iterable[str]:
    with place.opened() as history:
        past = timeline(history, history.load(sources.latest(history, [place.options.db])))
    for step in sorted(past.steps(), key=lambda step: step.at):
        versions = "; ".join(step.alongside) or "no version changed"
        yield f"{past.runs[step.at].id}  {':'.join(step.key)}  {step.size}  {versions}"


def _promote_or_demote(place: _Place) -> Iterable[str]:
    [name], promotes = place.options.operands, place.options.action == "promote"
    unjudged = [run.id for run in place.folder.index.runs if run.passed is None] if place.folder else []
    with place.opened(None if name in unjudged else [name]) as history:
        run = history.load(name, only=())
        if promotes and run.gaps:
            raise BadInput(f"the run {name} is incomplete ({run.gaps[0]}), so it cannot be a baseline")
        history.set_promoted(name, timestamp() if promotes else None)
        place.save(history, name)
    return [f"{place.options.action}d {name}"]


def _export(place: _Place) -> Iterable[str]:
    target = Path(place.options.operands[0])
    with place.opened() as history:
        names = [sources.file_name(run.id, part) for run in history.runs() for part in history.parts(run.id, ())]
        stored = place.folder.index.parts if place.folder else [place.options.db]
        outputs.claim([(target / name, kinds.RESULTS) for name in names], stored)
        for run in history.runs():
            sources.export(history, run.id, target)
            yield f"exported {run.id}"


def _thin(place: _Place) -> Iterable[str]:
    options = place.options
    if options.keep_days < 1:
        raise BadInput("--keep-days must be 1 or more")
    with place.opened() as history:
        names = thinning.dispensable(history, options.keep_days)
        others = {run.id for run in history.runs()} - set(names)
        if not options.dry_run:
            (place.folder or history).remove(names)
            if place.folder:
                place.folder.compress(others)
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
