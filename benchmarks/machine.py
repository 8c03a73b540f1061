"""Measures a command by what the whole machine uses, since workers are not its children. So leave the machine idle."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple


class Usage(NamedTuple):
    seconds: float
    """Processor time."""
    gigabytes: float
    """The peak of all processes together, without the files that they map."""
    last_line: str


def busy() -> float:
    """Return the seconds that the processors have worked, for users and for the system."""
    return sum(map(int, Path("/proc/stat").read_text().split()[1:4])) / os.sysconf("SC_CLK_TCK")


def _gigabytes() -> float:
    return int(Path("/proc/meminfo").read_text().partition("AnonPages:")[2].split()[0]) * 1024 / 1e9


def usage(command: Sequence[str], folder: Path, variables: Mapping[str, str]) -> Usage:
    start, idle, peak = busy(), _gigabytes(), 0.0
    process = subprocess.Popen(
        command, cwd=folder, env={**os.environ, **variables}, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    while process.returncode is None:
        peak = max(peak, _gigabytes() - idle)
        with contextlib.suppress(subprocess.TimeoutExpired):
            output, errors = process.communicate(timeout=0.1)
    last_line = output.strip().rpartition("\n")[2]
    if process.returncode:
        print(f"in {folder}, the command exits with {process.returncode}: {last_line} {errors[-300:]}")
    return Usage(busy() - start, peak, last_line)
