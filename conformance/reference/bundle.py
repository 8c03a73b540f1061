"""Writes and reads bundles. A bundle holds references in one zip file, for a GPU host that has no Paddle."""

import dataclasses
import functools
import hashlib
import json
import re
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from conformance.cases.case import Subject
from conformance.cases.data import Data, Facts
from conformance.cases.models import Model
from conformance.cases.point import Tensor
from conformance.cases.record import Op
from conformance.errors import BadInput, CheckError, Crash, FatalError, Finding, InvalidProgram, NotRun, Unsupported
from conformance.inputs.dataset import DataSet
from conformance.precision import PRECISIONS
from conformance.program.traces import Traces
from conformance.reference import dependencies
from conformance.reference.data import Reference
from conformance.reference.store import paddle_version
from conformance.system import archive, limits, outputs
from conformance.system.outputs import kinds

FORMAT = 3
"""Version 2 added `Manifest.dependencies`. Version 3 added `models`, `spares`, `weights`, `inputs` and `patterns`."""
SAMPLE = 8192
"""An output with more elements than this is stored as a sample of this size."""

_MANIFEST = "manifest.json"
_LARGE_WEIGHT = 4096
_ERROR_TYPES = {error.__name__: error for error in (Crash, Finding, InvalidProgram, NotRun, Unsupported)}


@dataclass
class Manifest:
    """The description of a bundle's content, which is stored in it as JSON."""

    tier: str
    seed: int
    shard: str | None
    paddle: str | None
    definitions: dict[str, str] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why Paddle gave no reference, for the cases where it did not."""
    converters: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """The versions of the targets that need Paddle to convert, and whose conversions the bundle therefore holds."""
    verdicts: dict[str, list[Any]] = dataclasses.field(default_factory=dict)
    """For each conversion that gave no graph, the name of its exception and the exception's arguments."""
    dependencies: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """For each op, a hash of each file that its references used."""
    models: dict[str, tuple[str, str, int | None]] = dataclasses.field(default_factory=dict)
    """For each case of a user's model: the model's name, the dtype, and the number of the part."""
    spares: list[str] = dataclasses.field(default_factory=list)
    """The cases that nobody asked for, and that are checked only if a run needs them."""
    weights: dict[str, dict[str, str]] = dataclasses.field(default_factory=dict)
    """For each case, the member that holds each of its large weights. A model's dtypes share them."""
    inputs: dict[str, str] = dataclasses.field(default_factory=dict)
    """For each case that has input files, the member that holds them. The rest of its `Data` is in `answers/CASE`."""
    patterns: dict[str, Traces] = dataclasses.field(default_factory=dict)


Conversions = Mapping[tuple[str, str], bytes | CheckError]
"""The converted graph, or the error that converting raised, by target and case."""


def write(
    path: Path,
    manifest: Manifest,
    entries: Iterable[tuple[Subject, Reference | Finding, Conversions]],
) -> None:
    """Write a bundle of the entries, and record their definitions and failures in `manifest`."""
    with outputs.opened(path, kinds.BUNDLE) as file, zipfile.ZipFile(file, "w") as bundle:
        for subject, reference, conversions in entries:
            for (target, case), converted in conversions.items():
                member = f"{target}/{case}"
                if isinstance(converted, CheckError):
                    manifest.verdicts[member] = [type(converted).__name__, *converted.args]
                else:
                    bundle.writestr(zipfile.ZipInfo(member), converted, zipfile.ZIP_DEFLATED)
            manifest.definitions[subject.id] = subject.definition
            if isinstance(subject, Model):
                manifest.models[subject.id] = subject.model, subject.dtype, subject.part
            if isinstance(reference, Finding):
                manifest.failures[subject.id] = reference.message
            else:
                weights = [_stored_apart(tensor, bundle, manifest, subject.id) for tensor in reference.weights]
                packed = dataclasses.replace(reference, weights=weights).pack()
                bundle.writestr(zipfile.ZipInfo(subject.id), packed, zipfile.ZIP_DEFLATED)
                if isinstance(subject, Model) and subject.data:
                    _write_data(subject.data, bundle, manifest, subject)
        document = json.dumps({"format": FORMAT, **dataclasses.asdict(manifest)})
        bundle.writestr(zipfile.ZipInfo(_MANIFEST), document, zipfile.ZIP_DEFLATED)


def _write_data(data: Data, bundle: zipfile.ZipFile, manifest: Manifest, model: Model) -> None:
    member = manifest.inputs[model.id] = f"inputs/{model.model}"
    if member not in bundle.NameToInfo:
        bundle.writestr(zipfile.ZipInfo(member), data.pack(), zipfile.ZIP_DEFLATED, compresslevel=1)
    facts = Facts(**{each.name: getattr(data, each.name) for each in dataclasses.fields(Facts)})
    bundle.writestr(zipfile.ZipInfo(f"answers/{model.id}"), archive.pack("answers", 1, facts), zipfile.ZIP_DEFLATED)


def _stored_apart(tensor: Tensor, bundle: zipfile.ZipFile, manifest: Manifest, case: str) -> Tensor:
    """Put a large weight into a member of its own, unless it is there already. Return the tensor without its data."""
    if tensor.data is None or tensor.data.nbytes < _LARGE_WEIGHT:
        return tensor
    content = tensor.data.tobytes()
    member = manifest.weights.setdefault(case, {})[tensor.name] = f"weights/{hashlib.sha256(content).hexdigest()}"
    if member not in bundle.NameToInfo:
        bundle.writestr(zipfile.ZipInfo(member), content, zipfile.ZIP_DEFLATED, compresslevel=1)
    return dataclasses.replace(tensor, data=None)


