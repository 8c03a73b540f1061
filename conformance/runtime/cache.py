"""Engines kept on disk. A file's name is a hash of all that its engine depends on, so none is ever stale."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from conformance.errors import BadInput, NotRun
from conformance.runtime import driver, edition
from conformance.system import archive, outputs
from conformance.system.outputs import kinds

FORMAT = 1


@dataclass(frozen=True)
class Key:
    graph: bytes
    """The ONNX model, with its weights and dtypes."""
    shapes: Mapping[str, Any]
    """The smallest, optimal and largest shape of each input."""
    settings: Mapping[str, Any]
    platform: tuple[Any, ...]

    @property
    def name(self) -> str:
        rest = repr([getattr(self, field.name) for field in dataclasses.fields(self)[1:]])
        return hashlib.sha256(hashlib.sha256(self.graph).digest() + rest.encode()).hexdigest()


@cache
def platform() -> tuple[Any, ...]:
    """Return the versions, and the GPU that an engine is built on and for."""
    loaded = edition.load()
    with contextlib.suppress(NotRun):
        gpu = driver.gpus()[0]
        major, minor = driver.cuda_version()
        return loaded.name, loaded.version, gpu.name, gpu.capability, 1000 * major + 10 * minor
    return loaded.name, loaded.version


@dataclass
class EngineCache:
    folder: Path
    hits: int = 0

    def get(self, key: Key, build: Callable[[], bytes]) -> bytes:
        """Return the cached engine, or else build and cache it. A damaged or renamed file counts as a miss."""
        name = key.name
        path = self.folder / f"{name}.engine"
        with contextlib.suppress(OSError, BadInput):
            held = archive.unpack("engine", FORMAT, path.read_bytes(), str(path))
            if held["key"] == name:
                self.hits += 1
                return held["engine"]
        engine = build()
        outputs.write(path, kinds.CACHED, archive.pack("engine", FORMAT, {"key": name, "engine": engine}))
        return engine
