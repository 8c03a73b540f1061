"""Selects the cases of a user's saved models: one for each model, dtype and target."""

import contextlib
import dataclasses
import shlex
import zipfile
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from conformance import catalog, compiled
from conformance.checks.case_run import CaseRun
from conformance.checks.workers import Workers
from conformance.diagnose import keep_fp32
from conformance.errors import BadInput, FatalError, Finding
from conformance.matrix import inputs, programs
from conformance.matrix.case import Case, Config
from conformance.precision import PRECISIONS, Precision, Shape
from conformance.program import keeping, locating, saved
from conformance.program.model import parse
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore, Store
from conformance.results.records import Result
from conformance.runtime import edition, machine
from conformance.session import model_cases
from conformance.session.selection import Selection
from conformance.session.settings import Settings
from conformance.targets.builtin import Builtin
from conformance.targets.exported import ExportedFile, OnnxFile, Ports, pair
from conformance.workers import Worker


class ModelSelection(Selection):
    """Reads every model before any is checked, so that a mistake shows at once."""

    def __init__(self, settings: Settings, progress: Callable[[str], None] = lambda text: None) -> None:
        if _is_bundle(settings.models[0]):
            settings = dataclasses.replace(settings, bundle=settings.models[0])
        super().__init__(settings)
        for dtype in settings.dtypes:
            if dtype not in PRECISIONS:
                raise BadInput(f"there is no dtype {dtype!r}; choose from {', '.join(PRECISIONS)}")
        if settings.route not in ("lowered", "plugin"):
            raise BadInput(f"there is no route {settings.route!r}; choose from lowered, plugin")
        self._spare_store: PaddleStore | None = None
        self._progress = progress
        self._exported = self._read_exported_files()
        self.unreadable: list[Result] = []
        """A failure for each of several models that could not be read."""
        self._check_keep_fp32()
        configs = list(self._from_bundle(self.bundle)) if self.bundle else self._from_files()
        for config in configs:
            uses_plugins = settings.route == "plugin" or self._needs_plugins(config)
            for target in self.targets:
                route = "plugin" if target.name == Builtin.name and uses_plugins else None
                self.jobs += self.jobs_of(target, Case(config, route))
        words = ["check", *(config.id for config in configs), *(target.name for target in self.targets)]
        if settings.checks:
            words += ["--checks", ",".join(settings.checks)]
        self.narrowing = shlex.join(words)

    def open_store(self) -> Store:
        """Hand the store that read the models to the first session, since its worker may have imported Paddle."""
        store, self._spare_store = self._spare_store, None
        return store or super().open_store()

    def _needs_plugins(self, config: Config) -> bool:
        """Return whether the model has a custom op that is mapped to a plugin, and so has no other route."""
        if not (config.subject and compiled.mappings(self.folders)):
            return False
        saved_as = {op.saved_as: name for name, op in catalog.load(self.folders).ops.items()}
        nodes = parse(config.subject.program).walk()
        mapped = [node for node in nodes if compiled.mapping_of(self.folders, node.kind, saved_as.get(node.kind))]
        if mapped and all(node.is_standard for node in mapped):
            self.notes.append(f"{config.id} was checked without the plugin for {mapped[0].kind}: pass --route plugin")
        return not all(node.is_standard for node in mapped)

    def _from_files(self) -> list[Config]:
        settings = self.settings
        store = PaddleStore(self.folders, self.seed, settings.time_limit, self.custom_ops)
        if store.paddle is None:
            raise BadInput("Paddle is not installed: install paddlepaddle, or check a bundle from --write-bundle")
        configs: dict[str, Config] = {}
        errors = []
        try:
            for path in dict.fromkeys(settings.models):
                try:
                    self._add_model(saved.load(path, store), store, configs)
                except FatalError:
                    raise
                except BadInput as error:
                    errors.append(error)
                    self.unreadable.append(self._unreadable(path, error, configs))
            if not configs:
                raise errors[0]
        except BaseException:
            store.close()
            raise
        self._spare_store = store
        return list(configs.values())

    def _add_model(self, model: saved.SavedModel, store: PaddleStore, configs: dict[str, Config]) -> None:
        settings = self.settings
        shown = [ports.dtype for ports in self._exported if ports.dtype]
        for precision in (PRECISIONS[dtype] for dtype in dict.fromkeys(settings.dtypes or shown[:1] or ["fp32"])):
            subjects = [model_cases.whole(model, precision, settings, self.seed, store, self._exported_shapes(model))]
            if settings.in_parts:
                self._progress(f"{model.name}: looking for the parts that convert in {precision.name}")
                with contextlib.closing(Worker(settings.time_limit)) as worker:
                    subjects = model_cases.in_parts(subjects[0], precision, self.targets, settings.route, store, worker)
            for number, subject in enumerate(subjects, 1):
                name = f"{model.name}.part{number}" if subject.left_out else model.name
                case = _free_id(name, precision, configs)
                config = programs.config_of(case, subject)
                is_half = precision.storage != "float32"
                configs[case] = self._with_kept_ops(config, store) if settings.keep_fp32 and is_half else config

    def _check_keep_fp32(self) -> None:
        settings = self.settings
        if not settings.keep_fp32:
            return
        if self.bundle:
            raise BadInput("a bundle holds what it keeps in fp32: pass --keep-fp32 with --write-bundle")
        if not {"fp16", "bf16"}.intersection(settings.dtypes):
            raise BadInput("--keep-fp32 needs --dtype fp16 or --dtype bf16")
        if not all(isinstance(target, Builtin) for target in self.targets):
            raise BadInput("--keep-fp32 works only on the builtin target, whose converters can be told")
        if settings.in_parts and set(settings.keep_fp32) != {"auto"}:
            raise BadInput("with --in-parts, --keep-fp32 takes only `auto`, since each part numbers its ops anew")

    def _with_kept_ops(self, config: Config, store: PaddleStore) -> Config:
        def keep(names: Sequence[str]) -> Config:
            assert config.subject
            program = keeping.marked(config.subject.program, names) if names else config.subject.program
            return programs.config_of(config.id, dataclasses.replace(config.subject, program=program))

        config = keep([name for name in self.settings.keep_fp32 if name != "auto"])
        if "auto" not in self.settings.keep_fp32:
            return config
        route = "plugin" if self.settings.route == "plugin" or self._needs_plugins(config) else None
        workers = Workers(store, self.settings.time_limit, targets=self.targets)
        try:
            run = CaseRun(workers, self.targets[0], Case(config, route))
            names, outcome = keep_fp32.search(run, store, lambda text: self._progress(f"{config.id}: {text}"))
        except Finding as finding:
            names, outcome = [], f"could not be searched for ops to keep in fp32: {finding.gist}"
        finally:
            workers.restart()
        self.notes.append(f"{config.id} {outcome}")
        return keep(names)

    def _unreadable(self, path: Path, error: BadInput, configs: dict[str, Config]) -> Result:
        """Return a failure for one of several models, so that the others are still checked."""
        dtype = next(iter(self.settings.dtypes), "fp32")
        taken = [*configs, *(result.case for result in self.unreadable)]
        case = _free_id(path.absolute().name, PRECISIONS[dtype], taken)
        result = Result(case, "unreadable", programs.record.name, self.targets[0].name, "convert", "failed")
        result.dtype = dtype
        result.fail("reference", str(error))
        return result

    def _read_exported_files(self) -> list[Ports]:
        """Refuse an ONNX file or an engine that cannot be read. Without a GPU, an engine cannot be looked into."""
        files = [target for target in self.targets if isinstance(target, ExportedFile)]
        if files and (self.settings.models[1:] or self.settings.in_parts):
            raise BadInput("--onnx and --engine take one whole model")
        found = []
        for file in files:
            with contextlib.closing(Worker(self.settings.time_limit, edition.worker_environment(False))) as worker:
                try:
                    if isinstance(file, OnnxFile) or not machine.probe(worker).no_gpu:
                        found.append(worker.call(file.ports))
                except Finding as finding:
                    raise BadInput(f"cannot read {file.path}: {finding.gist}") from None
        return found

    def _exported_shapes(self, model: saved.SavedModel) -> dict[str, list[Shape]]:
        """Return default shapes of the model's inputs that its ONNX file or engine accepts."""
        values = parse(model.program).inputs
        defaults = inputs.default_shapes(model.inputs)
        shapes = {}
        for ports in self._exported:
            for own, at in (pair(ports.inputs, values, list(model.inputs)) or {}).items():
                port, name = ports.inputs[own], values[at].name
                if port.profile:
                    shapes[name] = list(port.profile)
                elif port.shape and len(port.shape) == values[at].rank:
                    shapes[name] = [inputs.filled(port.shape, default) for default in defaults[name]]
        return {name: profile for name, profile in shapes.items() if inputs.accepts(model.inputs[name][1], profile)}

    def _from_bundle(self, bundle: Bundle) -> Iterator[Config]:
        settings = self.settings
        if (
            settings.models[1:]
            or settings.shapes
            or settings.inputs
            or settings.arrays
            or settings.write_bundle
            or settings.in_parts
        ):
            raise BadInput("a bundle holds its models and their inputs: pass no other model, shape or inputs with it")
        cases = list(filter(programs.is_program_case, bundle.manifest.definitions))
        if not cases:
            raise BadInput(f"{bundle.name} holds cases of the matrix: pass it to `conformance run --bundle`")
        if lacking := set(settings.dtypes) - set(map(programs.dtype_of, cases)):
            raise BadInput(f"{bundle.name} holds nothing in {min(lacking)}")
        self.seed = bundle.manifest.seed
        for case in cases:
            if case in bundle.manifest.failures:
                self.notes.append(f"{case} is left out: {bundle.manifest.failures[case]}")
            elif not settings.dtypes or programs.dtype_of(case) in settings.dtypes:
                yield programs.config_of(case, bundle.reference(case).subject)


def _is_bundle(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".zip" or zipfile.is_zipfile(path)) and not locating.is_archive(path)


def _free_id(name: str, precision: Precision, taken: Collection[str]) -> str:
    """Return the model's case id, with a number after the name if another model has that id."""
    case = programs.config_id(name, precision)
    number = 1
    while case in taken:
        number += 1
        case = programs.config_id(f"{name}_{number}", precision)
    return case
