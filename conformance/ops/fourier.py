"""Records of Fourier transforms and of complex numbers. An engine's ends are real, so each has several ops."""

from typing import Any

from conformance.ops import FLOATS, Setup, Variant, op, paddle, uniform
from conformance.ops.families import DYNAMIC, moved
from conformance.ops.rearranging import moves

_DTYPES = ["fp32", "fp16"]
_TRANSFORM: dict[str, Any] = {"shape": [(2, 6, 8), (3, 4, 5)], "axes": [(-1,), (1,), (1, 2), (2, 0)]}
_TRANSFORM |= {"norm": ["backward", "ortho", "forward"]}


def _complex(case: Setup, name: str, shape: Any) -> Any:
    return paddle.complex(case.input(f"{name}_real", shape), case.input(f"{name}_imag", shape))


def _transform(name: str, functions: list[str], **axes: Any) -> Any:
    long = Variant("long", values={"shape": (2, 1500), "dynamic": "nd"})  # its angles must be reduced exactly
    every = {**_TRANSFORM, "function": functions, **axes}
    return op(name, axes=every, dtypes=_DTYPES, dynamic=DYNAMIC, error="products", deep=True, variants=[long])


@_transform("fft_r2c", ["rfftn", "fftn", "ihfftn"])
def fft_r2c(case: Setup) -> Any:
    x = case.input("x", case.dims(case.shape, least=2))
    return paddle.as_real(getattr(paddle.fft, case.function)(x, axes=case.axes, norm=case.norm))


@_transform("fft_c2c", ["fftn", "ifftn"])
def fft_c2c(case: Setup) -> Any:
    x = _complex(case, "x", case.dims(case.shape, least=2))
    return paddle.as_real(getattr(paddle.fft, case.function)(x, axes=case.axes, norm=case.norm))


@_transform("fft_c2r", ["irfftn", "hfftn"], odd=[False, True])
def fft_c2r(case: Setup) -> Any:
    shape = case.dims(case.shape, least=2, still=case.axes if case.odd else ())
    sizes = [*(shape[axis] for axis in case.axes[:-1]), 2 * shape[case.axes[-1]] - 1] if case.odd else None
    return getattr(paddle.fft, case.function)(_complex(case, "x", shape), sizes, case.axes, case.norm)


_FORMS = {
    "abs": lambda x, y: x.abs(),
    "parts": lambda x, y: x.real() - 2 * x.imag(),
    "conj": lambda x, y: x.conj() + y,
    "multiply": lambda x, y: x * y,
    "divide": lambda x, y: x / (y.abs() + 0.5).astype(x.dtype) - x / paddle.complex(y.abs() + 0.5, y.imag()),
    "matmul": lambda x, y: paddle.matmul(x, y, transpose_y=True),
    "moved": lambda x, y: paddle.concat([x[:, 1:], y], 1).transpose([1, 0]).sum(1),
    "stacked": lambda x, y: paddle.stack([y, x]).reshape([-1, 2]) * 3,
    "pairs": lambda x, y: paddle.as_complex(paddle.as_real(x).flip(-1)),
    "broadcast": lambda x, y: paddle.complex(x.real()[:, :1], y.imag()[:1]),
    "averaged": lambda x, y: x.mean(0) - y.roll(1, 1).flip(0).sum(0),
    "spread": lambda x, y: x[:, :1].expand([-1, 4]).tile([1, 2]).unsqueeze(1),
    "picked": lambda x, y: paddle.gather(x, paddle.to_tensor([3, 0]), 1) - y[:, 1::2],
    "measured": lambda x, y: x.real() * paddle.shape(y)[0].astype(x.real().dtype),
    "cast": lambda x, y: x.astype(x.real().dtype).conj(),
}


def _shifted(case: Setup) -> Any:
    return paddle.as_real(paddle.scale(_complex(case, "x", (3, 4)), 2.0, 1.0))


@op(
    "complex",
    axes={"form": list(_FORMS)},
    dtypes=_DTYPES,
    dynamic=["n"],
    deep=True,
    variants=[Variant("shifted", call=_shifted, may_refuse=True)],
)
def complex_numbers(case: Setup) -> Any:
    shape = (case.extent("n", 3), 4)
    x = _complex(case, "x", shape)
    result = _FORMS[case.form](x, paddle.complex(x.imag() * 2, paddle.cos(x.real())))
    return paddle.as_real(result) if result.is_complex() else result


@op("angle", dtypes=FLOATS, dynamic=["n"], deep=True, cancels=True)
def angle(case: Setup) -> Any:
    shape = (case.extent("n", 3), 7)
    signs = case.weight("signs", shape[1:], lambda random, size: random.choice([-1.0, 1.0], size))
    return paddle.angle(paddle.complex(case.input("real", shape), case.input("imag", shape, uniform(0.1, 2)) * signs))


@moves("frame", {"length": [4, 1], "hop": [3, 1], "axis": [-1, 0]}, FLOATS)
def frame(case: Setup) -> Any:
    return paddle.signal.frame(moved(case, case.dims((11, 9), least=4)), case.length, case.hop, case.axis)
