"""`conformance mutate`: scores the cases by how many small changes to the code under test they notice."""

import argparse
import dataclasses
import sys
from pathlib import Path
from typing import Any

from conformance.cases.record import TIERS
from conformance.cli.output import say
from conformance.errors import BadInput
from conformance.mutate.mutant import KINDS

_EXIT_STATUS = "Exit status: 0 with no survivors, 1 with survivors or if nothing was scored, 2 for bad input."
_LONGEST_WAIT = 10**6
"""In seconds. The system cannot wait much longer."""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "mutate",
        help="list small changes to the code that no case notices",
        epilog=_EXIT_STATUS,
        allow_abbrev=False,
    )
    add = parser.add_argument

    def add_repeatable(flag: str, **details: Any) -> None:
        add(flag, action="append", default=[], **details)

    add_repeatable("--plugins", dest="plugin_folders", type=Path, metavar="DIR", help="mutate this folder, not ours")
    add_repeatable("--kind", dest="kinds", choices=KINDS, help="only this kind of code; may be repeated")
    add_repeatable("--file", dest="files", type=Path, metavar="PATH", help="only this file or folder; may be repeated")
    add_repeatable("--op", dest="ops", metavar="NAME", help="only this op's cases and code; may be repeated")
    add_repeatable("--mutant", dest="mutants", metavar="ID", help="only this mutant; may be repeated")
    add("--count", type=int, metavar="N", help="draw this many mutants (default: all)")
    add("--seed", type=int, default=0, metavar="N", help="of the draw (default: 0)")
    add("--tier", choices=TIERS, default="pr", help="of the cases (default: pr)")
    add("--bundle", type=Path, metavar="FILE", help="take the references from a bundle")
    add("--min-score", type=float, metavar="PERCENT", help="exit with 0 at this score, in spite of survivors")
    add("--state", type=Path, default=Path(".conformance/mutation.jsonl"), metavar="FILE", help="default: %(default)s")
    add("--resume", action="store_true", help="go on with the run in the state file")
    add("-j", "--jobs", type=int, default=1, metavar="N", help="run this many checks at once (default: 1)")
    add("--time-limit", type=float, default=60, metavar="SECONDS", help="for one step of a case (default: 60)")
    add("--stop-after", type=float, metavar="SECONDS", help="end the run then, and show what is decided")
    parser.set_defaults(command=_mutate)


def _mutate(parsed: argparse.Namespace) -> int:
    from conformance.mutate import campaign
    from conformance.mutate.choice import Choice, Options

    for name in ("count", "jobs", "time_limit", "stop_after"):
        value = getattr(parsed, name)
        if value is not None and not value > 0:
            raise BadInput(f"--{name.replace('_', '-')} must be more than 0")
    if parsed.min_score is not None and not 0 <= parsed.min_score <= 100:
        raise BadInput("--min-score must be from 0 to 100")
    parsed.time_limit = min(parsed.time_limit, _LONGEST_WAIT)
    options = Options(**{field.name: getattr(parsed, field.name) for field in dataclasses.fields(Options)})
    summary = campaign.run(Choice(options), lambda text: print(text, file=sys.stderr, flush=True))
    say(*summary.lines())
    return summary.exit_status(parsed.min_score)
