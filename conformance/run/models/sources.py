"""The two places that a user's models come from: Paddle's saved files, and a bundle."""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from conformance.cases.case import Case
from conformance.cases.data import FEW
from conformance.cases.models import Model
from conformance.errors import BadInput
from conformance.explain import file_ends, keep_fp32
from conformance.oracle.accuracy import usual_limit
from conformance.precision import PRECISIONS
from conformance.program import keeping, quantized
from conformance.program.model import parse
from conformance.reference.bundle import Bundle
from conformance.reference.saved_model import SavedModel
from conformance.reference.store import PaddleStore
from conformance.run.models import programs
from conformance.run.models.model_inputs import ModelInputs
from conformance.run.models.searching import Searcher
from conformance.run.select.selection import Selection
from conformance.run.settings import Checking
from conformance.stages.workers import new_worker
from conformance.targets.base import Target
from conformance.targets.exported import Ports
from conformance.targets.onnx_file import OnnxFile


class ModelSource(Protocol):
    name: str
    program: bytes
    usual_dtypes: Sequence[str]
    """Those that are checked if nothing says otherwise."""

    def subjects(self, dtype: str, route: str | None) -> list[Model]:
        """Return the model in this dtype, or its parts. There are none if the source does not hold that dtype."""

    def preprocessing(self) -> Mapping[str, Any] | None:
        """Return how an image becomes the model's input, if that is known."""

    def mended(self, file: OnnxFile, model: Model) -> OnnxFile:
        """Return the file with the nodes that `--keep-fp32 auto` finds for it."""


class FromFiles:
    usual_dtypes: Sequence[str] = ("fp32",)

    def __init__(
        self,
        name: str,
        model: SavedModel,
        selection: Selection,
        store: PaddleStore,
        exported: Mapping[Target, Ports],
        progress: Callable[[str], None],
    ) -> None:
        self.name, self.program = name, model.program
        self._model, self._selection, self._store, self._progress = model, selection, store, progress
        self._exported, self._searcher = exported, Searcher(selection, store, progress)
        self._inputs = ModelInputs(model, selection.settings, selection.seed, list(exported.values()), store)
        selection.unproved += self._inputs.untried

    def subjects(self, dtype: str, route: str | None) -> list[Model]:
        selection, settings, precision = self._selection, self._selection.settings, PRECISIONS[dtype]
        subjects = [programs.whole(self._model, partial(self._inputs.points, precision), self._store)]
        for file, ports in self._exported.items():
            if isinstance(file, OnnxFile):
                with contextlib.closing(new_worker(settings.running.time_limit)) as worker:
                    subjects = [file_ends.covered(subjects[0], file, ports, self._store, worker)]
                ends = set(parse(subjects[0].program).output_names) if subjects[0].left_out else set()
                if settings.checking.export and ends and ends != {port.name for port in ports.outputs}:
                    raise BadInput(f"--export writes only what was checked, and here {subjects[0].left_out}")
        if settings.checking.in_parts:
            self._progress(f"{self.name}: looking for the parts that convert in {dtype}")
            with contextlib.closing(new_worker(settings.running.time_limit)) as worker:
                subjects = programs.in_parts(subjects[0], precision, selection.targets, route, self._store, worker)
        limit = settings.checking.max_error or usual_limit(dtype, bool(quantized.formats(self.program)))
        data = self._inputs.data(precision)
        no_task = (
            f"the task of {self.name} is not clear, so only its errors are judged. --task compares its answers too"
        )
        if data and data.task.name == "none" and not settings.models.task and no_task not in selection.notes:
            selection.notes.append(no_task)
        models = [
            Model(self.name, dtype, each, n if each.left_out else None, limit, None if each.left_out else data)
            for n, each in enumerate(subjects, 1)
        ]
        compares = {"convert", "accuracy"}.intersection(settings.checking.checks or ["convert"])
        if data and data.unread and (subjects[0].left_out or not compares):  # no result would name the file
            raise BadInput(next(iter(data.unread.values())))
        if subjects[0].left_out and data and data.names[FEW:]:
            selection.unproved.append(f"most inputs of {self.name}, since its parts get only the extreme ones")
        keeps_ops = settings.checking.keep_fp32 and precision.storage != "float32" and not self._exported
        return [self._with_kept_ops(model, route) for model in models] if keeps_ops else models

    def preprocessing(self) -> Mapping[str, Any] | None:
        return self._inputs.preprocessing

    def mended(self, file: OnnxFile, model: Model) -> OnnxFile:
        search = partial(keep_fp32.search_file, store=self._store)
        return dataclasses.replace(file, keep_fp32=tuple(self._searcher.find(search, file, Case(model))))

    def _with_kept_ops(self, model: Model, route: str | None) -> Model:
        selection, settings = self._selection, self._selection.settings

        def keep(names: Sequence[str]) -> Model:
            program = keeping.marked(model.saved.program, names) if names else model.saved.program
            return dataclasses.replace(model, saved=dataclasses.replace(model.saved, program=program))

        model = keep([name for name in settings.checking.keep_fp32 if name != "auto"])
        if "auto" not in settings.checking.keep_fp32:
            return model
        search = partial(keep_fp32.search, store=self._store)
        return keep(self._searcher.find(search, selection.targets[0], Case(model, route)))


class FromBundle:
    def __init__(self, cases: Sequence[str], bundle: Bundle, checking: Checking) -> None:
        """`cases` are the ids of one model or part, in each dtype that the bundle holds."""
        self._models = []
        for case in cases:
            name, dtype, part = bundle.manifest.models[case]
            saved = bundle.reference(case).saved
            limit = checking.max_error or usual_limit(dtype, bool(quantized.formats(saved.program)))
            if data := bundle.data(case):
                data.least_agreement = checking.min_agreement
            self._models.append(Model(name, dtype, saved, part, limit, data))
        self.name, self.program = name, self._models[0].saved.program
        self.weights = {tensor.name: tensor.array for tensor in self._models[0].saved.weights}
        self.usual_dtypes: Sequence[str] = [
            each.dtype for each in self._models if each.id not in bundle.manifest.spares
        ]

    def subjects(self, dtype: str, route: str | None) -> list[Model]:
        return [model for model in self._models if model.dtype == dtype]

    def mended(self, file: OnnxFile, model: Model) -> OnnxFile:
        raise BadInput("--keep-fp32 auto needs Paddle, and the model in place of a bundle")

    def preprocessing(self) -> Mapping[str, Any] | None:
        return data.preprocessing if (data := self._models[0].data) else None
