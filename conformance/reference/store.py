"""References computed on this host, through the cache."""

import contextlib
import hashlib
import importlib.metadata
import importlib.util
from collections.abc import Mapping
from functools import cache
from typing import Any, Protocol

from conformance import catalog, paths
from conformance.errors import BadInput, Finding, NotRun
from conformance.folders import Folder
from conformance.matrix.case import Config
from conformance.reference.data import Reference
from conformance.workers import Worker

PADDLE_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "FLAGS_enable_pir_api": "1"}


class Store(Protocol):
    paddle: str | None
    """The version of Paddle that gives the references."""
    converters: Mapping[str, str | None]
    """The versions of the targets whose conversions it holds."""

    def get(self, config: Config) -> Reference: ...

    def conversion(self, target: str, case: str) -> bytes | None:
        """If it holds one. Where the conversion ended in a verdict, that is raised."""

    def close(self) -> None: ...


class PaddleStore:
    def __init__(self, folders: tuple[Folder, ...], seed: int, time_limit: float) -> None:
        self.paddle = paddle_version()
        self.converters: Mapping[str, str | None] = {}
        self._folders, self._seed = folders, seed
        self._worker = Worker(time_limit, PADDLE_ENVIRONMENT)

    def get(self, config: Config) -> Reference:
        if self.paddle is None:
            raise NotRun("Paddle is not installed: install paddlepaddle, or pass --bundle")
        key = (config.id, config.definition, self._seed, self.paddle, _code(config.op.call.__code__.co_filename))
        path = paths.cache("references") / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
        with contextlib.suppress(FileNotFoundError, BadInput):  # a damaged entry is computed again
            return Reference.unpack(path.read_bytes(), str(path))
        try:
            data = self._worker.call(_compute, self._folders, config.portable(), self._seed)
        except Finding as finding:
            said = finding.message.partition('\n  File "')[0]
            raise Finding("reference", f"Paddle gave no reference: {said}") from None
        with paths.replacing(path) as file:
            file.write(data)
        return Reference.unpack(data, str(path))

    def conversion(self, target: str, case: str) -> None:
        """The thing under test is never answered from the cache."""

    def close(self) -> None:
        self._worker.close()


def paddle_version() -> str | None:
    if importlib.util.find_spec("paddle"):
        for distribution in ("paddlepaddle", "paddlepaddle-gpu"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return importlib.metadata.version(distribution)
    return None


@cache
def _code(record: str) -> str:
    """A hash of the code that a reference depends on beyond its definition: ours, and a user's record's neighbours."""
    ours = ("precision.py", "matrix/setup.py", "matrix/values.py", "ops/__init__.py")
    files = [paths.PACKAGE / name for name in ours]
    files += sorted(file for file in paths.PACKAGE.glob("reference/*.py") if file.stem not in ("bundle", "store"))
    folder = (paths.PACKAGE / record).parent
    if folder != paths.PACKAGE / "ops":
        files += sorted(file for file in folder.glob("*.py") if file.stem not in ("plugin", "convert"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _compute(folders: tuple[Folder, ...], fields: dict[str, Any], seed: int) -> bytes:
    from conformance.reference.compute import compute

    return compute(Config(**{**fields, "op": catalog.load(folders).ops[fields["op"]]}), seed).pack()
