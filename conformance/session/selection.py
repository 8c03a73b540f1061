"""What a run will check. Selecting imports neither Paddle nor TensorRT into this process."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from conformance import compiled, folders, outputs, paths, targets
from conformance.checks import registry
from conformance.checks.base import Check
from conformance.errors import BadInput
from conformance.matrix.case import Case
from conformance.matrix.record import Op
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore, Store
from conformance.results import files
from conformance.results.records import Key, Run
from conformance.runtime import edition
from conformance.session import known_failures
from conformance.session.settings import Settings
from conformance.targets.base import Target
from conformance.targets.exported import EngineFile, OnnxFile

_MOST_RETRIES = 100


@dataclass(frozen=True)
class Job:
    """One check of one case on one target. Under pytest, it is one test."""

    target: Target
    case: Case
    check: str

    @property
    def id(self) -> str:
        return f"{self.target.name}:{self.case.id}:{self.check}"

    @property
    def key(self) -> Key:
        return self.case.id, self.target.name, self.check

    @property
    def markers(self) -> list[str]:
        return sorted({*self.case.markers, self.check, *registry.CHECKS[self.check].also_marked})


@dataclass(frozen=True)
class Search:
    """A search of one op's configurations on one target. Under pytest, it is one test of `-m fuzz`."""

    target: Target
    op: Op

    @property
    def id(self) -> str:
        return f"{self.target.name}:{self.op.name}"

    @property
    def key(self) -> Key:
        return f"{self.op.name}-search", self.target.name, registry.FUZZ

    @property
    def markers(self) -> list[str]:
        return [self.op.name, registry.FUZZ]


class Selection:
    """What all selections share. `MatrixSelection` and `ModelSelection` fill in the jobs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        edition.installed()  # refuses a bad CONFORMANCE_TENSORRT now, and not in every check
        for name in settings.checks:
            if name not in registry.CHECKS:
                raise BadInput(f"there is no check {name!r}; choose from {', '.join(registry.CHECKS)}")
        self.folders = folders.discover(settings.plugin_folders)
        self.plugin_libraries = compiled.libraries(self.folders, "PLUGIN_LIBRARIES", settings.plugin_libraries)
        self.custom_ops = compiled.libraries(self.folders, "CUSTOM_OPS", settings.custom_ops)
        if settings.only_new and not settings.baseline:
            raise BadInput("--only-new needs a --baseline, which shows what is not new")
        if settings.old_plans and not settings.old_plans.is_dir() and settings.old_plans != settings.keep_plans:
            raise BadInput(f"there are no plans at {settings.old_plans}. For a first run, leave out --old-plans")
        if not 0 <= (settings.retries or 0) <= _MOST_RETRIES:
            raise BadInput(f"--retries must be from 0 to {_MOST_RETRIES}")
        if settings.max_workspace < 1:
            raise BadInput("--max-workspace must be 1 or more")
        exported = [(kind, path) for kind, path in ((OnnxFile, settings.onnx), (EngineFile, settings.engine)) if path]
        names = settings.targets or ([] if exported else ["builtin"])
        self.targets = [self._target(targets.find(name)) for name in dict.fromkeys(names)]
        self.targets += [self._target(kind, path=path) for kind, path in exported]
        for target in self.targets:
            target.version()  # refuses a bad --paddle-python now
        rule_files = [paths.FIXTURES / "known-failures.yaml", *settings.known_failures]
        self.rules = known_failures.load(rule_files, [*targets.names(), OnnxFile.name, EngineFile.name])
        self.bundle = Bundle(settings.bundle) if settings.bundle else None
        self.tier = settings.tier or "pr"
        self.seed = settings.seed or 0
        self.shard = settings.shard
        self.jobs: list[Job] = []
        self.searches: list[Search] = []
        self.notes: list[str] = []
        self.unproved: list[str] = []
        """What the jobs cannot show, even if all of them pass."""
        self.narrowing = ""
        """The options, other than tier and shard, that narrowed the run. Runs that agree in it are comparable."""
        self.earlier: Run | None = None
        """The run that `--resume` continues."""
        self._checks = sorted(filter(self._is_on, registry.CHECKS.values()), key=lambda check: not check.runs_first)

    def open_store(self) -> Store:
        """Return a source of references for one `Session`."""
        return self.bundle or PaddleStore(self.folders, self.seed, self.settings.time_limit, self.custom_ops)

    def final_notes(self) -> list[str]:
        """Return what the summary should say about the selection."""
        return self.notes

    def jobs_of(self, target: Target, case: Case) -> list[Job]:
        """Return the checks that apply to the case, in the order in which they run."""
        if case.config.invalid:
            return [Job(target, case, check.name) for check in self._checks if check.applies_to_invalid(target, case)]
        return [Job(target, case, check.name) for check in self._checks if check.applies(target, case)]

    def _target(self, kind: type[Target], **fields: Any) -> Target:
        settings = self.settings
        target = kind(self.folders, settings.hosted, settings.paddle_python, settings.engine_cache)
        return dataclasses.replace(
            target,
            timing_cache=settings.timing_cache,
            max_workspace=settings.max_workspace,
            plugin_libraries=self.plugin_libraries,
            for_export=settings.export is not None,
            **fields,
        )

    def _is_on(self, check: Check) -> bool:
        if self.settings.checks and check.name not in self.settings.checks:
            return False
        return check.setting is None or bool(getattr(self.settings, check.setting))

    def _resume(self) -> None:
        """Leave out the jobs that the result file already holds. If there is no file yet, the run simply starts."""
        path = self.settings.results
        if path is None:
            raise BadInput("--resume needs --results FILE")
        if outputs.is_stream(path):
            raise BadInput(f"--resume needs a file, and {path} is a stream")
        if not path.is_file() or not path.stat().st_size:
            return
        run = files.read(path)
        if not run.results:
            return
        current = {"tier": self.tier, "seed": self.seed, "shard": self.shard, "selection": self.narrowing}
        for name, value in current.items():
            if (stored := getattr(run, name)) != value:
                raise BadInput(f"{path} cannot be resumed: its {name} is {stored!r}, and this run's is {value!r}")
        for job in (job for job in self.jobs if job.key in run.results):
            result = run.results[job.key]
            # The rules may have changed since, so what a rule has judged, or might now, is checked again.
            has_rule = result.rule or any(rule.applies(result, run.environment) for rule in self.rules)
            if has_rule or result.definition != job.case.config.definition:
                del run.results[job.key]
        self.jobs = [job for job in self.jobs if job.key not in run.results]
        self.searches = [search for search in self.searches if search.key not in run.results]
        self.earlier = run
