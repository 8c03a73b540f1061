"""Makes Paddle's executor run a quantized program as Paddle's eager layers do.

Paddle 3's executor has two faults here, which docs/findings.md describes. It runs `dequantize_linear` with the kernel
of `quantize_linear`. Its FP8 cast gives NaN just past the range, where the eager layer saturates. The predictor is no
way around them, because it deletes both ops. The records of the single ops check that the mended program gives the
eager result.
"""

from typing import Any

from conformance.cases.lazy import paddle
from conformance.program.quantized import FP8_LARGEST
from conformance.reference.in_paddle import tracing


def mend(program: Any) -> None:
    """Rewrite the ops of a loaded program that the executor would get wrong."""
    with tracing.static():
        _mend(program.global_block())


def _mend(block: Any) -> None:
    for op in block.ops:
        kind = op.name().removeprefix("pd_op.").rstrip("_")
        if kind == "fake_channel_wise_quantize_abs_max":
            op.set_bool_attr("is_test", False)  # or it reads a scale that a saved program no longer holds
        if kind not in ("quantize_linear", "dequantize_linear"):
            continue
        paddle.pir.set_insertion_point(op)
        attributes, x = op.attrs(), op.operand_source(0)
        if kind == "dequantize_linear":
            result = x if attributes["only_observer"] else _dequantized(op)
            op.result(0).replace_all_uses_with(result)
            block.remove_op(op)
        elif attributes["qmax"] == FP8_LARGEST and not attributes["only_observer"]:
            scale = _scale(op)
            op.operand(0).set_source(paddle.minimum(paddle.maximum(x, -scale), scale))
        paddle.pir.reset_insertion_point_to_end()


def _dequantized(op: Any) -> Any:
    scale = _scale(op)
    return op.operand_source(0).astype(scale.dtype) * scale / op.attrs()["qmax"]


def _scale(op: Any) -> Any:
    """Return the op's scale, in a shape that broadcasts against its input."""
    axis, rank = op.attrs()["quant_axis"], op.operand_source(0).ndim
    return op.operand_source(1).reshape([] if axis < 0 else [-1, *[1] * (rank - 1 - axis)])
