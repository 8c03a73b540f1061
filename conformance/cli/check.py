"""`conformance check`: runs every check that this machine allows on a user's saved models."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.run.models import checking
from conformance.run.settings import OF_CHECK, Settings, add_options, parsed
from conformance.system import workers


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("check", help="check saved models", allow_abbrev=False)
    add = parser.add_argument
    add(
        "models", nargs="+", type=Path, metavar="MODEL", help="a model's folder, prefix, file or archive; or one bundle"
    )
    add_options(add, *OF_CHECK)
    add("-s", dest="show_output", action="store_true", help="show what converters print, and allow breakpoint()")
    parser.set_defaults(command=_check)


def _check(options: argparse.Namespace) -> int:
    workers.TERMINAL.attached = options.show_output
    command = shlex.join(["conformance", *options.words])
    settings = Settings.of_models(options.models, command=command, **parsed(options, *OF_CHECK))
    recording = checking.check(settings, say)
    say(*recording.summary(with_table=settings.running.verbose))
    assert recording.assessment
    return recording.assessment.verdict.exit_status
