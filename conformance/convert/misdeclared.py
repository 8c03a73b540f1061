"""Takes back the extents that Paddle declares wrongly, where it computes with the -1 of an unknown one."""

from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Program, Value


def forget_wrong_extents(program: Program, wrong: set[Value]) -> None:
    """Make all extents of such a result unknown, and those of all that follows from it. `wrong` collects the values."""

    def forget(values: list[Value]) -> None:
        for value in values:
            value.shape = (-1,) * value.rank
        wrong.update(value for value in values if value.rank)

    for node in program.nodes:
        for block in node.blocks:
            forget([] if wrong.isdisjoint(node.operands) else block.inputs)
            forget_wrong_extents(block, wrong)
        read = [*node.operands, *(value for block in node.blocks for value in block.outputs)]
        forget(_guessed(node) if node.kind in SHAPE_READERS or wrong.isdisjoint(read) else node.outputs)


def _guessed(node: Node) -> list[Value]:
    if node.kind in ("matrix_nms", "multiclass_nms3") and node.inputs[0].shape[-1] == -1:
        return node.outputs[:1]
    flattens = node.kind in ("unique", "unique_consecutive") or (node.kind == "cumsum" and node["flatten"])
    return [value for value in node.outputs if -1 not in value.shape] if flattens and -1 in node.inputs[0].shape else []