class Bundle:
    """An open bundle. It implements `Store`, and so takes the place of Paddle."""

    def __init__(self, path: Path) -> None:
        self.name = f"the bundle {path}"
        with archive.reading(self.name):
            self._zip = zipfile.ZipFile(path)
            sizes = [member.file_size for member in self._zip.infolist()]
            limits.check_bytes(f"unpacked, {self.name}", sum(sizes), limits.BUNDLE_BYTES)
            limits.check_bytes(f"one case in {self.name}", max(sizes, default=0), limits.BUNDLE_ENTRY_BYTES)
            fields = dict(json.loads(self._zip.read(_MANIFEST)))
            archive.check_format(fields.get("format"), FORMAT, self.name)
            self.manifest = archive.convert(fields, Manifest)
        for case in self.manifest.definitions if fields["format"] < 3 else ():  # those have only the ids
            if match := re.fullmatch(r"model-(.+?)(?:\.part(\d+))?-(\w+)", case):
                self.manifest.models[case] = match[1], match[3], int(match[2]) if match[2] else None
        self._inputs: dict[str, DataSet] = {}
        self.paddle = self.manifest.paddle
        self.converters: Mapping[str, str | None] = self.manifest.converters

    def verify(self) -> None:
        """Read every entry, so that damage stops the run before it starts."""
        with archive.reading(self.name):
            weights = {member for members in self.manifest.weights.values() for member in members.values()}
            for member in weights | (self.manifest.definitions.keys() - self.manifest.failures.keys()):
                self._zip.read(member)

    def holds(self, subject: Subject) -> bool:
        """Return whether the bundle has the case. Raise if it was computed for another definition of the case."""
        definition = self.manifest.definitions.get(subject.id)
        if definition not in (None, subject.definition):
            raise self._out_of_date(f"the definition of {subject.id}")
        return definition is not None

    def check_dependencies(self, op: str, folder: Path | None) -> None:
        """Raise if a file that the op's references used has changed. `folder` is the record's plugin folder."""
        with archive.reading(self.name):
            recorded = dict(self.manifest.dependencies.get(op, {}))
            # Installed packages are compared only on a host with Paddle. Any other host has different packages from
            # the host that made the bundle.
            has_paddle = paddle_version() is not None
            changed = dependencies.first_changed(folder or dependencies.BUILTIN_RECORDS, recorded, has_paddle)
        if changed:
            raise self._out_of_date(f"{changed}, which the record of {op} uses,")

    def get(self, subject: Subject) -> Reference:
        """Return the case's reference. If Paddle gave none when the bundle was made, raise that failure."""
        if subject.id in self.manifest.failures:
            raise Finding("reference", self.manifest.failures[subject.id])
        return self.reference(subject.id)

    def reference(self, case: str) -> Reference:
        try:
            with archive.reading(self.name):
                reference = Reference.unpack(self._zip.read(case), self.name)
                members = self.manifest.weights.get(case, {})
                weights = [self._with_data(tensor, members.get(tensor.name)) for tensor in reference.weights]
                return dataclasses.replace(reference, weights=weights)
        except BadInput as error:  # a damaged bundle is not a failure of the target, so it stops the run
            raise FatalError(str(error)) from error

    def data(self, case: str) -> Data | None:
        """Return the input files of a model's case, with Paddle's answers to them."""
        if not (member := self.manifest.inputs.get(case)):
            return None
        with archive.reading(self.name):
            facts = archive.convert(archive.unpack("answers", 1, self._zip.read(f"answers/{case}"), self.name), Facts)
            if member not in self._inputs:
                self._inputs[member] = DataSet.unpack(self._zip.read(member), self.name)
            files, precision = self._inputs[member], PRECISIONS[self.manifest.models[case][1]]
        return Data(**vars(facts), point=functools.partial(files.point, precision=precision), pack=files.pack)

    def legacy(self, subject: Subject) -> None:
        """Return None: only a conversion needs the `.pdmodel`, and the bundle holds the conversions."""

    def pattern(self, record: Op) -> Traces:
        if record.name not in self.manifest.patterns:
            raise FatalError(f"{self.name} does not hold the pattern {record.name}: write it with the same --plugins")
        if self.manifest.patterns[record.name].fingerprint != record.fingerprint:
            raise FatalError(str(self._out_of_date(f"the pattern {record.name}")))
        return self.manifest.patterns[record.name]

    def conversion(self, target: str, case: str) -> bytes | None:
        """Return the stored conversion, or None if the target has none here. If converting had failed, raise that."""
        if target not in self.converters:
            return None
        member = f"{target}/{case}"
        with archive.reading(self.name):
            if failure := self.manifest.verdicts.get(member):
                error_name, *arguments = failure
                raise _ERROR_TYPES[error_name](*arguments)
            return self._zip.read(member)

    def cancel(self) -> None:
        """Do nothing: a bundle never keeps anyone waiting."""

    def close(self) -> None:
        """Do nothing: all the sessions of a run share its bundle, and some start after others have ended."""

    def _with_data(self, tensor: Tensor, member: str | None) -> Tensor:
        if member is None:
            return tensor
        return dataclasses.replace(
            tensor, data=np.frombuffer(self._zip.read(member), tensor.dtype).reshape(tensor.shape)
        )

    def _out_of_date(self, what: str) -> BadInput:
        advice = "Make a new one with `conformance bundle`"
        return BadInput(f"{self.name} is out of date: {what} has changed since it was made. {advice}")
