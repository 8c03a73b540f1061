"""The `conformance` command. Exit status: 0 fine, 1 findings, 2 bad usage or input."""

import argparse
import io
import os
import sys
from collections.abc import Sequence

from conformance import __version__
from conformance.cli import cases, check, doctor, drift
from conformance.errors import BadInput, NotRun


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may be ASCII only
    parser = argparse.ArgumentParser(prog="conformance", description="Checks PaddlePaddle on TensorRT.", epilog=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (cases, check, drift, doctor):
        module.add_commands(commands)
    options, options_for_pytest = parser.parse_known_args(arguments)
    if options_for_pytest and "pytest" not in options:
        parser.error(f"unrecognized arguments: {' '.join(options_for_pytest)}")
    options.pytest, options.words = options_for_pytest, list(sys.argv[1:] if arguments is None else arguments)
    try:
        return int(options.command(options))
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (BadInput, NotRun, OSError) as error:
        print(f"conformance: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
