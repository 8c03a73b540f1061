"""One case on one target, with the stages that its checks share."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from conformance.checks import remote
from conformance.checks.lab import Lab
from conformance.errors import NotRun, Verdict
from conformance.matrix.case import Case
from conformance.reference.budget import DEEP_MARGIN, Arithmetic
from conformance.reference.data import Reference
from conformance.targets.base import Built, Feeds, Source, Target

T = TypeVar("T")


class Trial:
    """Each stage is tried once. Its verdict, too, serves every check that needs it, so a hang is waited for once."""

    def __init__(self, lab: Lab, target: Target, case: Case, reference: Reference | None = None) -> None:
        self.lab, self.target, self.case = lab, target, case
        self.precision = case.config.precision
        self.builder, self.loader = lab.builder(self.precision), lab.loader(self.precision)
        self._stages: dict[str, Any] = {"reference": reference} if reference else {}

    @property
    def reference(self) -> Reference:
        return self._once("reference", lambda: self.lab.store.get(self.case.config))

    @property
    def feeds(self) -> list[Feeds]:
        return [point.feeds for point in self.reference.sequence]

    @property
    def arithmetic(self) -> Arithmetic:
        accumulator = self.target.accumulator(self.precision, self.case.route)
        margin = DEEP_MARGIN if self.case.config.op.deep else 1.0
        return Arithmetic(self.precision, self.reference.terms, accumulator, margin)

    @property
    def source(self) -> Source:
        return source_of(self.case, self.reference)

    @property
    def converted(self) -> bytes:
        def convert() -> bytes:
            source = self.source
            if carried := self.lab.store.conversion(self.target.name, self.case.id):
                return carried
            if self.target.wants_legacy:
                legacy = self.reference.legacy or self.lab.store.legacy(self.case.config)
                source = dataclasses.replace(source, legacy=legacy)
            return self.builder.call(self.target.convert, source)

        return self._once("convert", convert)

    @property
    def built(self) -> Built:
        def build() -> Built:
            self.need_builder()
            converted = self.converted
            with self.building():
                return self.builder.call(self.target.build, converted, self.source)

        return self._once("build", build)

    @property
    def fallbacks(self) -> Sequence[str]:
        """The ops that run outside TensorRT, if the case has been built."""
        return getattr(self._stages.get("build"), "fallbacks", ())

    @property
    def ran(self) -> remote.Ran:
        def run() -> remote.Ran:
            self.need_gpu()
            saved = self.built.saved
            with self.lab.gpu():
                return self.builder.call(remote.run, self.target, saved, self.feeds)

        return self._once("run", run)

    def need_gpu(self) -> None:
        if obstacle := self.target.obstacles(self.lab.machine)[1]:
            raise NotRun(obstacle)

    def need_builder(self) -> None:
        if obstacle := self.target.obstacles(self.lab.machine)[0]:
            raise NotRun(obstacle)

    def building(self) -> contextlib.AbstractContextManager[None]:
        """A build may use the GPU, if there is one."""
        return self.lab.gpu() if self.lab.machine.devices else contextlib.nullcontext()

    def _once(self, stage: str, work: Callable[[], T]) -> T:
        if stage not in self._stages:
            try:
                self._stages[stage] = work()
            except Verdict as verdict:
                self._stages[stage] = verdict
        if isinstance(self._stages[stage], Verdict):
            raise self._stages[stage]
        return self._stages[stage]


def source_of(case: Case, reference: Reference) -> Source:
    points, shapes = reference.points, {}
    best = next(point for point in points if point.name == "opt")
    for index, tensor in enumerate(best.inputs):
        extents = list(zip(*(point.inputs[index].shape for point in points), strict=True))
        shapes[tensor.name] = tuple(map(min, extents)), tensor.shape, tuple(map(max, extents))
    return Source(
        reference.program,
        {tensor.name: tensor.array for tensor in reference.weights},
        {tensor.name: tensor.dtype for tensor in best.inputs},
        shapes,
        case.config.precision,
        case.route,
        case.config.op.marks,
    )


def conversion(trial: Trial) -> tuple[tuple[str, str], bytes | Verdict]:
    """As a bundle holds it."""
    try:
        return (trial.target.name, trial.case.id), trial.converted
    except Verdict as verdict:
        return (trial.target.name, trial.case.id), verdict
