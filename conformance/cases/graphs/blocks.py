"""The blocks of real networks, as records that take an input of any size. TensorRT has fusions for just these."""

import itertools
from collections.abc import Callable
from typing import Any

from conformance.cases.lazy import F, paddle
from conformance.cases.record import Op, op
from conformance.cases.setup import Setup
from conformance.cases.values import normal, uniform
from conformance.precision import DTYPES

WIDTHS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17, 24, 31, 32, 48, 64, 65, 96, 128, 129, 256, 384)
_ACTIVATIONS = ("relu", "relu6", "hardswish", "swish", "gelu", "leaky_relu", "sigmoid", "mish", "tanh", None)
BLOCKS: dict[str, Op] = {}


@op("input", axes={"shape": [()]}, dtypes=DTYPES, dynamic=["nd"])
def graph_input(case: Setup) -> Any:
    return case.input("x", [case.extent("d", size) for size in case.shape])


class _Layers:
    """Builds layers in the case's layout, and declares their weights."""

    def __init__(self, case: Setup) -> None:
        self.case = case
        self.axis = -1 if case.layout == "NHWC" else 1
        self._numbers = itertools.count()

    def weight(self, shape: tuple[int, ...], fill: Any) -> Any:
        return self.case.weight(f"w{next(self._numbers)}", shape, fill)

    def conv(self, x: Any, width: int, kernel: int = 1, stride: int = 1, groups: int = 1, bias: bool = False) -> Any:
        inputs = x.shape[self.axis] // groups
        filters = self.weight((width, inputs, kernel, kernel), normal((inputs * kernel**2) ** -0.5))
        biases = self.weight((width,), normal(0.3)) if bias else None
        return F.conv2d(x, filters, biases, stride, kernel // 2, groups=groups, data_format=self.case.layout)

    def norm(self, x: Any) -> Any:
        fills = (normal(0.2), uniform(0.7, 1.4), uniform(0.7, 1.4), normal(0.2))
        statistics = [self.weight((x.shape[self.axis],), fill) for fill in fills]
        return F.batch_norm(x, *statistics, data_format=self.case.layout)

    def unit(self, x: Any, width: int, kernel: int = 1, stride: int = 1, groups: int = 1) -> Any:
        """Apply a convolution, a batch norm or else a bias, and the activation."""
        y = self.conv(x, width, kernel, stride, groups, bias=not self.case.norm)
        return self.activate(self.norm(y) if self.case.norm else y)

    def linear(self, x: Any, width: int) -> Any:
        matrix = self.weight((x.shape[-1], width), normal(x.shape[-1] ** -0.5))
        return F.linear(x, matrix, self.weight((width,), normal(0.3)))

    def layer_norm(self, x: Any) -> Any:
        size = x.shape[-1]
        return F.layer_norm(x, size, self.weight((size,), uniform(0.7, 1.4)), self.weight((size,), normal(0.2)))

    def activate(self, x: Any) -> Any:
        return getattr(F, self.case.activation)(x) if self.case.activation else x


Body = Callable[[_Layers, Any], Any]


def _block(*ranks: int) -> Callable[[Body], Body]:
    """Register a block that takes inputs of these ranks."""

    def register(body: Body) -> Body:
        def call(case: Setup) -> Any:
            layers = _Layers(case)
            return body(layers, case.input("x", case.dims(case.shape, still=[layers.axis if ranks == (4,) else -1])))

        axes: dict[str, Any] = {"shape": [(1,) * rank for rank in ranks], "layout": ["NCHW", "NHWC"]}
        axes |= {"width": WIDTHS, "kernel": [1, 3, 5], "stride": [1, 2], "norm": [True, False]}
        axes["activation"] = _ACTIVATIONS
        name = f"block{body.__name__}"
        BLOCKS[name] = op(name, axes=axes, dynamic=["nd"], require=[lambda shape: len(shape) in ranks])(call)
        return body

    return register


@_block(4)
def _convolution(make: _Layers, x: Any) -> Any:
    return make.unit(x, make.case.width, make.case.kernel, make.case.stride)


@_block(4)
def _separable(make: _Layers, x: Any) -> Any:
    channels = x.shape[make.axis]
    return make.unit(make.unit(x, channels, make.case.kernel, make.case.stride, channels), make.case.width)


@_block(4)
def _residual(make: _Layers, x: Any) -> Any:
    y = make.conv(make.unit(x, make.case.width, make.case.kernel), x.shape[make.axis], bias=not make.case.norm)
    return make.activate(x + (make.norm(y) if make.case.norm else y))


@_block(4)
def _excitation(make: _Layers, x: Any) -> Any:
    squeezed = F.relu(make.conv(F.adaptive_avg_pool2d(x, 1, make.case.layout), make.case.width, bias=True))
    gate = F.hardsigmoid if make.case.norm else F.sigmoid
    return x * gate(make.conv(squeezed, x.shape[make.axis], bias=True))


@_block(4)
def _dense(make: _Layers, x: Any) -> Any:
    return paddle.concat([x, make.unit(x, make.case.width, make.case.kernel)], make.axis)


@_block(4)
def _siblings(make: _Layers, x: Any) -> Any:
    """Apply two convolutions to one input, which TensorRT may merge into one."""
    left, right = (make.unit(x, make.case.width, make.case.kernel, make.case.stride) for _ in range(2))
    return paddle.concat([left, right], make.axis) if make.case.norm else left * right


@_block(4)
def _pyramid(make: _Layers, x: Any) -> Any:
    pooled = [F.max_pool2d(x, size, 1, size // 2, data_format=make.case.layout) for size in (3, 5)]
    return make.unit(paddle.concat([x, *pooled], make.axis), make.case.width)


@_block(4)
def _shuffle(make: _Layers, x: Any) -> Any:
    kept, changed = paddle.split(x, 2, make.axis)
    joined = paddle.concat([kept, make.unit(changed, changed.shape[make.axis], make.case.kernel)], make.axis)
    return F.channel_shuffle(joined, 2, make.case.layout)


@_block(4)
def _upsampling(make: _Layers, x: Any) -> Any:
    mode = "nearest" if make.case.norm else "bilinear"
    larger = F.interpolate(x, scale_factor=2.0, mode=mode, data_format=make.case.layout)
    return make.unit(larger, make.case.width, make.case.kernel)


@_block(4)
def _head(make: _Layers, x: Any) -> Any:
    return make.linear(F.adaptive_avg_pool2d(x, 1, make.case.layout).flatten(1), make.case.width)


@_block(2, 3)
def _fully_connected(make: _Layers, x: Any) -> Any:
    return make.activate(make.linear(x, make.case.width))


@_block(2, 3)
def _feed_forward(make: _Layers, x: Any) -> Any:
    y = x + make.linear(make.activate(make.linear(x, make.case.width)), x.shape[-1])
    return make.layer_norm(y) if make.case.norm else y


@_block(2, 3)
def _gated(make: _Layers, x: Any) -> Any:
    return make.activate(make.linear(x, make.case.width)) * make.linear(x, make.case.width)


@_block(2, 3)
def _rms_norm(make: _Layers, x: Any) -> Any:
    return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 0.01) * make.weight((x.shape[-1],), uniform(0.7, 1.4))


@_block(3)
def _attention(make: _Layers, x: Any) -> Any:
    heads, size = make.case.kernel, min(make.case.width, 64)
    q, k, v = (make.linear(x, heads * size).reshape([0, 0, heads, size]).transpose([0, 2, 1, 3]) for _ in range(3))
    weights = F.softmax(paddle.matmul(q, k, transpose_y=True) * size**-0.5)
    return paddle.matmul(weights, v).transpose([0, 2, 1, 3]).flatten(2)
