"""A reference as plain data. Reading one needs no Paddle."""

import dataclasses
from dataclasses import dataclass

from conformance.cases.point import FedProgram, Point, Tensor
from conformance.errors import BadInput
from conformance.oracle import blocks
from conformance.oracle.budget import Arithmetic
from conformance.system import archive, limits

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
    def saved(self) -> FedProgram:
        return FedProgram(self.program, self.weights, self.points, self.legacy, self.left_out)

    @classmethod
    def of_saved(cls, saved: FedProgram) -> "Reference":
        """Return a reference with no outputs, which is how a program and its inputs are stored."""
        points = [dataclasses.replace(point, outputs=[]) for point in saved.points]
        return cls(saved.program, saved.weights, points, 0)

    def sample(self, count: int, arithmetic: Arithmetic) -> "Reference":
        """Return a copy with at most `count` elements of each output, and checksums that allow for `arithmetic`."""
        points = [
            dataclasses.replace(point, outputs=[blocks.sampled(each, count, arithmetic) for each in point.outputs])
            for point in self.points
        ]
        return dataclasses.replace(self, points=points)

    def pack(self, compress: bool = False) -> bytes:
        return archive.pack("reference", FORMAT, self, compress)

    @classmethod
    def unpack(cls, data: bytes, what: str) -> "Reference":
        """Read what `pack` wrote. `what` names the source in error messages."""
        with archive.reading(what):
            reference = archive.convert(archive.unpack("reference", FORMAT, data, what), cls)
        for tensor in (*reference.weights, *(tensor for point in reference.points for tensor in point.inputs)):
            if min(tensor.shape, default=0) < 0:
                raise BadInput(f"{what} declares {tensor.name} with the impossible shape {tensor.shape}")
            if tensor.recipe:  # it would be drawn later, at whatever size is declared
                limits.check_tensor(f"in {what}, {tensor.name}", tensor.shape)
        return reference
