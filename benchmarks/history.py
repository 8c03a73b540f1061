"""Measures time, memory and page size on a SYNTHETIC history. Its results are made up, without TensorRT or a GPU.

python benchmarks/history.py [--runs 91 182 365] [--results 10000] [--keep DIR] [--publish]
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from conformance.checks.result import Result
from conformance.results import files
from conformance.results.runs import Run, timestamp

CHECKS = ("convert", "build", "accuracy", "serialization", "latency")
DTYPES = ("fp32", "tf32", "fp16", "bf16")


def make_run(night: int, count: int) -> Run:
    """Return one night with `count` results.

    Every value is noisy, which is the worst case for the page's size. The TensorRT version changes every 60 nights.
    """
    random = np.random.default_rng(night)
    release = night // 60
    environment = {"edition": "synthetic", "tensorrt": f"1.{release}", "gpu": "synthetic GPU", "commit": f"{night:07x}"}
    started = timestamp(datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=night))
    run = Run(f"synthetic-{night:03}", started, "nightly", 0, {**environment, "driver": "0", "paddle": "0"})
    for index in range(count):
        number, check = divmod(index, len(CHECKS))
        op = f"op{number // 20}"
        dtype = DTYPES[number % 4]
        case = f"{op}-{dtype}-dyn_nhw-nchw-batch3-channels12x6-kernel3x3-stride2x2-variant{number}"
        result = Result(case, f"{number:016x}", op, "builtin", CHECKS[check], "passed", dtype)
        if result.check == "latency":
            level = (10 + number % 90) * (0.93**release if number % 10 == 0 else 1)
            result.latency_us = (level * random.normal(1, 0.004, 5)).round(3).tolist()
        elif result.check == "build":
            result.plan_bytes = 20000 + number
        elif result.check != "serialization":
            result.budget_used = round(random.normal(0.2, 0.01), 4)
        run.results[result.key] = result
    return run


def write_run(folder: Path, run: Run, suffix: str = ".jsonl") -> Path:
    path = folder / f"{run.id}{suffix}"
    files.write(path, run, "passed")
    return path


def publishing(folder: Path, nights: list[int], count: int) -> None:
    """Print what `publish` takes on each of these nights, with all earlier ones in its history."""
    print("| night | `publish` | its file | a year of those |\n| --- | --- | --- | --- |")
    kept = folder / "history"
    for night in range(max(nights)):
        run = make_run(night, count)
        if night + 1 not in nights:
            run.passed = True
            write_run(kept, run, f".jsonl{files.COMPRESSED}")
            continue
        cost = measure("publish", write_run(folder, run), "--history", kept, "-o", folder / "published")
        size = max(kept.iterdir(), key=lambda path: path.stat().st_mtime).stat().st_size
        print(f"| {night + 1} | {cost} | {size / 1e6:.2f} MB | {365 * size / 1e6:.0f} MB |", flush=True)


def measure(*arguments: object) -> str:
    """Run `conformance` with these arguments, and return its wall time and peak memory as a table cell."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "conformance", *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"conformance {arguments[0]} failed")
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def browse(page: Path) -> str:
    """Open the report in Chromium. Return its load time and its slowest navigation as two table cells."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        start = time.perf_counter()
        tab.goto(page.absolute().as_uri())
        tab.wait_for_selector("body[data-ready]")
        open_seconds = time.perf_counter() - start
        time_navigation = """async (hash) => { const start = performance.now(); location.hash = hash;
            for (const _ of [1, 2]) await new Promise(requestAnimationFrame); return performance.now() - start; }"""
        case = tab.locator("#results tbody a").first.inner_text()
        fragments = ("search=op", "check=latency", f"case={case}")
        slowest_ms = max(tab.evaluate(time_navigation, fragment) for fragment in fragments)
    return f"{open_seconds:.1f} s | {slowest_ms:.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs="+", default=[91, 182, 365])
    parser.add_argument("--results", type=int, default=10000)
    parser.add_argument("--keep", type=Path, help="leave the files in this folder")
    parser.add_argument("--publish", action="store_true", help="measure `publish` on the nights that --runs gives")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        if options.publish:
            publishing(folder, options.runs, options.results)
            return
        written = [write_run(folder / "runs", make_run(night, options.results)) for night in range(max(options.runs))]
        print("| synthetic runs | `history add`, all | database | `report` | page | opens in | slowest click |")
        print("| --- " * 7 + "|")
        for count in options.runs:
            database = folder / f"{count}.sqlite"
            page = folder / f"{count}.html"
            add_cost = measure("history", "add", *written[:count], "--db", database)
            report_cost = measure("report", database, "-o", page)
            sizes = [f"{path.stat().st_size / 1e6:.1f} MB" for path in (database, page)]
            print(f"| {count} | {add_cost} | {sizes[0]} | {report_cost} | {sizes[1]} | {browse(page)} |", flush=True)


if __name__ == "__main__":
    main()
