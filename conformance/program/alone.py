"""Writes one op of a saved program as a program of its own."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeGuard

from conformance.program import pir
from conformance.program.model import BOOKKEEPING, Node, Value


@dataclass(frozen=True)
class Alone:
    """Each tensor of a list of fixed length is an input or an output of its own. A list that can grow is only one."""

    program: bytes
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operand_forms: tuple[int | None, ...]
    result_forms: tuple[int | None, ...]
    """For each, None if it is a single input or output, and else how many it is. One that is left out is 0."""
    has_growing_lists: bool

    def flattened(self, operands: Sequence[Any]) -> Iterator[Any]:
        for form, operand in zip(self.operand_forms, operands, strict=True):
            yield from [operand] if form is None else operand or ()

    def results(self, outputs: Iterable[Any]) -> list[Any]:
        flat = iter(outputs)
        return [next(flat) if form is None else list(itertools.islice(flat, form)) for form in self.result_forms]


def alone(node: Node, used: Collection[Value], dtype: str, header: Mapping[str, Any]) -> Alone:
    """Return the op with every float in `dtype`, and with no extents or names, so that like ops give equal programs."""
    numbers = itertools.count(1)
    ops: list[pir.Op] = []
    inputs: list[str] = []
    outputs: list[str] = []

    def new(described: Mapping[str, Any]) -> dict[str, Any]:
        return {"%": next(numbers), "TT": described}

    def given(described: Mapping[str, Any]) -> int:
        if described["#"] == pir.LIST:
            ops.append(pir.make_op("0.combine", {}, list(map(given, described["D"])), new(described)))
        else:
            inputs.append(f"input_{len(inputs)}")
            ops.append(pir.parameter(inputs[-1], new(described)))
        return pir.results_of(ops[-1])[0]["%"]

    def fetch(result: dict[str, Any]) -> None:
        parts = [result]
        if result["TT"]["#"] == pir.LIST:
            parts = list(map(new, result["TT"]["D"]))
            ops.append(pir.make_op("0.split", {}, [result["%"]], *parts))
        for each in parts:
            ops.append(pir.fetch(len(outputs), each, next(numbers)))
            outputs.append(pir.attributes_of(ops[-1])["name"])

    operand_forms = tuple(map(_form, node.inputs))
    result_forms = tuple(_form(value if value in used or node.overwrites else None) for value in node.outputs)
    operands = [given(value.saved["TT"]) if _is_there(value) else 0 for value in node.inputs]
    results = [new(value.saved["TT"]) for value in node.outputs]
    attributes = {each["N"]: each["AT"] for each in node.saved["A"] if each["N"] not in BOOKKEEPING}
    if "stable" in attributes:  # Paddle leaves the order of equal elements open, and a reference must have one
        attributes["stable"] = {**attributes["stable"], "D": True}
    ops.append(pir.make_op(node.saved["#"], attributes, operands, *results))
    for result, form in zip(results, result_forms, strict=True):
        if form != 0:
            fetch(result)
    program = pir.retyped(pir.program_of(ops, header), dtype, any_extents=True)
    return Alone(program, tuple(inputs), tuple(outputs), operand_forms, result_forms, b"tensor_array" in program)


def _is_there(value: Value | None) -> TypeGuard[Value]:
    return value is not None and value.saved["TT"]["#"] != pir.NOTHING


def _form(value: Value | None) -> int | None:
    if not _is_there(value):
        return 0
    return len(value.saved["TT"]["D"]) if value.is_list else None
