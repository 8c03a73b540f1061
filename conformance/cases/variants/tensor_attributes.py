"""The variant that gives an op's attributes as tensors which are computed at run time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from conformance.cases.lazy import paddle
from conformance.cases.variants.base import Axes, Variant


@dataclass(frozen=True, eq=False)
class TensorAttributes(Variant):
    """Gives attributes the same values as in the record's own cases, but as tensors that no converter can read.

    Paddle saves such an attribute as an operand of the op, which a constant feeds. The variant adds a zero to it that
    it computes from an input's shape, since TensorRT takes sizes and bounds only from shapes.
    """

    name: str = "tensor_attributes"
    over: Sequence[str] | Axes | None = field(default=None, kw_only=True)
    operands: Sequence[str] = field(kw_only=True)
    """Paddle's names for the operands, such as `starts` and `ends`."""
    as_lists: bool = field(default=False, kw_only=True)
    """Whether several integers come as a list of tensors, as in a Paddle 2.x model. Every other one stays constant."""
    mark = "tensor_attributes"
    widens_in_nightly = True

    def facts(self) -> tuple[Any, ...]:
        return list(self.operands), self.as_lists

    def edit(self, program: Any) -> None:
        ops = program.global_block().ops
        first_input = next(op.result(0) for op in ops if op.name() == "pd_op.data")
        input_names = {name for op in ops if op.name().startswith("pd_op.") for name in op.get_input_names()}
        if unknown := sorted(set(self.operands) - input_names):
            raise ValueError(f"no op has an operand {unknown[0]!r}; there are {', '.join(sorted(input_names))}")
        for op in ops:
            for name, operand in constant_attributes(op):
                if name in self.operands:
                    paddle.pir.set_insertion_point(op)
                    operand.set_source(_computed(operand.source(), first_input, self.as_lists))
        paddle.pir.reset_insertion_point_to_end()


def constant_attributes(op: Any) -> list[tuple[str, Any]]:
    """Return the name and the operand of each of the op's inputs that a constant attribute feeds."""
    if not op.name().startswith("pd_op."):
        return []
    return [
        (name, operand)
        for name, operand in zip(op.get_input_names(), op.operands(), strict=False)
        if operand.source().initialized()
        and operand.source().get_defining_op().name() in ("pd_op.full", "pd_op.full_int_array")
    ]


def _computed(constant: Any, anchor: Any, as_list: bool) -> Any:
    """Return a value that equals `constant`, and depends on the shape of `anchor`."""
    size = paddle.shape(anchor)[0] if anchor.shape else paddle.numel(anchor)
    zero = (size - size).astype(constant.dtype)
    source = constant.get_defining_op()
    if not as_list or source.name() != "pd_op.full_int_array":
        return constant + zero
    items = [paddle.assign(paddle.to_tensor([number], "int64")) for number in source.attrs()["value"]]
    items[::2] = [item + zero for item in items[::2]]
    return paddle._C_ops.builtin_combine(items)
