"""Says why a program fails in fp16 or bf16, and where the trouble starts. It needs Paddle, and no GPU."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from conformance.cases.point import FedProgram
from conformance.checks.result import Result
from conformance.errors import VALUE_SYMPTOMS, Finding
from conformance.explain.harms import Harm, Survey, largest_values, survey
from conformance.oracle import budget
from conformance.oracle.compare import compare
from conformance.precision import Precision
from conformance.program import listing
from conformance.program.flow import Flow
from conformance.program.model import Value
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun

WRONG_VALUES = (*VALUE_SYMPTOMS, "shape")
_LARGE_ERROR = 20
"""In rounding errors. A pass with a larger error is within its budget only because the model magnifies roundings."""
_LEAST_HEADROOM = 4
_MOST_WARNINGS = 5


@dataclass(frozen=True)
class Diagnosis:
    lines: list[str]
    kinds: set[str]
    """The kinds of harm that were found."""
    region: set[int]
    """The positions of the ops that make or read a harmed value."""
    is_the_precision: bool
    """Whether an engine with no fault would fail too."""


def has_large_error(result: Result, precision: Precision) -> bool:
    return (result.error_l2 or 0) > _LARGE_ERROR * precision.unit


def diagnose(run: CaseRun, store: PaddleStore) -> Diagnosis:
    subject, precision = run.saved, run.precision
    flow = Flow(subject.program)
    found = store.call(survey, *subject.for_paddle(), precision)
    lines = [_describe(flow, harm, precision) for harm in _starts(flow, found.harms)]
    if found.is_cut_short:
        lines.append("the search was cut short, so there may be more places")
    harmed = {harm.number for harm in found.harms}
    if any(harm.kind == "overflow" for harm in found.harms):
        harmed |= _downstream(flow, harmed, set(found.too_large))
    region = {
        at
        for at in listing.computing_ops(flow)
        if any(value.number in harmed for value in (*flow.tensors_from(at), *_sources(flow, at)))
    }
    kinds, is_the_precision = {harm.kind for harm in found.harms}, _fails_when_ideal(run, found)
    for at, harm, line in _in_blocks(subject, flow, precision, store):
        lines.append(line)
        kinds.add(harm.kind)
        region.add(at)
        is_the_precision |= harm.kind != "lost digits"
    return Diagnosis(lines, kinds, region, is_the_precision)


def _in_blocks(
    subject: FedProgram, flow: Flow, precision: Precision, store: PaddleStore
) -> Iterator[tuple[int, Harm, str]]:
    """Yield the harms in each branch, and in the first round of each loop, with that op's position and a line."""
    for at, node in enumerate(flow.nodes):
        for block in range(len(node.blocks)):
            inner = Flow(program := flow.inlined(at, block))
            try:
                harms = store.call(survey, *subject.for_paddle(program), precision).harms
            except Finding:  # Paddle may not be able to run the branch that these inputs do not take
                continue
            where = f", in the {'body' if node.kind == 'while' else 'branch'} of {listing.name_of(flow, at)},"
            for harm in _starts(inner, harms):
                if inner.defined_at(inner.value(harm.number)) >= at:
                    yield at, harm, _describe(inner, harm, precision, where)


def unfit_output(run: CaseRun) -> str | None:
    """Say which output the precision's range cannot hold. It is rounded whichever ops are kept, so no set helps."""
    precision = run.precision
    for index, in_runs in enumerate(zip(*(point.outputs for point in run.reference.points), strict=True)):
        values = np.concatenate([budget.finite(each.values) for each in in_runs])
        if in_runs[0].dtype != precision.storage or not values.any():
            continue
        if (largest := float(np.abs(values).max())) > precision.largest:
            return f"output {index} reaches {_figure(largest)}, which is more than {precision.name} can hold"
        size = budget.rms(values)
        if budget.rms(values.astype(precision.storage) - values) > _LARGE_ERROR * precision.unit * size:
            return f"output {index} is only about {_figure(size)}, which is too small for {precision.name}"
    return None


def of_failure(run: CaseRun, diagnosis: Diagnosis) -> list[str]:
    """Return the lines that explain a failure."""
    name = run.precision.name
    if diagnosis.is_the_precision:
        return diagnosis.lines or [
            f"digits are lost in {name} all through the model: no one op's rounding is the cause"
        ]
    owner = "a converter or a plugin" if any(each.is_users for each in run.target.folders) else run.target.name
    line = f"this is a fault of {owner}, not of {name}: rounding each op's exact result gives a right answer"
    if any(node.kind == "while" for node in Flow(run.source.program).nodes):
        line += ", though inside a loop only the first round was tried"
    return [line]


