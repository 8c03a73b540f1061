"""Rewrites a program that a later Paddle 3.x saved into one that this Paddle reads.

Paddle upgrades older programs, and takes newer ones as they are. Most of what has changed is the width of attributes,
from 32 to 64 bits. The format's version number does not tell which: 3.3.0 and 3.3.1 both write version 4, and differ.
So each kind of op is shown to this Paddle, and changed as its verifier asks.
"""

from __future__ import annotations

import functools
import json
import re
import tempfile
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from conformance.targets.in_paddle import pir_json
from conformance.targets.in_paddle.environment import rounding_problem
from conformance.targets.in_paddle.errors import Refusal, first_line

_WRONG_TYPE = re.compile(r"Type of attribute: (\w+) is not")
_OTHER_WIDTH = {"0.a_f64": "0.a_f32", "0.a_f32": "0.a_f64", "0.a_i64": "0.a_i32", "0.a_i32": "0.a_i64"}
_BOOKKEEPING = {"struct_name", "op_callstack", "op_namescope", "op_role", "stop_gradient", "persistable"}
_HINTS = {("repeat_interleave", "output_size"), ("repeat_interleave_with_tensor_index", "output_size")}
"""Attributes that do not change the op's result, so that a Paddle which lacks them may ignore them."""


def adapt(document: dict[str, Any]) -> None:
    """Edit the program in place. Raise a `Refusal` if no form of it means the same to this Paddle."""
    saved_version = document["base_code"]["version"]
    if saved_version < own_version():
        return
    types = pir_json.value_types(document)
    changes: dict[str, list[str]] = {}
    for op in pir_json.ops(document):
        if not op["#"].startswith("1.") or "regions" in op:
            continue
        signature = _signature(op)
        if signature not in changes:
            changes[signature] = _attributes_to_resize(op, types, is_newer=saved_version > own_version())
        for name in changes[signature]:
            _resize(op, name)
    document["base_code"]["version"] = own_version()


@functools.lru_cache(maxsize=None)
def own_version() -> int:
    """Return the version of the format that this Paddle writes."""
    import paddle

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "empty.json")
        try:
            paddle.base.core.serialize_pir_program(paddle.pir.Program(), str(path))
        except TypeError:  # Paddle 3.0 has the version as an argument, and always passes 1
            return 1
        return pir_json.read(path)["base_code"]["version"]


def load(path: Path) -> Any:
    """Return the saved program as a `Program`. Its ops are valid only while the caller holds it."""
    import paddle

    program = paddle.pir.Program()
    paddle.base.core.deserialize_pir_program(str(path), program)
    return program


def _signature(op: dict[str, Any]) -> str:
    """Return what two ops share if they need the same changes: their kind and their attributes' types."""
    types = {name: [each["#"] for each in _scalars(value)[:1]] for name, value in pir_json.attributes(op).items()}
    return json.dumps([op["#"], types])


def _attributes_to_resize(op: dict[str, Any], types: dict[int, Any], is_newer: bool) -> list[str]:
    """Try a copy of the op in this Paddle, and return the attributes that need the other width."""
    op = json.loads(json.dumps(op))
    resized: list[str] = []
    while True:
        try:
            known = _known_attributes(op, types)
            break
        except Exception as error:
            wrong = _WRONG_TYPE.search(str(error))
            if not wrong or wrong[1] in resized:
                _refuse(op, first_line(error))
            _resize(op, wrong[1])
            resized.append(wrong[1])

    if is_newer:
        _require_same_meaning(op, known)
    return resized


def _require_same_meaning(op: dict[str, Any], known_attributes: list[str]) -> None:
    """Refuse an op that this Paddle would load without complaint, and take for another computation."""
    for name in pir_json.attributes(op):
        if name not in {*known_attributes, *_BOOKKEEPING} and (_kind(op), name) not in _HINTS:
            _refuse(op, f"it would ignore the attribute {name}")
    problem = rounding_problem() if _kind(op) in ("round", "round_") else None
    if problem:
        _refuse(op, problem)


def _known_attributes(op: dict[str, Any], types: dict[int, Any]) -> list[str]:
    """Load the op alone, with parameters as its operands. Return the attributes that this Paddle defines for it."""
    import paddle

    numbers = sorted({operand["%"] for operand in op["I"]} - {0})  # 0 is an optional operand that was left out
    parameters = [pir_json.parameter(f"operand{number}", number, types[number]) for number in numbers]
    block = {"#": "block_0", "args": [], "ops": [*parameters, op]}
    document = {
        "base_code": {"magic": "pir", "trainable": False, "version": own_version()},
        "program": {"regions": [{"#": "region_0", "blocks": [block]}]},
    }
    with tempfile.TemporaryDirectory() as folder:
        pir_json.write(Path(folder, "op.json"), document)
        program = load(Path(folder, "op.json"))
    loaded = program.global_block().ops[-1]
    if not loaded.name():  # an unknown op loads without a name, and crashes Paddle when it is used
        raise LookupError("it has no such op")
    paddle.pir.PassManager().run(program)  # loading verifies nothing, but a pass manager does, even with no passes
    return loaded.get_attr_names()


def _resize(op: dict[str, Any], name: str) -> None:
    """Change the attribute from 64 to 32 bits, or from 32 to 64."""
    for scalar in _scalars(pir_json.attributes(op)[name]):
        if scalar["#"] not in _OTHER_WIDTH:
            _refuse(op, f"its attribute {name} has another type")
        scalar["#"] = _OTHER_WIDTH[scalar["#"]]
        if "D" in scalar and not _fits(op, scalar):  # infinity and NaN are under another key, and always fit
            _refuse(op, f"its attribute {name} has 32 bits there, which cannot hold {scalar['D']}")


def _fits(op: dict[str, Any], scalar: dict[str, Any]) -> bool:
    value = scalar["D"]
    if scalar["#"] == "0.a_i32":
        return -(2**31) <= value < 2**31
    if scalar["#"] != "0.a_f32":
        return True
    with np.errstate(over="ignore"):
        rounded = float(np.float32(value))
    if _kind(op).endswith("_interp"):  # the scale decides the output's size and which pixels are read
        return rounded == value
    return abs(rounded - value) <= abs(value) * 2**-24


def _scalars(attribute: dict[str, Any]) -> list[dict[str, Any]]:
    return attribute["D"] if attribute["#"] == "0.a_array" else [attribute]


def _kind(op: dict[str, Any]) -> str:
    return op["#"].partition(".")[2]


def _refuse(op: dict[str, Any], cause: str) -> NoReturn:
    import paddle

    raise Refusal("unsupported", f"Paddle {paddle.__version__} cannot read the op {_kind(op)} as it was saved: {cause}")
