"""Finds out whether the `.pdmodel` of a case means the same to Paddle 2.x as its PIR program means to Paddle 3.x."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from conformance.targets.in_paddle import pir_json
from conformance.targets.in_paddle.environment import rounding_problem

_PADDLE_3 = 3_000_000
"""The version number in a `.pdmodel` that Paddle 3.0.0 saved."""


def difference(pdmodel: Path, pir: Path) -> str | None:
    """Return how the two programs would differ, or None."""
    import paddle

    program = paddle.base.core.ProgramDesc(pdmodel.read_bytes())
    if program._version() < _PADDLE_3:  # a user's model, which the PIR program is only a translation of
        return None
    blocks = [program.block(index) for index in range(program.num_blocks())]
    ops = [block.op(index) for block in blocks for index in range(block.op_size())]
    document = pir_json.read(pir)
    return _changed_op(ops) or _lost_weight(blocks[0], document) or _narrower_output(blocks[0], ops, document)


def _changed_op(ops: list[Any]) -> str | None:
    """Look for an op that this Paddle lacks, or would silently take for another computation."""
    import paddle

    definitions = paddle.base.framework.OpProtoHolder.instance().op_proto_map
    for op in ops:
        if op.type() not in definitions:
            return f"it has no op {op.type()}"
        known = {each.name for each in definitions[op.type()].attrs} | {*paddle.base.core.get_op_extra_attrs(op.type())}
        for name in op.attr_names():
            if name not in known and op.attr(name):  # new attributes keep the old behaviour at zero or false
                return f"it would ignore the attribute {name} of {op.type()}"
    return rounding_problem() if any(op.type() == "round" for op in ops) else None


def _lost_weight(block: Any, document: dict[str, Any]) -> str | None:
    declared = {variable.name() for variable in block.all_vars()}
    for name in pir_json.parameter_names(document):
        if name not in declared:
            return f"the .pdmodel lacks the weight {name}"
    return None


def _narrower_output(block: Any, ops: list[Any], document: dict[str, Any]) -> str | None:
    """Look for an output that is int32 only in the `.pdmodel`, as that of `paddle.shape` is."""
    import paddle

    types = pir_json.value_types(document)
    fetches = [op for op in ops if op.type() == "fetch"]
    for column, (fetch, pir_fetch) in enumerate(zip(fetches, pir_json.ops(document, "1.fetch"))):
        dtype = block.find_var(fetch.input("X")[0].encode()).dtype()
        pir_dtype = types[pir_fetch["I"][0]["%"]]["D"][0]["#"]
        if (dtype, pir_dtype) == (paddle.base.core.VarDesc.VarType.INT32, "0.t_i64"):
            return f"output {column} is int32 in the .pdmodel, and not int64"
    return None
