"""The latency gate's false alarms and detections, on a GPU.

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

from conformance.history import gates
from conformance.results import files
from conformance.results.files import Key, Run

REPEATS = 5


def run(path: Path, *arguments: str) -> Run:
    if not path.exists():
        command = [
            sys.executable,
            "-m",
            "conformance",
            "run",
            "-qq",
            "-m",
            "dcnv2 and latency",
            "--tier=nightly",
            "--require-gpu",
        ]
        subprocess.run([*command, f"--results={path}", *arguments], check=True, stdout=subprocess.DEVNULL)
    return files.read(path)


def flagged(old: Run, new: Run) -> set[Key]:
    return {change.key for change in gates.changes(old, new) if change.is_regression}


def ratios(old: Run, new: Run) -> list[float]:
    medians = [{key: statistics.median(each.latency_us or ()) for key, each in r.results.items()} for r in (old, new)]
    return [medians[1][key] / value for key, value in medians[0].items()]


def main(folder: str, *arguments: str) -> None:
    plain = [run(Path(folder, f"plain{index}.jsonl"), *arguments) for index in range(REPEATS)]
    slow = run(Path(folder, "slow.jsonl"), *arguments, f"--plugins={Path(__file__).parent / 'slowdown'}")
    pairs, cases = list(itertools.permutations(plain, 2)), len(slow.results)
    moves = sorted(abs(ratio - 1) for pair in pairs for ratio in ratios(*pair))
    print(f"{slow.gpu}, {cases} cases")
    print(f"unchanged: {sum(len(flagged(*pair)) for pair in pairs)} alarms in {len(pairs)} ordered pairs of runs")
    print(f"  a case moved by {statistics.median(moves):.2%} in the median, and {moves[-1]:.2%} at most")
    slowed = [ratio - 1 for each in plain for ratio in ratios(each, slow)]
    print(f"slowed by {statistics.median(slowed):.2%} in the median ({min(slowed):.2%} to {max(slowed):.2%})")
    print(f"  all at once: {sum(len(flagged(each, slow)) for each in plain)} of {cases * REPEATS} flagged")
    # Alone among unchanged cases, a slowdown meets the strictest correction.
    alone = sum(
        key in flagged(old, dataclasses.replace(new, results={**new.results, key: result}))
        for old, new in zip(plain, [*plain[1:], plain[0]], strict=True)
        for key, result in slow.results.items()
    )
    print(f"  one at a time: {alone} of {cases * REPEATS} flagged")


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
