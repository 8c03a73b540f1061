"""Reads a saved inference model. It is data: nothing in it is unpickled, and no op that reaches outside is run."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from conformance import limits
from conformance.errors import BadInput, Finding
from conformance.precision import Array, Shape
from conformance.reference import pir
from conformance.reference.store import PaddleStore

_PROGRAMS = (".json", ".pdmodel")
_CHECKPOINTS = (".pdparams", ".pdopt", ".pdstates", ".pdema")
_EXPORT = "export it for inference with paddle.jit.save"
_CONTROL_FLOW = re.compile(r"if|while|pylayer|conditional_block|recurrent|select_input|select_output")
_REACHES_OUTSIDE = re.compile(
    r"(save|load)(_combine)?|read(_file)?|print|py_func|run_program|.*engine|.*(send|recv|listen|distributed).*"
    r"|(c|push|pull)_.*|create_.*reader"
)
_DTYPES = {code: dtype for dtype, code in pir.PARAMETER_CODES.items()}


@dataclass(frozen=True)
class SavedModel:
    name: str
    program: bytes
    """In PIR JSON."""
    weights: dict[str, Array]
    legacy: bytes | None
    """The `.pdmodel`, if it came as one."""

    @property
    def inputs(self) -> dict[str, tuple[str, Shape]]:
        """The dtype and shape of each, with -1 for a dynamic extent."""
        feeds = [op for op in pir.ops_of(json.loads(self.program)) if pir.kind_of(op) in pir.FEEDS]
        return {pir.attributes_of(op)["name"]: pir.tensor_type(op["O"][0]["TT"]) or ("", ()) for op in feeds}


def locate(given: Path) -> Path:
    """The program's file, from a folder, a prefix or either of the model's files."""
    if given.is_dir():
        files = sorted(given.iterdir())
        prefixes = {str(each.with_suffix("")) for each in files if each.suffix in (".pdiparams", ".pdmodel")}
        prefixes |= {str(each.with_suffix("")) for each in files if each.suffix == ".json" and _is_pir(each)}
        if len(prefixes) > 1:
            raise BadInput(f"{given} holds several models: name one of {', '.join(sorted(prefixes))}")
        checkpoint = next((each for each in files if each.suffix in _CHECKPOINTS), None)
    else:
        prefixes = {str(given.with_suffix("")) if given.suffix in (*_PROGRAMS, ".pdiparams") else str(given)}
        checkpoint = given if given.suffix in _CHECKPOINTS else Path(f"{given}.pdparams")
    suffixes = [given.suffix] if given.suffix in _PROGRAMS and not given.is_dir() else _PROGRAMS
    for path in (Path(prefix + suffix) for prefix in prefixes for suffix in suffixes):
        if path.is_file() and (path == given or path.suffix != ".json" or _is_pir(path)):
            return path
    if checkpoint and checkpoint.is_file():
        raise BadInput(f"{checkpoint} is a training checkpoint, which has weights but no program: {_EXPORT}")
    raise BadInput(f"there is no model at {given}: expected a .json or .pdmodel file beside its .pdiparams")


def load(given: Path, store: PaddleStore) -> SavedModel:
    path = locate(given)
    parameters = path.with_suffix(".pdiparams")
    size = sum(each.stat().st_size for each in (path, parameters) if each.is_file())
    limits.check_bytes(f"the model {path}", size, limits.MODEL_BYTES)
    program, legacy, names = path.read_bytes(), None, None
    if path.suffix == ".pdmodel":
        try:
            legacy, (kinds, names) = program, store.call("legacy", "inventory", program)
            _check_ops(path, kinds)
            program = store.call("legacy", "translate", legacy)
        except Finding as finding:
            raise BadInput(f"{path} is cut off, or not a program that Paddle reads ({finding.gist})") from None
    try:
        ops = pir.ops_of(json.loads(program))
        _check_ops(path, [pir.kind_of(op) if re.match(r"p$|[012]\.", op["#"]) else "foreign engine" for op in ops])
        declared = pir.parameters(program)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise BadInput(f"{path} is cut off, or not a Paddle program ({type(error).__name__}: {error})") from None
    if not {"fetch"} <= {pir.kind_of(op) for op in ops} or not any(pir.kind_of(op) in pir.FEEDS for op in ops):
        raise BadInput(f"{path} names no inputs or no outputs: {_EXPORT}")
    weights = _read_parameters(parameters, sorted(declared if names is None else names))
    for name, kind in declared.items():
        if name not in weights or (weights[name].dtype.name, weights[name].size) != (kind[0], math.prod(kind[1])):
            raise BadInput(f"{parameters} does not belong to {path.name}: {name} is not {kind[0]} of shape {kind[1]}")
        weights[name] = weights[name].reshape(kind[1])
    generic = path.stem in ("model", "inference")
    return SavedModel((path.absolute().parent.name if generic else "") or path.stem, program, weights, legacy)


def _is_pir(path: Path) -> bool:
    with path.open("rb") as file:
        return b'"base_code"' in file.read(200)


def _check_ops(path: Path, kinds: list[str]) -> None:
    if found := sorted(set(filter(_CONTROL_FLOW.fullmatch, kinds))):
        raise BadInput(f"{path} has control flow ({', '.join(found)}), which cannot be checked: export each branch")
    if found := sorted(set(filter(_REACHES_OUTSIDE.fullmatch, kinds))):
        raise BadInput(f"{path} has ops that reach outside the model ({', '.join(found)}), and is not run")
    if any(kind.endswith("_grad") for kind in kinds):
        raise BadInput(f"{path} is a training program: {_EXPORT}")


def _read_parameters(path: Path, names: list[str]) -> dict[str, Array]:
    """The file has no names: its tensors stand in the order of theirs."""
    if not names:
        return {}
    if not path.is_file():
        raise BadInput(f"the parameter file {path} is missing, and the program has {len(names)} parameters")
    data, at, weights = path.read_bytes(), 0, {}
    if data[:1] == b"\x80":
        raise BadInput(f"{path} is a pickle, as a training checkpoint is, and is not opened: {_EXPORT}")
    for name in names:
        try:
            if data[at : at + 16] != bytes(16):
                raise ValueError
            end = at + 20 + int.from_bytes(data[at + 16 : at + 20], "little")
            dtype, shape = _description(data[at + 20 : min(end, at + 200)])
            weights[name] = np.frombuffer(data, dtype, math.prod(shape), end).reshape(shape)
        except (ValueError, LookupError, OverflowError):
            count = f"parameter {len(weights) + 1} of {len(names)} ({name})"
            raise BadInput(f"the parameter file {path} is cut off or damaged at {count}") from None
        at = end + weights[name].nbytes
    if at != len(data):
        raise BadInput(f"the parameter file {path} holds more than the program's {len(names)} parameters")
    return weights


def _description(message: bytes) -> tuple[str, list[int]]:
    """A protobuf message of numbers only: each follows a tag, and the first is the dtype."""
    numbers = [
        sum((byte & 127) << 7 * place for place, byte in enumerate(each))
        for each in re.findall(rb"[\x80-\xff]*[\x00-\x7f]", message)
    ]
    return _DTYPES[numbers[1]], numbers[3::2]
