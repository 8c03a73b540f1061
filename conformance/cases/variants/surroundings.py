"""Variants in which other parts of the program use the op's tensors, so that what a converter leaves behind shows."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from conformance.cases.lazy import paddle
from conformance.cases.setup import Declared, Setup
from conformance.cases.values import integers
from conformance.cases.variants.base import Axes, AxisValues, Call, Make, Variant, listed


def _declared(call: Call, values: AxisValues, point: str, make: Make, number: int) -> dict[str, Any]:
    """Return the record's tensors by name. It is called for them, and Paddle leaves that call out of the program."""
    tensors = {}

    def make_and_keep(declared: Declared) -> Any:
        tensors[declared.name] = make(dataclasses.replace(declared, name=f"{declared.name}.{number}"))
        return paddle.assign(tensors[declared.name])  # a copy, since the op may overwrite its input

    call(Setup(values, point, make_and_keep))
    return tensors


@dataclass(frozen=True, eq=False)
class InBlocks(Variant):
    """Runs the op in a branch and in a loop, and after each on the same tensors again, with a use of their shapes."""

    name: str = "in_blocks"
    mark = "surroundings"
    is_for_plugins = False

    def defaults(self, axes: Axes) -> AxisValues:
        return {"dynamic": axes["dynamic"][-1]}

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        first, second = (_declared(call, values, point, make, number) for number in (1, 2))
        one = Setup(values, point, lambda declared: first[declared.name])
        other = Setup(values, point, lambda declared: second[declared.name])
        is_taken = Setup(values, point, make).input("is_taken", (1,), integers(1, 2), dtype="int32") > 0

        def step(number: Any, *_: Any) -> list[Any]:
            return [number + 1, *listed(call(other))]

        in_branch = listed(paddle.static.nn.cond(is_taken, lambda: listed(call(one)), lambda: listed(call(other))))
        after_branch = listed(call(one))
        start = [paddle.zeros([1], "int64"), *map(paddle.assign, after_branch)]
        in_loop = paddle.static.nn.while_loop(lambda number, *_: number < 2, step, start)[1:]
        shapes = [paddle.shape(tensor) for tensor in (*first.values(), *second.values()) if tensor.ndim]
        outputs = [*in_branch, *after_branch, *in_loop, *listed(call(other))]
        one.most_transposes = None
        return one, [*outputs, paddle.concat(shapes)] if shapes else outputs


@dataclass(frozen=True, eq=False)
class SharedConstants(Variant):
    """Makes constants of the op's tensors, except the first of several. Other ops read them before and after it."""

    name: str = "shared_constants"
    mark = "surroundings"
    is_for_plugins = False
    widens_in_nightly = True

    def run(self, call: Call, values: AxisValues, point: str, make: Make) -> tuple[Setup, Any]:
        outputs: list[Any] = []
        constants: list[tuple[Any, Any]] = []
        is_first = True

        def make_shared(declared: Declared) -> Any:
            nonlocal is_first
            tensor = make(dataclasses.replace(declared, is_weight=declared.is_weight or not is_first))
            if declared.is_weight or not is_first:
                beside = make(dataclasses.replace(declared, name=f"{declared.name}.1", is_weight=False))
                constants.append((tensor, beside))
                outputs.append(paddle.stack([tensor, beside]))
            is_first = False
            return tensor

        case = Setup(values, point, make_shared)
        results = listed(call(case))
        case.most_transposes = None
        outputs += [paddle.stack([beside, tensor]) for tensor, beside in constants]
        outputs += [paddle.concat([tensor.reshape([-1]), beside.reshape([-1])]) for tensor, beside in constants]
        return case, [*results, *outputs]
