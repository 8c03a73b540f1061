"""The commands that work on the matrix: `run`, `list`, `bundle`, `ops`, `known-failures` and `lock`."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance.cases import catalog, covering
from conformance.cases.record import TIERS
from conformance.errors import BadInput
from conformance.explain import proposed_rules
from conformance.report import support
from conformance.results import files
from conformance.run import bundling
from conformance.run.settings import add_options, parsed, usual_jobs
from conformance.system import folders

_FORMATS = {"markdown": support.as_markdown, "csv": support.as_csv}
_SELECTION_HELP = (
    "Other arguments select cases as they do for `conformance run`: -m, -k, --tier, --case, --shard, --seed."
)


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("run", help="run the suite from any folder; takes pytest's arguments", add_help=False)
    parser.set_defaults(command=_run, pytest=[])

    parser = commands.add_parser("list", help="list cases", epilog=_SELECTION_HELP, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="as an array of objects")
    parser.set_defaults(command=_list, pytest=[])

    parser = commands.add_parser(
        "bundle", help="pack references for a host with no Paddle", epilog=_SELECTION_HELP, allow_abbrev=False
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the bundle to write")
    add_options(parser.add_argument, "jobs")
    parser.add_argument("--sample", type=int, metavar="N", help="keep at most N elements of each output (8,192)")
    parser.set_defaults(command=_bundle, pytest=[])

    parser = commands.add_parser("ops", help="print the table of ops, or which of them a target supports")
    parser.add_argument("--results", type=Path, metavar="FILE", help="print the support that this run found")
    parser.add_argument("--format", choices=_FORMATS, default="markdown", help="default: markdown")
    parser.set_defaults(command=_ops)

    parser = commands.add_parser("known-failures", help="print rules for a run's failures, to edit and commit")
    parser.add_argument("results", type=Path, metavar="RESULTS", help="a result file")
    parser.set_defaults(command=_known_failures)

    parser = commands.add_parser("lock", help="write down the matrix's rows after an edit to a record's axes")
    parser.add_argument("--plugins", action="append", type=Path, default=[], metavar="DIR", help="a plugin folder too")
    parser.set_defaults(command=_lock)


def _run(options: argparse.Namespace) -> int:
    from conformance.suite import launch

    return launch.run(options.pytest)


def _list(options: argparse.Namespace) -> int:
    from conformance.suite import launch

    jobs, _, _ = launch.select(options.pytest)
    cases: dict[str, dict[str, Any]] = {}
    for job in jobs:
        subject = job.case.subject
        if job.case.id not in cases:
            cases[job.case.id] = {
                "case": job.case.id,
                "op": subject.name,
                "route": job.case.route,
                "tier": subject.tier,
                "definition": subject.definition,
                "axes": subject.axes,
                "checks": [],
            }
        checks = cases[job.case.id]["checks"]
        if job.check not in checks:
            checks.append(job.check)
    if options.json:
        print(json.dumps(list(cases.values()), indent=1, default=repr))
    else:
        print("\n".join(cases))
    return 0


def _bundle(options: argparse.Namespace) -> int:
    from conformance.suite import launch

    jobs, selection, _ = launch.select(options.pytest)
    selection.settings = selection.settings.but(jobs=usual_jobs()).but(**parsed(options, "jobs"))
    unexpected = bundling.write(selection, jobs, options.output, options.sample)
    for line in unexpected:
        print(line, file=sys.stderr)
    reference_count = len({job.case.subject for job in jobs})
    case_count = len({job.case.id for job in jobs})
    size_mib = options.output.stat().st_size / 2**20
    print(f"{options.output}: {reference_count} references for {case_count} cases, {size_mib:.1f} MiB")
    return 1 if unexpected else 0


def _ops(options: argparse.Namespace) -> int:
    table = support.rows(files.read(options.results)) if options.results else list(_records())
    if not table[1:]:
        raise BadInput(f"{options.results} holds no result of an op's case")
    print(_FORMATS[options.format](table), end="")
    return 0


def _records() -> Iterator[list[str]]:
    records = catalog.load(folders.discover())
    yield ["op", "dtypes", "other axes", "routes", "pr", "nightly"]
    for name, op in sorted(records.ops.items()):
        subjects = records.subjects(name).values()
        cases = [subject for subject in subjects for route in op.routes or [""] if subject.runs_on(route)]
        case_counts = [sum(subject.in_tier(tier) for subject in cases) for tier in TIERS[1:]]
        axes = [f"{axis} ({len(values)})" for axis, values in op.axes.items() if axis != "dtype" and len(values) > 1]
        yield [name, " ".join(op.axes["dtype"]), ", ".join(axes), " ".join(op.routes), *map(str, case_counts)]


def _known_failures(options: argparse.Namespace) -> int:
    print(proposed_rules.proposed(files.read(options.results)), end="")
    return 0


def _lock(options: argparse.Namespace) -> int:
    records = catalog.load(folders.discover(options.plugins))
    for name, op in records.ops.items():
        if not covering.is_current(op, records.locks[name]):
            covering.write(op, records.locks[name])
            print(f"wrote {records.locks[name]}")
    return 0
