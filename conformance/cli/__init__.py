"""The `conformance` command. Exit status: 0 passed or partial, 1 any other verdict, 2 bad usage or input."""

import argparse
import io
import sys
from collections.abc import Sequence

from conformance import __version__
from conformance.cli import bisect, cases, check, doctor, drift, mutate, plugins, prune, reduce
from conformance.cli.output import discard_output
from conformance.errors import BadInput, NotRun


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="conformance", description="Checks PaddlePaddle on TensorRT.", epilog=__doc__)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (cases, check, reduce, mutate, plugins, drift, bisect, prune, doctor):
        module.add_commands(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may be ASCII only
    parser = make_parser()
    options, options_for_pytest = parser.parse_known_args(arguments)
    if options_for_pytest and "pytest" not in options:
        parser.error(f"unrecognized arguments: {' '.join(options_for_pytest)}")
    options.pytest = options_for_pytest
    options.words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        return int(options.command(options))
    except BrokenPipeError:  # as after `| head`; commands that have a verdict print through `say`, and go on
        discard_output()
        return 0
    except (BadInput, NotRun, OSError) as error:
        print(f"conformance: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
