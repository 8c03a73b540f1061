"""The suite's command-line options."""

import argparse
import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

import pytest

from conformance.matrix.record import TIERS
from conformance.results.records import parse_shard
from conformance.session.settings import Settings

TEST_FILE = "test_cases.py"
_NODE_ID = re.compile(r"::test_\w+\[(?P<target>[^:]+):(?P<case>[^:]+):\w+\]$")


def add_options(parser: pytest.Parser) -> None:
    add = parser.getgroup("conformance", "Paddle on TensorRT").addoption
    add("--target", action="append", metavar="NAME", help="what to test; may be repeated (default: builtin)")
    add("--tier", choices=TIERS, help="how much of the matrix to run (default: pr, or the bundle's)")
    add("--case", action="append", metavar="ID", help="run only this case, in any tier; may be repeated, and hold *")
    add("--seed", type=int, metavar="N", help="of inputs and weights (default: 0, or the bundle's)")
    add("--shard", type=_shard, metavar="I/N", help="run the I-th of N parts, counting from 1")
    add("--run-id", metavar="NAME", help="the name of the run; shards that share it merge")
    add("--bundle", type=Path, metavar="FILE", help="take references from this bundle, not from Paddle")
    add("--bundle-if-present", type=Path, metavar="FILE", help="the same, but use Paddle if there is no such file")
    add(
        "--plugins",
        dest="plugin_folders",
        action="append",
        type=Path,
        default=[],
        metavar="DIR",
        help="a plugin folder, or a folder of them",
    )
    for flag, name, meaning in (
        ("--plugin-library", "plugin_libraries", "a compiled library of TensorRT plugins"),
        ("--custom-ops", "custom_ops", "a compiled library of Paddle custom ops"),
    ):
        add(flag, dest=name, action="append", type=Path, default=[], metavar="FILE", help=meaning)
    add("--hosted", action="store_true", help="host plugins between engines even where TensorRT would take them")
    add("--paddle-python", type=Path, metavar="PATH", help="the interpreter of the paddle-trt target")
    add("--engine-cache", type=Path, metavar="DIR", help="keep engines here, and build none that is kept")
    add("--timing-cache", type=Path, metavar="DIR", help="keep full TensorRT's timings here (default: in the cache)")
    add("--max-workspace", type=int, metavar="MIB", help="for a tactic of full TensorRT (default: 2048)")
    add("--known-failures", action="append", type=Path, default=[], metavar="FILE", help="more known-failure rules")
    add("--regressions", action="append", type=Path, default=[], metavar="FILE", help="more fixed cases")
    add("--fuzz-time", type=_seconds, default=2.0, metavar="SECONDS", help="of -m fuzz, for each op (default: 2)")
    add("--graphs", type=int, metavar="N", help="add N generated graphs (default: 100 if -m names `graphs`)")
    add("--graph-seed", type=int, metavar="N", help="from which they are drawn (default: --seed)")
    add("--steer-by", action="append", type=Path, metavar="FILE", help="prefer what these earlier results lack")
    add("--no-reduce", dest="reduce", action="store_const", const=False, help="do not reduce graphs that fail")
    add("--results", type=Path, metavar="FILE", help="the result file (default: .conformance/RUN/results.jsonl)")
    add("--resume", action="store_true", help="go on with the run in --results, from where it stopped")
    add("--report", type=Path, metavar="FILE", help="the HTML report (default: beside the result file)")
    add("--junit", type=Path, metavar="FILE", help="also write JUnit XML, with a test for each regression")
    add("--markdown", type=Path, metavar="FILE", help="also write a short summary")
    add(
        "--baseline",
        type=Path,
        metavar="FILE",
        help="fail on regressions from this result file, or from a history's baseline",
    )
    add("--accepted", action="append", type=Path, default=[], metavar="FILE", help="more accepted changes")
    add("--only-new", action="store_true", help="a failure that the baseline also has, or a flaky one, counts as known")
    add("--retries", type=int, metavar="N", help="of a failure (default: 2 with --baseline)")
    add("--keep-plans", type=Path, metavar="DIR", help="keep each plan that passes accuracy, for a later --old-plans")
    add(
        "--old-plans", type=Path, metavar="DIR", help="check that plans kept earlier still work, or are refused cleanly"
    )
    add("--require-gpu", action="store_true", help="fail the run if a GPU check could not run")
    add("--time-limit", type=_seconds, default=300.0, metavar="SECONDS", help="for one step of a case (default: 300)")


def settings_from(option: argparse.Namespace, launcher: str = "pytest", arguments: Sequence[str] = ()) -> Settings:
    """Return the settings of a pytest run that was started as `launcher` with `arguments`."""
    targets, cases = list(option.target or ()), list(option.case or ())
    node_ids = [word for word in getattr(option, "file_or_dir", None) or () if TEST_FILE in word and "::" in word]
    named = [_NODE_ID.search(node_id) for node_id in node_ids]
    if named and all(named) and not cases:  # a node id finds its case in any tier and on any target
        cases = [match["case"] for match in named if match]
        targets = targets or list(dict.fromkeys(match["target"] for match in named if match))
    filters = [node_id.partition("::")[2] for node_id in node_ids]
    if getattr(option, "lf", False):
        filters.append("--lf")
    if getattr(option, "stepwise", False):
        filters.append("--sw")
    optional_bundle = getattr(option, "bundle_if_present", None)
    return Settings.from_options(
        option,
        bundle=option.bundle or (optional_bundle if optional_bundle and optional_bundle.exists() else None),
        pytest_junit=Path(os.path.expandvars(option.xmlpath)).expanduser() if vars(option).get("xmlpath") else None,
        targets=targets,
        cases=cases,
        markers=option.markexpr,
        other_filters=filters,
        launcher=launcher,
        command=f"{launcher} {shlex.join(arguments)}".strip(),
        # Other pytest plugins may have options with these names.
        **dict.fromkeys(("checks", "models", "inputs", "dtypes", "shapes", "jobs", "route", "write_bundle")),
    )


def _shard(text: str) -> str:
    try:
        return "{}/{}".format(*parse_shard(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be above zero, not {text}")
    return min(float(text), 1e6)  # as long as the system can wait
