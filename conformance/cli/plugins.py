"""`conformance build-plugins`."""

import argparse
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.system import outputs, paths
from conformance.system.folders import Folder
from conformance.system.outputs import kinds


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("build-plugins", help="compile the DCNv2 plugin into a library that needs no Python")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="the library to write")
    parser.add_argument(
        "--architecture",
        action="append",
        default=[],
        metavar="SM",
        help="such as sm_80; may be repeated (default: all)",
    )
    parser.set_defaults(command=_build)


def _build(options: argparse.Namespace) -> int:
    outputs.claim([(options.output, kinds.LIBRARY)])
    library = Folder(paths.PLUGINS / "dcnv2").load("library")
    assert library
    outputs.write(options.output, kinds.LIBRARY, library.build(options.architecture, say))
    say(f"{options.output}: DCNv2 version 1, {options.output.stat().st_size / 2**20:.1f} MiB")
    return 0
