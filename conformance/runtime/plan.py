"""What a build saves: one engine, or engines and hosted plugins in the order in which they run."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.precision import Array, Shape
from conformance.system import archive

FORMAT = 2
"""Version 2 added `PluginStep.shapes`."""


@dataclass(frozen=True)
class Payload:
    """A plugin as TensorRT stores it: who can create it, and its serialized fields."""

    name: str
    version: str
    namespace: str
    fields: list[tuple[str, str, bytes]]
    """The name, the name of the `PluginFieldType`, and the bytes of each."""


@dataclass(frozen=True)
class EngineStep:
    engine: bytes
    outputs: list[str]

    @property
    def size(self) -> int:
        return len(self.engine)


@dataclass(frozen=True)
class PluginStep:
    payload: Payload
    inputs: list[str]
    outputs: list[str]
    output_dtypes: list[str]
    workspace: int
    tactic: int
    shapes: list[list[Any]] | None = None
    """For a compiled plugin, the expression of each output's extents."""

    @property
    def size(self) -> int:
        return sum(len(data) for _, _, data in self.payload.fields)


@dataclass(frozen=True)
class Plan:
    steps: list[EngineStep | PluginStep]
    outputs: list[str]
    constants: dict[str, Array] = field(default_factory=dict)
    """The weights of hosted plugins."""
    half: str | None = None
    """The dtype of the case, if that is a half precision and the plan's own inputs and outputs are in fp32."""

    @property
    def size(self) -> int:
        return sum(step.size for step in self.steps) + sum(array.nbytes for array in self.constants.values())

    def pack(self) -> bytes:
        fields = {name: value for name, value in dataclasses.asdict(self).items() if value is not None}
        return archive.pack("plan", FORMAT, fields)

    @classmethod
    def unpack(cls, data: bytes) -> "Plan":
        fields = archive.unpack("plan", FORMAT, data, "the saved plan")
        with archive.reading("the saved plan"):
            steps: list[EngineStep | PluginStep] = [
                EngineStep(**step)
                if "engine" in step
                else PluginStep(**{**step, "payload": Payload(**step["payload"])})
                for step in fields["steps"]
            ]
            return cls(**{**fields, "steps": steps})


def takes(profile: Mapping[str, Sequence[Shape]], shapes: Mapping[str, Shape]) -> bool:
    axes = (zip(profile[name][0], shape, profile[name][2], strict=True) for name, shape in shapes.items())
    return all(low <= at <= high for each in axes for low, at, high in each)


def profile_for(shapes: Mapping[str, Shape], profiles: Sequence[Mapping[str, Sequence[Shape]]]) -> int:
    """Return the number of a profile that takes these shapes. Of several, one that lists them is chosen."""

    def fitness(number: int) -> tuple[bool, int, int]:
        own = [(shape, *profiles[number][name]) for name, shape in shapes.items()]
        return (
            takes(profiles[number], shapes),
            sum(x == optimal for x, _, optimal, _ in own),
            sum(x in ends for x, *ends in own),
        )

    return max(range(len(profiles)), key=fitness)
