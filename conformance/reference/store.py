"""Computes references on this host, in a worker that imports Paddle, and caches them."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import json
import os
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from conformance.cases import catalog
from conformance.cases.case import Subject
from conformance.cases.graphs.recipe import Recipe
from conformance.cases.graphs.subjects import GeneratedGraph
from conformance.cases.models import Model
from conformance.cases.ops import OpSubject
from conformance.cases.point import FedProgram
from conformance.cases.record import Op
from conformance.errors import BadInput, FatalError, Finding, NotRun
from conformance.precision import Array, Precision, Shape
from conformance.program.traces import Traces
from conformance.reference import dependencies
from conformance.reference.data import Reference
from conformance.reference.in_paddle import calls, deep, drawing, observing
from conformance.system import outputs, paths
from conformance.system.folders import Folder
from conformance.system.workers import Worker

P = ParamSpec("P")
T = TypeVar("T")
Runs = Sequence[Mapping[str, Array]]

_FLAGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",  # Paddle's own default, which a fork forgets. Threads lose terms of `index_put`'s sums
    "OPENBLAS_NUM_THREADS": "1",  # NumPy's idle threads would spin between its many short calls
    "FLAGS_enable_pir_in_executor_trace_run": "1",  # ops in order, on one thread
    "FLAGS_pir_apply_inplace_pass": "0",  # an exclusive cumsum that runs in place gives zeros
}
_USES = ("paddle", "scipy.special", calls.__name__)
_MOST_ABORTS = 4
_GRAPHS_PER_WORKER = 100
"""Paddle keeps about a megabyte of every graph that it has run, so the worker is replaced after this many."""
_MODEL_TIME = 10
"""The reference of one of the suite's whole models may take this many time limits."""

REFERENCE_CODE = (
    "reference/**/*.py",
    "oracle/*.py",
    "program/*.py",
    "cases/**/*.py",
    "ops/__init__.py",
    "precision.py",
)
"""The suite's own code that computes references, and so is part of every cache key.

A test checks that this covers what the reference worker imports.
"""


class Store(Protocol):
    """A source of references: Paddle on this host, or a bundle."""

    paddle: str | None
    """The version of Paddle that computes the references."""
    converters: Mapping[str, str | None]
    """The versions of the targets whose conversions the store holds."""

    def get(self, subject: Subject) -> Reference: ...

    def legacy(self, subject: Subject) -> bytes | None:
        """Return the case's program as Paddle 2.x saves it, if that is possible."""

    def pattern(self, record: Op) -> Traces: ...

    def conversion(self, target: str, case: str) -> bytes | None:
        """Return the stored conversion, or None. If converting had failed, raise that failure."""

    def cancel(self) -> None: ...

    def close(self) -> None: ...


