"""Finds targets by name. A target is one way to turn a Paddle program into a TensorRT engine."""

import copyreg
import inspect
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from conformance.errors import BadInput
from conformance.system.folders import Folder
from conformance.targets.base import Target
from conformance.targets.builtin import Builtin
from conformance.targets.paddle2onnx import Paddle2Onnx
from conformance.targets.paddle_trt import PaddleTrt

ENTRY_POINT = "conformance.targets"
_SHIPPED_TARGETS: dict[str, type[Target]] = {target.name: target for target in (Builtin, Paddle2Onnx, PaddleTrt)}
_FROM_FILES: dict[Path, type[Target]] = {}


def names() -> list[str]:
    """Return the names of the suite's own targets, and of those that installed packages register."""
    return [*_SHIPPED_TARGETS, *entry_points(group=ENTRY_POINT).names]


def find(name: str) -> type[Target]:
    """Return the class of the target. If it is not one of the suite's own, load it from its file or entry point."""
    if name.endswith(".py"):
        return _in_file(Path(name).resolve())
    if name in _SHIPPED_TARGETS:
        return _SHIPPED_TARGETS[name]
    for entry in entry_points(group=ENTRY_POINT, name=name):
        try:
            loaded = entry.load()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise BadInput(f"the target {name} ({entry.value}) does not load: {cause}") from error
        if not (isinstance(loaded, type) and issubclass(loaded, Target) and getattr(loaded, "name", None) == name):
            raise BadInput(f"{entry.value} must be a subclass of Target whose name is {name!r}")
        return loaded
    raise BadInput(f"there is no target {name!r}; choose from {', '.join(names())}")


def option_for(target: Target) -> str:
    """Return the value of `--target` that selects it."""
    return next((str(path) for path, kind in _FROM_FILES.items() if kind is type(target)), target.name)


def _in_file(path: Path) -> type[Target]:
    if path not in _FROM_FILES:
        if not (module := Folder(path.parent).load(path.stem)):
            raise BadInput(f"the target's file {path} does not exist")
        own = [each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__]
        kinds = [each for each in own if isinstance(each, type) and issubclass(each, Target) and hasattr(each, "name")]
        if len(kinds) != 1 or inspect.isabstract(kinds[0]):
            raise BadInput(f"{path} must define one subclass of Target, with a name and all the methods that it needs")
        if kinds[0].name in _SHIPPED_TARGETS:
            raise BadInput(f"{path}: the name {kinds[0].name!r} is taken by one of the suite's own targets")
        _FROM_FILES[path] = kinds[0]
        copyreg.pickle(kinds[0], lambda target: (_made, (path, vars(target))))  # a worker must import the file too
    return _FROM_FILES[path]


def _made(path: Path, fields: dict[str, Any]) -> Target:
    target = object.__new__(_in_file(path))
    vars(target).update(fields)
    return target
