"""Makes the subjects of a saved model's cases: the model at its inputs, or its parts."""

import dataclasses
from collections.abc import Mapping, Sequence

from conformance import limits
from conformance.checks.case_run import source_of
from conformance.diagnose import inner_values, parts
from conformance.errors import BadInput, Finding
from conformance.matrix import inputs, programs
from conformance.matrix.case import Case, ProgramSubject
from conformance.matrix.deployment import Deployment
from conformance.matrix.point import Point, Tensor
from conformance.precision import Precision, Shape
from conformance.program import pir, ranges
from conformance.program.model import parse
from conformance.program.saved import SavedModel
from conformance.reference.store import PaddleStore
from conformance.session.settings import Settings
from conformance.targets.base import Target
from conformance.workers import Worker


def whole(
    model: SavedModel,
    precision: Precision,
    settings: Settings,
    seed: int,
    store: PaddleStore,
    exported_shapes: Mapping[str, Sequence[Shape]],
) -> ProgramSubject:
    """Return the model at its inputs. `exported_shapes` are those that the user's ONNX file or engine takes."""
    weights = [Tensor.holding(name, array) for name, array in model.weights.items()]
    try:
        points = _points(model, model.inputs, precision, settings, seed, exported_shapes)
    except inputs.OtherExtents as mismatch:
        # Older exports declare the size that they were traced at, and Paddle runs them at others too.
        relaxed = {name: (dtype, (-1,) * len(shape)) for name, (dtype, shape) in model.inputs.items()}
        defaults = default_shapes(model)
        points = _points(model, relaxed, precision, settings, seed, {**defaults, **exported_shapes})
        try:
            return _with_true_shapes(ProgramSubject(model.program, weights, points), store)[0]
        except Finding:
            raise BadInput(f"{mismatch}, and Paddle cannot run it at another") from None
    for index, output in enumerate(parse(model.program).outputs):
        limits.check_tensor(f"output {index} of the model", tuple(max(extent, 1) for extent in output.shape))
    return ProgramSubject(model.program, weights, points, model.legacy)


def default_shapes(model: SavedModel) -> dict[str, list[Shape]]:
    return inputs.default_shapes(model.inputs, ranges.total_stride(model.program))


def in_parts(
    subject: ProgramSubject,
    precision: Precision,
    targets: Sequence[Target],
    route: str | None,
    store: PaddleStore,
    worker: Worker,
) -> list[ProgramSubject]:
    """Return the largest parts that all targets convert, each at Paddle's own values. That may be the whole model."""
    case = Case(programs.config_of(programs.config_id("whole", precision), subject), route)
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


def _with_true_shapes(subject: ProgramSubject, store: PaddleStore) -> tuple[ProgramSubject, dict[int, list[Shape]]]:
    """Return the subject with no static extent that Paddle's own run contradicts, and the shapes in that run."""
    shapes = inner_values.shapes(store, subject)
    return ProgramSubject(pir.with_shapes(subject.program, shapes), subject.weights, subject.points), shapes


def _points(
    model: SavedModel,
    declared: inputs.Declared,
    precision: Precision,
    settings: Settings,
    seed: int,
    defaults: Mapping[str, Sequence[Shape]],
) -> list[Point]:
    deployment = Deployment(*model.deployment)
    if settings.arrays is not None:
        return [inputs.from_arrays(declared, settings.arrays, precision, "inputs")]
    if settings.inputs:
        return inputs.from_files(declared, settings.inputs, precision, deployment, model.inputs)
    usual = {**default_shapes(model), **inputs.usual_shapes(model.inputs, deployment), **defaults}
    return inputs.drawn(declared, settings.shapes, precision, seed, usual, ranges.integer_ranges(model.program))
