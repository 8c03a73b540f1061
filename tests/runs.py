"""Made-up runs, for the tests of history, gates and reports."""

import contextlib
from types import SimpleNamespace

from conformance.checks.result import Result
from conformance.results.files import Writer
from conformance.results.runs import Run

ENVIRONMENT = {
    "edition": "tensorrt-rtx",
    "tensorrt": "1.4",
    "gpu": "GPU A",
    "driver": "1",
    "paddle": "3",
    "commit": "a",
}


def result(case="op-fp16-a", check="accuracy", outcome="passed", definition="d", **fields):
    return Result(case, definition, "op", "builtin", check, outcome, **fields)


def timed(level, case="op-fp16-a", noise=0.002):
    return result(case, "latency", latency_us=[level * (1 + noise * step) for step in (-1, 0.5, 0, -0.5, 1)])


def run(day, *results, seed=0, shard=None, selection="", name=None, **environment):
    started = f"2026-03-{day:02}T02:00:00.000+00:00"
    made = Run(name or f"day{day}", started, "pr", seed, {**ENVIRONMENT, **environment}, shard, selection=selection)
    made.results = {each.key: each for each in results}
    return made


def save(folder, made, name=None):
    with contextlib.closing(Writer(folder / f"{name or made.id}.jsonl")) as writer:
        writer.begin(made)
        for each in made.results.values():
            writer.add(each)
        writer.finish(made)
    return writer.path


def case(name="op-fp16-a", definition=None):
    """As much of a case as a store of plans reads."""
    return SimpleNamespace(id=name, subject=SimpleNamespace(definition=definition or result().definition))
