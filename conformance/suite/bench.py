"""Turns a job into a result, in the process that runs the test."""

import os
import shlex
from collections import Counter
from pathlib import Path

import pytest

from conformance.checks import reproduction
from conformance.checks.lab import Lab
from conformance.checks.shelf import Shelf
from conformance.checks.steps import perform
from conformance.checks.trial import Trial
from conformance.matrix.case import Case, Config
from conformance.reference.store import PaddleStore
from conformance.results import found, known
from conformance.results.files import Result
from conformance.suite.selection import Job, Search, Selection
from conformance.targets.base import FUZZ, OLD_PLAN

LAUNCHER = "CONFORMANCE_LAUNCHER"
"""Holds the words that started the run, where they were not `pytest`."""

_MOST_REPRODUCTIONS = 3
"""For one op, target and symptom in one process. Replaying any other failure writes its own."""


class Bench:
    def __init__(self, config: pytest.Config, selection: Selection, folder: Path) -> None:
        """Reproductions and the search's finds go into `folder`."""
        self._option, self._selection, self._folder = config.option, selection, folder
        store = selection.bundle or PaddleStore(selection.folders, selection.seed, config.option.time_limit)
        slot = int(getattr(config, "workerinput", {}).get("workerid", "gw0").removeprefix("gw"))
        shelf = Shelf(config.option.keep_plans, config.option.old_plans, selection.seed)
        self.lab = Lab(store, config.option.time_limit, slot, shelf, selection.targets)
        self._trial: Trial | None = None
        self._exported: Counter[tuple[str | None, ...]] = Counter()

    def perform(self, job: Job) -> Result:
        result = self._check(job)
        if result.outcome in ("failed", "known"):
            result.replay = self._replay(job)
            self._export(result)
        return result

    def search(self, asked: Search) -> Result:
        from conformance.suite.search import search

        record, target, passes = asked.op, asked.target, []
        result = Result(f"{record.name}-search", record.fingerprint, record.name, target.name, FUZZ, "passed")

        def attempt(config: Config) -> Result | None:
            for case in (Case(config, route) for route in target.routes(record)):
                for check in (check for check in target.checks if check != "latency"):
                    tried = self._check(Job(target, case, check))
                    if tried.symptom in ("reference", "refused") or tried.outcome == "unsupported":
                        break  # a draw need not be valid
                    if tried.outcome == "failed" and tried.symptom != "unexpected-pass":
                        return tried
                    passes.extend([check] * (tried.outcome == "passed"))
            return None

        if self._selection.bundle or self.lab.store.paddle is None:
            result.outcome, result.reason = "not-run", "the search needs Paddle, and no bundle"
            return result
        count, find = search(record, attempt, self._option.fuzz_time, self._option.seed)
        result.reason = f"{count} configurations drawn; passed: {dict(Counter(passes))}"
        if find:
            (config, failure), path = find, self._folder / "found" / f"{target.name}-{record.name}.yaml"
            found.write(path, config, f"{failure.symptom} in {failure.check} on {target.name}")
            job = Job(target, Case(config, failure.route), failure.check)
            result.outcome, result.symptom, result.reproduction = (
                "failed",
                failure.symptom,
                self.perform(job).reproduction,
            )
            result.reason = f"{failure.case}, in {failure.check}: {failure.reason}\nwritten as a fixed case to {path}"
            result.replay = self._replay(job, f"--regressions={path}")
        elif not passes:
            result.outcome, result.reason = "not-run", "no configuration that was drawn could be checked"
        return result

    def _check(self, job: Job) -> Result:
        if self._trial is None or (self._trial.target, self._trial.case) != (job.target, job.case):
            self._trial = Trial(self.lab, job.target, job.case)
        result = perform(self._trial, job.check)
        known.apply(self._selection.rules, result, self.lab.environment)
        return result

    def _export(self, result: Result) -> None:
        assert self._trial
        key = result.op, result.target, result.symptom
        if result.check in ("convert", "build", "accuracy") and self._exported[key] < _MOST_REPRODUCTIONS:
            self._exported[key] += 1
            folder = self._folder / "reproductions" / f"{result.target}-{result.case}-{result.check}"
            try:
                result.reproduction = str(reproduction.export(self._trial, result, folder) or "") or None
            except OSError as error:
                result.reason = f"{result.reason}\nno reproduction could be written to {folder}: {error.strerror}"

    def _replay(self, job: Job, *more: str) -> str:
        option, seed = self._option, self._selection.seed
        words = ["--case", job.case.id, "-m", job.check, *more]
        words += [f"--target={job.target.name}"] * (job.target.name != "builtin") + [f"--seed={seed}"] * (seed != 0)
        words += [f"--bundle={option.bundle}"] * bool(option.bundle) + ["--hosted"] * option.hosted
        words += [f"--old-plans={option.old_plans}"] * (job.check == OLD_PLAN)
        words += [f"--paddle-python={option.paddle_python}"] * bool(option.paddle_python)
        words += [f"--plugins={path}" for path in option.plugin_folders]
        words += [f"--known-failures={path}" for path in option.known_failures]
        words += [f"--regressions={path}" for path in option.regressions]
        return command(words)


def command(words: list[str]) -> str:
    return f"{os.environ.get(LAUNCHER, 'pytest')} {shlex.join(words)}".strip()
