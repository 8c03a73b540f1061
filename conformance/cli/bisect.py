"""`conformance bisect`: finds the commit or the version at which a case went wrong or became slower."""

import argparse
import os
from pathlib import Path
from typing import Any

from conformance.cli.output import say
from conformance.errors import BadInput
from conformance.explain.bisecting import search
from conformance.explain.bisecting.trial import Trial
from conformance.system import paths


def add_commands(commands: Any) -> None:
    parser = commands.add_parser(
        "bisect", help="find the first bad commit or version", epilog="Other options go to `run`.", allow_abbrev=False
    )
    add = parser.add_argument
    add("--case", required=True, metavar="ID", help="the case that has regressed")
    add("--good", metavar="COMMIT", help="a commit at which it was still right")
    add("--bad", default="HEAD", metavar="COMMIT", help="default: HEAD")
    add("--repo", type=Path, metavar="DIR", help="default: that of the first --plugins, or else of this project")
    add("--plugins", action="append", type=Path, default=[], metavar="DIR", help="a plugin folder")
    add("--plugin-library", action="append", type=Path, default=[], metavar="FILE", help="of TensorRT plugins")
    add("--custom-ops", action="append", type=Path, default=[], metavar="FILE", help="a library of Paddle custom ops")
    add("--build", metavar="COMMAND", help="builds the libraries at each commit, in the root of the repository")
    add("--package", metavar="NAME", help="bisect the --versions of this package, in place of commits")
    add("--versions", type=lambda text: text.replace(",", " ").split(), metavar="LIST", help="from good to bad")
    parser.set_defaults(command=_bisect, pytest=[])


def _bisect(options: argparse.Namespace) -> int:
    if bool(options.package) != bool(options.versions) or bool(options.package) == bool(options.good):
        raise BadInput("give either --good COMMIT, or --package NAME with --versions LIST")
    given = {
        "--plugins": options.plugins,
        "--plugin-library": options.plugin_library,
        "--custom-ops": options.custom_ops,
    }
    repository = (options.repo or next(iter(options.plugins), paths.PACKAGE.parent)).resolve()
    trial = Trial(
        arguments=[f"--case={options.case}", *options.pytest],
        located=[(option, path.resolve()) for option, listed in given.items() for path in listed],
        directory=Path.cwd(),
        python_path=[
            str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry
        ],
        build=options.build,
        package=options.package,
        is_suite=not options.package and (repository / "conformance" / "__main__.py").is_file(),
    )
    if options.package:
        return search.versions(trial, options.versions, say)
    return search.commits(trial, repository, options.good, options.bad, say)
