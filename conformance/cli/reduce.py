"""`conformance reduce`: reduces the graphs and models that failed in a run, and writes a folder for each cause."""

import argparse
import os
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.session import reducing
from conformance.session.settings import Settings


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("reduce", help="reduce failing graphs, and group them by cause", allow_abbrev=False)
    add = parser.add_argument
    add("file", type=Path, metavar="RESULTS", help="the result file of a run or of a round, or a state.zip")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="gets a folder for each cause")
    add("--case", dest="cases", action="append", metavar="ID", help="only this failure; may be repeated, and hold *")
    add("--bundle", type=Path, metavar="FILE", help="the run's bundle, for a model, a fixed graph, or no Paddle")
    add("--finish", action="store_true", help="write the causes from the smallest programs so far, with no more rounds")
    add("--plugins", dest="plugin_folders", action="append", type=Path, metavar="DIR", help="as in the run")
    add("--plugin-library", dest="plugin_libraries", action="append", type=Path, metavar="FILE", help="as in the run")
    add("--custom-ops", action="append", type=Path, metavar="FILE", help="as in the run")
    add("--paddle-python", type=Path, metavar="PATH", help="as in the run")
    add("-j", "--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 8), help="failures at once")
    parser.set_defaults(command=_reduce)


def _reduce(options: argparse.Namespace) -> int:
    reducing.reduce(options.file, Settings.from_options(options), options.output, say, options.finish)
    return 0
