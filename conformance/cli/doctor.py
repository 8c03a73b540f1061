"""`conformance doctor`."""

import argparse
from typing import Any

from conformance.cli.output import say
from conformance.run import doctor


def add_commands(commands: Any) -> None:
    commands.add_parser("doctor", help="say which checks can run here").set_defaults(command=_doctor)


def _doctor(options: argparse.Namespace) -> int:
    say(*doctor.examine())
    return 0
