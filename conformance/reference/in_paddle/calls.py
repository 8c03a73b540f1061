"""Rebuilds a subject in the reference worker, since a record's code cannot be sent there, and computes with it."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from conformance.cases import catalog
from conformance.cases.graphs.recipe import DrawnGraph, Recipe
from conformance.cases.graphs.subjects import GeneratedGraph
from conformance.cases.lazy import paddle
from conformance.cases.ops import OpSubject
from conformance.program.traces import Traces
from conformance.reference import dependencies
from conformance.reference.in_paddle import compute, custom_ops, drawing, informative, legacy, tracing
from conformance.system.folders import Folder

T = TypeVar("T")
Folders = tuple[Folder, ...]


def with_custom_ops(libraries: tuple[Path, ...], is_watched: bool, function: Callable[..., T], *arguments: Any) -> T:
    """With `is_watched`, the files that the process uses from now on count as those of a user's records."""
    if is_watched:
        _watcher()
    custom_ops.load(libraries)
    return function(*arguments)


def op_reference(folders: Folders, op: str, fields: dict[str, Any], seed: int) -> tuple[bytes, list[str]]:
    """Return the packed reference, and for a user's record the files that it used."""
    records = catalog.load(folders)
    packed = informative.compute(OpSubject(records.ops[op], **fields), seed).pack()
    if (home := records.folder_of(records.ops[op])) is None:
        return packed, []
    return packed, _watcher().files(home, [folder.path for folder in folders if folder.path != home])


def pattern(folders: Folders, op: str) -> Traces:
    records = catalog.load(folders)
    return tracing.pattern_of(records.ops[op], records.subjects(op).values())


def op_in_legacy_format(folders: Folders, op: str, fields: dict[str, Any]) -> bytes:
    return legacy.trace(OpSubject(catalog.load(folders).ops[op], **fields))


def graph_reference(folders: Folders, graph: GeneratedGraph, recipe: Recipe) -> bytes:
    return compute.of_graph(DrawnGraph(graph, recipe, drawing.records_of(folders))).pack()


def graph_in_legacy_format(folders: Folders, graph: GeneratedGraph, recipe: Recipe) -> bytes:
    return legacy.trace(DrawnGraph(graph, recipe, drawing.records_of(folders)))


@cache
def _watcher() -> dependencies.Watcher:
    paddle.version  # noqa: B018  (what Paddle loads for itself is of no interest)
    return dependencies.Watcher()
