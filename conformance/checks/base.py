"""The record that describes a check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from conformance.cases.case import Case
from conformance.checks.result import Result
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Target


@dataclass(frozen=True)
class Check:
    name: str
    """Its pytest marker, and its name in results and in known-failure rules."""
    function: Callable[[CaseRun, Result], None]
    """Writes its measurements into the result, and raises a `CheckError` unless the check passes."""
    needs: Literal["cpu", "builder", "gpu"]
    """The least that a machine must have for the check to pass."""
    applies: Callable[[Target, Case], bool]
    """Says whether the check applies to a valid case."""
    applies_to_invalid: Callable[[Target, Case], bool] = lambda target, case: False
    option: str | None = None
    """The option that turns the check on, if it does not run by default."""
    runs_first: bool = False
    exclusive: bool = False
    """Whether it needs the GPU to itself while it measures. Such checks are scheduled last."""
    timed: bool = False
    """Whether it records latency samples, which pytest-benchmark then shows."""
    reproducible: bool = False
    """Whether a failure can be exported as a reproduction, and traced to one op of a model."""
    also_marked: tuple[str, ...] = ()
    """Other markers that select it."""


def has_one_plugin_op(target: Target, case: Case) -> bool:
    """Return whether the case tests a plugin by itself, and not as a part of a larger program."""
    return case.route == "plugin" and not {"model", "engine_op"}.intersection(case.subject.marks)


def has_several_engines(target: Target, case: Case) -> bool:
    return case.route == "plugin" and "engine_op" in case.subject.marks
