"""Printing to the terminal."""

import os
import sys

from conformance.report.summary import printable


def say(*lines: str) -> None:
    """Print the lines. If the reader has gone, as after `| head`, go on, so that the exit status is the verdict's."""
    try:
        for line in lines:
            print(f"{printable(line)}\n", end="", flush=True)  # one write, since threads print too
    except BrokenPipeError:
        discard_output()


def discard_output() -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
