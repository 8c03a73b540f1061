"""Targets: the ways from a Paddle program to TensorRT."""

from importlib.metadata import entry_points

from conformance.errors import BadInput
from conformance.targets.base import Target
from conformance.targets.builtin import Builtin

ENTRY_POINT = "conformance.targets"


def names() -> list[str]:
    return [Builtin.name, *entry_points(group=ENTRY_POINT).names]


def find(name: str) -> type[Target]:
    if name == Builtin.name:
        return Builtin
    for entry in entry_points(group=ENTRY_POINT, name=name):
        return entry.load()
    raise BadInput(f"there is no target {name!r}; choose from {', '.join(names())}")
