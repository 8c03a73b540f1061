"""Programs of several ops as subjects: generated ones, and fixed ones that were saved."""

import re
from dataclasses import dataclass, field
from functools import cache

from conformance.cases import catalog
from conformance.cases.case import SavedSubject, Subject, definition_of
from conformance.cases.fingerprint import source_fingerprint
from conformance.cases.point import FedProgram
from conformance.precision import DTYPES
from conformance.system import paths
from conformance.system.folders import Folder

MARKER = "graphs"
_ID = re.compile(
    rf"graph-(?P<dtype>{'|'.join(DTYPES)})-(static|dyn_(?P<dynamic>nd?))-(?P<layout>nchw|nhwc)"
    r"-(?P<first>\w+)-(?P<second>\w+)-s(?P<seed>m?\d+)n(?P<number>\d+)"
)
_GENERATOR = ("cases/graphs/*.py", "ops/*.py", "reference/in_paddle/drawing.py")


class Graph(Subject):
    """It is converted as a model is, but `-m model` is for whole networks."""

    name = "graph"
    marks = ("model", MARKER)


@dataclass(eq=False)
class FixedGraph(Graph, SavedSubject):
    """Unlike a generated graph, it does not change with the records."""

    label: str
    dtype: str
    saved: FedProgram = field()

    tier = "pr"
    markers = (Graph.name,)

    def __post_init__(self) -> None:
        self.id = f"{self.name}-{self.dtype}-{self.label}"


@dataclass(frozen=True)
class Draw:
    """All that is needed to draw a graph again. Its text is the graph's id."""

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
        return "-".join([Graph.name, self.dtype, shapes, self.layout, self.first, self.second, draw])

    @classmethod
    def parse(cls, text: str) -> "Draw | None":
        if not (match := _ID.fullmatch(text)):
            return None
        ops, seed = (match["first"], match["second"]), int(match["seed"].replace("m", "-"))
        return cls(match["dtype"], match["dynamic"] or "", match["layout"], *ops, seed, int(match["number"]))


@dataclass(eq=False)
class GeneratedGraph(Graph):
    draw: Draw
    definition: str
    """That of the `generator`. A bundle holds the whole graph, so it gives its own and is never outdated."""

    markers = (Graph.name, MARKER)

    def __post_init__(self) -> None:
        self.id = str(self.draw)
        self.axes = {"dtype": self.draw.dtype, "dynamic": self.draw.dynamic, "layout": self.draw.layout.upper()}


@cache
def generator(folders: tuple[Folder, ...]) -> str:
    """Hash what a draw depends on besides its id: the generator's code, and all the records."""
    files = sorted(file for pattern in _GENERATOR for file in paths.PACKAGE.glob(pattern) if file.name != "subjects.py")
    users = [each for each in catalog.load(folders).ops.values() if not catalog.is_builtin(each)]
    code = [source_fingerprint(file.read_bytes(), with_axes=True) for file in files]
    current = definition_of(*code, *((each.name, each.fingerprint, each.labels) for each in users))
    return _SAME_GRAPHS.get(current, current)


_SAME_GRAPHS: dict[str, str] = {}
"""For a generator whose code was edited and whose graphs stayed the same, the definition that they had before."""
