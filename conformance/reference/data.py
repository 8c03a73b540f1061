"""A reference as plain data. Reading one needs no Paddle."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from conformance import archive, limits
from conformance.errors import BadInput
from conformance.matrix.case import ProgramSubject
from conformance.matrix.point import Point, Tensor
from conformance.matrix.values import Values
from conformance.oracle import blocks
from conformance.oracle.budget import Arithmetic
from conformance.oracle.expected import Expected

FORMAT = 3
"""Version 2 added the fields of `Expected` from `steady` on, and `left_out`. Version 3 added `Expected.blocks`."""


@dataclass(frozen=True)
class Reference:
    program: bytes
    """Paddle's saved inference program (PIR JSON). It is in float32, as users save theirs."""
    weights: list[Tensor]
    points: list[Point]
    terms: int
    """The length of the longest sum."""
    computed_in: str = "float64"
    unspoiled: bytes | None = None
    """For an invalid case, the packed reference of the valid one that it was made from."""
    transposes: int | None = None
    """The largest number of transposes that the converted graph may hold."""
    legacy: bytes | None = None
    """The `.pdmodel` of a user's model that came as one."""
    left_out: str | None = None
    """For a part of a user's model, what no part covers."""

    @property
    def sequence(self) -> list[Point]:
        """Return the points in running order. A dynamic engine runs the first again last, to expose stale state."""
        return self.points if len(self.points) == 1 else [*self.points, self.points[0]]

    @property
    def subject(self) -> ProgramSubject:
        """Return the program and its inputs, as the subject of a case."""
        return ProgramSubject(self.program, self.weights, self.points, self.legacy, self.left_out)

    @classmethod
    def of_subject(cls, subject: ProgramSubject) -> "Reference":
        """Return a reference with no outputs, which is how a program and its inputs are stored."""
        points = [dataclasses.replace(point, outputs=[]) for point in subject.points]
        return cls(subject.program, subject.weights, points, 0)

    def sample(self, count: int, arithmetic: Arithmetic) -> "Reference":
        """Return a copy with at most `count` elements of each output, and checksums that allow for `arithmetic`."""
        points = [
            dataclasses.replace(point, outputs=[blocks.sampled(each, count, arithmetic) for each in point.outputs])
            for point in self.points
        ]
        return dataclasses.replace(self, points=points)

    def pack(self, compress: bool = False) -> bytes:
        return archive.pack("reference", FORMAT, dataclasses.asdict(self), compress)

    @classmethod
    def unpack(cls, data: bytes, what: str) -> "Reference":
        """Read what `pack` wrote. `what` names the source in error messages."""

        def tensor(fields: dict[str, Any]) -> Tensor:
            shape = tuple(fields["shape"])
            recipe = fields["recipe"] and Values(**fields["recipe"])
            if not all(type(extent) is int and extent >= 0 for extent in shape):
                raise BadInput(f"{what} declares {fields['name']} with the impossible shape {shape}")
            if recipe:  # it would be drawn later, at whatever size is declared
                limits.check_tensor(f"in {what}, {fields['name']}", shape)
            return Tensor(**{**fields, "shape": shape, "recipe": recipe})

        def point(fields: dict[str, Any]) -> Point:
            outputs = [Expected.from_fields(output) for output in fields["outputs"]]
            return Point(fields["name"], [tensor(each) for each in fields["inputs"]], outputs)

        fields = archive.unpack("reference", FORMAT, data, what)
        with archive.reading(what):
            weights = [tensor(each) for each in fields["weights"]]
            points = [point(each) for each in fields["points"]]
            return cls(**{**fields, "weights": weights, "points": points})
