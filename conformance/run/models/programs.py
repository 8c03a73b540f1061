"""Makes the subjects of a saved model's cases: the model at its inputs, or its parts."""

import dataclasses
from collections.abc import Callable, Sequence

from conformance.cases.case import Case
from conformance.cases.models import Model
from conformance.cases.point import FedProgram, Point, Tensor
from conformance.errors import BadInput, Finding
from conformance.explain import inner_values, parts
from conformance.inputs import arrays
from conformance.precision import Precision, Shape
from conformance.program import pir
from conformance.program.model import parse
from conformance.reference.saved_model import SavedModel
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import source_of
from conformance.system import limits
from conformance.system.workers import Worker
from conformance.targets.base import Target


def whole(model: SavedModel, points_for: Callable[[arrays.Declared], list[Point]], store: PaddleStore) -> FedProgram:
    """Return the model at its inputs. `points_for` gives those, for the model's declarations or for looser ones."""
    weights = [Tensor.holding(name, array) for name, array in model.weights.items()]
    try:
        points = points_for(model.inputs)
    except arrays.OtherExtents as mismatch:
        # Older exports declare the size that they were traced at, and Paddle runs them at others too.
        points = points_for(arrays.relaxed(model.inputs))
        try:
            return _with_true_shapes(FedProgram(model.program, weights, points), store)[0]
        except Finding:
            raise BadInput(f"{mismatch}, and Paddle cannot run it at another") from None
    for index, output in enumerate(parse(model.program).outputs):
        limits.check_tensor(f"output {index} of the model", tuple(max(extent, 1) for extent in output.shape))
    return FedProgram(model.program, weights, points, model.legacy)


def in_parts(
    subject: FedProgram,
    precision: Precision,
    targets: Sequence[Target],
    route: str | None,
    store: PaddleStore,
    worker: Worker,
) -> list[FedProgram]:
    """Return the largest parts that all targets convert, each at Paddle's own values. That may be the whole model."""
    case = Case(Model("whole", precision.name, subject), route)
    if worker.call(parts.converts, targets, source_of(case, subject)):
        return [subject]
    try:
        subject, shapes = _with_true_shapes(subject, store)
    except Finding as finding:
        raise BadInput(f"Paddle cannot run the model at {subject.input_shapes} ({finding.gist})") from None
    partition = worker.call(parts.partition, targets, source_of(case, subject), shapes)
    if not partition.parts:
        return [subject]
    storage = precision.storage
    subjects = [inner_values.at_values(store, subject, part.program, part.inputs, storage) for part in partition.parts]
    # A part may only pass on the image's size, for example. No check of it could fail.
    varying = [each for each in subjects if inner_values.answer_varies(store, each)] or subjects
    gaps = [partition.left_out or "its parts were not checked together"]
    if constant := len(subjects) - len(varying):
        gaps.append(f"{constant} of its parts gave a constant answer, and were not checked")
    left_out = "; ".join(gaps)
    return [dataclasses.replace(each, left_out=left_out) for each in varying]


def _with_true_shapes(subject: FedProgram, store: PaddleStore) -> tuple[FedProgram, dict[int, list[Shape]]]:
    """Return the subject with no static extent that Paddle's own run contradicts, and the shapes in that run."""
    shapes = inner_values.shapes(store, subject)
    return FedProgram(pir.with_shapes(subject.program, shapes), subject.weights, subject.points), shapes
