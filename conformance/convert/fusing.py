"""Puts one node in each place where a program has a pattern."""

import dataclasses
import graphlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from conformance.convert.matching import Place, Search
from conformance.convert.pattern import Pattern, Producers, learn, settings_of
from conformance.program.model import Node, Program, Value
from conformance.program.traces import Traces

_MOST_MISSES = 3


@dataclass(eq=False)
class Fused(Node):
    """Its kind is the record's name, and its inputs are the record's tensors in the order of their declaration.

    It has each attribute on which all the matched ops that have it agree.
    """

    parts: list[Node] = field(default_factory=list)
    """The matched ops, in the order of the record, without reshapes."""
    body: Program = field(default_factory=lambda: Program([], [], []))
    """The ops that would compute its results from its inputs."""


def fuse(program: Program, patterns: Sequence[Traces]) -> dict[str, str]:
    """Fold the constants and fuse the patterns, the longest first. Return a note on each that has missed, by name.

    An inner op whose result is also read elsewhere stays in the program, and so is computed twice.
    """
    producers, notes = Producers(program), {}
    for pattern in sorted(map(learn, patterns), key=lambda pattern: -len(pattern.forms[0].steps)):
        search = Search(pattern, producers)
        nodes = [_fused(pattern, place, producers) for place in search.places]
        count = sum(_put(block, node) for node in nodes for block in _blocks(program))
        near = [miss.text for miss in search.misses if miss.share > 0.5 or not count]
        if near or not count:
            listed = [*near[:_MOST_MISSES], *[f"and {len(near) - _MOST_MISSES} more"] * bool(near[_MOST_MISSES:])]
            matches = f"the pattern {pattern.name} matches {count or 'no'} place{'s' * (count > 1)}"
            notes[pattern.name] = f"{matches}. It misses {'; '.join(listed)}" if near else matches
    return notes


def _fused(pattern: Pattern, place: Place, producers: Producers) -> Fused:
    settings = [setting for node in place.nodes for setting in settings_of(node).items()]
    agreed = {name: value for name, value in settings if all(value == other for key, other in settings if key == name)}
    needed, waiting = set(), list(place.results)
    while waiting:
        value = waiting.pop()
        node = producers.of.get(value)
        if node and node not in needed and value.constant is None and value not in place.operands.values():
            needed.add(node)
            waiting += node.operands
    body = Program([], [dataclasses.replace(node) for node in producers.nodes if node in needed], list(place.results))
    inputs = [place.operands.get(name) for name in pattern.operands]
    return Fused(pattern.name, inputs, list(place.results), agreed, parts=place.nodes, body=body)


def _blocks(program: Program) -> Iterator[Program]:
    yield program
    yield from (block for node in list(program.walk()) for block in node.blocks)


def _put(block: Program, fused: Fused) -> bool:
    """Have the node compute its results, if ordinary ops of this block do, and none of its inputs needs them."""
    makers = [block.producer(value) for value in fused.outputs]
    if any(node is None or isinstance(node, Fused) for node in makers):
        return False

    def without_results(node: Node) -> Node:
        outputs = [dataclasses.replace(value) if value in fused.outputs else value for value in node.outputs]
        return dataclasses.replace(node, outputs=outputs)

    nodes = [*(without_results(node) if node in makers else node for node in block.nodes), fused]
    made_by: dict[Value, Node] = {value: node for node in nodes for value in node.outputs}
    needs = {node: [made_by[value] for value in node.operands if value in made_by] for node in nodes}
    try:
        block.nodes = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError:
        return False
    return True
