"""Measures how often the latency gate raises a false alarm, and how often it detects a slowdown. It needs a GPU.

    python benchmarks/latency_gate.py OUTPUT_FOLDER [arguments of `conformance run`, such as --bundle=FILE -n 16]

It runs the latency cases five times unchanged, and once with benchmarks/slowdown, which adds 5% of GPU time.
Result files already in the folder are reused.
"""

import dataclasses
import itertools
import statistics
import subprocess
import sys
from pathlib import Path

from conformance.checks.result import Key
from conformance.results import files
from conformance.results.history import gates
from conformance.results.runs import Run

REPEATS = 5


def run(path: Path, *arguments: str) -> Run:
    """Run the DCNv2 latency cases unless the result file `path` already exists, and return its contents."""
    if not path.exists():
        command = [sys.executable, "-m", "conformance", "run", "-qq"]
        command += ["-m", "dcnv2 and latency", "--tier=nightly", "--require-gpu", f"--results={path}", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return files.read(path)


def flagged(old: Run, new: Run) -> set[Key]:
    """Return the results that the gate reports as regressions from `old` to `new`."""
    return {change.key for change in gates.changes(old, new) if change.is_regression}


def ratios(old: Run, new: Run) -> list[float]:
    """Return each case's median latency in `new` divided by that in `old`."""
    new_medians = _median_latencies(new)
    return [new_medians[key] / old_median for key, old_median in _median_latencies(old).items()]


def _median_latencies(measured: Run) -> dict[Key, float]:
    return {key: statistics.median(result.latency_us or ()) for key, result in measured.results.items()}


def main(folder: str, *arguments: str) -> None:
    plain_runs = [run(Path(folder, f"plain{index}.jsonl"), *arguments) for index in range(REPEATS)]
    slow_run = run(Path(folder, "slow.jsonl"), *arguments, f"--plugins={Path(__file__).parent / 'slowdown'}")
    case_count = len(slow_run.results)
    pairs = list(itertools.permutations(plain_runs, 2))
    noise = sorted(abs(ratio - 1) for old, new in pairs for ratio in ratios(old, new))
    false_alarms = sum(len(flagged(old, new)) for old, new in pairs)
    print(f"{slow_run.gpu}, {case_count} cases")
    print(f"unchanged: {false_alarms} alarms in {len(pairs)} ordered pairs of runs")
    print(f"  a case moved by {statistics.median(noise):.2%} in the median, and {noise[-1]:.2%} at most")

    slowdowns = [ratio - 1 for plain_run in plain_runs for ratio in ratios(plain_run, slow_run)]
    print(f"slowed by {statistics.median(slowdowns):.2%} in the median ({min(slowdowns):.2%} to {max(slowdowns):.2%})")
    detected_together = sum(len(flagged(plain_run, slow_run)) for plain_run in plain_runs)
    print(f"  all at once: {detected_together} of {case_count * REPEATS} flagged")

    # A single slow case among unchanged ones faces the strictest correction for multiple comparisons.
    detected_alone = 0
    for old, new in zip(plain_runs, [*plain_runs[1:], plain_runs[0]], strict=True):
        for key, slow_result in slow_run.results.items():
            with_one_slow_case = dataclasses.replace(new, results={**new.results, key: slow_result})
            if key in flagged(old, with_one_slow_case):
                detected_alone += 1
    print(f"  one at a time: {detected_alone} of {case_count * REPEATS} flagged")


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
