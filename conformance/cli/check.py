"""`conformance check`: every check that this machine allows, on a user's saved models."""

import argparse
import contextlib
import dataclasses
import shlex
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from conformance import folders, targets
from conformance.checks import reproduction
from conformance.checks.lab import Lab
from conformance.checks.steps import perform
from conformance.checks.trial import Trial, conversion
from conformance.errors import BadInput, Finding
from conformance.history import assess, sources
from conformance.history.timeline import timeline
from conformance.matrix.case import Case
from conformance.models import cases, inputs, saved
from conformance.models.blame import blame
from conformance.precision import PRECISIONS
from conformance.reference import bundle
from conformance.reference.data import Reference, Tensor
from conformance.reference.store import PaddleStore
from conformance.report import page, summary
from conformance.results.files import Places, Result, Run, Writer, fresh_id, timestamp
from conformance.targets.base import GPU_CHECKS, Target

_SAMPLE = 2**20
"""A model has few outputs, so its bundle can hold far more of each than the matrix's."""


def add_commands(commands: Any) -> None:
    parser = commands.add_parser("check", help="check saved models", allow_abbrev=False)
    add = parser.add_argument
    add("models", nargs="+", type=Path, metavar="MODEL", help="a folder, prefix or file of a model; or one bundle")
    add("--target", action="append", metavar="NAME", help="may be repeated (default: builtin)")
    add("--dtype", action="append", choices=PRECISIONS, help="may be repeated (default: fp32)")
    given = parser.add_mutually_exclusive_group().add_argument
    given(
        "--shape",
        action="append",
        type=inputs.parse_shape,
        default=[],
        metavar="NAME=1x3x48x320",
        help="or MIN:OPT:MAX",
    )
    given("--inputs", action="append", type=Path, default=[], metavar="FILE", help="an .npz of inputs; may be repeated")
    add("--route", choices=["lowered", "plugin"], default="lowered", help="of builtin, for ops that have a plugin")
    add("--plugins", action="append", type=Path, default=[], metavar="DIR", help="a plugin folder")
    add("--paddle-python", type=Path, metavar="PATH", help="the interpreter of the paddle-trt target")
    add("--engine-cache", type=Path, metavar="DIR", help="keep engines here, and build none that is kept")
    add("--seed", type=int, default=0, metavar="N", help="of drawn inputs")
    add("--results", type=Path, metavar="FILE", help="the result file (default: .conformance/RUN/results.jsonl)")
    add("--report", type=Path, metavar="FILE", help="the HTML report (default: beside the result file)")
    add("--write-bundle", type=Path, metavar="FILE", help="also write a bundle, to check on a GPU host with no Paddle")
    add("--require-gpu", action="store_true", help="fail if a GPU check could not run")
    add("--time-limit", type=int, default=3600, metavar="SECONDS", help="for one step (default: 3600)")
    parser.set_defaults(command=_check)


def _say(text: str) -> None:
    print(summary.printable(text), flush=True)


def _check(options: argparse.Namespace) -> int:
    if options.time_limit < 1:
        raise BadInput("--time-limit must be 1 or more")
    plugins, limit = folders.discover(options.plugins), min(options.time_limit, 10**6)
    settings = {"paddle_python": options.paddle_python, "engine_cache": options.engine_cache}
    chosen = [targets.find(name)(plugins, **settings) for name in dict.fromkeys(options.target or ["builtin"])]
    from_bundle = options.models[0].is_file() and (
        options.models[0].suffix == ".zip" or zipfile.is_zipfile(options.models[0])
    )
    store = bundle.Bundle(options.models[0]) if from_bundle else PaddleStore(plugins, options.seed, limit)
    run = Run(fresh_id(), timestamp(), "pr", options.seed, {}, command=shlex.join(["conformance", *options.words]))
    places = Places.of(
        run.id, options.results, options.report, [options.write_bundle, *options.models, *options.inputs]
    )
    with contextlib.closing(Lab(store, limit, targets=chosen)) as lab:
        # Every model is read before any is checked, so that a mistake shows at once.
        asked = dict(_bundled(store, options) if isinstance(store, bundle.Bundle) else _asked(store, options))
        run.selection, carried = shlex.join(["check", *asked, *(each.name for each in chosen)]), []
        with contextlib.closing(Writer(places.results)) as writer:
            run.environment = lab.environment
            writer.begin(run)
            for name, reference in asked.items():
                config = cases.config_of(name, reference)
                if isinstance(store, PaddleStore):
                    reference = _answered(store, name, reference, options.seed)
                routes = [
                    options.route if (each.name, options.route) == ("builtin", "plugin") else None for each in chosen
                ]
                trials = [
                    Trial(lab, t, Case(config, route), reference) for t, route in zip(chosen, routes, strict=True)
                ]
                for result in (result for trial in trials for result in _results(trial, options, places.folder)):
                    run.results[result.key] = result
                    writer.add(result)
                if options.write_bundle:
                    carried.append(
                        (config, reference, dict(conversion(t) for t in trials if t.target.converts_with_paddle))
                    )
            writer.finish(run)
    if options.write_bundle:
        _write_bundle(options, run, chosen, carried)
    return _conclude(run, places, options.require_gpu)


