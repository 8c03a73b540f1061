"""Injects each fault into a copy of the project, and says whether the `pr` tier catches it.

    python -m benchmarks.defects [-j N] [--only TEXT] [--skip-cpu] [--bundle FILE]

For a host with no Paddle: conformance bundle --plugins benchmarks/defects/baseline -m "not model" -o FILE
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.defects.fault import Fault
from benchmarks.defects.faults import FAULTS
from benchmarks.defects.in_dcnv2 import DCNV2
from conformance.results import files
from conformance.targets.base import GPU_CHECKS

ROOT = Path(__file__).parents[2]
_ON_CPU = "(convert or build or engine_cache or (contract and not contract_gpu))"


class Row(NamedTuple):
    fault: Fault
    outcome: str
    """`caught`, `missed`, or `not-run` where the CPU's checks pass and there is no GPU."""
    by: str
    baseline: bool | None


@contextlib.contextmanager
def copy_with(fault: Fault) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("benchmarks", "conformance", "fixtures", "plugins", "reports/templates"):
            shutil.copytree(ROOT / name, Path(folder, name), ignore=shutil.ignore_patterns("__pycache__"))
        fault.inject(Path(folder))
        yield Path(folder)


def run(folder: Path, found: int, *arguments: str) -> bool:
    """Whether the module exits with `found`. A crash must never count as a miss."""
    done = subprocess.run([sys.executable, "-m", *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode not in (0, found):
        raise SystemExit(done.stdout + done.stderr)
    return done.returncode == found


def attempt(fault: Fault, bundle: Path | None, skip_cpu: bool) -> Row:
    carried = [str(bundle.absolute())] if bundle else []
    with copy_with(fault) as folder:
        baseline = None
        if fault in DCNV2:
            routes = [route for route in ("lowered", "plugin") if route in fault.selection] or ["lowered", "plugin"]
            baseline = run(folder, 3, "benchmarks.defects.paddles_method", ",".join(routes), *carried)
        for checks in [_ON_CPU, f"not {_ON_CPU} and not latency"][skip_cpu:]:
            words = ["-x", "-m", f"({fault.selection}) and {checks}", "--results=results.jsonl"]
            run(folder, 1, "conformance", "run", *words, *(f"--bundle={each}" for each in carried))
            results = files.read(folder / "results.jsonl").results.values()
            if first := next((each for each in results if each.outcome == "failed"), None):
                on_cpu = checks is _ON_CPU or first.check not in GPU_CHECKS
                return Row(fault, "caught", f"{first.check}: {first.symptom} | {'yes' if on_cpu else 'no'}", baseline)
    return Row(fault, "not-run" if any(each.outcome == "not-run" for each in results) else "missed", " | no", baseline)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--only", action="append", metavar="TEXT", help="the faults whose names hold this; repeatable")
    parser.add_argument("--skip-cpu", action="store_true", help="for faults that a run with no GPU left not-run")
    parser.add_argument("--bundle", type=Path, metavar="FILE")
    options, rows = parser.parse_args(), []
    chosen = [fault for fault in FAULTS.values() if any(text in fault.name for text in options.only or [""])]
    print("| fault | shipped | outcome | by | a CPU is enough | Paddle's method |\n" + "| --- " * 6 + "|")
    with ThreadPoolExecutor(options.jobs) as pool:
        for row in pool.map(lambda fault: attempt(fault, options.bundle, options.skip_cpu), chosen):
            rows.append(row)
            baseline = {None: "", True: "caught", False: "not-run" if row.outcome == "not-run" else "missed"}[
                row.baseline
            ]
            print(
                f"| {row.fault.name} | {'yes' * row.fault.shipped} | {row.outcome} | {row.by} | {baseline} |",
                flush=True,
            )
    outcomes, both = (
        [row.outcome for row in rows],
        [r for r in rows if r.baseline is not None and r.outcome != "not-run"],
    )
    print(
        f"\nOf {len(rows)} faults:",
        ", ".join(f"{outcomes.count(each)} {each}" for each in ("caught", "missed", "not-run")),
    )
    caught = sum(row.outcome == "caught" for row in both), sum(bool(row.baseline) for row in both)
    print(
        "Of the {} in DCNv2 that could be run, the suite caught {}, and Paddle's method {}".format(len(both), *caught)
    )
    return int("missed" in outcomes)


if __name__ == "__main__":
    sys.exit(main())
