"""Makes up nights of results, with a known story. They are SYNTHETIC: no TensorRT or GPU took part.

    python -m benchmarks.nights FOLDER [--seed N]

It publishes 60 nights as a release engineer would, and prints what each one told.
"""

import argparse
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np

from conformance.checks.result import Result
from conformance.report import summary
from conformance.results import files
from conformance.results.history.accepted import Acceptance
from conformance.results.history.assess import Assessment
from conformance.results.runs import Run, timestamp
from conformance.run import reviewing

NIGHTS = 60
STEP, FIX, FLAKY, CREEP, UPGRADE = 10, 17, 22, 31, 50
"""The night on which each event happens or begins."""
_CREEP_NIGHTS = 9
_TIMED, _CHECKED = 60, 40
# On an H200, a median moved between unchanged runs by 0.23% in the median, and by 1.21% at most in 1,200 comparisons.
# Normal noise of this size gives about those two figures.
_RUN_NOISE, _SAMPLE_NOISE = 0.0022, 0.002


def night(number: int, seed: int) -> Run:
    random = np.random.default_rng([seed, number])
    environment = {"edition": "synthetic", "tensorrt": "1.6" if number < STEP else "1.7", "gpu": "synthetic GPU"}
    environment |= {"driver": "0", "paddle": "3.3.1", "paddle2onnx": "2.1.0" if number < UPGRADE else "2.2.0"}
    environment |= {"commit": "aaaa" if number < FIX else "bbbb", "plugin lerp": f"c{_crept(number)}"}
    started = timestamp(datetime(2026, 1, 1, 2, tzinfo=UTC) + timedelta(days=number))
    run = Run(f"synthetic-{number}", started, "nightly", 0, dict(environment))
    run.results = {result.key: result for result in _results(number, random)}
    return run


def _crept(number: int) -> int:
    return min(max(number - CREEP + 1, 0), _CREEP_NIGHTS)


def _results(number: int, random: np.random.Generator) -> Iterator[Result]:
    for index in range(_TIMED):
        op = "lerp" if index == 1 else "dcnv2"
        factor = {0: 1.12 if number >= STEP else 1, 1: 1.01 ** _crept(number)}.get(index, 1)
        level = (20 + 7 * index) * factor * random.normal(1, _RUN_NOISE)
        samples = (level * random.normal(1, _SAMPLE_NOISE, 5)).round(3).tolist()
        yield Result(f"{op}-fp16-shape{index}", "d", op, "builtin", "latency", "passed", latency_us=samples)
    for index in range(_CHECKED):
        for target, check in (("builtin", "accuracy"), ("paddle2onnx", "convert")):
            op = ("roll", "conv2d", "softmax", "pad3d")[index % 4]
            result = Result(f"{op}-fp32-form{index}", "d", op, target, check, "passed", budget_used=0.1 + index / 200)
            if target == "builtin":
                fails = [index == 0 and number < FIX] * 3
                if index == 1 and number >= FLAKY:
                    fails = [True, False] if number == FLAKY else (random.random(3) < 0.25).tolist()
            else:
                fails = [index == 2 or (op == "pad3d" and number >= UPGRADE)] * 3
            if fails[0]:
                result.fail("mismatch", "output 0 is outside its budget (synthetic)")
                if target == "builtin" and index == 1:  # a wrong answer is never flaky
                    result.fail("hang", "the worker gave no answer (synthetic)")
                result.attempts = fails.index(False) + 1 if False in fails else len(fails)
                result.failed_attempts = sum(fails[: result.attempts])
                result.budget_used, result.replay = 40.0, f"pytest --case {result.case} -m {check} --target={target}"
            yield result


def publish_all(folder: Path, seed: int, nights: int = NIGHTS) -> Iterator[Assessment]:
    """Publish each night. The morning after an alarm, a slowdown is accepted, and a run with new failures promoted."""
    accepted: list[Acceptance] = []
    results, places = folder / "results.jsonl", (folder / "history", folder / "published")
    for number in range(nights):
        files.write(results, night(number, seed), "passed")
        found = reviewing.publish([results], accepted, *places, first_run=number == 0, promote=False, only_new=True)
        yield found
        slower = tuple(change.key[0] for change in found.regressions if change.kind == "latency")
        if slower and found.baseline:
            accepted.append(Acceptance(found.baseline.id, slower, "builtin", ("latency",), None, "intended", ""))
        elif found.regressions and number < nights - 1:
            reviewing.publish([results], accepted, *places, first_run=False, promote=True, only_new=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nights", type=int, default=NIGHTS)
    options = parser.parse_args()
    for found in publish_all(options.folder, options.seed, options.nights):
        for group in summary.groups(found):
            if group.is_new or group.status == "regression":
                print(f"{found.run.id}: {found.verdict.name}: {group.heading}: {group.changes[0].detail}")


if __name__ == "__main__":
    main()
