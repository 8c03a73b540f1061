"""One case on one target, with the stages that its checks share."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from conformance.checks import in_worker
from conformance.checks.workers import Workers
from conformance.errors import CheckError, Finding, GpuLacksPrecision, NotRun
from conformance.matrix import programs
from conformance.matrix.case import Case, Config, ProgramSubject
from conformance.oracle.budget import DEEP_MARGIN, Arithmetic, default_accumulator
from conformance.oracle.compare import Comparison, check_dtypes, compare
from conformance.oracle.evidence import blind_outputs
from conformance.oracle.expected import KINDS
from conformance.precision import INTEGERS, is_float
from conformance.program import keeping, quantized
from conformance.program.flow import chains_arithmetic
from conformance.reference.data import Reference
from conformance.results.records import Coverage, Result
from conformance.runtime import edition
from conformance.targets.base import Built, Feeds, Source, Target
from conformance.targets.exported import EngineFile
from conformance.targets.protocols import KeepsTimings, ReportsPrecision, supports

T = TypeVar("T")

_MOST_AXES = 8
_MOST_COUNTS = 64
"""An integer output of up to this size may be a count for each sample, which is often rightly the same for all."""


class CaseRun:
    """The stages are `reference`, `converted`, `built` and `ran`. Each runs once, when a check first reads it.

    A stage's failure is kept too, and raised for every check that needs the stage. So a hang is waited for only once.
    """

    def __init__(self, workers: Workers, target: Target, case: Case, reference: Reference | None = None) -> None:
        self.workers = workers
        self.target = target
        self.case = case
        self.precision = case.config.precision
        self.tf32_override = tf32_override(target, case)
        self.builder = workers.builder(self.tf32_override)
        self.loader = workers.loader(self.tf32_override)
        self._stages: dict[str, Any] = {"reference": reference} if reference else {}
        self.current_stage: str | None = None

    @property
    def reference(self) -> Reference:
        return self._once("reference", lambda: self.workers.store.get(self.case.config))

    @property
    def converted(self) -> bytes:
        def convert() -> bytes:
            source = self.source
            if bundled := self.workers.store.conversion(self.target.name, self.case.id):
                return bundled
            if self.target.wants_legacy:
                legacy = self._program.legacy or self.workers.store.legacy(self.case.config)
                source = dataclasses.replace(source, legacy=legacy)
            return self.builder.call(self.target.convert, source)

        return self._once("convert", convert)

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

        return self._once("build", build)

    @property
    def ran(self) -> in_worker.Ran:
        def run() -> in_worker.Ran:
            self.need_gpu()
            saved = self.built.saved
            with self.workers.gpu():
                return self.builder.call(in_worker.run, self.target, saved, self.feeds)

        return self._once("run", run)

    @property
    def feeds(self) -> list[Feeds]:
        """Return the inputs of each run, in order."""
        return [point.feeds for point in self.reference.sequence]

    @property
    def source(self) -> Source:
        """Return what the target is given. For a saved model that needs no reference, so a refusal comes at once."""
        return source_of(self.case, self._program, self.target.wants_samples)

    @property
    def _program(self) -> Reference | ProgramSubject:
        given = self._stages.get("reference")
        return given if isinstance(given, Reference) else self.case.config.subject or self.reference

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
        return dataclasses.replace(widest_arithmetic(self.case.config, self.reference), accumulator=accumulator)

    @property
    def fallbacks(self) -> Sequence[str]:
        """Return the ops that run outside TensorRT, or none if the case has not been built."""
        return getattr(self._stages.get("build"), "fallbacks", ())

    @property
    def has_compiled_plugins(self) -> bool:
        return self.case.route == "plugin" and bool(self.target.plugin_libraries)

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

    def check_output_dtypes(self, dtypes: Sequence[str]) -> None:
        check_dtypes(dtypes, self.reference.points[0].outputs)

    def check_precision(self, result: Result) -> None:
        """Raise if an fp16 or bf16 case was converted to fp32 between casts, which would hide every overflow."""
        result.kept_fp32 = keeping.kept_names(self._program.program) or None
        if self.precision.storage == "float32" or result.kept_fp32:
            return
        try:
            in_half_precision = self._once("precision", self._computes_in_half_precision)
        except NotRun as reason:
            result.leave_unproved(str(reason))
            return
        if not in_half_precision:
            raise Finding("dtype", f"the graph computes in fp32 between casts, and not in {self.precision.name}")

    def note_eight_bits(self, result: Result) -> None:
        """Record whether the layers of a quantized case really run in 8 bits. TensorRT may run them in floats."""
        if not quantized.formats(self.source.program):
            return
        if self.workers.machine.no_gpu:
            result.leave_unproved("whether the layers run in 8 bits, which only a GPU shows")
        elif layers := self.built.in_eight_bits:
            result.eight_bit = f"{sum(layers)} of {len(layers)} layers that multiply or pool ran in 8 bits"
        else:
            result.eight_bit = "the engine inspector shows no layer that multiplies or pools"

    def check_kernel_dtypes(self, dtypes: Sequence[str], result: Result) -> None:
        """Record the dtypes that the plugins' kernels were compiled for, and raise unless they are the case's."""
        result.kernel_dtype = ", ".join(dtypes) or None
        if any(dtype != self.precision.storage for dtype in dtypes) and not keeping.kept_names(self._program.program):
            raise Finding("dtype", f"a plugin's kernel is for {result.kernel_dtype}, not {self.precision.storage}")

    def compare(self, runs: in_worker.Runs) -> Comparison:
        """Compare the engine's outputs with the reference. A wrong dtype or shape is raised."""
        self.check_output_dtypes([output.dtype.name for output in runs[0]])
        return compare(runs, self.reference.sequence, self.arithmetic)

    def record(self, comparison: Comparison, result: Result) -> None:
        """Write the comparison's measurements into `result`, and raise what it found wrong."""
        result.budget_used = _rounded(comparison.budget_used)
        result.bias_used = _rounded(comparison.bias_used)
        result.error_l2 = _rounded(comparison.error_l2)
        result.largest_error = _rounded(comparison.largest_error) or None
        result.sampled = comparison.sampled or None
        if comparison.unchecked:
            result.leave_unproved("the elements outside a sample, for which a bundle this old has no checksums")
        if self.case.config.op is programs.record:
            result.inputs = [dataclasses.asdict(each) for each in _coverage(self.reference)]
        result.error_map = comparison.error_map
        if self.reference.computed_in != "float64":
            result.reference_dtype = self.reference.computed_in
        result.expectation = ", ".join(kind for kind in KINDS if kind in comparison.kinds) or None
        result.visible_error = _worst(comparison.visible)
        result.visible_channel_error = _worst(comparison.visible_in_channel)
        result.undecided = _rounded(comparison.undecided) or None
        if comparison.finding:
            raise comparison.finding
        self._weigh_evidence(result)

    def _weigh_evidence(self, result: Result) -> None:
        """Make a pass inconclusive if zeros or a constant would have passed too."""
        points, config = self.reference.points, self.case.config
        blind = self._once("evidence", lambda: blind_outputs(points, self.arithmetic))
        if len(blind) == len(points[0].outputs) and not config.has_constant_answer:
            names = ", ".join(tensor.name for tensor in points[0].inputs)
            remedy = f"Use --inputs to give {names} {blind[0].advice}"
            result.outcome = "inconclusive"
            result.reason = f"a wrong answer could have passed: {'; '.join(map(str, blind))}. "
            result.reason += remedy if config.subject else f"Give the record {blind[0].advice}"
            if result.sampled:
                result.reason += ". The bundle holds only a sample of the output, so a larger --sample may be enough"
        elif config.subject and not config.subject.left_out:  # a part has many outputs that the model does not
            for each in blind:
                output = points[0].outputs[each.output]
                if is_float(output.dtype) or output.values.size > _MOST_COUNTS:
                    result.leave_unproved(f"{config.id}: {each}")

    def _need_precision(self) -> None:
        if lack := self.workers.machine.lacks(self.precision):
            raise GpuLacksPrecision(lack)

    def _computes_in_half_precision(self) -> bool:
        if not chains_arithmetic(self._program.program):
            return True
        if not supports(self.target, ReportsPrecision):
            raise NotRun(f"{self.target.name} does not show whether it computes in {self.precision.name}")
        return self.builder.call(self.target.computes_in, self.converted, self.precision.storage)

    def _once(self, stage: str, work: Callable[[], T]) -> T:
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
    return edition.tf32_override(case.config.precision.name, is_deployed=case.config.op is programs.record)


