"""The target that checks an ONNX file which the user has exported, and perhaps edited, cut or cast."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.errors import BadInput, Finding, Unsupported
from conformance.onnx_tools import padded
from conformance.precision import Array, is_float
from conformance.program.model import Program, parse
from conformance.system import limits
from conformance.targets.base import Feeds, Source
from conformance.targets.exported import ExportedFile, Port, Ports, ports_of, wanted_dtype
from conformance.targets.via_onnx import OnnxTarget

INNER = "exported/"
"""The start of the name that an input or an output of the file has, once a cast stands before or after it."""
_OPENED_BATCH = "the batch is dynamic only in the file"
_ALIKE = 0.02
"""A sample's answer may change by this share when it is run in a batch."""


@dataclass(frozen=True)
class OnnxFile(ExportedFile, OnnxTarget):
    name = "onnx-file"
    largest = limits.MODEL_BYTES
    keep_fp32: tuple[str, ...] = ()
    """Names and types of nodes."""

    def ports(self) -> Ports:
        from conformance.targets import onnx_precision

        model = self.read()
        dtype, doubt = onnx_precision.dtype_of_file(model)
        onnx_precision.kept_nodes(model, self.keep_fp32)  # refuses a mistyped name now
        return ports_of(model)._replace(dtype=dtype, doubt=f"in {self.path}, {doubt}")

    def has_fp32_ends(self) -> bool:
        """Unless the user says otherwise, the engine has the ends that the file has."""
        if self.io_dtype:
            return super().has_fp32_ends()
        ports = ports_of(self.read())
        return {port.dtype for port in (*ports.inputs, *ports.outputs) if is_float(port.dtype)} == {"float32"}

    def convert(self, source: Source) -> bytes:
        """Return the file's graph, with casts from and to the order and the dtypes of Paddle's model."""
        from onnx import helper

        from conformance.onnx_tools import subgraphs
        from conformance.onnx_tools.tensors import onnx_type

        program = parse(source.program)
        model = self._in_precision(self.read(), source)
        _end_at(model, program)
        graph, ports = model.graph, ports_of(model)
        inputs, outputs = self.matched(ports, source)
        own = {port.name: INNER + port.name for port in (*ports.inputs, *ports.outputs)}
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
        ends = [(port, wanted_dtype(value, source)) for port, value in outputs]
        further = {padded.EXCEEDED, *(port.name + padded.COUNT for port, _ in outputs)}
        ends += [(port, "int32") for port in ports.outputs if port.name in further]
        for port, dtype in ends:
            name = own[port.name] + "/output" if port.name in source.dtypes else port.name
            new_outputs.append(declared(name, port, dtype))
            graph.node.append(helper.make_node("Cast", [own[port.name]], [name], to=onnx_type(dtype)))
        del graph.input[:], graph.output[:]
        graph.input.extend(new_inputs)
        graph.output.extend(new_outputs)
        batches = [(port.shape or (0,), inputs[port.name].shape) for port in ports.inputs]
        if all(in_file[0] == -1 and in_paddle[:1] > (0,) for in_file, in_paddle in batches):
            model.metadata_props.add(key=_OPENED_BATCH)
        return model.SerializeToString()

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        """Where Paddle cannot run the larger batch that the file takes, the file must agree with itself on one."""
        import onnx

        if not any(each.key == _OPENED_BATCH for each in onnx.load_from_string(converted).metadata_props):
            return super().evaluate(converted, runs)
        twice = {name: np.concatenate([array, array]) for name, array in runs[0].items()}
        (*outputs, together), dtypes = super().evaluate(converted, [*runs, twice])
        for index, (alone, both) in enumerate(zip(outputs[0], together, strict=True)):
            where = f"the file's batch is dynamic, but with the batch twice over, output {index}"
            if both.shape[1:] != alone.shape[1:]:
                raise Finding("shape", f"{where} has shape {both.shape}, where it had {alone.shape}")
            if alone.ndim and len(both) == 2 * len(alone) and is_float(alone.dtype.name):
                error = np.linalg.norm(np.nan_to_num(both[len(alone) :] - alone))
                if error > _ALIKE * np.linalg.norm(np.nan_to_num(alone)):
                    raise Finding("mismatch", f"{where} has other values in its second half")
        return outputs, dtypes

    def read(self) -> Any:
        """Return the file's model, with its nodes in order and those of plugins marked as such."""
        import onnx
        from google.protobuf.message import DecodeError

        from conformance.onnx_tools import subgraphs

        try:
            model = onnx.load(self.path, format="protobuf")
        except (DecodeError, OSError, ValueError, onnx.checker.ValidationError) as error:
            raise BadInput(f"{self.path} is cut off, or not an ONNX model ({error})") from None
        if not (model.graph.output and model.opset_import):
            raise BadInput(f"{self.path} is cut off, or not an ONNX model (it has no graph or no opset)")
        limits.check_bytes(f"with its external data, {self.path}", model.ByteSize(), limits.MODEL_BYTES)
        subgraphs.sort(model.graph)
        names = Counter[str]()
        for node in (
            node for node in model.graph.node if node.name
        ):  # TensorRT takes a name twice, and ONNX Runtime not
            names[node.name] += 1
            node.name += f" ({names[node.name]})" if names[node.name] > 1 else ""
        functions = {function.name for function in model.functions}
        for node in model.graph.node:  # TensorRT's parser takes any op that it does not know for a plugin
            is_known = onnx.defs.has(node.op_type, "" if node.domain == "ai.onnx" else node.domain)
            if not (
                is_known or node.op_type in functions or node.domain == "com.microsoft" or subgraphs.is_plugin(node)
            ):
                node.attribute.append(onnx.helper.make_attribute("plugin_namespace", ""))
        return model

    def _in_precision(self, model: Any, source: Source) -> Any:
        """Cast a file in fp32 as its user would, and cast one in fp16 anew if some nodes are to stay in fp32."""
        from conformance.targets import onnx_precision

        if source.precision.storage == "float32":
            return model
        if onnx_precision.dtype_of_file(model)[0] != "fp32" and not self.keep_fp32:
            return model
        if source.precision.name != "fp16":
            raise Unsupported(f"{self.path} can be cast to fp16, and not to {source.precision.name}")
        return onnx_precision.in_fp16(model, self.keep_fp32)


def _end_at(model: Any, program: Program) -> None:
    """If the program's outputs are named for inner tensors of the file, make those the file's outputs."""
    from conformance.onnx_tools import subgraphs

    inner = {name for node in model.graph.node for name in node.output}
    wanted = set(program.output_names)
    if wanted <= inner and wanted - {info.name for info in model.graph.output}:
        subgraphs.end_at(
            model, {name: value.rank for name, value in zip(program.output_names, program.outputs, strict=True)}
        )
