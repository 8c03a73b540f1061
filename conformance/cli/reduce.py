"""`conformance reduce`: reduces the graphs and models that failed in a run, and writes a folder for each cause."""

import argparse
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.run import reducing
from conformance.run.settings import Settings, add_options, parsed, usual_jobs

_OPTIONS = ("cases", "bundle", "plugins", "plugin_libraries", "custom_ops", "paddle_python", "jobs")


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("reduce", help="reduce failing graphs, and group them by cause", allow_abbrev=False)
    add = parser.add_argument
    add("file", type=Path, metavar="RESULTS", help="the result file of a run or of a round, or a state.zip")
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="gets a folder for each cause")
    add("--finish", action="store_true", help="write the causes from the smallest programs so far, with no more rounds")
    add_options(add, *_OPTIONS)
    parser.set_defaults(command=_reduce)


def _reduce(options: argparse.Namespace) -> int:
    settings = Settings.of(jobs=usual_jobs()).but(**parsed(options, *_OPTIONS))
    reducing.reduce(options.file, settings, options.output, say, options.finish)
    return 0
