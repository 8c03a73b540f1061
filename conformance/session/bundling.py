"""Writes the references of the selected jobs into a bundle."""

from collections.abc import Sequence
from pathlib import Path

from conformance import outputs
from conformance.checks.case_run import CaseRun, widest_arithmetic
from conformance.errors import BadInput, CheckError, Finding
from conformance.matrix.case import Case, Config
from conformance.outputs import kinds
from conformance.reference import bundle
from conformance.reference.data import Reference
from conformance.reference.store import PaddleStore, paddle_version
from conformance.results.records import Result
from conformance.session import parallel
from conformance.session.runner import Session
from conformance.session.selection import Job, Selection
from conformance.targets.paddle2onnx import Paddle2Onnx

_MODEL_SAMPLE = 2**20
"""A bundle of models has few outputs, so it can hold far more elements of each than a bundle of the matrix."""
_LEAST_SAMPLE = 64


def write(
    selection: Selection,
    jobs: Sequence[Job],
    path: Path,
    sample: int | None = None,
    spares: Sequence[Config] = (),
    unreadable: Sequence[Result] = (),
) -> list[str]:
    """Write the bundle. Return a line for each case that Paddle gave no reference for, unless that is known.

    It holds at most `sample` elements of each output. A model that was `unreadable` fails wherever the bundle goes.
    """
    if sample is None:
        sample = _MODEL_SAMPLE if selection.settings.models else bundle.SAMPLE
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
    manifest.spares = [config.id for config in spares]
    manifest.definitions = {result.case: result.definition for result in unreadable}
    manifest.failures = {result.case: result.reason or "" for result in unreadable}
    unexpected = []

    def compute(session: Session, config: Config) -> tuple[Config, Reference | Finding, bundle.Conversions]:
        store = session.workers.store
        assert isinstance(store, PaddleStore)
        try:
            reference = store.get(config)
        except Finding as finding:
            is_known = any(rule.symptom == "reference" and rule.selects(config.id) for rule in selection.rules)
            if not (is_known or config.is_excluded):
                unexpected.append(f"{config.id}: {finding}")
            return config, finding, {}
        if files := store.dependencies(config):
            manifest.dependencies.setdefault(config.op.name, {}).update(files)
        runs = [
            CaseRun(session.workers, target, Case(config, route), reference)
            for target in converting
            for route in target.routes(config.op)
        ]
        return config, reference.sample(sample, widest_arithmetic(config, reference)), dict(map(conversion, runs))

    configs = list(dict.fromkeys([*(job.case.config for job in jobs), *spares]))
    with parallel.mapped(compute, configs, selection, path.parent) as entries:
        bundle.write(path, manifest, entries)
    return unexpected


def conversion(run: CaseRun) -> tuple[tuple[str, str], bytes | CheckError]:
    """Return the case's conversion, or the failure to convert it, under its key in a bundle."""
    key = run.target.name, run.case.id
    try:
        return key, run.converted
    except CheckError as error:
        return key, error
