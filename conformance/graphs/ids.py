"""The ids of generated graphs, and their cases. An id holds all that is needed to draw its graph again."""

import hashlib
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from conformance import catalog, paths
from conformance.folders import Folder
from conformance.matrix.case import Config, ProgramSubject
from conformance.matrix.record import op
from conformance.matrix.setup import Setup
from conformance.precision import DTYPES

MARKER = "graphs"
_ID = re.compile(
    rf"graph-(?P<dtype>{'|'.join(DTYPES)})-(static|dyn_(?P<dynamic>nd?))-(?P<layout>nchw|nhwc)"
    r"-(?P<first>\w+)-(?P<second>\w+)-s(?P<seed>m?\d+)n(?P<number>\d+)"
)


@op("graph", dtypes=DTYPES, deep=True, marks=["model", MARKER])
def record(case: Setup) -> None:
    """Stand in as the record of every graph."""


@dataclass(frozen=True)
class GraphId:
    dtype: str
    dynamic: str
    """Empty for static shapes, `n` for a dynamic batch, and `nd` if the other extents vary too."""
    layout: str
    first: str
    second: str
    """The graph is built around the op `first`, followed by the op `second`."""
    seed: int
    number: int

    def __str__(self) -> str:
        shapes = f"dyn_{self.dynamic}" if self.dynamic else "static"
        draw = f"s{self.seed}n{self.number}".replace("-", "m")
        return "-".join([record.name, self.dtype, shapes, self.layout, self.first, self.second, draw])


def parse(case: str) -> GraphId | None:
    """Return what the id says, or None if it is not that of a generated graph."""
    if not (match := _ID.fullmatch(case)):
        return None
    seed, number = int(match["seed"].replace("m", "-")), int(match["number"])
    return GraphId(
        match["dtype"], match["dynamic"] or "", match["layout"], match["first"], match["second"], seed, number
    )


def is_graph(case: str) -> bool:
    """Return whether the case is a graph, either generated or fixed."""
    return case.startswith(f"{record.name}-")


@dataclass(frozen=True, eq=False, kw_only=True)
class _GraphConfig(Config):
    drawn_with: str

    @property
    def definition(self) -> str:
        return self.drawn_with


def config_of(graph: GraphId, folders: tuple[Folder, ...], definition: str | None = None) -> Config:
    """Return the graph's case. A bundle holds the whole graph, so it gives the `definition` and is never outdated."""
    values = {"dtype": graph.dtype, "dynamic": graph.dynamic, "layout": graph.layout.upper()}
    return _GraphConfig(record, str(graph), values, "smoke", drawn_with=definition or _generator(folders))


def fixed_config(name: str, dtype: str, subject: ProgramSubject) -> Config:
    """Return the case of a graph that was saved. Unlike a generated one, it does not change with the records."""
    values = {"dtype": dtype, "dynamic": "any" if len(subject.points) > 1 else "", "content": subject.digest}
    return Config(record, f"{record.name}-{dtype}-{name}", values, "pr", subject=subject)


@cache
def _generator(folders: tuple[Folder, ...]) -> str:
    """Hash what a draw depends on besides its id: the generator's code, and all the records."""
    files = sorted(file for package in ("graphs", "ops") for file in (paths.PACKAGE / package).glob("*.py"))
    files.append(paths.PACKAGE / "reference" / "drawing.py")
    users = [each for each in catalog.load(folders).ops.values() if not catalog.is_builtin(each)]
    parts = [*map(Path.read_bytes, files), *((each.name, each.fingerprint, each.labels) for each in users)]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
