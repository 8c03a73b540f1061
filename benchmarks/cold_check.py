"""Measures a first `conformance check` in fp16, beside the least that a user does by hand. It needs no GPU.

    python -m benchmarks.cold_check MODEL... [--baseline CHECKOUT]

Each model's folder holds its inputs as `in.npz`. With `--baseline`, another checkout of this project checks it too.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.machine import Usage, usage
from benchmarks.power import case_runs

HERE = Path(__file__).parent


def by_hand(model: Path) -> Usage:
    with tempfile.TemporaryDirectory() as folder:
        for run in case_runs(model, ["fp16"]):
            Path(folder, "model.onnx").write_bytes(run.converted)
        return usage([sys.executable, str(HERE / "by_hand.py"), str(model), "model.onnx"], Path(folder), {})


def check(model: Path, checkout: Path) -> Usage:
    words = ["-m", "conformance", "check", str(model), "--dtype=fp16", f"--inputs={model}/in.npz"]
    with tempfile.TemporaryDirectory() as folder:
        return usage([sys.executable, *words], Path(folder), {"PYTHONPATH": str(checkout), "CONFORMANCE_CACHE": folder})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    arguments = parser.parse_args()
    checkouts = [HERE.parent, *([arguments.baseline.absolute()] if arguments.baseline else [])]
    print(f"| model | by hand | {' | '.join(map(str, checkouts))} |")
    ratios = []
    for model in map(Path.absolute, arguments.models):
        least, checks = by_hand(model), [check(model, checkout) for checkout in checkouts]
        ratios.append([each.seconds / least.seconds for each in checks])
        cells = [f"{each.seconds:.1f} s, {each.gigabytes:.1f} GB" for each in (least, *checks)]
        print(f"| {model.name} | {' | '.join(cells)} |", flush=True)
    means = [f"{statistics.geometric_mean(each):.2f}" for each in zip(*ratios, strict=True)]
    print(f"| time, as a geometric mean | 1 | {' | '.join(means)} |")


if __name__ == "__main__":
    main()
