"""Selects the graphs of a run: the fixed ones, and those that `--graphs`, `--case` or a bundle asks for."""

import re
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from conformance.errors import BadInput
from conformance.graphs import ids, steering
from conformance.history import sources
from conformance.matrix.case import Config
from conformance.matrix.record import Op
from conformance.program.listing import split_pair
from conformance.session.selection import Selection

USUAL_COUNT = 100
MOST_GRAPHS = 10**6


def configs(selection: Selection, records: Mapping[str, Op], fixed: Mapping[str, Config]) -> list[Config]:
    settings, bundle = selection.settings, selection.bundle
    named = [graph for graph in map(ids.parse, settings.cases) if graph]
    graphs = dict.fromkeys([*named, *_drawn(selection, records)])
    held = bundle.manifest.definitions if bundle else {}
    found = [*fixed.values(), *(ids.config_of(graph, selection.folders, held.get(str(graph))) for graph in graphs)]
    for pattern in filter(ids.is_graph, settings.cases):
        matching = [config for config in found if fnmatchcase(config.id, pattern)]
        if not matching:
            raise BadInput(f"there is no case {pattern}; `conformance list -m graphs` shows what the ids look like")
        if bundle and not all(map(bundle.holds, matching)):
            raise BadInput(f"{bundle.name} does not hold {pattern}")
    return [config for config in found if bundle is None or bundle.holds(config)]


def _drawn(selection: Selection, records: Mapping[str, Op]) -> list[ids.GraphId]:
    settings, bundle = selection.settings, selection.bundle
    count = settings.graphs
    if count is not None and not 0 <= count <= MOST_GRAPHS:
        raise BadInput(f"--graphs must be from 0 to {MOST_GRAPHS:,}, not {count}")
    if bundle:
        held = sorted(filter(None, map(ids.parse, bundle.manifest.definitions)), key=lambda graph: graph.number)
        if count and not held:
            raise BadInput(f"{bundle.name} holds no generated graphs: make it with --graphs {count}")
        if count and count > len(held) and not bundle.manifest.shard:
            selection.notes.append(f"{bundle.name} holds {len(held)} of the {count} graphs that were asked for")
        return [graph for graph in held if count is None or graph.number < count]
    if count is None:
        is_named = re.search(r"(?<!not )\bgraphs\b", settings.markers) and not settings.cases
        count = USUAL_COUNT if is_named else 0
    seed = selection.seed if settings.graph_seed is None else settings.graph_seed
    return list(steering.choose(records, seed, count, _seen(settings.steer_by) if count else None))


def _seen(paths: Sequence[Path]) -> steering.Seen:
    """Read what earlier runs covered. A history that has not begun yet has covered nothing."""
    seen = steering.Seen()
    for run in sources.recent_runs([path for path in paths if path.exists()]):
        kernels = {result.case: result.tactics for result in run.results.values() if result.tactics}
        for case, pairs in {result.case: result.op_pairs for result in run.results.values() if result.op_pairs}.items():
            seen.add(map(split_pair, pairs), kernels.get(case, ()))
    return seen
