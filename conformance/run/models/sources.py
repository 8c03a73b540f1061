"""The two places that a user's models come from: Paddle's saved files, and a bundle."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

from conformance.cases.case import Case
from conformance.cases.data import FEW
from conformance.cases.models import Model
from conformance.errors import BadInput, Finding
from conformance.explain import keep_fp32
from conformance.oracle.accuracy import usual_limit
from conformance.precision import PRECISIONS
from conformance.program import keeping, quantized
from conformance.reference.bundle import Bundle
from conformance.reference.saved_model import SavedModel
from conformance.reference.store import PaddleStore
from conformance.run.models import programs
from conformance.run.models.model_inputs import ModelInputs
from conformance.run.select.selection import Selection
from conformance.run.settings import Checking
from conformance.stages.case_run import CaseRun
from conformance.stages.workers import Workers, new_worker
from conformance.targets.exported import Ports


class ModelSource(Protocol):
    name: str
    program: bytes
    usual_dtypes: Sequence[str]
    """Those that are checked if nothing says otherwise."""

    def subjects(self, dtype: str, route: str | None) -> list[Model]:
        """Return the model in this dtype, or its parts. There are none if the source does not hold that dtype."""


class FromFiles:
    usual_dtypes: Sequence[str] = ("fp32",)

    def __init__(
        self,
        name: str,
        model: SavedModel,
        selection: Selection,
        store: PaddleStore,
        exported: Sequence[Ports],
        progress: Callable[[str], None],
    ) -> None:
        self.name, self.program = name, model.program
        self._model, self._selection, self._store, self._progress = model, selection, store, progress
        self._inputs = ModelInputs(model, selection.settings, selection.seed, exported, store)

    def subjects(self, dtype: str, route: str | None) -> list[Model]:
        selection, settings, precision = self._selection, self._selection.settings, PRECISIONS[dtype]
        subjects = [programs.whole(self._model, partial(self._inputs.points, precision), self._store)]
        if settings.checking.in_parts:
            self._progress(f"{self.name}: looking for the parts that convert in {dtype}")
            with contextlib.closing(new_worker(settings.running.time_limit)) as worker:
                subjects = programs.in_parts(subjects[0], precision, selection.targets, route, self._store, worker)
        limit = settings.checking.max_error or usual_limit(dtype, bool(quantized.formats(self.program)))
        data = self._inputs.data(precision)
        models = [
            Model(self.name, dtype, each, n if each.left_out else None, limit, None if each.left_out else data)
            for n, each in enumerate(subjects, 1)
        ]
        compares = {"convert", "accuracy"}.intersection(settings.checking.checks or ["convert"])
        if data and data.unread and (subjects[0].left_out or not compares):  # no result would name the file
            raise BadInput(next(iter(data.unread.values())))
        if subjects[0].left_out and data and data.names[FEW:]:
            selection.unproved.append(f"most inputs of {self.name}, since its parts get only the extreme ones")
        is_half = precision.storage != "float32"
        return (
            [self._with_kept_ops(model, route) for model in models]
            if settings.checking.keep_fp32 and is_half
            else models
        )

    def _with_kept_ops(self, model: Model, route: str | None) -> Model:
        selection, settings = self._selection, self._selection.settings

        def keep(names: Sequence[str]) -> Model:
            program = keeping.marked(model.saved.program, names) if names else model.saved.program
            return dataclasses.replace(model, saved=dataclasses.replace(model.saved, program=program))

        model = keep([name for name in settings.checking.keep_fp32 if name != "auto"])
        if "auto" not in settings.checking.keep_fp32:
            return model
        workers = Workers(self._store, settings.running.time_limit, targets=selection.targets, usual_override=None)
        try:
            run = CaseRun(workers, selection.targets[0], Case(model, route))
            names, outcome = keep_fp32.search(run, self._store, lambda text: self._progress(f"{model.id}: {text}"))
        except Finding as finding:
            names, outcome = [], f"could not be searched for ops to keep in fp32: {finding.gist}"
        finally:
            workers.restart()
        selection.notes.append(f"{model.id} {outcome}")
        return keep(names)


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
        self.usual_dtypes: Sequence[str] = [
            each.dtype for each in self._models if each.id not in bundle.manifest.spares
        ]

    def subjects(self, dtype: str, route: str | None) -> list[Model]:
        return [model for model in self._models if model.dtype == dtype]
