"""The commands that work on the matrix: `run`, `list`, `bundle`, `ops` and `lock`."""

import argparse
import json
import os
import queue
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from conformance import catalog, folders
from conformance.checks.lab import Lab
from conformance.checks.trial import Trial, conversion
from conformance.errors import BadInput, Finding
from conformance.matrix import covering
from conformance.matrix.case import Case, Config
from conformance.matrix.record import TIERS
from conformance.reference import bundle
from conformance.reference.data import Reference
from conformance.reference.store import PaddleStore, paddle_version

_SELECTS = "Other arguments select cases as they do for `conformance run`: -m, -k, --tier, --case, --shard, --seed."


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("run", help="run the suite from any folder; takes pytest's arguments", add_help=False)
    parser.set_defaults(command=_run, pytest=[])

    parser = commands.add_parser("list", help="list cases", epilog=_SELECTS, allow_abbrev=False)
    parser.add_argument("--json", action="store_true", help="as an array of objects")
    parser.set_defaults(command=_list, pytest=[])

    parser = commands.add_parser(
        "bundle", help="pack references for a host with no Paddle", epilog=_SELECTS, allow_abbrev=False
    )
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    parser.add_argument("-j", "--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 8), help="Paddle processes")
    parser.set_defaults(command=_bundle, pytest=[])

    commands.add_parser("ops", help="print the table of ops, in Markdown").set_defaults(command=_ops)

    parser = commands.add_parser("lock", help="write down the matrix's rows after an edit to a record's axes")
    parser.add_argument("--plugins", action="append", type=Path, default=[], metavar="DIR")
    parser.set_defaults(command=_lock)


def _run(options: argparse.Namespace) -> int:
    from conformance.suite import launch

    return launch.run(options.pytest)


def _list(options: argparse.Namespace) -> int:
    from conformance.suite import launch

    listed: dict[str, dict[str, Any]] = {}
    for job in launch.select(options.pytest)[0]:
        config = job.case.config
        fields = {"op": config.op.name, "route": job.case.route, "tier": config.tier, "definition": config.definition}
        entry = listed.setdefault(job.case.id, {"case": job.case.id, **fields, "axes": config.values, "checks": []})
        entry["checks"] += [job.check] * (job.check not in entry["checks"])
    print(json.dumps(list(listed.values()), indent=1, default=repr) if options.json else "\n".join(listed))
    return 0


def _bundle(options: argparse.Namespace) -> int:
    from conformance.suite import launch

    jobs, selection, config = launch.select(options.pytest)
    if options.output.is_dir() or options.jobs < 1:
        raise BadInput(f"{options.output} is a folder" if options.output.is_dir() else "--jobs must be 1 or more")
    configs = list(dict.fromkeys(job.case.config for job in jobs))
    carried = [target for target in selection.targets if target.converts_with_paddle]
    if lacking := [target.name for target in carried if target.name == "paddle2onnx" and not target.version()]:
        raise BadInput(f"{lacking[0]} is not installed, so the bundle cannot hold its conversions")
    limit = config.option.time_limit
    labs = [Lab(PaddleStore(selection.folders, selection.seed, limit), limit) for _ in range(options.jobs)]
    idle: queue.SimpleQueue[Lab] = queue.SimpleQueue()
    for lab in labs:
        idle.put(lab)

    def fetch(config: Config) -> tuple[Config, Reference | Finding, bundle.Conversions]:
        lab = idle.get()
        try:
            reference = lab.store.get(config)
            trials = [Trial(lab, t, Case(config, route), reference) for t in carried for route in t.routes(config.op)]
            return config, reference.sample(bundle.SAMPLE), dict(map(conversion, trials))
        except Finding as finding:
            if not any(rule.symptom == "reference" and rule.selects(config.id) for rule in selection.rules):
                unexpected.append(config)
                print(f"{config.id}: {finding}", file=sys.stderr)
            return config, finding, {}
        finally:
            idle.put(lab)

    manifest = bundle.Manifest(selection.tier, selection.seed, selection.shard, paddle_version())
    manifest.converters = {target.name: target.version() for target in carried}
    pool = ThreadPoolExecutor(options.jobs)
    unexpected: list[Config] = []
    try:
        bundle.write(options.output, manifest, pool.map(fetch, configs))
    finally:
        pool.shutdown(cancel_futures=True)
        for lab in labs:
            lab.close()
    size = options.output.stat().st_size / 2**20
    print(f"{options.output}: {len(configs)} references for {len({job.case.id for job in jobs})} cases, {size:.1f} MiB")
    return 1 if unexpected else 0


def _ops(options: argparse.Namespace) -> int:
    records = catalog.load(folders.discover())
    print("| op | dtypes | other axes | routes | pr | nightly |\n" + "| --- " * 6 + "|")
    for name, op in sorted(records.ops.items()):
        configs = records.configs(name).values()
        counts = (sum(each.in_tier(tier) for each in configs) * max(len(op.routes), 1) for tier in TIERS[1:])
        axes = (f"{axis} ({len(values)})" for axis, values in op.axes.items() if axis != "dtype" and len(values) > 1)
        cells = [f"`{name}`", " ".join(op.axes["dtype"]), ", ".join(axes), " ".join(op.routes), *map(str, counts)]
        print(f"| {' | '.join(cells)} |")
    return 0


def _lock(options: argparse.Namespace) -> int:
    records = catalog.load(folders.discover(options.plugins))
    for name, op in records.ops.items():
        if not covering.is_current(op, records.locks[name]):
            covering.write(op, records.locks[name])
            print(f"wrote {records.locks[name]}")
    return 0
