"""Targets that check what the user has already exported: an ONNX file, or an engine."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from conformance.errors import BadInput, Finding
from conformance.onnx_tools import padded
from conformance.precision import Array, Shape, is_float
from conformance.program.model import Value, parse
from conformance.runtime.machine import Machine
from conformance.runtime.plan import EngineStep, Plan
from conformance.system import archive, limits
from conformance.system.folders import Folder
from conformance.targets import plugin_loading
from conformance.targets.base import Built, Feeds, Loaded, Offer, Source, Target
from conformance.targets.via_onnx import OnnxTarget

_NO_FIT = 10**12
_KIND, _FORMAT = "exported-engine", 1


class Port(NamedTuple):
    """An input or an output of the file."""

    name: str
    dtype: str
    shape: Shape | None
    """With -1 for a dynamic extent. It is None if not even the rank is known."""
    profile: Sequence[Shape] = ()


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


def _wanted_dtype(value: Value, source: Source) -> str:
    return source.precision.storage if is_float(value.dtype) else value.dtype


@dataclass(frozen=True)
class OnnxFile(ExportedFile, OnnxTarget):
    name = "onnx-file"
    largest = limits.MODEL_BYTES

    def ports(self) -> Ports:
        from conformance.targets import onnx_precision

        model = self._read()
        dtype, doubt = onnx_precision.dtype_of_file(model)
        return self._ports_of(model)._replace(dtype=dtype, doubt=f"in {self.path}, {doubt}")

    def convert(self, source: Source) -> bytes:
        """Return the file's graph, with casts from and to the names, the order and the dtypes of Paddle's model."""
        from onnx import helper

        from conformance.onnx_tools import subgraphs
        from conformance.onnx_tools.tensors import onnx_type

        model = self._read()
        graph = model.graph
        ports = self._ports_of(model)
        inputs, outputs = self.matched(ports, source)
        own = {port.name: f"exported/{port.name}" for port in (*ports.inputs, *ports.outputs)}
        subgraphs.rename(graph, own)
        infos = {info.name: info for info in (*graph.input, *graph.output)}

        def declared(name: str, port: Port, dtype: str) -> Any:
            info = helper.make_value_info(name, infos[own[port.name]].type)
            info.type.tensor_type.elem_type = onnx_type(dtype)
            return info

        new_inputs, new_outputs = [], []
        for port in ports.inputs:
            name = inputs[port.name].name
            new_inputs.append(declared(name, port, source.dtypes[name]))
            graph.node.insert(0, helper.make_node("Cast", [name], [own[port.name]], to=onnx_type(port.dtype)))
        ends = [(f"output/{at}", port, _wanted_dtype(value, source)) for at, (port, value) in enumerate(outputs)]
        counts = {port.name: port for port in ports.outputs}
        ends += [
            (name + padded.COUNT, counts[port.name + padded.COUNT], "int32")
            for name, port, _ in ends
            if port.name + padded.COUNT in counts
        ]
        ends += [(padded.EXCEEDED, counts[padded.EXCEEDED], "int32")] if padded.EXCEEDED in counts else []
        for name, port, dtype in ends:
            new_outputs.append(declared(name, port, dtype))
            graph.node.append(helper.make_node("Cast", [own[port.name]], [name], to=onnx_type(dtype)))
        del graph.input[:], graph.output[:]
        graph.input.extend(new_inputs)
        graph.output.extend(new_outputs)
        return model.SerializeToString()

    def _read(self) -> Any:
        import onnx
        from google.protobuf.message import DecodeError

        try:
            model = onnx.load(self.path, format="protobuf")
        except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
            raise BadInput(f"{self.path} is cut off, or not an ONNX model ({error})") from None
        if not (model.graph.output and model.opset_import):
            raise BadInput(f"{self.path} is cut off, or not an ONNX model (it has no graph or no opset)")
        limits.check_bytes(f"with its external data, {self.path}", model.ByteSize(), limits.MODEL_BYTES)
        return model

    def _ports_of(self, model: Any) -> Ports:
        from conformance.onnx_tools.tensors import dtype_of

        def port(info: Any) -> Port:
            tensor = info.type.tensor_type
            if not tensor.elem_type:
                raise BadInput(f"{info.name} in {self.path} is not a tensor")
            shape = tuple(each.dim_value if each.dim_value > 0 else -1 for each in tensor.shape.dim)
            return Port(info.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)

        graph = model.graph
        weights = {tensor.name for tensor in graph.initializer}
        inputs = [port(info) for info in graph.input if info.name not in weights]
        return Ports(inputs, [port(info) for info in graph.output])


@dataclass(frozen=True)
class EngineFile(ExportedFile):
    name = "engine-file"
    checks = ("accuracy", "latency")

    def obstacles(self, machine: Machine) -> tuple[str | None, str | None]:
        return machine.no_gpu, machine.no_gpu

    def ports(self) -> Ports:
        from conformance.runtime import driver, runner

        plugin_loading.register(self)
        try:
            inputs, outputs = runner.describe(self.path.read_bytes())
        except Finding as finding:
            raise BadInput(f"{self.path} is damaged, or a plan of another TensorRT or GPU: {finding.gist}") from None
        ports = [Port(*each) for each in inputs]
        half = {"float16": "fp16", "bfloat16": "bf16"}
        full = "tf32" if driver.gpus()[0].capability >= (8, 0) else "fp32"  # as TensorRT builds by default
        dtype = next((half[end[1]] for end in (*inputs, *outputs) if end[1] in half), full)
        return Ports(ports, [Port(*each) for each in outputs], dtype)

    def convert(self, source: Source) -> bytes:
        return b""

    def build(self, converted: bytes, source: Source) -> Built:
        ports = self.ports()
        inputs, outputs = self.matched(ports, source)
        engine = self.path.read_bytes()
        every = [port.name for port in ports.outputs]
        results = [port.name for port, _ in outputs]
        plan = Plan([EngineStep(engine, every)], [*results, *(name for name in every if name not in results)])
        dtypes = [_wanted_dtype(value, source) for _, value in outputs]
        feeds = [[port.name, port.dtype, inputs[port.name].name] for port in ports.inputs]
        saved = archive.pack(_KIND, _FORMAT, {"plan": plan.pack(), "feeds": feeds, "dtypes": dtypes})
        return Built(saved, len(engine), dtypes)

    def load(self, saved: bytes) -> Loaded:
        plugin_loading.register(self)
        return _RenamingRunner(saved)


class _RenamingRunner:
    """Runs an engine whose inputs and outputs have other names and dtypes than Paddle's."""

    def __init__(self, saved: bytes) -> None:
        from conformance.runtime.runner import Runner

        self._saved = saved
        self._fields = archive.unpack(_KIND, _FORMAT, saved, "the engine")
        self._runner = Runner(Plan.unpack(self._fields["plan"]))
        self.device_bytes = self._runner.device_bytes
        self.kernel_dtypes: set[str] = set()

    def run(self, feeds: Feeds) -> list[Array]:
        outputs = self._runner.run(self._renamed(feeds))
        return [output.astype(dtype) for output, dtype in zip(outputs, self._fields["dtypes"], strict=True)]

    def timer(self, feeds: Feeds) -> Callable[[], float]:
        return self._runner.timer(self._renamed(feeds))

    def save(self) -> bytes:
        return self._saved

    def _renamed(self, feeds: Feeds) -> Mapping[str, Array]:
        return {name: feeds[paddles].astype(dtype) for name, dtype, paddles in self._fields["feeds"]}
