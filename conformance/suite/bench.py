"""Turns a job into a result, in the process that runs the test."""

import os
import shlex

import pytest

from conformance.checks.lab import Lab
from conformance.checks.shelf import Shelf
from conformance.checks.steps import perform
from conformance.checks.trial import Trial
from conformance.reference.store import PaddleStore
from conformance.results import known
from conformance.results.files import Result
from conformance.suite.selection import Job, Selection
from conformance.targets.base import OLD_PLAN

LAUNCHER = "CONFORMANCE_LAUNCHER"
"""Holds the words that started the run, where they were not `pytest`."""


class Bench:
    def __init__(self, config: pytest.Config, selection: Selection) -> None:
        self._option, self._selection = config.option, selection
        store = selection.bundle or PaddleStore(selection.folders, selection.seed, config.option.time_limit)
        slot = int(getattr(config, "workerinput", {}).get("workerid", "gw0").removeprefix("gw"))
        shelf = Shelf(config.option.keep_plans, config.option.old_plans, selection.seed)
        self.lab = Lab(store, config.option.time_limit, slot, shelf)
        self._trial: Trial | None = None

    def perform(self, job: Job) -> Result:
        if self._trial is None or (self._trial.target, self._trial.case) != (job.target, job.case):
            self._trial = Trial(self.lab, job.target, job.case)
        result = perform(self._trial, job.check)
        known.apply(self._selection.rules, result, self.lab.environment)
        if result.outcome in ("failed", "known"):
            result.replay = self._replay(job)
        return result

    def _replay(self, job: Job) -> str:
        option, seed = self._option, self._selection.seed
        words = ["--case", job.case.id, "-m", job.check]
        words += [f"--target={job.target.name}"] * (job.target.name != "builtin") + [f"--seed={seed}"] * (seed != 0)
        words += [f"--bundle={option.bundle}"] * bool(option.bundle) + ["--hosted"] * option.hosted
        words += [f"--old-plans={option.old_plans}"] * (job.check == OLD_PLAN)
        words += [f"--plugins={path}" for path in option.plugin_folders]
        words += [f"--known-failures={path}" for path in option.known_failures]
        return command(words)


def command(words: list[str]) -> str:
    return f"{os.environ.get(LAUNCHER, 'pytest')} {shlex.join(words)}".strip()
