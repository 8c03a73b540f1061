"""Explains a session's failures: it finds the op at fault, reduces the program, and writes a reproduction."""

import contextlib
import dataclasses
import math
import re
import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from conformance.checks.registry import perform
from conformance.checks.result import Result
from conformance.errors import CheckError, FatalError, Finding
from conformance.explain import file_blame, half_precision, reproduction, work_around
from conformance.explain.blame import blame
from conformance.explain.causes import signature
from conformance.explain.reducer import Reduction
from conformance.explain.shrinking import size
from conformance.oracle.accuracy import percent
from conformance.program import keeping, listing
from conformance.program.flow import Flow
from conformance.reference.store import PaddleStore
from conformance.results.known_failures import Rule
from conformance.run.settings import Settings
from conformance.stages import inside
from conformance.stages.case_run import CaseRun
from conformance.system import outputs, paths
from conformance.targets.builtin import Builtin
from conformance.targets.exported import ExportedFile
from conformance.targets.onnx_file import OnnxFile

_REMEDY = "`--keep-fp32 auto` finds the ops to keep in fp32, and checks that engine"
_MOST_NAMED_OPS = 24
_MOST_REPRODUCTIONS = 3
"""For one op, target and kind of failure in one session. Replaying any other failure writes its own."""


class Explainer:
    def __init__(
        self, settings: Settings, rules: Sequence[Rule], folder: Path, progress: Callable[[str], None]
    ) -> None:
        self._settings = settings
        self._rules = rules
        self._folder = folder
        self._say = lambda text: progress(f"  {text}")
        self._counts: Counter[tuple[str, ...]] = Counter()

    def explain(self, run: CaseRun, result: Result) -> None:
        is_model, is_graph = result.model is not None, result.is_graph
        if (is_model or is_graph) and self._count(result.case, result.target) > 1:
            return
        if not is_model and self._count(result.op, result.target, *signature(result)) > _MOST_REPRODUCTIONS:
            return
        failure, whole = result, run
        is_tensorrts = is_model and result.outcome == "failed" and work_around.may_help(run, result)
        may_be_in_engine = is_tensorrts or (is_model and run.has_compiled_plugins)  # those run only there
        layer = work_around.layer_at_fault(run, result) if may_be_in_engine and self._settings.checking.blame else None
        has_parts = not isinstance(run.target, ExportedFile)  # a file has none that stand for the model's ops
        if layer:
            if has_parts and isinstance(run.workers.store, PaddleStore):  # a part makes a smaller reproduction
                run, failure = self._blame(run, result)
            self._blame_layer(layer, result, is_whole=run is whole)
            if self._settings.checking.reduce and has_parts:
                run, failure = self._reduce(run, failure, result)
        elif result.outcome == "failed" and isinstance(run.target, OnnxFile):
            self._blame_node(run, result)
        elif result.outcome == "failed" and result.symptom == "inaccurate":  # no part of it is wrong by itself
            self._diagnose_failure(run, result)
        elif has_parts and result.outcome == "failed" and result.symptom not in ("unexpected-pass", "reference"):
            is_the_precision = self._diagnose_failure(run, result)
            if is_model and self._settings.checking.blame and not is_the_precision:
                run, failure = self._blame(run, result)
            if self._settings.checking.reduce if is_model else is_graph and self._settings.graphs.reduce_graphs:
                run, failure = self._reduce(run, failure, result)
        if is_tensorrts and not result.remedy:
            ops = inside.ops_of([*layer.unseen, *layer.steps]) if layer and run is whole else ()
            self._point_at_tensorrt(run, failure, result, run is not whole, ops)
        self.export(run, failure, result)

    def warn(self, run: CaseRun, result: Result) -> None:
        """Say where half precision harms a model whose check did not fail, or comes near to doing so."""
        store, subject = run.workers.store, run.case.subject.saved
        is_half = run.precision.storage != "float32"
        if not (is_half and subject and isinstance(store, PaddleStore)) or self._count(result.case, "warned") > 1:
            return
        with contextlib.suppress(Finding):
            lines = []
            if result.outcome == "inconclusive" or half_precision.has_large_error(result, run.precision):
                lines = half_precision.diagnose(run, store).lines
            is_ours = not isinstance(run.target, ExportedFile)  # which of a file's values are in fp32 is not known
            warnings = lines or (half_precision.warnings(subject, run.precision, store) if is_ours else [])
            result.diagnosis = [*(result.diagnosis or ()), *warnings] or None
            if lines and result.outcome == "inconclusive":
                result.reason = "\n".join([*lines, _REMEDY, result.reason or ""])

    def _diagnose_failure(self, run: CaseRun, result: Result) -> bool:
        """Lead the reason with what half precision has to do with it. Return whether that is the whole cause."""
        store = run.workers.store
        if run.precision.storage == "float32" or result.symptom not in half_precision.WRONG_VALUES:
            return False
        if not isinstance(store, PaddleStore):
            advice = f"to learn whether {run.precision.name} is the cause, and which ops to keep in fp32"
            result.reason = f"{result.reason}\n{advice}, check it with `--keep-fp32 auto` where Paddle is"
            return False
        try:
            diagnosis = half_precision.diagnose(run, store)
        except Finding as finding:
            result.reason = f"{result.reason}\nthere is no diagnosis: {finding.gist}"
            return False
        if result.symptom == "inaccurate":  # it is within what rounding explains, so no target is at fault
            diagnosis = dataclasses.replace(diagnosis, is_the_precision=True)
        result.diagnosis = half_precision.of_failure(run, diagnosis)
        if diagnosis.is_the_precision and result.model:
            advice, result.remedy = self._way_out(run, diagnosis)
            result.culprit = next(iter(diagnosis.lines), None)
            result.reason = "\n".join([*result.diagnosis, advice, result.reason or ""])
        else:
            result.reason = "\n".join([result.reason or "", *result.diagnosis])
        return diagnosis.is_the_precision

    def export(self, run: CaseRun, failure: Result, result: Result) -> None:
        """Write the reproduction of `failure`, which may be that of a part, and note it in `result`."""
        folder = self._folder / "reproductions" / paths.file_name(f"{result.target}-{result.case}-{result.check}")
        files = reproduction.files(run, failure)
        try:
            if files:
                result.reproduction, result.script = str(outputs.write_new_folder(folder, files)), failure.script
        except FatalError as error:
            result.reason = f"{result.reason}\nno reproduction could be written: {error}"

    def _point_at_tensorrt(
        self, run: CaseRun, failure: Result, result: Result, is_part: bool, ops: Sequence[str]
    ) -> None:
        """Name the known faults that look like this one, and the way round.

        A whole model has the ops of too many. So a rule's ops count only in a part, or around the `ops` at fault.
        """
        flow = Flow(run.source.program)
        around = {flow.nodes.index(op) for op, name in keeping.own_names(flow).items() if name in ops}
        seen = dataclasses.replace(failure, op_pairs=listing.op_pairs(run.source.program, around or None))
        lines = [
            f"it looks like the known fault {rule.name}: {rule.reason.strip()}"
            for rule in self._rules
            if (rule.message or (rule.ops and (is_part or around)))
            and rule.resembles(seen, run.workers.environment, listing.lines(run.source.program))
        ]
        if not self._settings.checking.work_around:
            lines.append("the graph is right on a CPU, so `--work-around` may find a form that TensorRT gets right")
            command = self._settings.running.command
            result.remedy = f"{command} --work-around" if command else None
        result.reason = "\n".join([result.reason or "", *lines])

    def _way_out(self, run: CaseRun, diagnosis: half_precision.Diagnosis) -> tuple[str, str | None]:
        """Return the advice for a model that half precision harms, and the command that follows it."""
        if unfit := half_precision.unfit_output(run):
            command, changes = re.subn(r"(?<= --dtype[ =])fp16\b", "bf16", self._settings.running.command)
            advice = f"{unfit}, whichever ops are in fp32: scale it in the model, or pass --dtype bf16 or --dtype tf32"
            return advice, command if changes else None
        if "auto" in self._settings.checking.keep_fp32:
            return "no ops were found whose fp32 would mend it: check it with --dtype tf32", None
        is_few = len(diagnosis.region) <= _MOST_NAMED_OPS
        names = keeping.flag_names(Flow(run.source.program), sorted(diagnosis.region)) if is_few else ()
        return _flags(names), self._with_kept_ops(run)

    def _with_kept_ops(self, run: CaseRun) -> str | None:
        command, checking = self._settings.running.command, self._settings.checking
        can_keep = isinstance(run.target, Builtin | OnnxFile) and "auto" not in checking.keep_fp32
        return f"{command} --keep-fp32 auto" if command and can_keep else None

    def _count(self, *key: str) -> int:
        self._counts[key] += 1
        return self._counts[key]

    def _blame(self, run: CaseRun, result: Result) -> tuple[CaseRun, Result]:
        """Add the op at fault to the result's reason. Return the smallest failing part, or else the whole model."""
        store, blamed = run.workers.store, None
        why_not = "no part of the model fails by itself"
        if not isinstance(store, PaddleStore):
            why_not = "that needs Paddle, and the model in place of a bundle"
        else:
            try:
                blamed = blame(run, result.check, store, self._say)
            except Finding as finding:
                why_not = finding.gist
        if blamed is None:
            result.reason = f"{result.reason}\nno op was blamed: {why_not}"
            return run, result
        lines = [
            f"the first op at fault is {blamed.text}",
            blamed.result.reason,
            f"in the whole model: {result.reason}",
        ]
        result.culprit, result.reason = lines[0], "\n".join(map(str, lines))
        return blamed.run, dataclasses.replace(
            blamed.result, case=result.case, reason=result.reason, replay=result.replay
        )

    def _blame_layer(self, layer: inside.Seen, result: Result, is_whole: bool) -> None:
        ops = " + ".join(inside.ops_of(layer.steps)) or "a change of layout"
        if layer.layer.plugin:
            ops = f"the plugin {layer.layer.plugin}, which gives the result of {ops.rpartition(' + ')[2]}"
        if earlier := [op for op in inside.ops_of(layer.unseen) if op not in inside.ops_of(layer.steps)]:
            ops += f", or one before it whose result is not seen, with {', '.join(earlier[-_MOST_NAMED_OPS:])}"
        is_nan = any(sketch.largest == math.inf for sketch in layer.layer.sketches)
        harm = "has a NaN or an infinity" if is_nan else f"is off by {percent(layer.error or 0)}"
        result.culprit = f"the engine's layer at fault is {ops}"
        detail = f"its result {harm}, from inputs that are off by {percent(layer.before)}"
        lines = (
            result.culprit,
            f"{detail}; TensorRT calls it {layer.layer.name}",
            f"in the whole model: {result.reason}" if is_whole else str(result.reason),
        )
        result.reason = "\n".join(lines)

    def _blame_node(self, run: CaseRun, result: Result) -> None:
        """Lead the reason with the node at fault in the user's file."""
        store = run.workers.store
        is_wanted = self._settings.checking.blame and result.symptom in half_precision.WRONG_VALUES
        if not is_wanted or run.failed_stage:
            return
        if not isinstance(store, PaddleStore):
            result.reason = (
                f"{result.reason}\nno node was blamed: that needs Paddle, and the model in place of a bundle"
            )
            return
        self._say("searching the file for the node at fault")
        try:
            fault = file_blame.find(run, result, store)
        except CheckError as error:
            result.reason = f"{result.reason}\nno node was blamed: {str(error).splitlines()[0]}"
            return
        remedy = [_flags(fault.overflowing)] if fault.is_the_cast else []
        result.diagnosis, result.culprit = (
            fault.lines or None,
            ". ".join(dict.fromkeys([*fault.lines[:1], *fault.lines[-1:]])),
        )
        result.remedy = self._with_kept_ops(run) if fault.is_the_cast else None
        result.reason = "\n".join([*fault.lines, *remedy, result.reason or ""])

    def _reduce(self, run: CaseRun, failure: Result, result: Result) -> tuple[CaseRun, Result]:
        """Add the smallest failing program to the result, and return it. With a bundle, `conformance reduce` does."""
        store = run.workers.store
        if not isinstance(store, PaddleStore):
            return run, failure
        plain = perform(run, result.check)  # its message has nothing added by a rule or by the search
        if plain.outcome != "failed":
            return run, failure
        reduction, smallest = Reduction(plain, run.saved, plain, run.workers.environment), run
        for smaller in reduction.descend(run, store):
            if (ops := size(smaller.saved)[0]) < size(smallest.saved)[0]:
                self._say(f"reducing: {ops} ops are left")
            smallest = smaller
        result.reduced = listing.lines(reduction.subject.program)
        result.op_pairs = listing.op_pairs(reduction.subject.program)
        lines = [result.reason, "the smallest program that fails in this way:", *(f"  {x}" for x in result.reduced)]
        result.reason = "\n".join(map(str, [*lines, f"there, {reduction.result.reason}"]))
        return smallest, dataclasses.replace(
            reduction.result, case=result.case, reason=result.reason, replay=result.replay
        )


def _flags(names: Sequence[str]) -> str:
    if not 0 < len(names) <= _MOST_NAMED_OPS:
        return _REMEDY
    return f"keep these ops in fp32: {shlex.join(word for name in names for word in ('--keep-fp32', name))}\n{_REMEDY}"
