"""Selects the graphs of a run: the fixed ones, and those that `--graphs`, `--case` or a bundle asks for."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from conformance.cases.graphs import steering
from conformance.cases.graphs.subjects import Draw, GeneratedGraph, Graph, generator
from conformance.cases.record import Op
from conformance.errors import BadInput
from conformance.program.listing import split_pair
from conformance.results.history import sources
from conformance.run.select.selection import Selection

USUAL_COUNT = 100


def selected(
    selection: Selection, records: Mapping[str, Op], fixed: Sequence[Graph], patterns: Sequence[str]
) -> list[Graph]:
    bundle = selection.bundle
    held = bundle.manifest.definitions if bundle else {}
    draws = dict.fromkeys([*filter(None, map(Draw.parse, patterns)), *_drawn(selection, records)])
    found = [*fixed, *(GeneratedGraph(draw, held.get(str(draw)) or generator(selection.folders)) for draw in draws)]
    for pattern in patterns:
        matching = [graph for graph in found if fnmatchcase(graph.id, pattern)]
        if not matching:
            raise BadInput(f"there is no case {pattern}; `conformance list -m graphs` shows what the ids look like")
        if bundle and not all(map(bundle.holds, matching)):
            raise BadInput(f"{bundle.name} does not hold {pattern}")
    return [graph for graph in found if bundle is None or bundle.holds(graph)]


def _drawn(selection: Selection, records: Mapping[str, Op]) -> list[Draw]:
    settings, bundle = selection.settings, selection.bundle
    count = settings.graphs.graphs
    if bundle:
        held = sorted(filter(None, map(Draw.parse, bundle.manifest.definitions)), key=lambda graph: graph.number)
        if count and not held:
            raise BadInput(f"{bundle.name} holds no generated graphs: make it with --graphs {count}")
        if count and count > len(held) and not bundle.manifest.shard:
            selection.notes.append(f"{bundle.name} holds {len(held)} of the {count} graphs that were asked for")
        return [graph for graph in held if count is None or graph.number < count]
    if count is None:
        is_named = re.search(r"(?<!not )\bgraphs\b", settings.pytest.markers) and not settings.matrix.cases
        count = USUAL_COUNT if is_named else 0
    seed = selection.seed if settings.graphs.graph_seed is None else settings.graphs.graph_seed
    return list(steering.choose(records, seed, count, _seen(settings.graphs.steer_by) if count else None))


def _seen(paths: Sequence[Path]) -> steering.Seen:
    """Read what earlier runs covered. A history that has not begun yet has covered nothing."""
    seen = steering.Seen()
    for run in sources.recent_runs([path for path in paths if path.exists()]):
        kernels = {result.case: result.tactics for result in run.results.values() if result.tactics}
        for case, pairs in {result.case: result.op_pairs for result in run.results.values() if result.op_pairs}.items():
            seen.add(map(split_pair, pairs), kernels.get(case, ()))
    return seen