def widest_arithmetic(config: Config, reference: Reference) -> Arithmetic:
    """Return the arithmetic of the case, with the narrowest accumulator that any target may use."""
    margin = DEEP_MARGIN if config.op.deep else 1.0
    max_error = config.subject.max_error if config.subject else math.inf
    return Arithmetic(config.precision, reference.terms, default_accumulator(config.precision), margin, max_error)


def source_of(case: Case, reference: Reference | ProgramSubject, with_samples: bool = False) -> Source:
    """Return what a target is given for the case. Its shape ranges span all of the reference's points."""
    optimal = next(point for point in reference.points if point.name == "opt")
    shapes = {}
    values = {}
    for index, tensor in enumerate(optimal.inputs):
        extents = list(zip(*(point.inputs[index].shape for point in reference.points), strict=True))
        shapes[tensor.name] = tuple(map(min, extents)), tensor.shape, tuple(map(max, extents))
        is_static = len(set(shapes[tensor.name])) == 1
        if is_static and tensor.dtype in INTEGERS and len(tensor.shape) <= 1 and 0 < tensor.array.size <= _MOST_AXES:
            seen = np.array([point.inputs[index].array.ravel() for point in reference.points])
            values[tensor.name] = tuple(
                tuple(each.tolist()) for each in (seen.min(0), tensor.array.ravel(), seen.max(0))
            )
    return Source(
        reference.program,
        {tensor.name: tensor.array for tensor in reference.weights},
        {tensor.name: tensor.dtype for tensor in optimal.inputs},
        shapes,
        case.config.precision,
        case.route,
        case.config.op.marks,
        samples=[point.feeds for point in reference.points] if with_samples else (),
        values=values,
    )


def _coverage(reference: Reference) -> Iterator[Coverage]:
    by_name = zip(*(point.inputs for point in reference.points), strict=True)
    is_drawn = any(tensor.seed for tensor in reference.points[0].inputs)
    for tensors in by_name:
        finite = [array[np.isfinite(array)] for array in (each.array.astype(np.float32) for each in tensors)]
        ends = [float(end) for array in finite if array.size for end in (array.min(), array.max())] or [0.0]
        shapes = list(dict.fromkeys("x".join(map(str, each.shape)) or "scalar" for each in tensors))
        origin = "inner" if reference.left_out else "drawn" if is_drawn else "real"
        yield Coverage(tensors[0].name, origin, shapes, min(ends), max(ends))


def _worst(by_output: Mapping[str, float]) -> float | None:
    return _rounded(max(by_output.values())) if by_output else None


def _rounded(measure: float) -> float:
    return float(f"{measure:.4g}")
