"""The DCNv2 plugin.

Inputs: x, offset, an optional mask, the weight as (out, height, width, in / groups), and an optional bias.
"""

from collections.abc import Sequence
from typing import Any

from conformance.errors import InvalidProgram
from conformance.plugin.base import Creator, DeviceTensor, Plugin
from conformance.precision import Shape

from .launch import launch
from .problem import Problem, Settings, workspace_bytes


class DCNv2(Plugin):
    name = "DCNv2"
    Settings = Settings

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
        x, _, _, weight, _ = self._named(shapes)
        n, _, *size = self._nchw(x)
        height, width = (self.settings.extent(axis, size[axis], weight[1 + axis]) for axis in (0, 1))
        return [(n, height, width, weight[0]) if self.settings.channels_last else (n, weight[0], height, width)]

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        x, offset, mask, weight, bias = self._named(shapes)
        if any(len(shape) != 4 for shape in (x, offset, mask or x, weight)) or bias not in (None, weight[:1]):
            raise InvalidProgram(f"DCNv2 takes tensors of 4 axes, and one bias for each output channel: {shapes}")
        filters = (weight[0], weight[3], weight[1], weight[2])
        self.settings.check(self._nchw(x), self._nchw(offset), filters, mask and self._nchw(mask))

    def workspace_bytes(self, smallest: Sequence[Shape], largest: Sequence[Shape], dtype: str) -> int:
        return workspace_bytes(self._problem(smallest, dtype), self._problem(largest, dtype))

    def launch(self, inputs: list[DeviceTensor], outputs: list[DeviceTensor], workspace: int, stream: int) -> None:
        pointers = [each.pointer if each else 0 for each in (*self._named(inputs), outputs[0])]
        launch(self._problem([each.shape for each in inputs], inputs[0].dtype), pointers, workspace, stream)

    def _problem(self, shapes: Sequence[Shape], dtype: str) -> Problem:
        x, _, _, weight, _ = self._named(shapes)
        return Problem(self.settings, dtype, self._nchw(x), weight)

    def _named(self, inputs: Sequence[Any]) -> list[Any]:
        """x, offset, mask, weight and bias, with None for those left out."""
        present = (True, True, self.settings.mask, True, self.settings.bias)
        if len(inputs) != sum(present):
            raise InvalidProgram(f"DCNv2 with these fields takes {sum(present)} inputs, not {len(inputs)}")
        rest = iter(inputs)
        return [next(rest) if there else None for there in present]

    def _nchw(self, shape: Sequence[Any]) -> tuple[Any, ...]:
        return (shape[0], shape[3], shape[1], shape[2]) if self.settings.channels_last else tuple(shape)


CREATORS = [Creator(DCNv2)]
