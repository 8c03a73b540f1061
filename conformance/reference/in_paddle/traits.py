"""What the budget of a model needs to know about each of its ops. It is read from the op's record."""

import dataclasses
from dataclasses import dataclass
from functools import cache

from conformance.cases import catalog
from conformance.cases.record import ErrorKind, Op, Picks
from conformance.program.model import Node


@dataclass(frozen=True)
class Traits:
    """The defaults are those of an op that has no record."""

    recorded: bool = False
    error: ErrorKind = "rounded"
    cancels: bool = False
    jumps: bool = False
    picks: Picks | None = None
    wrong_in_float64: bool = False
    quantizes: bool = False

    @property
    def multiplies(self) -> bool:
        return self.error in ("products", "sampled_products")


def traits(node: Node) -> Traits:
    record = _records().get(node.kind.rstrip("_"))
    if record is None:
        return Traits(error="exact") if node.handles_lists or node.blocks else Traits()
    return _of(record, *(form for form in record.forms if node.attributes.get(form[0]) == form[1]))


@cache
def _of(record: Op, *forms: tuple[str, object]) -> Traits:
    jumps = record.jumps or record.steps
    quantizes = jumps and not {"int8", "fp8"}.isdisjoint(record.marks)
    usual = Traits(True, record.error, record.cancels, jumps, record.picks, record.wrong_in_float64, quantizes)
    return dataclasses.replace(usual, **{name: value for form in forms for name, value in record.forms[form].items()})


@cache
def _records() -> dict[str, Op]:
    """Return the suite's records of single ops, by the op's name in a saved program."""
    records = [each for each in catalog.load(()).ops.values() if not each.deep or each.picks or each.error != "rounded"]
    by_kind = {record.saved_as: record for record in reversed(records) if record.saved_as}  # the first one counts
    return by_kind | {record.name: record for record in records}
