"""One case on one target, with the stages that its checks share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from conformance.cases.case import Case, Subject
from conformance.cases.models import Model
from conformance.cases.ops import OpSubject
from conformance.cases.point import FedProgram, Point
from conformance.errors import CheckError, Death, Finding, GpuLacksPrecision, NotRun
from conformance.oracle.budget import DEEP_MARGIN, Arithmetic, default_accumulator
from conformance.precision import INTEGERS, MOST_AXES
from conformance.program import quantized
from conformance.reference.data import Reference
from conformance.runtime import edition
from conformance.runtime.plugin_errors import NEEDS_GPU
from conformance.stages import in_worker
from conformance.stages.workers import Workers
from conformance.targets.base import Built, Feeds, Source, Target
from conformance.targets.engine_file import EngineFile
from conformance.targets.protocols import KeepsTimings, supports

T = TypeVar("T")


class CaseRun:
    """The stages are `reference`, `converted`, `built` and `ran`. Each runs once, when a check first reads it.

    A stage's failure is kept too, and raised for every check that needs the stage. So a hang is waited for only once.
    """

    def __init__(self, workers: Workers, target: Target, case: Case, reference: Reference | None = None) -> None:
        self.workers = workers
        self.target = target
        self.case = case
        self.precision = case.subject.precision
        self.tf32_override = tf32_override(target, case)
        self.builder = workers.builder(self.tf32_override)
        self.loader = workers.loader(self.tf32_override)
        self._stages: dict[str, Any] = {"reference": reference} if reference else {}
        self.current_stage: str | None = None
        self.status: str | None = None
        """How far a long stage has come."""
        self.has_accuracy = False
        """Whether the run will also try the `accuracy` check of this case."""

    def add_points(self, points: Sequence[Point]) -> None:
        """Add runs to the reference. Their shapes must lie among those that it has."""
        self._stages["reference"] = dataclasses.replace(self.reference, points=[*self.reference.points, *points])
        for stage in ("run", "evidence"):
            self._stages.pop(stage, None)

    @property
    def reference(self) -> Reference:
        return self.once("reference", lambda: self.workers.store.get(self.case.subject))

    @property
    def converted(self) -> bytes:
        def convert() -> bytes:
            source = self.source_with_samples
            if bundled := self.workers.store.conversion(self.target.name, self.case.id):
                return bundled
            if self.target.wants_legacy:
                legacy = self.saved.legacy or self.workers.store.legacy(self.case.subject)
                source = dataclasses.replace(source, legacy=legacy)
            return self.builder.call(self.target.convert, source)

        return self.once("convert", convert)

    @property
    def built(self) -> Built:
        def build() -> Built:
            self.need_builder()
            converted, source = self.converted, self.source
            machine, formats = self.workers.machine, quantized.formats(source.program)
            if "fp8" in formats and (lack := machine.lacks_format("fp8")):
                raise GpuLacksPrecision(lack)
            if (formats or "graphs" in source.marks) and not machine.no_gpu:
                source = dataclasses.replace(source, inspect=True)
            try:
                with self.building():
                    return self.builder.call(self.target.build, converted, source)
            except Finding as finding:
                if (
                    finding.symptom == "error"
                    and quantized.has_int8_convolution(source.program)
                    and (lack := machine.lacks_int8_convolution)
                ):
                    raise GpuLacksPrecision(lack) from None
                raise

        return self.once("build", build)

    @property
    def ran(self) -> in_worker.Ran:
        def run() -> in_worker.Ran:
            self.need_gpu()
            saved = self.built.saved
            with self.workers.gpu():
                return self.builder.call(in_worker.run, self.target, saved, self.feeds)

        return self.once("run", run)

    @property
    def feeds(self) -> list[Feeds]:
        """Return the inputs of each run, in order."""
        return [point.feeds for point in self.reference.sequence]

    @property
    def source(self) -> Source:
        """Return what the target is given. For a saved model that needs no reference, so a refusal comes at once."""
        return self._source(self.target.wants_samples)

    @property
    def source_with_samples(self) -> Source:
        return self._source(with_samples=True)

    def _source(self, with_samples: bool) -> Source:
        subject = self.case.subject
        records = self.target.patterns() if self.case.route == "plugin" else []
        own = [record for record in records if not isinstance(subject, OpSubject) or record.name == subject.name]
        patterns = list(map(self.workers.store.pattern, own))
        return dataclasses.replace(source_of(self.case, self.saved, with_samples), patterns=patterns)

    @property
    def saved(self) -> FedProgram:
        """Return the program and its inputs. An op or a generated graph has those only once it has a reference."""
        given = self._stages.get("reference")
        return given.saved if isinstance(given, Reference) else self.case.subject.saved or self.reference.saved

    def trial(self, saved: FedProgram, reference: Reference | None = None, keeps_limit: bool = False) -> "CaseRun":
        """Return a run of another program, such as a part of this one, on the same target and route."""
        limit = self.case.subject.max_error if keeps_limit and isinstance(self.case.subject, Model) else math.inf
        case = Case(Model("trial", self.precision.name, saved, max_error=limit), self.case.route)
        return CaseRun(self.workers, self.target, case, reference)

    @property
    def failed_stage(self) -> str | None:
        """Return `convert` or `build` if that stage has failed."""
        return next((name for name in ("convert", "build") if isinstance(self._stages.get(name), CheckError)), None)

    def fails_in(self, stage: str) -> bool:
        """Run the case up to `convert` or `build`, and return whether that fails."""
        with contextlib.suppress(CheckError):
            self.converted if stage == "convert" else self.built  # noqa: B018  (reading it runs the stage)
        return self.failed_stage == stage

    @property
    def arithmetic(self) -> Arithmetic:
        accumulator = self.target.accumulator(self.precision, self.case.route)
        return dataclasses.replace(widest_arithmetic(self.case.subject, self.reference), accumulator=accumulator)

    @property
    def fallbacks(self) -> Sequence[str]:
        """Return the ops that run outside TensorRT, or none if the case has not been built."""
        return getattr(self._stages.get("build"), "fallbacks", ())

    @property
    def has_compiled_plugins(self) -> bool:
        return self.case.route == "plugin" and bool(self.target.plugin_libraries)

    def excuse(self, finding: Finding) -> None:
        """Raise `NotRun` if a compiled plugin ended its process only because it found no CUDA driver."""
        if isinstance(finding, Death) and self.has_compiled_plugins and not self.workers.machine.gpu:
            for line in filter(NEEDS_GPU.search, finding.last_words[-4:]):
                raise NotRun(f"the plugin library ends the process when there is no GPU: {line}")

    def need_gpu(self) -> None:
        """Raise `NotRun` unless the target can run engines on this machine."""
        if obstacle := self.target.obstacles(self.workers.machine)[1]:
            raise NotRun(obstacle)
        self._need_precision()

    def need_builder(self) -> None:
        """Raise `NotRun` unless the target can build engines on this machine."""
        if obstacle := self.target.obstacles(self.workers.machine)[0]:
            raise NotRun(obstacle)
        self._need_precision()

    def building(self, same_graph: bool = True) -> contextlib.AbstractContextManager[None]:
        """Return the lock to hold during a build. One that times tactics needs the GPU to itself.

        Without `same_graph`, the build is of some variation of the case, for which there may be no timings.
        """
        machine, target = self.workers.machine, self.target
        if not machine.devices:
            return contextlib.nullcontext()
        times_tactics = machine.times_tactics or target.always_times_tactics
        if times_tactics and same_graph and supports(target, KeepsTimings):
            times_tactics = not self.builder.call(target.has_timings, self.converted, self.source)
        return self.workers.gpu(alone=times_tactics)

    def _need_precision(self) -> None:
        if lack := self.workers.machine.lacks(self.precision):
            raise GpuLacksPrecision(lack)

    def once(self, stage: str, work: Callable[[], T]) -> T:
        """Return what `work` gave the first time, or raise what it raised."""
        if stage not in self._stages:
            outer, self.current_stage = self.current_stage, stage
            try:
                self._stages[stage] = work()
            except CheckError as error:
                self._stages[stage] = error
            finally:
                self.current_stage = outer
        if isinstance(self._stages[stage], CheckError):
            raise self._stages[stage]
        return self._stages[stage]


def tf32_override(target: Target, case: Case) -> str | None:
    if isinstance(target, EngineFile):
        return None
    return edition.tf32_override(case.subject.precision.name, is_deployed=isinstance(case.subject, Model))


def widest_arithmetic(subject: Subject, reference: Reference) -> Arithmetic:
    """Return the arithmetic of the case, with the narrowest accumulator that any target may use."""
    margin = DEEP_MARGIN if subject.is_deep else 1.0
    limit = (subject.max_error, subject.probabilities) if isinstance(subject, Model) else ()
    if isinstance(subject, Model) and subject.data and subject.data.pools_errors(reference.points[0].outputs):
        limit = math.inf, subject.probabilities
    return Arithmetic(subject.precision, reference.terms, default_accumulator(subject.precision), margin, *limit)


def source_of(case: Case, saved: FedProgram, with_samples: bool = False) -> Source:
    """Return what a target is given for the case. Its shape ranges span all of its points."""
    optimal = next(point for point in saved.points if point.name == "opt")
    shapes = {}
    values = {}
    for index, tensor in enumerate(optimal.inputs):
        extents = list(zip(*(point.inputs[index].shape for point in saved.points), strict=True))
        shapes[tensor.name] = tuple(map(min, extents)), tensor.shape, tuple(map(max, extents))
        is_static = len(set(shapes[tensor.name])) == 1
        if is_static and tensor.dtype in INTEGERS and len(tensor.shape) <= 1 and 0 < tensor.array.size <= MOST_AXES:
            seen = np.array([point.inputs[index].array.ravel() for point in saved.points])
            values[tensor.name] = tuple(
                tuple(each.tolist()) for each in (seen.min(0), tensor.array.ravel(), seen.max(0))
            )
    return Source(
        saved.program,
        {tensor.name: tensor.array for tensor in saved.weights},
        {tensor.name: tensor.dtype for tensor in optimal.inputs},
        shapes,
        case.subject.precision,
        case.route,
        case.subject.marks,
        samples=[point.feeds for point in saved.points] if with_samples else (),
        values=values,
    )
