"""Measures how fast Paddle's side draws graphs and computes their references, from an empty cache. It needs no GPU.

    python -m benchmarks.graphs BUNDLE [--graphs N] [--seed N] [-j PROCESSES]

It leaves the graphs in BUNDLE. `python -m benchmarks.throughput BUNDLE -m graphs` then measures TensorRT's side.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.throughput import empty_caches, watch_memory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--graphs", type=int, default=3000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-j", type=int, default=len(os.sched_getaffinity(0)), metavar="PROCESSES")
    parser.add_argument("--sample", type=int, default=512, metavar="N", help="as for `conformance bundle`")
    options = parser.parse_args()
    chosen = ["-m", "graphs", f"--graphs={options.graphs}", f"--seed={options.seed}", f"-j{options.j}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "conformance", "bundle", *chosen, "-o", str(options.bundle)]
        command.append(f"--sample={options.sample}")
        start = time.monotonic()
        memory = watch_memory(subprocess.Popen(command, env=os.environ | empty_caches(folder)))
        seconds = time.monotonic() - start
    tenth = max(len(memory) // 10, 1)
    rate = options.graphs / seconds / options.j
    print(f"{options.graphs} graphs in {seconds:.0f} s: {rate:.2f} a second for each process")
    print(f"the largest worker: {max(memory[:tenth]):.0f} MiB in the first tenth, {max(memory):.0f} MiB in all")


if __name__ == "__main__":
    main()
