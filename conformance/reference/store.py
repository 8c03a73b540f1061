"""Computes references on this host, in a worker that imports Paddle, and caches them."""

import contextlib
import dataclasses
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from conformance import catalog, outputs, paths
from conformance.errors import BadInput, FatalError, Finding, NotRun
from conformance.folders import Folder
from conformance.graphs import ids
from conformance.matrix.case import Config, ProgramSubject
from conformance.precision import Array, Precision, Shape
from conformance.program import pir
from conformance.reference import dependencies
from conformance.reference.data import Reference
from conformance.workers import Worker

_FLAGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "FLAGS_enable_pir_in_executor_trace_run": "1",  # ops in order, on one thread
    "FLAGS_pir_apply_inplace_pass": "0",  # an exclusive cumsum that runs in place gives zeros
    # By default, glibc maps fresh pages for each large tensor, which takes longer than most ops do.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
}
_MOST_ABORTS = 4
_GRAPHS_PER_WORKER = 100
"""Paddle keeps about a megabyte of every graph that it has run, so the worker is replaced after this many."""
_MODEL_TIME = 10
"""The reference of one of the suite's whole models may take this many time limits."""

REFERENCE_CODE = ("reference/*.py", "oracle/*.py", "program/*.py", "matrix/**/*.py", "ops/__init__.py", "precision.py")
"""The suite's own code that computes references, and so is part of every cache key.

A test checks that this covers what the reference worker imports.
"""


class Store(Protocol):
    """A source of references: Paddle on this host, or a bundle."""

    paddle: str | None
    """The version of Paddle that computes the references."""
    converters: Mapping[str, str | None]
    """The versions of the targets whose conversions the store holds."""

    def get(self, config: Config) -> Reference: ...

    def legacy(self, config: Config) -> bytes | None:
        """Return the case's program as Paddle 2.x saves it, if that is possible."""

    def conversion(self, target: str, case: str) -> bytes | None:
        """Return the stored conversion, or None. If converting had failed, raise that failure."""

    def close(self) -> None: ...


class PaddleStore:
    def __init__(
        self, folders: tuple[Folder, ...], seed: int, time_limit: float, custom_ops: tuple[Path, ...] = ()
    ) -> None:
        self._custom_ops = custom_ops
        self.paddle = paddle_version()
        self.converters: Mapping[str, str | None] = {}
        self._folders = folders
        self._seed = seed
        self._time_limit = time_limit
        self._worker = Worker(time_limit, {**_FLAGS, "FLAGS_enable_pir_api": "1"})
        self._legacy_worker = Worker(time_limit, {**_FLAGS, "FLAGS_enable_pir_api": "0"})
        self._graphs_drawn = 0

    def get(self, config: Config) -> Reference:
        if self.paddle is None:
            raise NotRun("Paddle is not installed: install paddlepaddle, or pass --bundle")
        try:
            if config.subject:
                return self.of_program(config.subject, config.precision, self._seed)
            if config.op is ids.record:  # new graphs are drawn every night, so they would only fill the cache
                return Reference.unpack(
                    self.call("drawing", "reference", self._folders, config.id, self._recipe(config)), config.id
                )
            return self._of_record(config)
        except Finding as finding:
            without_stack = finding.message.partition('\n  File "')[0]
            raise Finding("reference", f"Paddle gave no reference: {without_stack}") from None

    def of_program(self, subject: ProgramSubject, precision: Precision, seed: int) -> Reference:
        """Return the reference of a saved program at the subject's inputs."""

        def compute() -> bytes:
            used = pir.parameters(subject.program)
            weights = {tensor.name: tensor.array for tensor in subject.weights if tensor.name in used}
            feeds = [point.feeds for point in subject.points]
            return self.call("deep", "answers", subject.program, weights, precision, feeds, seed)

        # The budget of a model reads the records of its ops.
        records = dependencies.digests(dependencies.BUILTIN_RECORDS, dependencies.of_builtin_records())
        answers = self.cached((subject.digest, precision.name, seed, records), compute)
        points = [
            dataclasses.replace(point, outputs=answer.outputs)
            for point, answer in zip(subject.points, answers.points, strict=True)
        ]
        return Reference(
            subject.program,
            subject.weights,
            points,
            0,
            answers.computed_in,
            legacy=subject.legacy,
            left_out=subject.left_out,
        )

    def dependencies(self, config: Config) -> dependencies.Digests:
        """Return a hash of each file that the record's reference used when it was last computed."""
        if config.subject or config.op is ids.record:
            return {}
        folder = catalog.load(self._folders).folder_of(config.op)
        if folder is None:
            return dependencies.digests(dependencies.BUILTIN_RECORDS, dependencies.of_builtin_records())
        try:
            names = json.loads(self._dependency_list(config).read_bytes())
        except (FileNotFoundError, ValueError):
            names = []
        return dependencies.digests(folder, names)

    def cached(self, key: object, compute: Callable[[], bytes]) -> Reference:
        """Return the cached reference, or else call `compute` for a packed one and cache it.

        The reference may depend only on `key`, on Paddle and on the suite's own code.
        """
        return self._read(key) or self._write(key, compute())

    def call(self, module: str, function: str, *arguments: Any) -> Any:
        """Call a function of one of this package's modules in the worker, where it may import Paddle."""
        self._worker.time_limit = self._time_limit
        return self._worker.call(_call_with, self._custom_ops, module, function, *arguments)

    def outputs(
        self, program: bytes, weights: Mapping[str, Array], runs: Sequence[Mapping[str, Array]]
    ) -> list[list[Array]]:
        return self.call("observing", "outputs", program, weights, runs)

    def shapes(
        self, program: bytes, weights: Mapping[str, Array], runs: Sequence[Mapping[str, Array]]
    ) -> dict[int, list[Shape]]:
        return self.call("observing", "shapes", program, weights, runs)

    def _recipe(self, graph: Config) -> object:
        """Draw the graph. Paddle aborts on some of the invalid steps that are tried, so then another draw is made."""
        self._graphs_drawn += 1
        if self._graphs_drawn % _GRAPHS_PER_WORKER == 0:
            self._worker.close()
        for attempt in range(_MOST_ABORTS):
            with contextlib.suppress(Finding):
                return self.call("drawing", "recipe", self._folders, graph.id, attempt)
        return self.call("drawing", "recipe", self._folders, graph.id, _MOST_ABORTS)

    def legacy(self, config: Config) -> bytes | None:
        if config.invalid or config.subject or self.paddle is None:
            return None
        with contextlib.suppress(Finding):
            if config.op is ids.record:
                recipe = self._recipe(config)
                return self._legacy_worker.call(_trace_graph, self._folders, config.id, recipe, self._custom_ops)
            return self._legacy_worker.call(_trace, self._folders, config.portable(), self._custom_ops)
        return None

    def conversion(self, target: str, case: str) -> None:
        """Return None: a conversion is the thing under test, so it is never cached."""

    def close(self) -> None:
        self._worker.close()
        self._legacy_worker.close()

    def _of_record(self, config: Config) -> Reference:
        def key() -> object:
            return config.id, config.definition, self._seed, self.dependencies(config)

        if reference := self._read(key()):
            return reference
        self._worker.time_limit = self._time_limit * (_MODEL_TIME if "model" in config.op.marks else 1)
        packed, files = self._worker.call(_compute, self._folders, config.portable(), self._seed, self._custom_ops)
        if files:
            outputs.write_to_cache(self._dependency_list(config), json.dumps(files).encode())
        return self._write(key(), packed)

    def _dependency_list(self, config: Config) -> Path:
        folder = catalog.load(self._folders).folder_of(config.op)
        return self._path((str(folder), config.id, config.definition)).with_suffix(".json")

    def _path(self, key: object) -> Path:
        libraries = dependencies.digests(Path(), map(str, self._custom_ops))
        if missing := [path for path in self._custom_ops if str(path) not in libraries]:
            raise FatalError(f"the custom-op library {missing[0]} does not exist")
        name = hashlib.sha256(repr((key, self.paddle, _platform(), *libraries.values())).encode()).hexdigest()[:32]
        return paths.cache("references") / name

    def _read(self, key: object) -> Reference | None:
        path = self._path(key)
        try:
            return Reference.unpack(path.read_bytes(), str(path))
        except (FileNotFoundError, BadInput):  # a damaged entry is computed again
            return None

    def _write(self, key: object, packed: bytes) -> Reference:
        path = self._path(key)
        outputs.write_to_cache(path, packed)
        return Reference.unpack(packed, str(path))