def _asked(store: PaddleStore, options: argparse.Namespace) -> Iterator[tuple[str, Reference]]:
    """By case id, each with its inputs but no outputs yet."""
    if store.paddle is None:
        raise BadInput("Paddle is not installed: install paddlepaddle, or check a bundle from --write-bundle")
    taken = set()
    for path in dict.fromkeys(options.models):
        model = saved.load(path, store)
        weights = [Tensor.holding(name, array) for name, array in model.weights.items()]
        name = next(each for n in range(1, 10**6) if (each := f"{model.name}{f'_{n}' * (n > 1)}") not in taken)
        taken.add(name)
        for precision in map(PRECISIONS.__getitem__, options.dtype or ["fp32"]):
            if options.inputs:
                points = inputs.from_files(model.inputs, options.inputs, precision)
            else:
                points = inputs.drawn(model.inputs, dict(options.shape), precision, options.seed)
            yield cases.config_id(name, precision), Reference(model.program, weights, points, 0, legacy=model.legacy)


def _bundled(held: bundle.Bundle, options: argparse.Namespace) -> Iterator[tuple[str, Reference]]:
    if options.models[1:] or options.shape or options.inputs or options.write_bundle:
        raise BadInput("a bundle holds its models and their inputs: pass no other model, shape or inputs with it")
    names = [name for name in held.manifest.definitions if name.startswith("model-")]
    if not names:
        raise BadInput(f"{held.name} holds cases of the matrix: pass it to `conformance run --bundle`")
    if lacking := set(options.dtype or ()) - {name.rpartition("-")[2] for name in names}:
        raise BadInput(f"{held.name} holds nothing in {min(lacking)}")
    for name in names:
        if not options.dtype or name.rpartition("-")[2] in options.dtype:
            yield name, held.reference(name)


def _answered(store: PaddleStore, name: str, asked: Reference, seed: int) -> Reference:
    shapes = "; ".join(", ".join(f"{t.name}={'x'.join(map(str, t.shape))}" for t in p.inputs) for p in asked.points)
    _say(f"{name}: Paddle is computing the reference at {shapes}")
    try:
        return cases.answered(store, asked, PRECISIONS[name.rpartition("-")[2]], seed)
    except Finding as finding:
        raise BadInput(f"Paddle cannot run {name} at {shapes}; try --shape or --inputs ({finding.gist})") from None


def _results(trial: Trial, options: argparse.Namespace, folder: Path) -> Iterator[Result]:
    explained = False
    for check in trial.target.checks:
        start, result = time.monotonic(), perform(trial, check)
        used = f", {result.budget_used:.3g} of the budget" if result.budget_used is not None else ""
        _say(f"{result.case} on {result.target}: {check} {result.outcome} ({time.monotonic() - start:.1f} s{used})")
        result.replay = shlex.join(["conformance", *options.words]) if result.outcome == "failed" else None
        if result.outcome == "failed" and not explained and check in ("convert", "build", "accuracy"):
            explained = True
            _explain(trial, result, options.seed, folder / "reproductions" / f"{result.target}-{result.case}-{check}")
        if result.outcome == "failed":
            for line in (result.reason or "").splitlines():
                _say(f"  {line}")
        yield result


def _explain(trial: Trial, result: Result, seed: int, folder: Path) -> None:
    found, why = None, "no part of the model fails by itself"
    if not isinstance(trial.lab.store, PaddleStore):
        why = "that needs Paddle, and the model in place of a bundle"
    else:
        try:
            found = blame(trial, result.check, trial.lab.store, seed, lambda text: _say(f"  {text}"))
        except Finding as finding:
            why = finding.gist
    if found:
        result.reason = (
            f"the first op at fault is {found.text}\n{found.result.reason}\nin the whole model: {result.reason}"
        )
    else:
        result.reason = f"{result.reason}\nno op was blamed: {why}"
    part, failure = (found.trial, found.result) if found else (trial, result)
    failure = dataclasses.replace(failure, reason=result.reason, replay=result.replay)
    result.reproduction = str(reproduction.export(part, failure, folder))


def _write_bundle(options: argparse.Namespace, run: Run, chosen: list[Target], entries: list[Any]) -> None:
    manifest = bundle.Manifest(run.tier, run.seed, None, run.environment["paddle"])
    manifest.converters = {target.name: target.version() for target in chosen if target.converts_with_paddle}
    bundle.write(options.write_bundle, manifest, entries, _SAMPLE)
    _say(f"bundle: {options.write_bundle} ({options.write_bundle.stat().st_size / 2**20:.1f} MiB)")


def _conclude(run: Run, places: Places, require_gpu: bool) -> int:
    with contextlib.closing(sources.gather([], [])) as history:
        found = assess.assess(history, sources.add_beside(history, run), [])
        found.notes.clear()
        page.write(places.report, found, timeline(history, found.run))
    missed = [each for each in run.results.values() if each.outcome == "not-run" and each.check in GPU_CHECKS]
    problems = [f"FAILED --require-gpu: {len(missed)} GPU checks could not run"] * (require_gpu and bool(missed))
    for line in [
        *summary.terminal(run),
        *problems,
        f"results: {places.results.absolute()}",
        f"report: {places.report.absolute()}",
    ]:
        _say(line)
    return int(bool(problems or run.counts()["failed"] or run.counts()["unsupported"]))
