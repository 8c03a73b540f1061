"""Chooses the inputs of one model: the user's files or arrays, or random ones."""

import contextlib
import dataclasses
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from conformance.cases.data import Data
from conformance.cases.point import Point
from conformance.errors import BadInput, Finding
from conformance.inputs import arrays, ranges
from conformance.inputs.arrays import Declared
from conformance.inputs.dataset import DataSet
from conformance.inputs.deployment import Deployment
from conformance.inputs.files import Reader
from conformance.inputs.task import task_of
from conformance.oracle.budget import FP32
from conformance.precision import Precision
from conformance.program.model import parse
from conformance.reference.saved_model import SavedModel
from conformance.reference.store import PaddleStore
from conformance.run.models.file_shapes import FileShapes, Profiles
from conformance.run.settings import Settings
from conformance.system import limits
from conformance.targets.exported import Ports


class ModelInputs:
    def __init__(
        self, model: SavedModel, settings: Settings, seed: int, exported: Sequence[Ports], store: PaddleStore
    ) -> None:
        self._model, self._settings, self._seed, self._store = model, settings, seed, store
        self._declared = model.inputs
        if odd := [name for name, (dtype, _) in self._declared.items() if not dtype]:
            raise BadInput(f"the input {odd[0]} is no tensor of real numbers. Give a complex one by paddle.as_complex")
        self._defaults = arrays.default_shapes(self._declared, ranges.total_stride(model.program))
        self._takes_one_image = any(node.kind == "generate_proposals" for node in parse(model.program).walk())
        """An R-CNN keeps a list with each image's proposals, so its engine has a fixed batch."""
        self._fit = FileShapes(model, self._defaults, exported, self._runs_at)
        self._exported = self._fit.usual
        self.untried = [] if settings.models.shapes or settings.models.inputs else self._fit.untried
        """The shapes that the user's file takes, and that the check will leave out."""
        given = settings.models.preprocess
        self._script = given if given and given.suffix.lower() == ".py" else None
        is_own = given and not self._script
        own = (str(given), limits.read(given, limits.TEXT_BYTES)) if given and is_own else model.deployment
        self._deployment = Deployment(*own)
        if is_own and not self._deployment.steps:
            raise BadInput(f"--preprocess {given} lists no steps of preprocessing, as an inference.yml does")

    def points(self, precision: Precision, declared: Declared) -> list[Point]:
        asked = self._settings.models
        if asked.arrays is not None:
            return [arrays.from_arrays(declared, asked.arrays, precision, "inputs")]
        if asked.inputs:
            points = self._files.points(declared, arrays.profiles(declared, dict(asked.shapes)), precision)
            together = self._files.together(precision) if self._takes_a_batch else None
            return [*points, together] if together else points
        usual = {**self._defaults, **arrays.usual_shapes(self._declared, self._deployment), **self._exported}
        if self._takes_one_image:
            usual = {name: [(shapes[1][0], *shape[1:]) for shape in shapes] for name, shapes in usual.items()}
        integers = ranges.integer_ranges(self._model.program)
        points = arrays.drawn(declared, dict(asked.shapes), precision, self._seed, usual, integers)
        for number, profile in enumerate([] if asked.shapes else self._fit.further, 2):
            more = arrays.drawn(declared, {}, precision, self._seed + number, {**usual, **profile}, integers)
            points += [dataclasses.replace(point, name=f"profile {number}'s {point.name}") for point in more]
        return points

    def _runs_at(self, profiles: Profiles) -> bool:
        integers = ranges.integer_ranges(self._model.program)
        with contextlib.suppress(Finding, BadInput):
            points = arrays.drawn(arrays.relaxed(self._declared), {}, FP32, 0, {**self._defaults, **profiles}, integers)
            return bool(self._store.outputs(self._model.program, self._model.weights, [each.feeds for each in points]))
        return False

    @property
    def preprocessing(self) -> dict[str, Any] | None:
        if self._script:
            return {"script": self._script.name}
        steps = [{"step": name, "settings": settings} for name, settings in self._deployment.steps or ()]
        assumed = {"assumed": self._files.assumed} if self._settings.models.inputs and self._files.assumed else None
        return {"toolkit": self._deployment.toolkit, "steps": steps} if steps else assumed

    def data(self, precision: Precision) -> Data | None:
        if not self._settings.models.inputs:
            return None
        data = self._files.data(precision, task_of(self._model.program, self._deployment, self._settings.models.task))
        data.least_agreement, data.preprocessing = self._settings.checking.min_agreement, self.preprocessing
        return data

    @cached_property
    def _profiles(self) -> Profiles:
        """Return the shapes that the engine is known to take."""
        return {
            **self._fit.limits,
            **arrays.profiles(arrays.relaxed(self._declared), dict(self._settings.models.shapes)),
        }

    @cached_property
    def _files(self) -> DataSet:
        declared = dict(self._declared)
        for name, (low, _, high) in self._profiles.items():
            declared[name] = declared[name][0], tuple(a if a == b else -1 for a, b in zip(low, high, strict=True))
        return DataSet.scan(self._settings.models.inputs, Reader(declared, self._deployment, self._script))

    @cached_property
    def _takes_a_batch(self) -> bool:
        """Some detectors declare any batch, and run only one sample."""
        together = self._files.together(FP32)
        if together is None or self._takes_one_image:
            return False
        if any(not low[0] <= 2 <= high[0] for low, _, high in self._profiles.values()):
            return False
        with contextlib.suppress(Finding):
            return bool(self._store.outputs(self._model.program, self._model.weights, [together.feeds]))
        return False
