"""Runs one op of a saved program in Paddle's executor, on NumPy arrays.

The executor takes cubic time to plan a program, and shows no inner value. A program of one op is planned at once, and
serves every op with the same attributes.
"""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from conformance.cases.lazy import paddle
from conformance.precision import Array
from conformance.program.alone import Alone
from conformance.reference.in_paddle import quantized

Data = Any
"""An array, a list of arrays, or None for an optional operand that was left out."""
REFUSALS = (RuntimeError, ValueError, OSError, IndexError)
"""The exceptions with which Paddle refuses to run an op."""


class OneOp:
    def __init__(self, alone: Alone, uses_onednn: bool = False) -> None:
        """oneDNN keeps its first plan, so with `uses_onednn` the operands must always have the same shapes."""
        if uses_onednn:
            OneOp(alone)  # it also keeps the layout of an earlier program, until some executor ends
        core, program = paddle.base.core, paddle.pir.Program()
        with tempfile.NamedTemporaryFile(suffix=".json") as file:
            file.write(alone.program)
            file.flush()
            core.deserialize_pir_program(file.name, program)
        if b"quantize" in alone.program:
            quantized.mend(program)
        self._alone, self._scope, self._cpu = alone, core.Scope(), paddle.CPUPlace()
        self._inputs = [self._scope.var(name) for name in alone.inputs]
        place = core.Place()
        place.set_place(self._cpu)
        paddle.set_flags({"FLAGS_use_mkldnn": uses_onednn})
        try:
            self._executor = core.StandaloneExecutor(place, core.Plan([core.Job("op")], {"op": program}), self._scope)
        finally:
            paddle.set_flags({"FLAGS_use_mkldnn": False})

    def __call__(self, operands: Sequence[Data]) -> list[Data]:
        """Return the op's results. One that nothing reads is an empty list. With growing lists, it runs only once."""
        for variable, data in zip(self._inputs, self._alone.flattened(operands), strict=True):
            if isinstance(data, list):
                tensors = variable.get_dense_tensor_array()
                for each in data:
                    tensors.append(self._filled(paddle.base.core.DenseTensor(), each))
            else:
                self._filled(variable.get_tensor(), data)
        fetched = self._executor.run([], False)._move_to_list()
        results = [list(map(np.asarray, each)) if isinstance(each, list) else np.asarray(each) for each in fetched]
        held = (*self._alone.inputs, *(f"{name}@fetch" for name in self._alone.outputs))
        for name in () if self._alone.has_growing_lists else held:
            self._scope.var(name).get_tensor()._clear()
        return self._alone.results(results)

    def _filled(self, tensor: Any, array: Array) -> Any:
        # It must be a copy. Paddle frees tensors in a thread, which would wait for ever for Python's lock.
        tensor.set(np.asarray(array, order="C"), self._cpu)
        return tensor
