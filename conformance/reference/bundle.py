"""Bundles: references in one file, for a GPU host that has no Paddle."""

import dataclasses
import json
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from conformance import archive, paths
from conformance.errors import BadInput, Finding
from conformance.matrix.case import Config
from conformance.reference.data import Reference

FORMAT = 1
SAMPLE = 8192
"""An output with more elements travels as a sample of this many."""

_MANIFEST = "manifest.json"


@dataclass
class Manifest:
    tier: str
    seed: int
    shard: str | None
    paddle: str | None
    definitions: dict[str, str] = dataclasses.field(default_factory=dict)
    failures: dict[str, str] = dataclasses.field(default_factory=dict)
    """Why Paddle gave no reference, for the cases where it did not."""


def write(path: Path, manifest: Manifest, references: Iterable[tuple[Config, Reference | Finding]]) -> None:
    with paths.replacing(path) as file, zipfile.ZipFile(file, "w") as bundle:
        for config, reference in references:
            manifest.definitions[config.id] = config.definition
            if isinstance(reference, Finding):
                manifest.failures[config.id] = reference.message
            else:
                bundle.writestr(zipfile.ZipInfo(config.id), reference.sample(SAMPLE).pack(), zipfile.ZIP_DEFLATED)
        document = json.dumps({"format": FORMAT, **dataclasses.asdict(manifest)})
        bundle.writestr(zipfile.ZipInfo(_MANIFEST), document, zipfile.ZIP_DEFLATED)


class Bundle:
    def __init__(self, path: Path) -> None:
        self.name = f"the bundle {path}"
        with archive.reading(self.name):
            self._zip = zipfile.ZipFile(path)
            fields = dict(json.loads(self._zip.read(_MANIFEST)))
            archive.check_format(fields.pop("format", None), FORMAT, self.name)
            self.manifest = Manifest(**fields)
        self.paddle = self.manifest.paddle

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
        with archive.reading(self.name):
            return Reference.unpack(self._zip.read(config.id), self.name)

    def close(self) -> None:
        self._zip.close()
