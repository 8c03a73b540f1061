"""The DCNv2 layers that are benchmarked and tuned: 3x3, padding 1, as many channels out as in, a mask and no bias."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torchvision

from conformance.precision import PRECISIONS
from conformance.runtime import cuda


@dataclass
class Layer:
    """Tensors on the GPU, in NCHW and rounded to the dtype."""

    x: Any
    offset: Any
    mask: Any
    weight: Any
    stride: int

    @classmethod
    def random(cls, shape: tuple[int, ...], dtype: str) -> "Layer":
        torch.cuda.set_stream(torch.cuda.ExternalStream(cuda.stream()))
        torch.manual_seed(0)
        n, c, size, stride = shape
        out = (size - 1) // stride + 1
        offset, mask = 2 * torch.randn(n, 18, out, out), torch.rand(n, 9, out, out)
        tensors = torch.randn(n, c, size, size), offset, mask, torch.randn(c, c, 3, 3) / (9 * c) ** 0.5
        x, offset, mask, weight = (each.to("cuda", getattr(torch, PRECISIONS[dtype].storage)) for each in tensors)
        return cls(x, offset, mask, weight, stride)

    def torchvision(self, dtype: Any = None) -> Any:
        x, offset, mask, weight = (each.to(dtype) for each in (self.x, self.offset, self.mask, self.weight))
        return torchvision.ops.deform_conv2d(x, offset, weight, stride=self.stride, padding=1, mask=mask)

    def exact(self) -> Any:
        with default_stream():
            return self.torchvision(torch.float64)


@contextlib.contextmanager
def default_stream() -> Iterator[None]:
    """torchvision samples on the default stream whichever is current, so on any other it races with itself."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream()):
        yield
    torch.cuda.synchronize()


def channels_last(tensor: Any) -> Any:
    return tensor.permute(0, 2, 3, 1).contiguous()


def error(output: Any, exact: Any) -> float:
    """Relative L2."""
    return float((output.double() - exact).norm() / exact.norm())
