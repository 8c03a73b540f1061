"""Writes the references of the selected jobs into a bundle."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from conformance.cases.case import Case, Subject
from conformance.cases.data import Data
from conformance.cases.models import Model
from conformance.cases.ops import OpSubject
from conformance.checks import agreement
from conformance.checks.result import Result
from conformance.errors import BadInput, CheckError, Finding
from conformance.reference import bundle
from conformance.reference.data import Reference
from conformance.reference.store import PaddleStore, paddle_version
from conformance.run.select.selection import Job, Selection
from conformance.run.session import Session, sessions
from conformance.stages.case_run import CaseRun, widest_arithmetic
from conformance.system import outputs
from conformance.system.outputs import kinds
from conformance.targets.builtin import Builtin
from conformance.targets.paddle2onnx import Paddle2Onnx

_MODEL_SAMPLE = 2**20
"""A bundle of models has few outputs, so it can hold far more elements of each than a bundle of the matrix."""
_LEAST_SAMPLE = 64


def write(
    selection: Selection,
    jobs: Sequence[Job],
    path: Path,
    sample: int | None = None,
    spares: Sequence[Subject] = (),
    unreadable: Sequence[Result] = (),
) -> list[str]:
    """Write the bundle. Return a line for each case that Paddle gave no reference for, unless that is known.

    It holds at most `sample` elements of each output. A model that was `unreadable` fails wherever the bundle goes.
    """
    if sample is None:
        sample = _MODEL_SAMPLE if selection.settings.models.paths else bundle.SAMPLE
    if sample < _LEAST_SAMPLE:
        raise BadInput(f"--sample must be {_LEAST_SAMPLE} or more")
    outputs.claim([(path, kinds.BUNDLE)], selection.settings.input_paths)
    if selection.bundle or paddle_version() is None:
        raise BadInput("making a bundle needs Paddle, and no other bundle")
    converting = [target for target in selection.targets if target.converts_with_paddle]
    if any(target.name == Paddle2Onnx.name and not target.version() for target in converting):
        raise BadInput(f"{Paddle2Onnx.name} is not installed, so the bundle cannot hold its conversions")
    manifest = bundle.Manifest(selection.tier, selection.seed, selection.shard, paddle_version())
    manifest.converters = {target.name: target.version() for target in converting}
    manifest.spares = [subject.id for subject in spares]
    manifest.definitions = {result.case: result.definition for result in unreadable}
    manifest.failures = {result.case: result.reason or "" for result in unreadable}
    manifest.models = {result.case: (result.model or "", result.dtype or "", None) for result in unreadable}
    unexpected = []

    def compute(session: Session, subject: Subject) -> tuple[Subject, Reference | Finding, bundle.Conversions]:
        store = session.workers.store
        assert isinstance(store, PaddleStore)
        try:
            reference = store.get(subject)
            if isinstance(subject, Model) and subject.data:
                reference = _with_worst_inputs(
                    CaseRun(session.workers, Builtin(selection.folders), Case(subject), reference), subject.data
                )
        except Finding as finding:
            is_known = any(rule.symptom == "reference" and rule.selects(subject.id) for rule in selection.rules)
            if not (is_known or subject.is_excluded):
                unexpected.append(f"{subject.id}: {finding}")
            return subject, finding, {}
        own = [subject.op] if isinstance(subject, OpSubject) and subject.op.pattern else []
        for record in (*own, *(each for target in selection.targets for each in target.patterns())):
            manifest.patterns[record.name] = store.pattern(record)
        if files := store.dependencies(subject):
            manifest.dependencies.setdefault(subject.name, {}).update(files)
        runs = [
            CaseRun(session.workers, target, Case(subject, route), reference)
            for target in converting
            for route in (target.routes(subject.op) if isinstance(subject, OpSubject) else [None])
        ]
        return subject, reference.sample(sample, widest_arithmetic(subject, reference)), dict(map(conversion, runs))

    subjects = list(dict.fromkeys([*(job.case.subject for job in jobs), *spares]))
    with sessions(selection, path.parent, len(subjects)) as pool:
        bundle.write(path, manifest, pool.map(compute, subjects))
    return unexpected


def _with_worst_inputs(run: CaseRun, data: Data) -> Reference:
    """A GPU host cannot work out a budget, so the inputs that get one are those that agree worst in `convert`."""
    if data.worst is None:
        with contextlib.suppress(CheckError):  # a model that does not convert may still have an engine
            agreement.survey(run, data, on_gpu=False)
    agreement.give_full_budget(run, data)
    return run.reference


def conversion(run: CaseRun) -> tuple[tuple[str, str], bytes | CheckError]:
    """Return the case's conversion, or the failure to convert it, under its key in a bundle."""
    key = run.target.name, run.case.id
    try:
        return key, run.converted
    except CheckError as error:
        return key, error
