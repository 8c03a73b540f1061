"""A user's saved model as a subject."""

import dataclasses
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from conformance.cases.case import SavedSubject
from conformance.cases.data import FEW, Data
from conformance.cases.point import FedProgram
from conformance.program.flow import Flow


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
    data: Data | None = None
    """The user's input files. `saved` holds only some of them."""

    name = "model"
    markers = ("model",)
    is_timed = True

    def __post_init__(self) -> None:
        self.id = id_of(self.model, self.dtype, self.part)

    @cached_property
    def axes(self) -> Mapping[str, Any]:  # type: ignore[override]
        """With more files than a few, their content stands for the points, which depend on how those agreed."""
        if not (self.data and self.data.names[FEW:]):
            return super().axes
        content = dataclasses.replace(self.saved, points=self.saved.points[:1]).digest + self.data.digest
        return {**super().axes, "content": content}

    @cached_property
    def probabilities(self) -> frozenset[int]:
        """Return the positions of the outputs that are a sigmoid's results."""
        flow = Flow(self.saved.program)
        return frozenset(
            at for at, value in enumerate(flow.fetches) if flow.last_op(value).kind.rstrip("_") == "sigmoid"
        )


def id_of(model: str, dtype: str, part: int | None = None) -> str:
    return "-".join([Model.name, safe_name(f"{model}.part{part}" if part else model), dtype])


def safe_name(model: str) -> str:
    return re.sub(r"[^\w.]", "_", model)
