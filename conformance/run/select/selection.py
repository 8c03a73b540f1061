"""What a run will check. Selecting imports neither Paddle nor TensorRT into this process."""

from dataclasses import dataclass
from typing import Any

from conformance import compiled, targets
from conformance.cases.case import Case
from conformance.cases.record import Op
from conformance.checks import registry
from conformance.checks.base import Check
from conformance.checks.result import Key
from conformance.errors import BadInput
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore, Store
from conformance.results import files, known_failures
from conformance.results.runs import Run
from conformance.run.settings import Settings
from conformance.runtime import edition
from conformance.system import folders, outputs, paths
from conformance.targets.base import Target
from conformance.targets.builtin import Builtin
from conformance.targets.engine_file import EngineFile
from conformance.targets.exported import ExportedFile
from conformance.targets.onnx_file import OnnxFile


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
    """What all selections share. `MatrixSelection` and `PreparedModels` fill in the jobs."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        edition.installed()  # refuses a bad CONFORMANCE_TENSORRT now, and not in every check
        for name in settings.checking.checks:
            if name not in registry.CHECKS:
                raise BadInput(f"there is no check {name!r}; choose from {', '.join(registry.CHECKS)}")
        self.folders = folders.discover(settings.tested.plugins)
        self.plugin_libraries = compiled.libraries(self.folders, "PLUGIN_LIBRARIES", settings.tested.plugin_libraries)
        self.custom_ops = compiled.libraries(self.folders, "CUSTOM_OPS", settings.tested.custom_ops)
        if settings.judging.only_new and not settings.judging.baseline:
            raise BadInput("--only-new needs a --baseline, which shows what is not new")
        if (
            settings.matrix.old_plans
            and not settings.matrix.old_plans.is_dir()
            and settings.matrix.old_plans != settings.matrix.keep_plans
        ):
            raise BadInput(f"there are no plans at {settings.matrix.old_plans}. For a first run, leave out --old-plans")
        onnx, engine, keep_fp32 = settings.models.onnx, settings.models.engine, tuple(settings.checking.keep_fp32)
        names = settings.tested.targets or ([] if onnx or engine else ["builtin"])
        self.targets = [self._target(targets.find(name)) for name in dict.fromkeys(names)]
        self.targets += [self._target(OnnxFile, path=onnx, keep_fp32=keep_fp32)] if onnx else []
        self.targets += [self._target(EngineFile, path=engine)] if engine else []
        if settings.tested.opset and all(isinstance(target, Builtin | ExportedFile) for target in self.targets):
            raise BadInput("--opset is for an exporter: pass --target paddle2onnx")
        for target in self.targets:
            target.version()  # refuses a bad --paddle-python now
        rule_files = [paths.FIXTURES / "known-failures.yaml", *settings.judging.known_failures]
        known = [*targets.names(), OnnxFile.name, EngineFile.name, *(target.name for target in self.targets)]
        self.rules = known_failures.load(rule_files, list(dict.fromkeys(known)))
        self.bundle = Bundle(settings.matrix.bundle) if settings.matrix.bundle else None
        self.tier = settings.matrix.tier or "pr"
        self.seed = settings.tested.seed or 0
        self.shard = settings.matrix.shard
        self.jobs: list[Job] = []
        self.searches: list[Search] = []
        self.notes: list[str] = []
        self.unproved: list[str] = []
        """What the jobs cannot show, even if all of them pass."""
        self.narrowing = ""
        """The options, other than tier and shard, that narrowed the run. Runs that agree in it are comparable."""
        self.earlier: Run | None = None
        """The run that `--resume` continues."""
        self.earlier_jobs: list[Job] = []
        """The jobs that it has finished, which `jobs` leaves out."""
        self._checks = sorted(filter(self._is_on, registry.CHECKS.values()), key=lambda check: not check.runs_first)

    def open_store(self) -> Store:
        """Return a source of references for one `Session`."""
        return self.bundle or PaddleStore(self.folders, self.seed, self.settings.running.time_limit, self.custom_ops)

    def final_notes(self) -> list[str]:
        """Return what the summary should say about the selection."""
        return self.notes

    def jobs_of(self, target: Target, case: Case) -> list[Job]:
        """Return the checks that apply to the case, in the order in which they run."""
        if case.subject.invalid:
            return [Job(target, case, check.name) for check in self._checks if check.applies_to_invalid(target, case)]
        return [Job(target, case, check.name) for check in self._checks if check.applies(target, case)]

    def _target(self, kind: type[Target], **fields: Any) -> Target:
        shared = ("hosted", "paddle_python", "engine_cache", "timing_cache", "max_workspace", "max_length", "opset")
        fields |= {name: getattr(self.settings.tested, name) for name in shared}
        fields["io_dtype"] = self.settings.checking.io_dtype
        for_export = self.settings.checking.export is not None
        return kind(self.folders, plugin_libraries=self.plugin_libraries, for_export=for_export, **fields)

    def _is_on(self, check: Check) -> bool:
        if self.settings.checking.checks and check.name not in self.settings.checking.checks:
            return False
        return check.option is None or any(self.settings.given(lambda option: option.name == check.option))

    def _resume(self) -> None:
        """Leave out the jobs that the result file already holds. If there is no file yet, the run simply starts."""
        path = self.settings.outputs.results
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
            if has_rule or result.definition != job.case.subject.definition:
                del run.results[job.key]
        self.earlier_jobs = [job for job in self.jobs if job.key in run.results]
        self.jobs = [job for job in self.jobs if job.key not in run.results]
        self.searches = [search for search in self.searches if search.key not in run.results]
        self.earlier = run
