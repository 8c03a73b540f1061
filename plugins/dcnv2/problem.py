"""One call of DCNv2, as numbers. It needs neither TensorRT nor a GPU."""

import math
from dataclasses import dataclass

from conformance.convert.ops.dcn import Geometry
from conformance.precision import Shape

_MOST_SHARES, _MOST_PARTIAL_BYTES = 16, 16 << 20


@dataclass(frozen=True)
class Settings(Geometry):
    mask: bool
    bias: bool
    channels_last: bool
    """Whether x, offset, mask and the output are NHWC."""
    tf32: bool
    """Whether fp32 inputs may be multiplied in TF32."""


@dataclass(frozen=True)
class Problem:
    settings: Settings
    dtype: str
    x: Shape
    """As NCHW, whatever the layout."""
    weight: Shape
    """As (out, height, width, in / groups)."""

    @property
    def out(self) -> Shape:
        return tuple(self.settings.extent(axis, self.x[2 + axis], self.weight[1 + axis]) for axis in (0, 1))

    @property
    def pixels(self) -> int:
        return self.x[0] * math.prod(self.out)

    @property
    def taps(self) -> int:
        return self.weight[1] * self.weight[2]

    @property
    def item_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def steps(self) -> int:
        """Of the fused kernel: a tap of 128 bytes of channels each."""
        return self.taps * -(-self.weight[3] * self.item_bytes // 128)

    @property
    def can_fuse(self) -> bool:
        widths = self.weight[3], self.x[1] // self.settings.deformable_groups
        return all(width * self.item_bytes % 16 == 0 for width in widths)

    @property
    def transposed_bytes(self) -> int:
        """The workspace starts with x in channels-last order, unless it comes so."""
        needed = self.can_fuse and not self.settings.channels_last
        return -(-math.prod(self.x) * self.item_bytes // 256) * 256 * needed

    @property
    def most_shares(self) -> int:
        """Into how many the sum may be split. Each takes an fp32 copy of the output in the workspace."""
        elements = self.pixels * self.weight[0]
        fitting = min(self._share_limit, _MOST_PARTIAL_BYTES // max(4 * elements, 1))
        return max(fitting, 1) if elements % 4 == 0 else 1

    @property
    def _share_limit(self) -> int:
        return min(_MOST_SHARES, self.steps // 4) * self.can_fuse


def workspace_bytes(smallest: Problem, largest: Problem) -> int:
    """Enough for both, and for every problem between them."""
    copies = [4 * each.pixels * each.weight[0] for each in (smallest, largest)]
    ever_splits = largest._share_limit > 1 and 2 * copies[0] <= _MOST_PARTIAL_BYTES
    return largest.transposed_bytes + min(largest._share_limit * copies[1], _MOST_PARTIAL_BYTES) * ever_splits
