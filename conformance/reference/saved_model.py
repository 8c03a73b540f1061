"""Reads a saved inference model as plain data. Nothing is unpickled, and ops that do I/O are refused."""

import math
import re
from dataclasses import dataclass
from pathlib import Path

from conformance.errors import BadInput, Finding, InvalidProgram
from conformance.precision import Array, Shape
from conformance.program import parameters
from conformance.program.locating import EXPORT_ADVICE, locate
from conformance.program.model import parse
from conformance.reference.in_paddle import custom_ops, legacy
from conformance.reference.store import PaddleStore
from conformance.system import limits

_DEPLOYMENT_FILES = ("inference.yml", "infer_cfg.yml", "deploy.yaml", "inference.yaml", "infer_cfg.yaml")
_LARGEST_DEPLOYMENT_FILE = 2**24
_EXTERNAL_ACCESS_OPS = re.compile(
    r"(save|load)(_combine)?|read(_file)?|print|py_func|run_program|.*engine|.*(send|recv|listen|distributed).*"
    r"|(c|push|pull)_.*|create_.*reader"
)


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


def load(given: Path, store: PaddleStore) -> SavedModel:
    """Read and validate the model at `given`. Only a `.pdmodel` needs Paddle, which translates it to PIR JSON."""
    path = locate(given)
    parameter_path = path.with_suffix(".pdiparams")
    size = sum(file.stat().st_size for file in (path, parameter_path) if file.is_file())
    limits.check_bytes(f"the model {path}", size, limits.MODEL_BYTES)

    if path.suffix == ".pdmodel":
        pdmodel = path.read_bytes()
        pir_json, legacy_names = _translate_legacy(path, pdmodel, store)
    else:
        pdmodel = None
        legacy_names = None
        pir_json = path.read_bytes()
    try:
        program = parse(pir_json)
    except InvalidProgram as error:
        raise BadInput(f"{path} is cut off, or {error}") from None
    nodes = list(program.walk())
    custom = {node.kind for node in nodes if not node.is_standard}
    loaded = set(store.call(custom_ops.names)) if custom else set()
    _check_ops(path, [node.kind for node in nodes if node.kind not in custom & loaded], sorted(custom - loaded))
    if not (program.inputs and program.outputs):
        raise BadInput(f"{path} names no inputs or no outputs: {EXPORT_ADVICE}")

    declared = {value.name: value for value in program.parameters}
    weights = parameters.read(parameter_path, sorted(declared if legacy_names is None else legacy_names))
    for name, value in declared.items():
        stored = weights.get(name)
        if stored is not None and stored.dtype.name == "int8":  # a quantized model declares such weights as floats
            stored = stored.astype(value.dtype)
        if stored is None or stored.dtype.name != value.dtype or stored.size != math.prod(value.shape):
            expected = f"{value.dtype} of shape {value.shape}"
            raise BadInput(f"{parameter_path} does not belong to {path.name}: {name} is not {expected}")
        weights[name] = stored.reshape(value.shape)
    return SavedModel(pir_json, weights, pdmodel, _deployment(path.parent))


def _deployment(folder: Path) -> tuple[str, bytes]:
    for path in (folder / name for name in _DEPLOYMENT_FILES):
        if path.is_file() and path.stat().st_size <= _LARGEST_DEPLOYMENT_FILE:
            return path.name, path.read_bytes()
    return "", b""


def _translate_legacy(path: Path, program: bytes, store: PaddleStore) -> tuple[bytes, list[str]]:
    """Return a `.pdmodel` as PIR JSON, and the names of the tensors in its parameter file."""
    try:
        op_kinds, parameter_names = store.call(legacy.inventory, program)
        _check_ops(path, op_kinds, store.call(legacy.unknown, op_kinds))
        return store.call(legacy.translate, program), parameter_names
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