def warnings(subject: FedProgram, precision: Precision, store: PaddleStore) -> list[str]:
    """Return a line for each place at which a model that passes comes near the end of fp16's range."""
    if precision.name != "fp16":  # bf16 has the range of fp32
        return []
    flow = Flow(subject.program)
    largest = store.call(largest_values, *subject.for_paddle(), precision)
    near = {number: size for number, size in largest.items() if size * _LEAST_HEADROOM > precision.largest}
    values = {value.number: value for node in flow.nodes for value in node.outputs}
    lines = []
    for number in sorted(near, key=lambda number: -near[number]):
        sources = _sources(flow, flow.defined_at(values[number]))
        if all(near.get(source.number, 0) < min(near[number], precision.largest) for source in sources):
            place, size = _place(flow, values[number]), _figure(near[number])
            if near[number] > precision.largest:
                lines.append(f"{place} overflows fp16 ({size} > 65504), though that did no harm at these inputs")
            else:
                headroom = precision.largest / near[number]
                lines.append(f"{place} reaches {size}, so fp16 has a headroom of only {headroom:.2g}x")
    advice = "other inputs may overflow there: check your largest, or keep the whole layer in fp32"
    return [*lines[:_MOST_WARNINGS], advice] if lines else []


def _fails_when_ideal(run: CaseRun, found: Survey) -> bool:
    try:
        return found.ideal is None or bool(compare(found.ideal, run.reference.points, run.arithmetic).finding)
    except Finding:
        return True


def _starts(flow: Flow, harms: list[Harm]) -> Iterator[Harm]:
    """Yield the harms to values whose op reads nothing that is harmed in the same way."""
    harmed = {(harm.kind, harm.number) for harm in harms}
    for harm in sorted(harms, key=lambda harm: flow.defined_at(flow.value(harm.number))):
        sources = _sources(flow, flow.defined_at(flow.value(harm.number)))
        if harm.kind == "lost digits":  # a weight is rounded once, so it is the op's own result that is worth naming
            sources = [source for source in sources if source in flow.data]
        if not any((harm.kind, source.number) in harmed for source in sources):
            yield harm


def _sources(flow: Flow, at: int) -> list[Value]:
    """Return the data and the weights that op `at` reads, looking through lists and constants."""
    node = flow.nodes[at]
    if node.handles_lists and node.kind != "combine":
        return _sources(flow, flow.defined_at(node.inputs[0]))
    data = flow.data_inputs(node.operands)
    return [*data, *(each.outputs[0] for each in flow.needed(node.operands, data) if each.kind == "p")]


def _downstream(flow: Flow, start: set[int], within: set[int]) -> set[int]:
    reached = set(start)
    for at in listing.computing_ops(flow):
        if any(source.number in reached for source in _sources(flow, at)):
            reached |= within.intersection(value.number for value in flow.tensors_from(at))
    return reached


def _place(flow: Flow, value: Value) -> str:
    at = flow.defined_at(value)
    node = flow.nodes[at]
    if node.kind == "p":
        reader = next(at for at in listing.computing_ops(flow) if value in _sources(flow, at))
        return f"the weight {value.name} of {listing.name_of(flow, reader)}"
    return listing.name_of(flow, flow.defined_at(node.inputs[0]) if node.handles_lists else at)


def _describe(flow: Flow, harm: Harm, precision: Precision, where: str = "") -> str:
    place, size = _place(flow, flow.value(harm.number)) + where, _figure(harm.magnitude)
    effect = f"moves an output by {100 * harm.effect:.2g}%" if harm.effect < 0.995 else "ruins an output"
    if harm.kind == "overflow":
        largest = f"{precision.largest:.0f}" if precision.name == "fp16" else _figure(precision.largest)
        return f"{place} overflows {precision.name}: {size} > {largest}"
    if harm.kind == "underflow":
        return f"{place} underflows {precision.name}: {size} < {_figure(precision.smallest)}, which {effect}"
    step = 2.0 ** (math.floor(math.log2(harm.magnitude)) + 1 - precision.bits)
    return f"{place} loses digits in {precision.name}: at {size} it is rounded in steps of {step:.2g}, which {effect}"


def _figure(number: float) -> str:
    """Write a number as in `6.1e5`."""
    digits, _, exponent = f"{number:.2g}".partition("e")
    return f"{digits}e{int(exponent)}" if exponent else digits
