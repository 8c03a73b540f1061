"""Bundles: references in one file, for a GPU host that has no Paddle."""

import dataclasses
import json
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

from conformance import archive, limits, paths
from conformance.errors import BadInput, Finding, InvalidProgram, NotRun, Unsupported, Verdict
from conformance.matrix.case import Config
from conformance.reference.data import Reference

FORMAT = 1
SAMPLE = 8192
"""An output with more elements travels as a sample of this many."""

_MANIFEST = "manifest.json"
_VERDICTS = {each.__name__: each for each in (Finding, InvalidProgram, NotRun, Unsupported)}


@dataclass
class Manifest:
    tier: str
    seed: int
    shard: str | None
    paddle: str | None
    definitions: dict[str, str] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why Paddle gave no reference, for the cases where it did not."""
    converters: dict[str, str | None] = dataclasses.field(default_factory=dict)
    """The versions of the targets that need Paddle to convert, and whose conversions the bundle therefore holds."""
    verdicts: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """For each conversion that gave no graph, the kind of its verdict and the verdict's arguments."""


Conversions = Mapping[tuple[str, str], bytes | Verdict]
"""By target and case."""


def write(
    path: Path,
    manifest: Manifest,
    entries: Iterable[tuple[Config, Reference | Finding, Conversions]],
    sample: int = SAMPLE,
) -> None:
    with paths.replacing(path) as file, zipfile.ZipFile(file, "w") as bundle:
        for config, reference, conversions in entries:
            for key, converted in conversions.items():
                if isinstance(converted, Verdict):
                    manifest.verdicts["/".join(key)] = [type(converted).__name__, *converted.args]
                else:
                    bundle.writestr(zipfile.ZipInfo("/".join(key)), converted, zipfile.ZIP_DEFLATED)
            manifest.definitions[config.id] = config.definition
            if isinstance(reference, Finding):
                manifest.failures[config.id] = reference.message
            else:
                bundle.writestr(zipfile.ZipInfo(config.id), reference.sample(sample).pack(), zipfile.ZIP_DEFLATED)
        document = json.dumps({"format": FORMAT, **dataclasses.asdict(manifest)})
        bundle.writestr(zipfile.ZipInfo(_MANIFEST), document, zipfile.ZIP_DEFLATED)


class Bundle:
    def __init__(self, path: Path) -> None:
        self.name = f"the bundle {path}"
        with archive.reading(self.name):
            self._zip = zipfile.ZipFile(path)
            sizes = [each.file_size for each in self._zip.infolist()]
            limits.check_bytes(f"unpacked, {self.name}", sum(sizes), limits.BUNDLE_BYTES)
            limits.check_bytes(f"one case in {self.name}", max(sizes, default=0), limits.BUNDLE_ENTRY_BYTES)
            fields = dict(json.loads(self._zip.read(_MANIFEST)))
            archive.check_format(fields.pop("format", None), FORMAT, self.name)
            self.manifest = Manifest(**fields)
        self.paddle = self.manifest.paddle
        self.converters: Mapping[str, str | None] = self.manifest.converters

    def verify(self) -> None:
        """Read every entry, so that damage stops the run before it starts."""
        with archive.reading(self.name):
            for config_id in self.manifest.definitions.keys() - self.manifest.failures.keys():
                self._zip.read(config_id)

    def holds(self, config: Config) -> bool:
        """Refuses a reference that was computed for another definition of the case."""
        definition = self.manifest.definitions.get(config.id)
        if definition not in (None, config.definition):
            raise BadInput(
                f"{self.name} is out of date: the definition of {config.id} has changed since it was made. "
                "Make a new one with `conformance bundle`"
            )
        return definition is not None

    def get(self, config: Config) -> Reference:
        if config.id in self.manifest.failures:
            raise Finding("reference", self.manifest.failures[config.id])
        return self.reference(config.id)

    def reference(self, config_id: str) -> Reference:
        with archive.reading(self.name):
            return Reference.unpack(self._zip.read(config_id), self.name)

    def legacy(self, config: Config) -> None:
        """Only conversions need one, and those it holds."""

    def conversion(self, target: str, case: str) -> bytes | None:
        if target not in self.converters:
            return None
        with archive.reading(self.name):
            if verdict := self.manifest.verdicts.get(f"{target}/{case}"):
                raise _VERDICTS[verdict[0]](*verdict[1:])
            return self._zip.read(f"{target}/{case}")

    def close(self) -> None:
        self._zip.close()
