"""Measures the loops that a developer waits for, beside another checkout: python -m benchmarks.quick_loop OTHER

It counts the processor time of the whole machine, since workers are not children of the command. So leave it idle.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
_TEN_LAYERS = """
import numpy, paddle, conformance
from benchmarks_quick_loop import busy
for width in range(8, 18):
    start = busy()
    conformance.assert_conforms(paddle.nn.Linear(width, 4), [numpy.random.randn(2, width).astype("float32")])
print(busy() - start)
"""


def busy() -> float:
    """Return the seconds that the processors have worked, for users and for the system."""
    return sum(map(int, Path("/proc/stat").read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK")


def measure(checkout: Path, loop: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "benchmarks_quick_loop.py").symlink_to(__file__)
        environment = {**os.environ, "CONFORMANCE_CACHE": folder, "PYTHONPATH": f"{checkout}{os.pathsep}{folder}"}
        pytest = ["-m", "pytest", "-n", "auto", "-q", "-p", "no:cacheprovider"]
        words = {"assert": ["-c", _TEN_LAYERS], "dcnv2": [*pytest, "-m", "dcnv2"], "tests": [*pytest, "tests"]}[loop]
        start = busy()
        done = subprocess.run([sys.executable, *words], cwd=checkout, env=environment, text=True, capture_output=True)
        last_line = done.stdout.strip().rpartition("\n")[2]
        if done.returncode:
            print(f"{checkout} exits with {done.returncode}: {last_line} {done.stderr[-300:]}")
        return float(last_line) if loop == "assert" else busy() - start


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
