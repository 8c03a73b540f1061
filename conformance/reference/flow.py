"""How values flow through a saved program, and the smaller programs that can be cut out of it."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from conformance.reference import pir

_MEASURES = ("shape", "shape64", "numel")


class Flow:
    """Values go by their numbers, and ops by their positions."""

    def __init__(self, program: bytes) -> None:
        self._document = json.loads(program)
        self.ops = list(pir.ops_of(self._document))
        self._results = {each["%"]: (at, each) for at, op in enumerate(self.ops) for each in pir.results_of(op)}
        self._last_use = {number: at for at, op in enumerate(self.ops) for number in pir.operands_of(op)}
        self.feeds = {pir.attributes_of(op)["name"]: op["O"][0]["%"] for op in self.ops if pir.kind_of(op) in pir.FEEDS}
        self.fetches = [pir.operands_of(op)[0] for op in self.ops if pir.kind_of(op) == "fetch"]
        self.varying = self._reached(self.feeds.values(), ())
        """All that is not constant."""
        self.data = self._reached(self.feeds.values(), _MEASURES)
        """What depends on the inputs' elements, and not on their shapes alone."""

    def type_of(self, number: int) -> Any:
        """The dtype and shape, or None for what is no tensor."""
        return pir.tensor_type(self._results[number][1]["TT"]) if number else None

    def maker(self, number: int) -> int:
        return self._results[number][0]

    def used_results(self, at: int) -> list[int]:
        return [each["%"] for each in pir.results_of(self.ops[at]) if each["%"] in self._last_use]

    def pending(self, at: int) -> list[int]:
        """What varies, is there once the op at `at` has run, and is read later."""
        return [number for number in sorted(self.varying) if self.maker(number) <= at < self._last_use.get(number, -1)]

    def cuts(self) -> Iterator[int]:
        """The ops that compute from data, and after which only tensors are pending, and no list of them."""
        for at, op in enumerate(self.ops):
            computes = pir.kind_of(op) not in pir.FEEDS and self.data.intersection(self.used_results(at))
            if computes and all(map(self.type_of, self.pending(at))):
                yield at

    def needed(self, outputs: Iterable[int], inputs: Iterable[int]) -> list[pir.Op]:
        """The ops that compute `outputs` from `inputs`."""
        given = {0, *inputs}
        wanted, kept = set(outputs) - given, []
        for op in reversed(self.ops):
            if any(each["%"] in wanted for each in pir.results_of(op)):
                wanted.update(set(pir.operands_of(op)) - given)
                kept.append(op)
        return kept[::-1]

    def part(self, outputs: Sequence[int], inputs: dict[str, int]) -> bytes:
        """A program of one op for each input, by name, then those `needed`, then one for each output."""
        free = max(self._results) + 1
        pir.ops_of(self._document)[:] = [
            *(pir.feed(name, self._results[number][1]) for name, number in inputs.items()),
            *self.needed(outputs, inputs.values()),
            *(pir.fetch(column, self._results[number][1], free + column) for column, number in enumerate(outputs)),
        ]
        return json.dumps(self._document).encode()

    def _reached(self, start: Iterable[int], barriers: Sequence[str]) -> set[int]:
        reached = set(start)
        for op in self.ops:
            if reached.intersection(pir.operands_of(op)) and pir.kind_of(op) not in barriers:
                reached.update(each["%"] for each in pir.results_of(op))
        return reached


def named(numbers: Iterable[int]) -> dict[str, int]:
    """Names under which inner values can be a part's inputs."""
    return {f"value_{number}": number for number in numbers}
