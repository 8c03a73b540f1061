"""Everything that a user can set for a run."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.precision import Array, Shape
from conformance.targets.base import Target


@dataclass(frozen=True)
class Settings:
    """docs/running.md and docs/models.md describe the options of the same names."""

    # What is tested.
    targets: Sequence[str] = ()
    plugin_folders: Sequence[Path] = ()
    plugin_libraries: Sequence[Path] = ()
    custom_ops: Sequence[Path] = ()
    hosted: bool = False
    paddle_python: Path | None = None
    engine_cache: Path | None = None
    timing_cache: Path | None = None
    max_workspace: int = Target.max_workspace
    seed: int | None = None
    bundle: Path | None = None
    checks: Sequence[str] = ()

    # Which cases of the matrix.
    tier: str | None = None
    cases: Sequence[str] = ()
    shard: str | None = None
    markers: str = ""
    """pytest's `-m` expression. pytest applies it; the selection only uses it to skip ops that cannot match."""
    keyword: str = ""
    deselect: Sequence[str] = ()
    other_filters: Sequence[str] = ()
    """Any other options with which pytest narrows the run, as words of a command line."""
    regressions: Sequence[Path] = ()
    fuzz_time: float = 2.0
    graphs: int | None = field(default=None, kw_only=True)
    graph_seed: int | None = field(default=None, kw_only=True)
    steer_by: Sequence[Path] = field(default=(), kw_only=True)

    # Which models, in place of the matrix.
    models: Sequence[Path] = ()
    dtypes: Sequence[str] = ()
    shapes: Mapping[str, Sequence[Shape]] = field(default_factory=dict)
    inputs: Sequence[Path] = ()
    arrays: Mapping[str, Array] | None = None
    """The inputs of one run, by name, in place of files."""
    route: str | None = None
    """By default, a model takes the plugin route if a plugin for one of its ops is named."""
    max_error: float | None = None
    blame: bool = True
    reduce: bool | None = field(default=None, kw_only=True)
    """Whether to reduce what fails. By default, graphs are reduced and models are not."""
    keep_fp32: Sequence[str] = field(default=(), kw_only=True)
    in_parts: bool = False
    onnx: Path | None = None
    engine: Path | None = None

    # How results are judged.
    known_failures: Sequence[Path] = ()
    baseline: Path | None = None
    accepted: Sequence[Path] = ()
    only_new: bool = field(default=False, kw_only=True)
    retries: int | None = field(default=None, kw_only=True)
    """How often a failure is run again, until it passes. By default, that is twice with a baseline, and else never."""
    require_gpu: bool = False
    old_plans: Path | None = None

    # What is written.
    run_id: str | None = None
    results: Path | None = None
    report: Path | None = None
    junit: Path | None = None
    pytest_junit: Path | None = None
    """The file of pytest's own `--junitxml`."""
    markdown: Path | None = None
    keep_plans: Path | None = None
    write_bundle: Path | None = None
    export: Path | None = None
    resume: bool = False

    # How it runs.
    jobs: int = 1
    time_limit: float = 300.0
    launcher: str = "pytest"
    """The command that replays a case of the matrix."""
    command: str = ""
    """The whole command line, which the result file records."""

    @property
    def input_paths(self) -> list[Path]:
        """Return the files and folders that the run reads."""
        single = (self.bundle, self.onnx, self.engine, self.baseline, self.paddle_python)
        rules = (*self.known_failures, *self.accepted, *self.regressions, *self.steer_by)
        code = (*self.plugin_folders, *self.plugin_libraries, *self.custom_ops)
        return [*filter(None, single), *self.models, *self.inputs, *rules, *code]

    @classmethod
    def from_options(cls, options: Any, **overrides: Any) -> "Settings":
        """Take each setting from the attribute of the same name in parsed options, unless that is missing or None."""
        given = {each.name: getattr(options, each.name, None) for each in dataclasses.fields(cls)} | overrides
        return cls(**{name: value for name, value in given.items() if value is not None})
