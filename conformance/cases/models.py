"""A user's saved model as a subject."""

import math
import re
from dataclasses import dataclass, field
from functools import cached_property

from conformance.cases.case import SavedSubject
from conformance.cases.point import FedProgram
from conformance.program.flow import sigmoid_outputs


@dataclass(eq=False)
class Model(SavedSubject):
    model: str
    """The name that the user knows it by."""
    dtype: str
    saved: FedProgram = field()
    part: int | None = None
    """Its number, if the subject is only a part of that model."""
    max_error: float = math.inf
    """The largest relative L2 error that an output may have, whatever rounding explains."""

    name = "model"
    markers = ("model",)
    is_timed = True

    def __post_init__(self) -> None:
        self.id = id_of(self.model, self.dtype, self.part)

    @cached_property
    def probabilities(self) -> frozenset[int]:
        return sigmoid_outputs(self.saved.program)


def id_of(model: str, dtype: str, part: int | None = None) -> str:
    return "-".join([Model.name, safe_name(f"{model}.part{part}" if part else model), dtype])


def safe_name(model: str) -> str:
    return re.sub(r"[^\w.]", "_", model)