class PaddleStore:
    def __init__(
        self, folders: tuple[Folder, ...], seed: int, time_limit: float, custom_ops: tuple[Path, ...] = ()
    ) -> None:
        self._custom_ops = custom_ops
        self.paddle = paddle_version()
        self.converters: Mapping[str, str | None] = {}
        self._folders = folders
        self.seed = seed
        self._time_limit = time_limit
        self._worker = Worker(time_limit, {**_FLAGS, "FLAGS_enable_pir_api": "1"}, _USES)
        self._legacy_worker = Worker(time_limit, {**_FLAGS, "FLAGS_enable_pir_api": "0"}, _USES)
        self._graphs_drawn = 0
        self._patterns: dict[str, Traces] = {}

    def another(self) -> "PaddleStore":
        """Return a store like this one, with workers of its own."""
        return PaddleStore(self._folders, self.seed, self._time_limit, self._custom_ops)

    def get(self, subject: Subject) -> Reference:
        if self.paddle is None:
            raise NotRun("Paddle is not installed: install paddlepaddle, or pass --bundle")
        try:
            if isinstance(subject, OpSubject):
                return self._of_record(subject)
            if isinstance(subject, GeneratedGraph):  # new graphs are drawn every night, and would only fill the cache
                packed = self.call(calls.graph_reference, self._folders, subject, self._recipe(subject))
                return Reference.unpack(packed, subject.id)
            assert subject.saved
            return self.of_program(subject.saved, subject.precision, self.seed)
        except Finding as finding:
            if not isinstance(subject, Model):
                raise Finding("reference", f"Paddle gave no reference: {finding.summary}") from None
            where = "" if finding.symptom == "reference" else f"at {subject.saved.input_shapes}: "
            raise cannot_run(subject, where + finding.gist) from None

    def of_program(self, saved: FedProgram, precision: Precision, seed: int) -> Reference:
        """Return the reference of a saved program at its inputs."""
        # The budget of a model reads the records of its ops.
        records = dependencies.digests(dependencies.BUILTIN_RECORDS, dependencies.of_builtin_records())
        key = saved.digest, precision.name, seed, records
        answers = self._read(key) or self._write(key, self.call(deep.answers, *saved.for_paddle(), precision, seed))
        points = [
            dataclasses.replace(point, outputs=answer.outputs)
            for point, answer in zip(saved.points, answers.points, strict=True)
        ]
        extras: dict[str, Any] = {"legacy": saved.legacy, "left_out": saved.left_out}
        return Reference(saved.program, saved.weights, points, 0, answers.computed_in, **extras)

    def dependencies(self, subject: Subject) -> dependencies.Digests:
        """Return a hash of each file that the record's reference used when it was last computed."""
        if not isinstance(subject, OpSubject):
            return {}
        folder = catalog.load(self._folders).folder_of(subject.op)
        if folder is None:
            return dependencies.digests(dependencies.BUILTIN_RECORDS, dependencies.of_builtin_records())
        try:
            names = json.loads(self._dependency_list(subject).read_bytes())
        except (FileNotFoundError, ValueError):
            names = []
        return dependencies.digests(folder, names)

    def call(self, function: Callable[P, T], *arguments: P.args, **no_keywords: P.kwargs) -> T:
        """Call a function in the worker, where it may use Paddle."""
        return self._call_in(self._worker, self._time_limit, function, *arguments)

    def _call_in(self, worker: Worker, time_limit: float, function: Callable[..., T], *arguments: Any) -> T:
        worker.time_limit = time_limit
        has_users_records = any(folder.has("op") for folder in self._folders)
        return worker.call(calls.with_custom_ops, self._custom_ops, has_users_records, function, *arguments)

    def outputs(self, program: bytes, weights: Mapping[str, Array], runs: Runs) -> list[list[Array]]:
        return self.call(observing.outputs, program, weights, runs)

    def shapes(self, program: bytes, weights: Mapping[str, Array], runs: Runs) -> dict[int, list[Shape]]:
        return self.call(observing.shapes, program, weights, runs)

    def _recipe(self, graph: GeneratedGraph) -> Recipe:
        """Draw the graph. Paddle aborts on some of the invalid steps that are tried, so then another draw is made."""
        self._graphs_drawn += 1
        if self._graphs_drawn % _GRAPHS_PER_WORKER == 0:
            self._worker.close()
        for attempt in range(_MOST_ABORTS):
            with contextlib.suppress(Finding):
                return self.call(drawing.recipe, self._folders, graph, attempt)
        return self.call(drawing.recipe, self._folders, graph, _MOST_ABORTS)

    def legacy(self, subject: Subject) -> bytes | None:
        in_worker = functools.partial(self._call_in, self._legacy_worker, self._time_limit)
        with contextlib.suppress(Finding):
            if self.paddle and isinstance(subject, GeneratedGraph):
                return in_worker(calls.graph_in_legacy_format, self._folders, subject, self._recipe(subject))
            if self.paddle and isinstance(subject, OpSubject) and not subject.invalid:
                return in_worker(calls.op_in_legacy_format, self._folders, subject.name, subject.portable())
        return None

    def pattern(self, record: Op) -> Traces:
        if record.name not in self._patterns:
            try:
                self._patterns[record.name] = self.call(calls.pattern, self._folders, record.name)
            except Finding as finding:
                raise FatalError(f"the record of the pattern {record.name} cannot be traced: {finding.gist}") from None
        return self._patterns[record.name]

    def conversion(self, target: str, case: str) -> None:
        """Return None: a conversion is the thing under test, so it is never cached."""

    def cancel(self) -> None:
        self._worker.cancel()
        self._legacy_worker.cancel()

    def close(self) -> None:
        self._worker.close()
        self._legacy_worker.close()

    def _of_record(self, subject: OpSubject) -> Reference:
        def key() -> object:
            return subject.id, subject.definition, self.seed, self.dependencies(subject)

        if reference := self._read(key()):
            return reference
        limit = self._time_limit * (_MODEL_TIME if "model" in subject.marks else 1)
        arguments = self._folders, subject.name, subject.portable(), self.seed
        packed, files = self._call_in(self._worker, limit, calls.op_reference, *arguments)
        if files:
            outputs.write_to_cache(self._dependency_list(subject), json.dumps(files).encode())
        return self._write(key(), packed)

    def _dependency_list(self, subject: OpSubject) -> Path:
        folder = catalog.load(self._folders).folder_of(subject.op)
        return self._path((str(folder), subject.id, subject.definition)).with_suffix(".json")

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


def cannot_run(model: Model, cause: str) -> Finding:
    return Finding("reference", f"Paddle cannot run {model.id} {cause}. Try --shape or --inputs")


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
