"""Writes the command that runs one check again."""

import shlex

from conformance.checks import registry
from conformance.matrix import programs
from conformance.session.selection import Job, Selection
from conformance.targets.base import Target


def command(selection: Selection, job: Job, *more_words: str) -> str | None:
    """Return a command that runs just this job again. For a model, that is the run's own command."""
    settings = selection.settings
    if programs.is_program_case(job.case.id):
        return settings.command or None
    words = ["--case", job.case.id, "-m", job.check, *more_words]
    if job.target.name != "builtin":
        words.append(f"--target={job.target.name}")
    if selection.seed:
        words.append(f"--seed={selection.seed}")
    if settings.bundle:  # the command may be run on another machine, or after the bundle has been deleted
        words.append(f"--bundle-if-present={settings.bundle}")
    if settings.timing_cache:
        words.append(f"--timing-cache={settings.timing_cache}")
    if settings.max_workspace != Target.max_workspace:
        words.append(f"--max-workspace={settings.max_workspace}")
    if settings.hosted:
        words.append("--hosted")
    if name := registry.CHECKS[job.check].setting:
        words.append(f"--{name.replace('_', '-')}={getattr(settings, name)}")
    if settings.paddle_python:
        words.append(f"--paddle-python={settings.paddle_python}")
    words += [f"--plugins={path}" for path in settings.plugin_folders]
    words += [f"--plugin-library={path}" for path in settings.plugin_libraries]
    words += [f"--custom-ops={path}" for path in settings.custom_ops]
    words += [f"--known-failures={path}" for path in settings.known_failures]
    words += [f"--regressions={path}" for path in settings.regressions]
    return f"{settings.launcher} {shlex.join(words)}"
