"""Keeps full TensorRT's choice of kernels steady from build to build, and records that choice.

Full TensorRT times the candidate kernels ("tactics") of each layer and picks the fastest. Noise in that timing would
show as drift in plan size, memory, accuracy and latency. With a timing cache, a layer is timed only once.
"""

import contextlib
import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from conformance.errors import BadInput
from conformance.system import archive, outputs
from conformance.system.outputs import kinds

FORMAT = 1
_KIND = "timing cache"
_MOST_GRAPHS = 16


@dataclass
class TimingCache:
    """The timings of one Paddle program, in one precision and on one platform.

    A file for each program keeps the files small, and lets parallel builds write without merging.
    """

    path: Path
    timings: bytes = b""
    """TensorRT's own serialized cache."""
    graphs: list[str] = field(default_factory=list)
    """A hash of each converted graph that has been built with it, so that all its layers are in the cache."""

    @classmethod
    def open(cls, folder: Path, *key: object) -> "TimingCache":
        """Return the cache for `key`. One that is missing or damaged starts empty."""
        path = folder / f"{digest(*key)}.timing"
        with contextlib.suppress(OSError, BadInput):
            return cls(path, **archive.unpack(_KIND, FORMAT, path.read_bytes(), str(path)))
        return cls(path)

    def attach(self, config: Any) -> Any:
        """Make a builder config use the cache. Return TensorRT's object, which must outlive the build."""
        loaded = config.create_timing_cache(self.timings)
        if loaded is None or not config.set_timing_cache(loaded, False):  # TensorRT finds that it does not fit
            self.graphs.clear()
            loaded = config.create_timing_cache(b"")
            config.set_timing_cache(loaded, False)
        return loaded

    def update(self, loaded: Any) -> None:
        """Take the timings from what `attach` returned, after the build."""
        self.timings = bytes(loaded.serialize())

    def save(self, graph: str) -> None:
        """Write the cache, after `graph` has been built with it."""
        self.graphs = [*(other for other in self.graphs if other != graph), graph][-_MOST_GRAPHS:]
        packed = archive.pack(_KIND, FORMAT, {"timings": self.timings, "graphs": self.graphs})
        outputs.write(self.path, kinds.CACHED, packed)


def digest(*parts: object) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(hashlib.sha256(part if isinstance(part, bytes) else repr(part).encode()).digest())
    return total.hexdigest()[:32]
