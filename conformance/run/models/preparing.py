"""Reads and prepares the cases of a user's saved models: one for each model, dtype and target."""

import contextlib
import dataclasses
import functools
import itertools
import shlex
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from conformance.cases.case import Case
from conformance.cases.models import Model, id_of, safe_name
from conformance.checks.result import Result
from conformance.errors import BadInput, FatalError, Finding
from conformance.explain import work_around
from conformance.precision import PRECISIONS
from conformance.program import locating, quantized
from conformance.reference import saved_model
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore, Store
from conformance.run.models import exporting
from conformance.run.models.exporting import Delivery
from conformance.run.models.file_shapes import unused_profiles
from conformance.run.models.plugin_use import PluginUse
from conformance.run.models.searching import Searcher
from conformance.run.models.sources import FromBundle, FromFiles, ModelSource
from conformance.run.select.selection import Selection
from conformance.run.settings import Settings
from conformance.runtime import edition, machine
from conformance.stages.workers import new_worker
from conformance.targets.base import Target
from conformance.targets.builtin import Builtin
from conformance.targets.exported import ExportedFile, Ports
from conformance.targets.onnx_file import OnnxFile
from conformance.targets.via_onnx import OnnxTarget


class PreparedModels(Selection):
    """Reads every model before any is checked, so that a mistake shows at once."""

    def __init__(self, settings: Settings, progress: Callable[[str], None] = lambda text: None) -> None:
        if _is_bundle(settings.models.paths[0]):
            settings = settings.but(bundle=settings.models.paths[0])
        if settings.checking.export and settings.checking.checks:
            settings = settings.but(checks=[*dict.fromkeys([*settings.checking.checks, *exporting.CHECKS])])
        if settings.checking.layers and settings.checking.checks:
            settings = settings.but(checks=[*dict.fromkeys([*settings.checking.checks, "layers"])])
        super().__init__(settings)
        self._check_settings()
        self.unreadable: list[Result] = []
        """A failure for each of several models that could not be read."""
        self.deliveries: list[Delivery] = []
        self.spares: list[Model] = []
        """What a bundle holds that nobody asked for, since a GPU host may need it and cannot compute it."""
        self._progress = progress
        self._names: set[str] = set()
        self._ports = self._read_exported_files()
        self._spare_store: PaddleStore | None = None
        if self.bundle:
            self._add_bundle(self.bundle)
        else:
            self._add_files()
        case_ids = dict.fromkeys(job.case.subject.id for job in self.jobs)
        words = ["check", *case_ids, *(target.name for target in self.targets)]
        if settings.checking.checks:
            words += ["--checks", ",".join(settings.checking.checks)]
        self.narrowing = shlex.join(words)

    def open_store(self) -> Store:
        """Hand the store that read the models to the first session, since its worker may have imported Paddle."""
        store, self._spare_store = self._spare_store, None
        return store or super().open_store()

    def _check_settings(self) -> None:
        settings = self.settings
        if settings.models.shapes and settings.models.arrays:
            raise BadInput("pass arrays or shapes, not both")
        of_files = settings.models.preprocess, settings.models.task, settings.checking.min_agreement
        if any(each is not None for each in of_files) and not (settings.models.inputs or self.bundle):
            raise BadInput("--preprocess, --task and --min-agreement need files of inputs: pass --inputs")
        if settings.checking.export and not any(isinstance(target, OnnxTarget) for target in self.targets):
            raise BadInput(f"{self.targets[0].name} makes no ONNX model, so there is nothing for --export to write")
        if settings.checking.io_dtype and not all(isinstance(target, OnnxTarget) for target in self.targets):
            raise BadInput("--io-dtype is for engines that are built from ONNX here. A given engine has its own ends")
        if settings.checking.work_around and not all(isinstance(target, OnnxTarget) for target in self.targets):
            raise BadInput("--work-around changes an ONNX graph, so it needs engines that are built from one here")
        if not settings.checking.keep_fp32 or all(isinstance(target, OnnxFile) for target in self.targets):
            return
        if self.bundle:
            raise BadInput("a bundle holds what it keeps in fp32: pass --keep-fp32 with --write-bundle")
        if not {"fp16", "bf16"}.intersection(settings.models.dtypes):
            raise BadInput("--keep-fp32 needs --dtype fp16 or --dtype bf16")
        if not all(isinstance(target, Builtin) for target in self.targets):
            raise BadInput(
                "--keep-fp32 works only on the builtin target, whose converters can be told, or on --onnx alone"
            )
        if settings.checking.in_parts and set(settings.checking.keep_fp32) != {"auto"}:
            raise BadInput("with --in-parts, --keep-fp32 takes only `auto`, since each part numbers its ops anew")

    def _add_files(self) -> None:
        settings = self.settings
        store = PaddleStore(self.folders, self.seed, settings.running.time_limit, self.custom_ops)
        if store.paddle is None:
            raise BadInput("Paddle is not installed: install paddlepaddle, or check a bundle from --write-bundle")
        errors: list[BadInput] = []
        plugins = PluginUse(self, store)

        @contextlib.contextmanager
        def costing_one_model(name: str) -> Iterator[None]:
            try:
                yield
            except FatalError:
                raise
            except BadInput as error:
                errors.append(error)
                self._add_unreadable(self._free_name(name), next(iter(settings.models.dtypes), "fp32"), str(error))

        try:
            models = []
            for path in dict.fromkeys(settings.models.paths):
                with costing_one_model(path.absolute().name), locating.models_at(path) as found:
                    for place in found:
                        with costing_one_model(place.name), place.named_in_errors():
                            models.append((place.name, saved_model.load(place.path, store)))
            if self._ports and len(models) + len(errors) > 1:
                names = ", ".join([*(name for name, _ in models), *(result.case for result in self.unreadable)])
                raise BadInput(f"--onnx and --engine take one model, and these are several: {names}")
            plugins.require_use([model for _, model in models])
            for name, model in models:
                with costing_one_model(name):
                    source = FromFiles(self._free_name(name), model, self, store, self._ports, self._progress)
                    self._add(source, plugins.route(model), store)
            if errors and not self.jobs:
                raise errors[0]
        except BaseException:
            store.close()
            raise
        self._spare_store = store

    def _add_bundle(self, bundle: Bundle) -> None:
        settings, manifest = self.settings, bundle.manifest
        models = settings.models
        inputs = (models.shapes, models.inputs, models.arrays, models.preprocess, models.task)
        if settings.models.paths[1:] or any(inputs) or settings.checking.write_bundle or settings.checking.in_parts:
            raise BadInput(
                "a bundle holds its models and their inputs: pass no other model, shape, task or inputs with it"
            )
        if not manifest.models:
            raise BadInput(f"{bundle.name} holds cases of the matrix: pass it to `conformance run --bundle`")
        if lacking := set(settings.models.dtypes) - {dtype for _, dtype, _ in manifest.models.values()}:
            raise BadInput(f"{bundle.name} holds nothing in {min(lacking)}")
        self.seed = manifest.seed
        by_model: dict[tuple[str, int | None], list[str]] = {}
        for case, (name, dtype, part) in manifest.models.items():
            if case not in manifest.failures:
                by_model.setdefault((name, part), []).append(case)
            elif case not in manifest.spares:
                self._add_unreadable(name, dtype, f"when the bundle was made, {manifest.failures[case]}", part)
        sources = [FromBundle(held, bundle, settings.checking) for held in by_model.values()]
        if self._ports and sources[1:]:
            raise BadInput(f"--onnx and --engine take one whole model, and {bundle.name} holds several")
        plugins = PluginUse(self, bundle)
        plugins.require_use(sources)
        for source in sources:
            self._add(source, plugins.route(source), bundle)

    def _add(self, source: ModelSource, route: str | None, store: Store) -> None:
        """Add the model's cases on each target, with the cases in other dtypes that their verdicts rest on."""
        subjects = functools.cache(lambda dtype: source.subjects(dtype, route))
        cases: dict[tuple[Target, str], Case] = {}
        deliveries, asked = [], set()
        for target in self.targets:
            own_route = route if target.name == Builtin.name else None
            dtypes = self._dtypes(source, target, subjects)
            if isinstance(target, OnnxFile) and target.keep_fp32:
                if "fp16" not in dtypes:
                    raise FatalError(f"--keep-fp32 needs --dtype fp16, since {target.path} is not in fp16")
                target = source.mended(target, subjects("fp16")[0]) if "auto" in target.keep_fp32 else target
            for dtype in dtypes:
                asked.add(dtype)
                if not subjects(dtype):
                    self.unproved.append(f"{source.name} in {dtype}, which the bundle does not hold")
                shipped = self._shipped_dtype(dtype, target, subjects)
                needed = dict.fromkeys([dtype, *self._vouching_dtypes(source, dtype, target, subjects), shipped])
                by_dtype = {each: [Case(subject, own_route) for subject in subjects(each)] for each in needed}
                for case in itertools.chain(*by_dtype.values()):
                    cases.setdefault((target, case.id), case)
                others = [case.id for each in needed if each != dtype for case in by_dtype[each]]
                if isinstance(target, OnnxTarget):
                    for case, ships in zip(by_dtype[dtype], by_dtype[shipped], strict=True):
                        deliveries.append(
                            Delivery(case.id, target.name, ships.id, (case.id, *others), source.preprocessing)
                        )
        held = {case.subject.precision.name for case in cases.values()}
        if self.settings.checking.write_bundle:
            held.update(["tf32"] if "fp32" in asked else [])  # for --export and --engine on the GPU host
            self.spares += [subject for dtype in sorted(held - asked) for subject in subjects(dtype)]
        for (target, _), case in cases.items():
            if (ports := self._ports.get(target)) and case.subject.saved:
                self.unproved += unused_profiles(ports, case.subject.saved)
            if self.settings.checking.work_around:
                barriers = Searcher(self, store, self._progress).find(work_around.search, target, case)
                target = dataclasses.replace(target, barriers=tuple(barriers))
            self.jobs += self.jobs_of(target, case)
        self.deliveries += deliveries

    def _dtypes(self, source: ModelSource, target: Target, subjects: Callable[[str], list[Model]]) -> list[str]:
        """Return the dtypes that the user asks for, or else the one that their file shows."""
        if self.settings.models.dtypes:
            return list(dict.fromkeys(self.settings.models.dtypes))
        if not (ports := self._ports.get(target)):
            return list(source.usual_dtypes)
        if ports.dtype is None:
            raise FatalError(f"{ports.doubt}, so its dtype is not clear: pass --dtype")
        if subjects(ports.dtype):
            return [ports.dtype]
        if "fp32" in source.usual_dtypes and ports.dtype == "tf32":
            raise FatalError("an engine with fp32 inputs is judged as tf32, which the bundle lacks: write it again")
        return list(source.usual_dtypes)

    def _vouching_dtypes(
        self, source: ModelSource, dtype: str, target: Target, subjects: Callable[[str], list[Model]]
    ) -> list[str]:
        """In half precision most of a quantized model's values are near a step, so only fp32 shows a wrong one."""
        is_half = PRECISIONS[dtype].storage != "float32"
        if not (is_half and quantized.formats(source.program)) or isinstance(target, ExportedFile):
            return []
        if not subjects("fp32"):
            self.unproved.append(f"the quantization steps of {source.name}, which only a bundle in fp32 shows")
        return ["fp32"]

    def _shipped_dtype(self, dtype: str, target: Target, subjects: Callable[[str], list[Model]]) -> str:
        """Return the dtype of the engine that `--export` writes: one that starts in an ordinary process."""
        is_exported = self.settings.checking.export and isinstance(target, OnnxTarget)
        if not (is_exported and dtype == "fp32" and edition.fp32_needs_variable() and subjects(dtype)):
            return dtype
        if not subjects("tf32"):
            raise FatalError("TensorRT-RTX deploys fp32 as tf32, which the bundle lacks: write it again")
        return "tf32"

    def _free_name(self, name: str) -> str:
        """Return the name for a model's cases, with a number after it if another model has it."""
        plain = safe_name(name)
        numbered = itertools.chain([plain], (f"{plain}_{number}" for number in itertools.count(2)))
        self._names.add(free := next(each for each in numbered if each not in self._names))
        return free

    def _add_unreadable(self, name: str, dtype: str, cause: str, part: int | None = None) -> None:
        """Record a failure for one of several models, so that the others are still checked."""
        case = id_of(name, dtype, part)
        result = Result(case, "unreadable", Model.name, self.targets[0].name, "convert", "failed", dtype, model=name)
        result.fail("reference", cause)
        self.unreadable.append(result)

    def _read_exported_files(self) -> dict[Target, Ports]:
        """Refuse an ONNX file or an engine that cannot be read. Without a GPU, an engine cannot be looked into."""
        files = [target for target in self.targets if isinstance(target, ExportedFile)]
        if files and (self.settings.models.paths[1:] or self.settings.checking.in_parts):
            raise BadInput("--onnx and --engine take one whole model")
        found: dict[Target, Ports] = {}
        for file in files:
            with contextlib.closing(new_worker(self.settings.running.time_limit)) as worker:
                try:
                    if isinstance(file, OnnxFile) or not machine.probe(worker).no_gpu:
                        found[file] = worker.call(file.ports)
                except Finding as finding:
                    raise BadInput(f"cannot read {file.path}: {finding.gist}") from None
        return found


def _is_bundle(path: Path) -> bool:
    return path.is_file() and (path.suffix == ".zip" or zipfile.is_zipfile(path)) and not locating.is_archive(path)
