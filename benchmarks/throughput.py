"""Compares the suite's run time with a bare loop that does the same work in as many processes, and shows its scaling.

    python -m benchmarks.throughput BUNDLE [-m MARKERS] [-n PROCESSES] [--check build|accuracy]

The bare loop converts and builds each case, and for `accuracy` loads and runs it. It does no isolation, comparison
or recording. Both are timed from the start of their processes, and both start with empty caches of compiled kernels.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from functools import cache
from pathlib import Path

from conformance.cases import catalog
from conformance.cases.case import Case
from conformance.cases.graphs.subjects import Draw, GeneratedGraph
from conformance.errors import CheckError
from conformance.reference.bundle import Bundle
from conformance.results import files
from conformance.runtime import edition
from conformance.stages import in_worker
from conformance.stages.case_run import source_of
from conformance.system import folders
from conformance.targets.builtin import Builtin

_bundle = cache(Bundle)


def bare(bundle: Path, check: str, subject_id: str, route: str | None) -> None:
    """Do the work of one case directly in this process. This is the body of the bare loop."""
    target = Builtin(folders.discover())
    if draw := Draw.parse(subject_id):
        case = Case(GeneratedGraph(draw, _bundle(bundle).manifest.definitions[subject_id]), route)
    else:
        case = Case(catalog.load(target.folders).subject(subject_id), route)
    try:
        reference = _bundle(bundle).get(case.subject)
        source = source_of(case, reference.saved)
        built = target.build(target.convert(source), source)
        if check == "accuracy":
            in_worker.run(target, built.saved, [point.feeds for point in reference.sequence])
    except CheckError:  # a known failure
        pass


def empty_caches(folder: str) -> dict[str, str]:
    """Return environment variables that move the driver's cache and the suite's cache into `folder`."""
    return {"CUDA_CACHE_PATH": f"{folder}/driver", "CONFORMANCE_CACHE": f"{folder}/suite"}


def suite(options: argparse.Namespace, kept: Path | None, *more: str) -> tuple[float, list[files.Result], list[float]]:
    """Run the suite with the extra arguments `more`, and keep its result file at `kept` if that is given.

    Return the elapsed seconds, the results, and the memory of the largest worker in MiB, sampled once a second.
    """
    with tempfile.TemporaryDirectory() as folder:
        arguments = ["-m", f"({options.m}) and {options.check} and not tf32", "-n", str(options.n), "-q", *more]
        path = kept or Path(folder, "results.jsonl")
        arguments += [f"--bundle={options.bundle}", f"--results={path}"]
        command = [sys.executable, "-m", "conformance", "run", *arguments]
        environment = os.environ | empty_caches(folder)
        start = time.monotonic()
        memory = watch_memory(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
        seconds = time.monotonic() - start
        results = list(files.read(path).results.values())
    for result in results:
        if result.outcome == "not-run":
            raise SystemExit(f"not-run: {result.reason}")
    return seconds, results, memory


def watch_memory(process: subprocess.Popen[bytes]) -> list[float]:
    """Wait for the process. Return the resident memory of its largest worker in MiB, sampled once a second."""
    memory: list[float] = []
    while True:
        try:
            process.wait(1)
            return memory
        except subprocess.TimeoutExpired:
            if sizes := _workers_memory(process.pid):
                memory.append(max(sizes))


def _workers_memory(ancestor: int) -> list[float]:
    listed = subprocess.run(["ps", "-eo", "pid=,ppid=,rss=,args="], capture_output=True, text=True).stdout
    rows = [line.split(maxsplit=3) for line in listed.splitlines()]
    family = {str(ancestor)}
    for _ in range(2):  # under pytest-xdist, a worker is a grandchild
        family |= {pid for pid, parent, *_ in rows if parent in family}
    return [int(size) / 1024 for pid, _, size, words in rows if pid in family and "conformance.system.serving" in words]


def main() -> None:
    from benchmarks import throughput  # a new process cannot import `__main__`

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("-m", default="not model", metavar="MARKERS")
    parser.add_argument("-n", type=int, default=len(os.sched_getaffinity(0)), metavar="PROCESSES")
    parser.add_argument("--check", choices=["build", "accuracy"], default="accuracy")
    parser.add_argument("--results", type=Path, metavar="FILE", help="keep the result file of the whole run")
    options = parser.parse_args()

    suite_seconds, results, memory = suite(options, options.results)
    work = [
        (options.bundle, options.check, result.case.removesuffix(f"-{result.route}"), result.route)
        for result in results
        if result.symptom not in ("abort", "hang", "cuda-error")  # these would take the bare loop with them
    ]
    os.environ.update({"OPENBLAS_NUM_THREADS": "1", **edition.worker_environment("0")})
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(empty_caches(folder))
        start = time.monotonic()
        with multiprocessing.get_context("spawn").Pool(options.n) as pool:
            pool.starmap(throughput.bare, work, chunksize=4)
        loop_seconds = time.monotonic() - start
    outcome_counts = Counter(result.outcome for result in results)
    outcomes = ", ".join(f"{count} {name}" for name, count in outcome_counts.items())
    print(f"`{options.check}` of {len(results)} cases in {options.n} processes: {outcomes}")
    overhead = suite_seconds / loop_seconds
    print(f"- {len(results) / suite_seconds:.2f} cases a second")
    print(f"- the suite: {suite_seconds:.1f} s; the bare loop: {loop_seconds:.1f} s; ratio {overhead:.2f}")
    quarters = (memory[(len(memory) - 1) * quarter // 4] for quarter in range(1, 5))
    print(
        "- the largest worker after each quarter of the run:",
        ", ".join(f"{size:.0f} MiB" for size in quarters),
        flush=True,
    )
    shard_seconds, shard_results, _ = suite(options, None, "--shard=1/10")
    case_ratio = len(results) / len(shard_results)
    print(f"- {case_ratio:.1f} times the cases take {suite_seconds / shard_seconds:.1f} times as long")


if __name__ == "__main__":
    main()
