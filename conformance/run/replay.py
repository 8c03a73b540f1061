"""Writes the command that runs one check again."""

import shlex

from conformance import targets
from conformance.cases.models import Model
from conformance.checks import registry
from conformance.run.select.selection import Job, Selection


def command(selection: Selection, job: Job, *more_words: str) -> str | None:
    """Return a command that runs just this job again. For a model, that is the run's own command."""
    settings = selection.settings
    if isinstance(job.case.subject, Model):
        return settings.running.command or None
    words = ["--case", job.case.id, "-m", job.check, *more_words]
    if job.target.name != "builtin":
        words.append(f"--target={targets.option_for(job.target)}")
    if selection.seed:
        words.append(f"--seed={selection.seed}")
    if settings.matrix.bundle:  # the command may be run on another machine, or after the bundle has been deleted
        words.append(f"--bundle-if-present={settings.matrix.bundle}")
    flag = registry.CHECKS[job.check].option
    for option, value in settings.given(lambda option: option.is_replayed or option.name == flag):
        words.append(option.name if value is True else f"{option.name}={value}")
    return f"{settings.running.launcher} {shlex.join(words)}"