def paddle_version() -> str | None:
    distribution = _paddle_distribution()
    return distribution.version if distribution else None


def _paddle_distribution() -> importlib.metadata.Distribution | None:
    if importlib.util.find_spec("paddle"):
        for name in ("paddlepaddle", "paddlepaddle-gpu"):
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                return importlib.metadata.distribution(name)
    return None


@cache
def _platform() -> str:
    """Hash what every reference depends on: our code, Paddle's build and flags, and NumPy's version."""
    files = sorted(file for pattern in REFERENCE_CODE for file in paths.PACKAGE.glob(pattern))
    if paddle := _paddle_distribution():  # development builds share a version, and this file has their commit
        files += Path(str(paddle.locate_file("paddle"))).glob("version/__init__.py")
    flags = sorted((name, value) for name, value in os.environ.items() if name.startswith("FLAGS_"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files)) + repr((flags, np.__version__)).encode()).hexdigest()


# The functions below run in the worker.


def _call(module: str, function: str, *arguments: Any) -> Any:
    return getattr(importlib.import_module(f"{__package__}.{module}"), function)(*arguments)


def _call_with(custom_ops: tuple[Path, ...], module: str, function: str, *arguments: Any) -> Any:
    _call("custom_ops", "load", custom_ops)
    return _call(module, function, *arguments)


def _config(folders: tuple[Folder, ...], fields: dict[str, Any]) -> Config:
    return Config(**{**fields, "op": catalog.load(folders).ops[fields["op"]]})


@cache
def _watcher() -> dependencies.Watcher:
    importlib.import_module(f"{__package__}.compute")  # what Paddle loads for itself is of no interest
    return dependencies.Watcher()


def _compute(
    folders: tuple[Folder, ...], fields: dict[str, Any], seed: int, custom_ops: tuple[Path, ...]
) -> tuple[bytes, list[str]]:
    """Return the packed reference, and for a user's record the files that it used."""
    has_users_records = any(folder.has("op") for folder in folders)
    watcher = _watcher() if has_users_records else None
    config = _config(folders, fields)
    packed = _call_with(custom_ops, "informative", "compute", config, seed).pack()
    home = catalog.load(folders).folder_of(config.op)
    if watcher is None or home is None:
        return packed, []
    return packed, watcher.files(home, [folder.path for folder in folders if folder.path != home])


def _trace(folders: tuple[Folder, ...], fields: dict[str, Any], custom_ops: tuple[Path, ...]) -> bytes:
    return _call_with(custom_ops, "legacy", "trace", _config(folders, fields))


def _trace_graph(folders: tuple[Folder, ...], case: str, recipe: object, custom_ops: tuple[Path, ...]) -> bytes:
    return _call_with(custom_ops, "legacy", "trace", _call("drawing", "config", folders, case, recipe))
