"""What the targets for a user's ONNX file and engine share: their inputs and outputs, and whose those are in Paddle."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from conformance.errors import BadInput, Finding
from conformance.onnx_tools import padded
from conformance.precision import Shape, is_float
from conformance.program.model import Value, parse
from conformance.system import limits
from conformance.system.folders import Folder
from conformance.targets.base import Offer, Source, Target

_NO_FIT = 10**12


class Port(NamedTuple):
    """An input or an output of the file."""

    name: str
    dtype: str
    shape: Shape | None
    """With -1 for a dynamic extent. It is None if not even the rank is known."""
    profiles: Sequence[Sequence[Shape]] = ()
    """For an engine's dynamic input, the smallest, optimal and largest shape in each profile."""


class Ports(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    dtype: str | None = None
    """The name of the precision, where the file shows it."""
    doubt: str = ""
    """Why it does not."""


@dataclass(frozen=True)
class ExportedFile(Target):
    largest: ClassVar[int] = limits.BUNDLE_ENTRY_BYTES
    path: Path = Path()

    @cached_property
    def _digest(self) -> str:
        try:
            limits.check_bytes(str(self.path), self.path.stat().st_size, self.largest)
            if not self.path.is_file():
                raise BadInput(f"{self.path} is not a file")
            with self.path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()[:12]
        except OSError as error:
            raise BadInput(f"cannot read {self.path}: {error.strerror}") from None

    def version(self) -> str:
        return self._digest

    def offers(self, folders: Sequence[Folder]) -> list[Offer]:
        """A file that needs a plugin holds its name."""
        content = self.path.read_bytes()
        names = [creator.name for folder in folders for creator in getattr(folder.load("plugin"), "CREATORS", ())]
        is_used = self.plugin_libraries or any(folder.has("compiled") for folder in folders)
        return [Offer()] if is_used or any(name.encode() in content for name in names) else []

    def ports(self) -> Ports:
        """In a worker, read the file's inputs and outputs. Raise `BadInput` if it cannot be read."""
        raise NotImplementedError

    def matched(self, ports: Ports, source: Source) -> tuple[dict[str, Value], list[tuple[Port, Value]]]:
        """Return Paddle's input for each of the file's, and the file's output for each of Paddle's."""
        program = parse(source.program)
        results = padded.results(port.name for port in ports.outputs)
        outputs = [port for port in ports.outputs if port.name in results]
        if set(program.output_names) < set(results):  # the file has further outputs, which nothing is compared with
            outputs = [port for port in outputs if port.name in program.output_names]
        input_pairs = pair(ports.inputs, program.inputs, [value.name for value in program.inputs])
        output_pairs = pair(outputs, program.outputs, program.output_names)
        for kind, pairs, own, paddles in (
            ("inputs", input_pairs, ports.inputs, program.inputs),
            ("outputs", output_pairs if len(outputs) == len(program.outputs) else None, outputs, program.outputs),
        ):
            if pairs is None:
                raise Finding(
                    "shape",
                    f"{self.path} belongs to another model: its {kind} are {_listed(own)}, "
                    f"and the Paddle model's are {_listed(paddles)}",
                )
        assert input_pairs is not None and output_pairs is not None
        inputs = {ports.inputs[own].name: program.inputs[paddles] for own, paddles in input_pairs.items()}
        in_paddles_order = sorted(output_pairs, key=output_pairs.__getitem__)
        return inputs, list(zip((outputs[own] for own in in_paddles_order), program.outputs, strict=True))


def pair(ports: Sequence[Port], values: Sequence[Value], names: Sequence[str]) -> dict[int, int] | None:
    """Return, for each port's position, that of its value: by name, or else by shape, as much in order as can be.

    Return None if some port has none. An exporter may drop an input that nothing reads, so values may be left over.
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    pairs = {own: names.index(port.name) for own, port in enumerate(ports) if port.name in names}
    unnamed = [own for own in range(len(ports)) if own not in pairs]
    free = [at for at in range(len(values)) if at not in pairs.values()]
    if unnamed:
        costs = [[(own - at) ** 2 if _fits(ports[own], values[at]) else _NO_FIT for at in free] for own in unnamed]
        chosen = list(zip(*linear_sum_assignment(costs), strict=True))
        if len(chosen) < len(unnamed) or any(costs[row][column] == _NO_FIT for row, column in chosen):
            return None
        pairs.update({unnamed[row]: free[column] for row, column in chosen})
    return pairs if all(_fits(ports[own], values[at], any_extents=True) for own, at in pairs.items()) else None


def _fits(port: Port, value: Value, any_extents: bool = False) -> bool:
    if is_float(port.dtype) != is_float(value.dtype):
        return False
    if port.shape is None or (not value.rank and port.shape == (1,)):
        return True
    extents = zip(port.shape, value.shape, strict=False)
    return len(port.shape) == value.rank and (any_extents or all(-1 in each or each[0] == each[1] for each in extents))


def _listed(tensors: Sequence[Port | Value]) -> str:
    shapes = ("x".join(str(extent) if extent >= 0 else "?" for extent in each.shape or ()) for each in tensors)
    return ", ".join(f"{each.dtype}[{shape}]" for each, shape in zip(tensors, shapes, strict=True)) or "none"


def wanted_dtype(value: Value, source: Source) -> str:
    return source.precision.storage if is_float(value.dtype) else value.dtype


def ports_of(model: Any) -> Ports:
    """Return the inputs and outputs of an ONNX model."""
    from conformance.onnx_tools.tensors import dtype_of

    def port(info: Any) -> Port:
        tensor = info.type.tensor_type
        if not tensor.elem_type:
            raise BadInput(f"{info.name} in the ONNX file is not a tensor")
        shape = tuple(each.dim_value if each.dim_value > 0 else -1 for each in tensor.shape.dim)
        return Port(info.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)

    graph = model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [port(info) for info in graph.input if info.name not in weights]
    return Ports(inputs, [port(info) for info in graph.output])
