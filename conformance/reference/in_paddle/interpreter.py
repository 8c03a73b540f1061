"""Runs a saved program in Paddle, one op at a time, so that a caller can see and change every value."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from conformance.precision import Array
from conformance.program import pir
from conformance.program.alone import Alone, alone
from conformance.program.flow import Flow
from conformance.program.model import Node, Program, Value
from conformance.reference.in_paddle.corrections import CORRECTIONS
from conformance.reference.in_paddle.one_op import REFUSALS, Data, OneOp
from conformance.reference.in_paddle.traits import traits

Values = dict[Value, Data]
Compute = Callable[[list[Data]], list[Data]]
Around = Callable[[Node, list[Data], Compute], list[Data]]
"""Is given each op, its operands and the function that computes it, and returns its results. It changes no array in
place. An input or a weight is an op with no operands."""
_CONSTANTS = ("full", "full_int_array")


def plainly(node: Node, operands: list[Data], compute: Compute) -> list[Data]:
    return compute(operands)


class Interpreter:
    """It computes in float64. If `quick`, it computes in float32, with oneDNN's convolutions."""

    def __init__(self, flow: Flow, weights: Mapping[str, Array], quick: bool = False) -> None:
        self.flow = flow
        self._weights = weights
        self._quick = quick
        self._dtype = "float32" if quick else "float64"
        self._used = {value for node in flow.walk() for value in node.inputs}
        # oneDNN is several times as fast at convolutions, but other ops of it are less reliable. It knows one layout.
        self._has_onednn = quick and not any("NHWC" in node.attributes.values() for node in flow.walk())
        self._programs: dict[tuple[Node, str], Alone] = {}
        self._loaded: dict[object, OneOp] = {}
        self._steps: dict[object, list[tuple[Node, list[Value]]]] = {}
        self._constants: dict[Node, list[Data]] = {}
        self._in_float32: set[Node] = set()

    @property
    def computed_in(self) -> str:
        """Return the narrowest dtype in which an op has run."""
        return "float32" if self._in_float32 else self._dtype

    def run(
        self,
        feeds: Mapping[str, Array],
        around: Around = plainly,
        outputs: Sequence[Value] | None = None,
        known: Values | None = None,
    ) -> list[Array]:
        """Return the program's outputs, or these values. What is `known` is not computed again."""
        outputs, values = self.flow.fetches if outputs is None else outputs, dict(known or {})
        if (key := (tuple(outputs), tuple(values))) not in self._steps:
            self._steps[key] = _steps(self.flow.needed(outputs, values), outputs)
        for node, dead in self._steps[key]:
            self._run_op(node, values, feeds, around)
            for value in dead:
                values.pop(value, None)
        return [values[value] for value in outputs]

    def _run_op(self, node: Node, values: Values, feeds: Mapping[str, Array], around: Around) -> None:
        def run_block(block: Program, arguments: Iterable[Data] = ()) -> list[Data]:
            values.update(zip(block.inputs, arguments, strict=True))
            for inner in block.nodes:
                if inner.kind != "yield":
                    self._run_op(inner, values, feeds, around)
            return [values[value] for value in block.outputs]

        def compute(operands: list[Data]) -> list[Data]:
            if node.kind == "while":
                goes_on, *state = operands
                while goes_on.item():
                    goes_on, *state = run_block(node.blocks[0], state)
                return state
            if node.blocks:
                return run_block(node.blocks[0 if node.kind != "if" or operands[0].item() else 1])
            if node.kind == "p" or node.kind in pir.FEEDS:
                return [_floats_as(self._given(node, feeds), self._dtype)]
            if node.kind in _CONSTANTS:
                return self._constants.get(node) or self._constants.setdefault(node, self._compute(node, []))
            if node.handles_lists:
                return node.list_results(operands)
            results = _on_growing_list(node, operands) or self._compute(node, operands)
            return CORRECTIONS[node.kind](node, operands[0], results) if node.kind in CORRECTIONS else results

        results = around(node, [value and values[value] for value in node.inputs], compute)
        values.update(zip(node.outputs, results, strict=True))
        if node.overwrites:
            values[node.overwrites] = results[0]

    def _given(self, node: Node, feeds: Mapping[str, Array]) -> Array:
        if node.kind != "p":
            return feeds[node["name"]]
        return self._weights[node["name"]] if node.is_persistable else np.zeros(1, "uint8")

    def _compute(self, node: Node, operands: list[Data]) -> list[Data]:
        """An op runs in float32 if Paddle has no float64 kernel for it, or a faulty one."""
        if not (self._quick or node in self._in_float32 or traits(node).wrong_in_float64):
            try:
                return self._compute_in("float64", node, operands)
            except REFUSALS:
                pass  # a custom op may refuse in any words, and any other cause shows again below
        results = self._compute_in("float32", node, _floats_as(operands, "float32"))
        self._in_float32.add(node)
        return results

    def _compute_in(self, dtype: str, node: Node, operands: list[Data]) -> list[Data]:
        if (node, dtype) not in self._programs:
            self._programs[node, dtype] = alone(node, self._used, dtype, self.flow.header)
        program, uses_onednn = self._programs[node, dtype], self._has_onednn and node.kind.endswith("conv2d")
        key = program, uses_onednn and tuple(each.shape for each in operands)
        if key not in self._loaded or program.has_growing_lists:
            self._loaded[key] = OneOp(program, uses_onednn)
        return _floats_as(self._loaded[key](operands), self._dtype)


def _on_growing_list(node: Node, operands: list[Data]) -> list[Data] | None:
    """Read, write or count a list's items. For each of those, Paddle would load a program and copy the whole list."""
    match node.kind.rstrip("_"), operands:
        case "array_length", [items]:
            return [np.array([len(items)], np.int64)]
        case "array_read", [items, at] if 0 <= at.item() < len(items):
            return [items[at.item()]]
        case "array_write", [items, x, at] if 0 <= at.item() <= len(items):
            return [[*items[: at.item()], x, *items[at.item() + 1 :]]]
    return None


def _steps(nodes: Sequence[Node], outputs: Sequence[Value]) -> list[tuple[Node, list[Value]]]:
    """Return the ops with each weight just before its first reader, and for each op the values that die with it."""
    weights = {node.outputs[0]: node for node in nodes if node.kind == "p"}
    order: list[Node] = []
    for node in nodes:
        if node.kind != "p":
            order += [*(weights.pop(value) for value in node.operands if value in weights), node]
    dead: dict[Node, list[Value]] = {node: [] for node in (*order, *weights.values())}
    last_reader = {value: node for node in dead for value in (*node.outputs, *node.operands)}
    for value in last_reader.keys() - set(outputs):
        dead[last_reader[value]].append(value)
    return list(dead.items())


def _floats_as(data: Data, dtype: str) -> Data:
    if isinstance(data, list):
        return [_floats_as(each, dtype) for each in data]
    if data is None or data.dtype.kind not in "fVc":
        return data
    return data.astype(np.result_type(dtype, np.complex64) if data.dtype.kind == "c" else dtype, copy=False)
