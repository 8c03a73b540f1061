"""Reads a saved inference model as plain data. Nothing is unpickled, and ops that do I/O are refused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from conformance import limits
from conformance.errors import BadInput, Finding, InvalidProgram
from conformance.precision import Array, Shape
from conformance.program import pir
from conformance.program.locating import EXPORT_ADVICE, locate
from conformance.program.model import parse

__all__ = ["PaddleCaller", "SavedModel", "load", "locate"]

_DEPLOYMENT_FILES = ("inference.yml", "infer_cfg.yml", "deploy.yaml", "inference.yaml", "infer_cfg.yaml")
_LARGEST_DEPLOYMENT_FILE = 2**24
_EXTERNAL_ACCESS_OPS = re.compile(
    r"(save|load)(_combine)?|read(_file)?|print|py_func|run_program|.*engine|.*(send|recv|listen|distributed).*"
    r"|(c|push|pull)_.*|create_.*reader"
)
_DTYPE_OF_CODE = {code: dtype for dtype, code in pir.PARAMETER_CODES.items()}


class PaddleCaller(Protocol):
    def call(self, module: str, function: str, *arguments: Any) -> Any:
        """Call a function of `conformance.reference` in a process that has Paddle."""


@dataclass(frozen=True)
class SavedModel:
    program: bytes
    """The program, as PIR JSON."""
    weights: dict[str, Array]
    legacy: bytes | None
    """The content of the `.pdmodel` file, if the model was saved in that format."""
    deployment: tuple[str, bytes] = ("", b"")
    """The name and the content of the file beside it that describes its preprocessing."""

    @property
    def inputs(self) -> dict[str, tuple[str, Shape]]:
        """Return the dtype and shape of each input, with -1 for a dynamic extent."""
        return {value.name: (value.dtype, value.shape) for value in parse(self.program).inputs}


def load(given: Path, store: PaddleCaller) -> SavedModel:
    """Read and validate the model at `given`. Only a `.pdmodel` needs Paddle, which translates it to PIR JSON."""
    path = locate(given)
    parameter_path = path.with_suffix(".pdiparams")
    size = sum(file.stat().st_size for file in (path, parameter_path) if file.is_file())
    limits.check_bytes(f"the model {path}", size, limits.MODEL_BYTES)

    if path.suffix == ".pdmodel":
        legacy = path.read_bytes()
        pir_json, legacy_names = _translate_legacy(path, legacy, store)
    else:
        legacy = None
        legacy_names = None
        pir_json = path.read_bytes()
    try:
        program = parse(pir_json)
    except InvalidProgram as error:
        raise BadInput(f"{path} is cut off, or {error}") from None
    nodes = list(program.walk())
    custom = {node.kind for node in nodes if not node.is_standard}
    loaded = set(store.call("custom_ops", "names")) if custom else set()
    _check_ops(path, [node.kind for node in nodes if node.kind not in custom & loaded], sorted(custom - loaded))
    if not (program.inputs and program.outputs):
        raise BadInput(f"{path} names no inputs or no outputs: {EXPORT_ADVICE}")

    declared = {value.name: value for value in program.parameters}
    weights = _read_parameters(parameter_path, sorted(declared if legacy_names is None else legacy_names))
    for name, value in declared.items():
        stored = weights.get(name)
        if stored is not None and stored.dtype.name == "int8":  # a quantized model declares such weights as floats
            stored = stored.astype(value.dtype)
        if stored is None or stored.dtype.name != value.dtype or stored.size != math.prod(value.shape):
            expected = f"{value.dtype} of shape {value.shape}"
            raise BadInput(f"{parameter_path} does not belong to {path.name}: {name} is not {expected}")
        weights[name] = stored.reshape(value.shape)
    return SavedModel(pir_json, weights, legacy, _deployment(path.parent))


def _deployment(folder: Path) -> tuple[str, bytes]:
    for path in (folder / name for name in _DEPLOYMENT_FILES):
        if path.is_file() and path.stat().st_size <= _LARGEST_DEPLOYMENT_FILE:
            return path.name, path.read_bytes()
    return "", b""


def _translate_legacy(path: Path, legacy: bytes, store: PaddleCaller) -> tuple[bytes, list[str]]:
    """Return a `.pdmodel` as PIR JSON, and the names of the tensors in its parameter file."""
    try:
        op_kinds, parameter_names = store.call("legacy", "inventory", legacy)
        _check_ops(path, op_kinds, store.call("legacy", "unknown", op_kinds))
        return store.call("legacy", "translate", legacy), parameter_names
    except Finding as finding:
        raise BadInput(f"{path} is cut off, or not a program that Paddle reads ({finding.gist})") from None


def _check_ops(path: Path, kinds: list[str], custom: list[str]) -> None:
    """Refuse a program that accesses anything outside the model, has custom ops, or computes gradients."""
    external = sorted({kind for kind in kinds if _EXTERNAL_ACCESS_OPS.fullmatch(kind)})
    if external:
        raise BadInput(f"{path} has ops that reach outside the model ({', '.join(external)}), and is not run")
    if custom:
        names = ", ".join(sorted(set(custom)))
        raise BadInput(
            f"{path} has custom ops ({names}), which Paddle cannot run without their library: pass --custom-ops"
        )
    if any(kind.endswith("_grad") for kind in kinds):
        raise BadInput(f"{path} is a training program: {EXPORT_ADVICE}")


def _read_parameters(path: Path, names: list[str]) -> dict[str, Array]:
    """Read the parameter file. It holds no names: its tensors are in the order of `names`."""
    if not names:
        return {}
    if not path.is_file():
        raise BadInput(f"the parameter file {path} is missing, and the program has {len(names)} parameters")
    data = path.read_bytes()
    if data[:1] == b"\x80":
        raise BadInput(f"{path} is a pickle, as a training checkpoint is, and is not opened: {EXPORT_ADVICE}")
    weights: dict[str, Array] = {}
    offset = 0
    for name in names:
        try:
            weights[name], offset = _read_tensor(data, offset)
        except (ValueError, LookupError, OverflowError):
            position = f"parameter {len(weights) + 1} of {len(names)} ({name})"
            raise BadInput(f"the parameter file {path} is cut off or damaged at {position}") from None
    if offset != len(data):
        raise BadInput(f"the parameter file {path} holds more than the program's {len(names)} parameters")
    return weights


def _read_tensor(data: bytes, offset: int) -> tuple[Array, int]:
    """Return the tensor that starts at `offset`, and the offset just after it.

    A tensor is stored as 16 zero bytes, the length of its description in 4 bytes, the description, and its elements.
    """
    if data[offset : offset + 16] != bytes(16):
        raise ValueError("the tensor's header does not start with 16 zero bytes")
    description_start = offset + 20
    description_length = int.from_bytes(data[offset + 16 : description_start], "little")
    elements_start = description_start + description_length
    dtype, shape = _decode_description(data[description_start : min(elements_start, offset + 200)])
    tensor = np.frombuffer(data, dtype, count=math.prod(shape), offset=elements_start).reshape(shape)
    return tensor, elements_start + tensor.nbytes


def _decode_description(message: bytes) -> tuple[str, list[int]]:
    """Decode a tensor's dtype and shape from its description, a protobuf message in which tags and values alternate."""
    numbers = [_decode_varint(varint) for varint in re.findall(rb"[\x80-\xff]*[\x00-\x7f]", message)]
    values = numbers[1::2]
    return _DTYPE_OF_CODE[values[0]], values[1:]


def _decode_varint(varint: bytes) -> int:
    return sum((byte & 0x7F) << (7 * index) for index, byte in enumerate(varint))
