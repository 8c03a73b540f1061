"""The two places that a user's models come from: Paddle's saved files, and a bundle."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Protocol

from conformance.checks.case_run import CaseRun
from conformance.checks.workers import Workers
from conformance.diagnose import keep_fp32
from conformance.errors import Finding
from conformance.matrix import inputs, programs
from conformance.matrix.case import Case, Config, ProgramSubject
from conformance.oracle.accuracy import MAX_ERROR
from conformance.precision import PRECISIONS, Shape
from conformance.program import keeping
from conformance.program.model import parse
from conformance.program.saved import SavedModel
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore
from conformance.session import model_cases
from conformance.session.selection import Selection
from conformance.targets.exported import Ports, pair
from conformance.workers import Worker


class ModelSource(Protocol):
    name: str
    program: bytes
    usual_dtypes: Sequence[str]
    """Those that are checked if nothing says otherwise."""

    def configs(self, dtype: str, route: str | None) -> list[Config]:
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
        self._shapes = _exported_shapes(model, exported)

    def configs(self, dtype: str, route: str | None) -> list[Config]:
        selection, settings, precision = self._selection, self._selection.settings, PRECISIONS[dtype]
        subjects = [model_cases.whole(self._model, precision, settings, selection.seed, self._store, self._shapes)]
        if settings.in_parts:
            self._progress(f"{self.name}: looking for the parts that convert in {dtype}")
            with contextlib.closing(Worker(settings.time_limit)) as worker:
                subjects = model_cases.in_parts(subjects[0], precision, selection.targets, route, self._store, worker)
        configs = []
        for number, subject in enumerate(subjects, 1):
            case = programs.config_id(f"{self.name}.part{number}" if subject.left_out else self.name, precision)
            config = _config(case, subject, settings.max_error)
            is_half = precision.storage != "float32"
            configs.append(self._with_kept_ops(config, route) if settings.keep_fp32 and is_half else config)
        return configs

    def _with_kept_ops(self, config: Config, route: str | None) -> Config:
        selection, settings = self._selection, self._selection.settings

        def keep(names: Sequence[str]) -> Config:
            assert config.subject
            program = keeping.marked(config.subject.program, names) if names else config.subject.program
            return programs.config_of(config.id, dataclasses.replace(config.subject, program=program))

        config = keep([name for name in settings.keep_fp32 if name != "auto"])
        if "auto" not in settings.keep_fp32:
            return config
        workers = Workers(self._store, settings.time_limit, targets=selection.targets, usual_override=None)
        try:
            run = CaseRun(workers, selection.targets[0], Case(config, route))
            names, outcome = keep_fp32.search(run, self._store, lambda text: self._progress(f"{config.id}: {text}"))
        except Finding as finding:
            names, outcome = [], f"could not be searched for ops to keep in fp32: {finding.gist}"
        finally:
            workers.restart()
        selection.notes.append(f"{config.id} {outcome}")
        return keep(names)


class FromBundle:
    def __init__(self, cases: Sequence[str], bundle: Bundle, max_error: float | None) -> None:
        """`cases` are the ids of one model, in each dtype that the bundle holds."""
        self._subjects = {case: bundle.reference(case).subject for case in cases}
        self._max_error = max_error
        self.name, self.program = programs.model_of(cases[0]), self._subjects[cases[0]].program
        self.usual_dtypes: Sequence[str] = [programs.dtype_of(x) for x in cases if x not in bundle.manifest.spares]

    def configs(self, dtype: str, route: str | None) -> list[Config]:
        held = [case for case in self._subjects if programs.dtype_of(case) == dtype]
        return [_config(case, self._subjects[case], self._max_error) for case in held]


def _config(case: str, subject: ProgramSubject, max_error: float | None) -> Config:
    limit = max_error or MAX_ERROR[programs.dtype_of(case)]
    return programs.config_of(case, dataclasses.replace(subject, max_error=limit))


def _exported_shapes(model: SavedModel, exported: Sequence[Ports]) -> dict[str, list[Shape]]:
    """Return default shapes of the model's inputs that its ONNX file or engine accepts."""
    values = parse(model.program).inputs
    defaults = model_cases.default_shapes(model)
    shapes = {}
    for ports in exported:
        for own, at in (pair(ports.inputs, values, list(model.inputs)) or {}).items():
            port, name = ports.inputs[own], values[at].name
            if port.profile:
                shapes[name] = list(port.profile)
            elif port.shape and len(port.shape) == values[at].rank:
                shapes[name] = [inputs.filled(port.shape, default) for default in defaults[name]]
    return {name: profile for name, profile in shapes.items() if inputs.accepts(model.inputs[name][1], profile)}
