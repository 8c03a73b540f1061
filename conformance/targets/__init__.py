"""Targets: the ways from a Paddle program to TensorRT."""

from importlib.metadata import entry_points

from conformance.errors import BadInput
from conformance.targets.base import Target
from conformance.targets.builtin import Builtin
from conformance.targets.paddle2onnx import Paddle2Onnx
from conformance.targets.paddle_trt import PaddleTrt

ENTRY_POINT = "conformance.targets"
_OWN: dict[str, type[Target]] = {each.name: each for each in (Builtin, Paddle2Onnx, PaddleTrt)}


def names() -> list[str]:
    return [*_OWN, *entry_points(group=ENTRY_POINT).names]


def find(name: str) -> type[Target]:
    if name in _OWN:
        return _OWN[name]
    for entry in entry_points(group=ENTRY_POINT, name=name):
        try:
            loaded = entry.load()
        except Exception as error:
            raise BadInput(
                f"the target {name} ({entry.value}) does not load: {type(error).__name__}: {error}"
            ) from error
        if not (isinstance(loaded, type) and issubclass(loaded, Target) and getattr(loaded, "name", None) == name):
            raise BadInput(f"{entry.value} must be a subclass of Target whose name is {name!r}")
        return loaded
    raise BadInput(f"there is no target {name!r}; choose from {', '.join(names())}")
