"""`conformance check`: runs every check that this machine allows on a user's saved models."""

import argparse
import shlex
from pathlib import Path
from typing import Any

from conformance import workers
from conformance.cli.output import say
from conformance.errors import BadInput
from conformance.matrix import inputs
from conformance.precision import PRECISIONS
from conformance.session import models
from conformance.session.settings import Settings

_LONGEST_WAIT = 10**6
"""In seconds. The system cannot wait much longer."""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("check", help="check saved models", allow_abbrev=False)
    add = parser.add_argument
    add(
        "models",
        nargs="+",
        type=Path,
        metavar="MODEL",
        help="a folder, prefix, file or archive of a model; or one bundle",
    )

    def add_repeatable(flag: str, **details: Any) -> None:
        add(flag, action="append", default=[], **details)

    add_repeatable("--target", dest="targets", metavar="NAME", help="may be repeated (default: builtin)")
    add_repeatable("--dtype", dest="dtypes", choices=PRECISIONS, help="may be repeated (default: fp32)")
    either = parser.add_mutually_exclusive_group().add_argument
    either("--shape", action="append", type=inputs.parse_shape, metavar="NAME=1x3x48x320", help="or MIN:OPT:MAX")
    either("--inputs", action="append", type=Path, metavar="FILE", help="an .npz, .npy or image; may be repeated")
    add("--onnx", type=Path, metavar="FILE", help="check this export of the model")
    add("--engine", type=Path, metavar="FILE", help="check this engine of the model")
    add("--export", type=Path, metavar="DIR", help="write model.onnx and model.engine if they pass")
    add_repeatable(
        "--keep-fp32", metavar="NAME", help="an op type, an op or a layer; `auto` finds the ops that need it"
    )
    add("--in-parts", action="store_true", help="if some ops do not convert, check the parts between them")
    add("--checks", action="extend", type=_names, metavar="LIST", help="run only these checks, such as convert,build")
    add("--route", choices=["lowered", "plugin"], help="of builtin (default: plugin if you name one for an op)")
    add("--max-error", type=float, metavar="X", help="the largest relative L2 error of an output (in fp16: 0.02)")
    add_repeatable("--plugins", dest="plugin_folders", type=Path, metavar="DIR", help="a plugin folder")
    add_repeatable("--plugin-library", dest="plugin_libraries", type=Path, metavar="FILE", help="of TensorRT plugins")
    add_repeatable("--custom-ops", type=Path, metavar="FILE", help="a library of Paddle custom ops")
    add("--hosted", action="store_true", help="host plugins between engines even where TensorRT would take them")
    add("--paddle-python", type=Path, metavar="PATH", help="the interpreter of the paddle-trt target")
    add("--engine-cache", type=Path, metavar="DIR", help="keep engines here, and build none that is kept")
    add("--timing-cache", type=Path, metavar="DIR", help="keep full TensorRT's timings here (default: in the cache)")
    add("--max-workspace", type=int, metavar="MIB", help="for a tactic of full TensorRT (default: 2048)")
    add("--seed", type=int, default=0, metavar="N", help="of drawn inputs")
    add("--no-blame", dest="blame", action="store_false", help="do not search for the op at fault")
    add("--reduce", action="store_true", help="also shrink what fails, to the fewest ops and the smallest shapes")
    add_repeatable("--known-failures", type=Path, metavar="FILE", help="known-failure rules")
    add("--baseline", type=Path, metavar="FILE", help="fail on regressions from this result file or history")
    add_repeatable("--accepted", type=Path, metavar="FILE", help="accepted changes from the baseline")
    add("--only-new", action="store_true", help="a failure that the baseline also has, or a flaky one, counts as known")
    add("--retries", type=int, metavar="N", help="of a failure (default: 2 with --baseline)")
    add("--require-gpu", action="store_true", help="fail if a GPU check could not run")
    add("--results", type=Path, metavar="FILE", help="the result file (default: .conformance/RUN/results.jsonl)")
    add("--report", type=Path, metavar="FILE", help="the HTML report (default: beside the result file)")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML")
    add("--markdown", type=Path, metavar="FILE", help="also write a short summary")
    add("--write-bundle", type=Path, metavar="FILE", help="also write a bundle, to check on a GPU host with no Paddle")
    add("-j", "--jobs", type=int, default=1, metavar="N", help="check this many cases at once (default: 1)")
    add("-s", dest="show_output", action="store_true", help="show what converters print, and allow breakpoint()")
    add("--time-limit", type=int, default=3600, metavar="SECONDS", help="for one step (default: 3600)")
    parser.set_defaults(command=_check)


def _names(text: str) -> list[str]:
    names = text.replace(",", " ").split()
    if not names:
        raise argparse.ArgumentTypeError("name at least one check")
    return names


def _check(options: argparse.Namespace) -> int:
    if options.time_limit < 1 or options.jobs < 1:
        raise BadInput(f"{'--jobs' if options.jobs < 1 else '--time-limit'} must be 1 or more")
    workers.TERMINAL.attached = options.show_output
    settings = Settings.from_options(
        options,
        shapes=dict(options.shape or ()),
        time_limit=min(options.time_limit, _LONGEST_WAIT),
        command=shlex.join(["conformance", *options.words]),
    )
    recording = models.check(settings, say)
    say(*recording.summary())
    assert recording.assessment
    return recording.assessment.verdict.exit_status
