"""Measures the loops that a developer waits for, beside another checkout: python -m benchmarks.quick_loop OTHER"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from benchmarks import machine

ROOT = Path(__file__).parent.parent
_TEN_LAYERS = """
import numpy, paddle, conformance
from benchmarks_machine import busy
for width in range(8, 18):
    start = busy()
    conformance.assert_conforms(paddle.nn.Linear(width, 4), [numpy.random.randn(2, width).astype("float32")])
print(busy() - start)
"""


def measure(checkout: Path, loop: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "benchmarks_machine.py").symlink_to(machine.__file__)
        variables = {"CONFORMANCE_CACHE": folder, "PYTHONPATH": f"{checkout}{os.pathsep}{folder}"}
        pytest = ["-m", "pytest", "-n", "auto", "-q", "-p", "no:cacheprovider"]
        words = {"assert": ["-c", _TEN_LAYERS], "dcnv2": [*pytest, "-m", "dcnv2"], "tests": [*pytest, "tests"]}[loop]
        used = machine.usage([sys.executable, *words], checkout, variables)
        return float(used.last_line) if loop == "assert" else used.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="a checkout of the commit to compare with")
    parser.add_argument("--loops", nargs="+", default=["assert", "dcnv2", "tests"])
    options = parser.parse_args()
    print("| loop | the other checkout, s | this one, s | ratio |\n| --- | --- | --- | --- |")
    for loop in options.loops:
        other, own = measure(options.other.resolve(), loop), measure(ROOT, loop)
        print(f"| {loop} | {other:.1f} | {own:.1f} | {own / other:.0%} |", flush=True)


if __name__ == "__main__":
    main()
