"""`conformance prune`."""

import argparse
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.errors import BadInput
from conformance.results import pruning


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("prune", help="delete what the caches have not used for a while")
    add = parser.add_argument
    add("--days", type=float, default=30, metavar="N", help="keep what was used in the last N days (default: 30)")
    add("--runs", action="store_true", help="also delete the results of unnamed runs in .conformance")
    add("--dry-run", action="store_true", help="only say what would be freed")
    parser.set_defaults(command=_prune)


def _prune(options: argparse.Namespace) -> int:
    if not options.days >= 0:
        raise BadInput("--days must be 0 or more")
    say(*pruning.prune(options.days, Path(".conformance") if options.runs else None, options.dry_run))
    return 0
