"""What the budget of a model needs to know about each of its ops. It is read from the op's record."""

from dataclasses import dataclass
from functools import cache

from conformance.cases import catalog
from conformance.cases.record import Op
from conformance.precision import is_float
from conformance.program.model import Node
from conformance.reference.in_paddle import tracing


@dataclass(frozen=True)
class Traits:
    """The defaults are those of an op that has no record."""

    recorded: bool = False
    rounds: bool = True
    sums: bool = False
    multiplies: bool = False
    """Whether its sums are of products, as in a convolution."""
    samples: bool = False
    """Whether it works out positions in an image, which it may round to fp32."""
    jumps: bool = False
    picks: str | None = None
    wrong_in_float64: bool = False
    quantizes: bool = False
    cancels: bool = False


def traits(node: Node) -> Traits:
    record = _records().get(node.kind.rstrip("_"))
    if record is None:
        return Traits(rounds=not (node.handles_lists or node.blocks or node.kind == "yield"))
    sums, samples = _declared(record)
    if node.attributes.get("pooling_type") == "max":
        return Traits(True, rounds=False)
    matrices = sum(is_float(operand.dtype) and operand.rank >= 2 for operand in node.operands)
    matrices += sum(len(operand.saved["TT"]["D"]) for operand in node.operands if operand.is_list)
    jumps = record.jumps or record.steps
    rounds = not record.exact
    return Traits(
        recorded=True,
        rounds=rounds,
        sums=sums and rounds,
        multiplies=sums and matrices >= 2,
        samples=samples,
        jumps=jumps,
        picks=record.picks,
        wrong_in_float64=record.wrong_in_float64,
        quantizes=jumps and not {"int8", "fp8"}.isdisjoint(record.marks),
        cancels=record.cancels,
    )


@cache
def _records() -> dict[str, Op]:
    """Return the suite's records of single ops, by the op's name in a saved program."""
    records = [record for record in catalog.load(()).ops.values() if record.picks or not record.deep]
    by_kind = {record.saved_as: record for record in reversed(records) if record.saved_as}  # the first one counts
    return by_kind | {record.name: record for record in records}


@cache
def _declared(record: Op) -> tuple[bool, bool]:
    """Return whether the record declares a sum, and whether it declares positions in an image."""
    subject = next(iter(catalog.load(()).subjects(record.name).values()))
    setup, tensors = tracing.declarations(subject, "opt")
    return bool(setup.terms), any(each.sampled or each.coordinate for each in tensors.values())
