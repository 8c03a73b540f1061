"""References computed on this host, through the cache."""

import contextlib
import hashlib
import importlib
import importlib.metadata
import importlib.util
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Protocol

from conformance import catalog, paths
from conformance.errors import BadInput, Finding, NotRun
from conformance.folders import Folder
from conformance.matrix.case import Config
from conformance.reference.data import Reference
from conformance.workers import Worker

_FLAGS = {"CUDA_VISIBLE_DEVICES": "", "FLAGS_enable_pir_in_executor_trace_run": "1"}  # ops in order, on one thread
_MODEL_TIME = 10
"""The reference of a whole model may take this many time limits."""


class Store(Protocol):
    paddle: str | None
    """The version of Paddle that gives the references."""
    converters: Mapping[str, str | None]
    """The versions of the targets whose conversions it holds."""

    def get(self, config: Config) -> Reference: ...

    def legacy(self, config: Config) -> bytes | None:
        """The case's program as Paddle 2.x saves it, if there is one."""

    def conversion(self, target: str, case: str) -> bytes | None:
        """If it holds one. Where the conversion ended in a verdict, that is raised."""

    def close(self) -> None: ...


class PaddleStore:
    def __init__(self, folders: tuple[Folder, ...], seed: int, time_limit: float) -> None:
        self.paddle = paddle_version()
        self.converters: Mapping[str, str | None] = {}
        self._folders, self._seed, self._time_limit = folders, seed, time_limit
        self._legacy, self._worker = (Worker(time_limit, {**_FLAGS, "FLAGS_enable_pir_api": flag}) for flag in "01")

    def get(self, config: Config) -> Reference:
        if self.paddle is None:
            raise NotRun("Paddle is not installed: install paddlepaddle, or pass --bundle")
        self._worker.time_limit = self._time_limit * (_MODEL_TIME if "model" in config.op.marks else 1)
        key = (config.id, config.definition, self._seed, _neighbours(config.op.call.__code__.co_filename))
        try:
            return self.cached(key, lambda: self._worker.call(_compute, self._folders, config.portable(), self._seed))
        except Finding as finding:
            said = finding.message.partition('\n  File "')[0]
            raise Finding("reference", f"Paddle gave no reference: {said}") from None

    def cached(self, key: object, compute: Callable[[], bytes]) -> Reference:
        """`compute` gives a packed reference that depends only on `key`, on Paddle and on our code."""
        path = paths.cache("references") / hashlib.sha256(repr((key, self.paddle, _code())).encode()).hexdigest()[:32]
        with contextlib.suppress(FileNotFoundError, BadInput):  # a damaged entry is computed again
            return Reference.unpack(path.read_bytes(), str(path))
        data = compute()
        with paths.replacing(path) as file:
            file.write(data)
        return Reference.unpack(data, str(path))

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        """Call a function of one of this package's modules that import Paddle, in the worker."""
        return self._worker.call(_call, module, function, *arguments)

    def legacy(self, config: Config) -> bytes | None:
        if config.invalid or self.paddle is None:
            return None
        with contextlib.suppress(Finding):
            return self._legacy.call(_trace, self._folders, config.portable())
        return None

    def conversion(self, target: str, case: str) -> None:
        """The thing under test is never answered from the cache."""

    def close(self) -> None:
        self._worker.close()
        self._legacy.close()


def paddle_version() -> str | None:
    if importlib.util.find_spec("paddle"):
        for distribution in ("paddlepaddle", "paddlepaddle-gpu"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return importlib.metadata.version(distribution)
    return None


@cache
def _code() -> str:
    """A hash of our code that every reference depends on."""
    files = [
        paths.PACKAGE / name for name in ("precision.py", "matrix/setup.py", "matrix/values.py", "ops/__init__.py")
    ]
    files += sorted(file for file in paths.PACKAGE.glob("reference/*.py") if file.stem not in ("bundle", "store"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


@cache
def _neighbours(record: str) -> str:
    """A hash of the files beside a user's record. Its definition does not follow imports from them."""
    folder = (paths.PACKAGE / record).parent
    files = [] if folder == paths.PACKAGE / "ops" else sorted(folder.glob("*.py"))
    return hashlib.sha256(b"".join(f.read_bytes() for f in files if f.stem not in ("plugin", "convert"))).hexdigest()


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)


def _config(folders: tuple[Folder, ...], fields: dict[str, Any]) -> Config:
    return Config(**{**fields, "op": catalog.load(folders).ops[fields["op"]]})


def _compute(folders: tuple[Folder, ...], fields: dict[str, Any], seed: int) -> bytes:
    return _call("compute", "compute", _config(folders, fields), seed).pack()


def _trace(folders: tuple[Folder, ...], fields: dict[str, Any]) -> bytes:
    return _call("legacy", "trace", _config(folders, fields))
