"""Measures the first references of models, from an empty cache. It needs no GPU.

    python -m benchmarks.references [--baseline CHECKOUT] [--skip-ppyolov2]

It times `conformance check` on chains of 500 and 5,000 ops, and a bundle of PP-YOLOv2 in fp16.
With `--baseline`, it does the same in another checkout of this project. Time is that of the processor,
in all processes. Memory is the peak of the largest.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

CHAINS = (500, 5000)


def save_chain(ops: int, prefix: Path) -> None:
    """Save a model with this many ops: blocks of a matrix product, a bias, an activation and a residual sum."""
    import paddle

    paddle.enable_static()
    paddle.seed(0)
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x = hidden = paddle.static.data("x", [8, 32])
        small = paddle.nn.initializer.Normal(std=0.02)
        for _ in range(ops // 4):
            hidden = hidden + paddle.tanh(paddle.nn.Linear(32, 32, small)(hidden))
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        paddle.static.save_inference_model(str(prefix), [x], [hidden], executor)


def measure(checkout: Path, arguments: Sequence[str], limit: int) -> str:
    """Run a command of the suite, and return its processor time and memory."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "PYTHONPATH": str(checkout), "CONFORMANCE_CACHE": folder}
        command = ["timeout", str(limit), sys.executable, "-m", "conformance", *arguments]
        started = time.monotonic()
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.monotonic() - started
    outcome = "" if status == 0 else ", stopped" if seconds >= limit else ", failed"
    return f"{usage.ru_utime + usage.ru_stime:.0f} s, {usage.ru_maxrss >> 10:,} MiB{outcome}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT")
    parser.add_argument("--skip-ppyolov2", action="store_true")
    parser.add_argument("--limit", type=int, default=1800, metavar="SECONDS", help="for one command")
    arguments = parser.parse_args()
    checkouts = [Path(__file__).parent.parent, *([arguments.baseline.absolute()] if arguments.baseline else [])]
    with tempfile.TemporaryDirectory() as folder:
        commands = {}
        for ops in CHAINS:
            save_chain(ops, Path(folder, f"chain{ops}", "model"))
            commands[f"{ops:,} ops"] = ["check", f"{folder}/chain{ops}"]
        if not arguments.skip_ppyolov2:
            commands["PP-YOLOv2"] = ["bundle", "-m", "ppyolov2 and fp16", "-j", "1", "-o", "references.zip"]
        for name, command in commands.items():
            figures = [measure(checkout, command, arguments.limit) for checkout in checkouts]
            print(f"| {name} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
