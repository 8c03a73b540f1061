"""Records of diagonals, of products other than `matmul`, and of norms of slices."""

from typing import Any

from conformance.ops import FLOATS, F, Setup, Variant, op, paddle, uniform
from conformance.ops.families import DYNAMIC, moved
from conformance.ops.rearranging import moves

_OFFSETS = [0, 1, -2]
_PAIRS = [(0, 1), (-1, 0), (1, 2)]
_OF_SCALAR = Variant("scalar", values={"shape": (), "offset": 1})


@moves("diag", {"shape": [(4,), (3, 5), (5, 3)], "offset": _OFFSETS, "fill": [0, 3]}, variants=[_OF_SCALAR])
def diag(case: Setup) -> Any:
    return paddle.diag(moved(case, case.dims(case.shape, least=3)), case.offset, case.fill)


@moves("diag_embed", {"offset": _OFFSETS, "pair": [(-2, -1), (2, 0), (0, 1)]})
def diag_embed(case: Setup) -> Any:
    return paddle.diag_embed(moved(case, case.dims((2, 3))), case.offset, *case.pair)


@moves("diagonal", {"offset": _OFFSETS, "pair": _PAIRS})
def diagonal(case: Setup) -> Any:
    return paddle.diagonal(moved(case, case.dims((3, 5, 4), least=3)), case.offset, *case.pair)


@op("trace", error="sum", axes={"offset": _OFFSETS, "pair": _PAIRS}, dtypes=FLOATS, dynamic=DYNAMIC)
def trace(case: Setup) -> Any:
    case.sums(8)
    return paddle.trace(case.input("x", case.dims((3, 5, 4), least=3)), case.offset, *case.pair)


@op("kron", axes={"other": [(3, 2), (4,), (2, 1, 3)]}, dtypes=[*FLOATS, "int32"], dynamic=DYNAMIC)
def kron(case: Setup) -> Any:
    return paddle.kron(case.input("x", case.dims((2, 3))), case.input("y", case.other))


def _cross_of_three_rows(case: Setup) -> Any:
    """With no axis given, the batch is taken in place of the last axis whenever it has three elements."""
    case.sums(2)
    shape = (case.extent("n", 3), 2, 3)
    return paddle.cross(case.input("x", shape), case.input("y", shape))


_THREE_ROWS = Variant("three_rows", call=_cross_of_three_rows, over=["dynamic"])


@op("cross", error="sum", axes={"axis": [9, -1, 1]}, dtypes=FLOATS, dynamic=["n"], variants=[_THREE_ROWS])
def cross(case: Setup) -> Any:
    case.sums(2)
    shape = (4, 3, 3) if case.axis == 9 else (case.extent("n", 4), 3, 3)
    return paddle.cross(case.input("x", shape), case.input("y", shape), case.axis)


@op("bilinear", error="products", axes={"bias": [True, False]}, dtypes=FLOATS, dynamic=["n"])
def bilinear(case: Setup) -> Any:
    case.sums(3 * 4)
    rows, bias = case.extent("n", 2), case.weight("bias", (1, 5)) if case.bias else None
    return F.bilinear(case.input("x", (rows, 3)), case.input("y", (rows, 4)), case.weight("weight", (5, 3, 4)), bias)


@op("spectral_norm", error="sum", axes={"dim": [0, 1], "rounds": [1, 3, 0], "eps": [1e-12, 0.25]}, dtypes=FLOATS)
def spectral_norm(case: Setup) -> Any:
    case.sums(24)
    shape, positive = (3, 4, 2), uniform(0.2, 1.0)  # so that the singular value is far from 0
    u, v = case.weight("u", (shape[case.dim],), positive), case.weight("v", (24 // shape[case.dim],), positive)
    return paddle._C_ops.spectral_norm(
        case.input("x", shape, uniform(-0.3, 1.0)), u, v, case.dim, case.rounds, case.eps
    )


@op("renorm", error="sum", axes={"p": [2.0, 1.0, 1.5], "axis": [1, -1, 0]}, dtypes=FLOATS, dynamic=DYNAMIC)
def renorm(case: Setup) -> Any:
    case.sums(40)
    return paddle.renorm(case.input("x", case.dims((2, 5, 4))), case.p, case.axis, 0.8 * 10 ** (1 / case.p))
