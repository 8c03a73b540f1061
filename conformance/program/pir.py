"""Reads and writes a saved program as PIR JSON.

Only this package works on the JSON. Other code uses the classes in `conformance.program.model`.

PIR JSON has short keys. In an op, `#` is its name, `I` its operands, `O` its results and `A` its attributes. In a
value, `%` is its number and `TT` its type. An attribute has a name `N` and a content `AT`. A type, like an attribute's
content, has its kind in `#` and its data in `D`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from conformance.precision import Shape

Op = dict[str, Any]

TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "f32",
    "float64": "f64",
    "int8": "i8",
    "uint8": "ui8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "bool": "bool",
}
_DTYPES = {f"0.t_{short}": name for name, short in TYPES.items()}
_COMPLEX = {"float32": ("0.t_c64", "complex64"), "float64": ("0.t_c128", "complex128")}
"""For each dtype of the parts, the names of the complex type in a tensor and in an attribute."""
FEEDS = ("data", "feed")
"""The kinds of op that declare an input."""
LIST, NOTHING = "0.t_vec", "NULL"
"""The types of a list of a fixed number of tensors, and of an optional result that is not there."""


def ops_of(document: dict[str, Any]) -> list[Op]:
    """Return the ops of the outermost block."""
    return document["program"]["regions"][0]["blocks"][0]["ops"]


def kind_of(op: Op) -> str:
    """Return the op's name without its dialect. The op that declares a parameter is called `p`."""
    return op["#"].rpartition(".")[2]


def results_of(op: Op) -> list[dict[str, Any]]:
    """Return the values that the op produces. A parameter stores its one result without a list."""
    return [op["O"]] if op["#"] == "p" else op["O"]


def operands_of(op: Op) -> list[int]:
    """Return the numbers of the values that the op reads. An optional operand that was left out has the number 0."""
    return [operand["%"] for operand in op.get("I", ())]


def blocks_of(op: Op) -> list[dict[str, Any]]:
    """Return the blocks nested in the op, such as the branches of an `if`."""
    return [block for region in op.get("regions", ()) for block in region["blocks"]]


def attributes_of(op: Op) -> dict[str, Any]:
    """Return the op's attributes as Python values. For a parameter, return only its name."""
    if op["#"] == "p":
        return {"name": op["A"][3]}
    return {attribute["N"]: _decode_attribute(attribute["AT"]) for attribute in op["A"]}


def tensor_type(described: Mapping[str, Any]) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and shape, or None if the type is not a dense tensor of real numbers."""
    if described.get("#") != "0.t_dtensor" or described["D"][0]["#"] not in _DTYPES:
        return None
    return _DTYPES[described["D"][0]["#"]], tuple(described["D"][1])


def complex_shape(described: Mapping[str, Any]) -> tuple[int, ...] | None:
    is_complex = described.get("#") == "0.t_dtensor" and described["D"][0]["#"] in dict(_COMPLEX.values())
    return tuple(described["D"][1]) if is_complex else None


def is_persistable(parameter: Op) -> bool:
    """Return whether the parameter's value is saved. The scratch space of an RNN's dropout, for one, is not."""
    return parameter["OA"][:1] != [0] or parameter["O"]["TT"]["D"][0]["#"] != "0.t_ui8"


def parameters(program: bytes) -> dict[str, Any]:
    """Return the `tensor_type` of each parameter, by name."""
    saved = [op for op in ops_of(json.loads(program)) if op["#"] == "p" and is_persistable(op)]
    return {op["A"][3]: tensor_type(op["O"]["TT"]) for op in saved}


def retyped(program: bytes, dtype: str, any_extents: bool = False) -> bytes:
    """Return the program with every float tensor in `dtype`. Attributes keep their own precision, as in Paddle."""

    def edit(entry: dict[str, Any]) -> dict[str, Any]:
        if "float" in _DTYPES.get(entry.get("#", ""), ""):
            entry["#"] = f"0.t_{TYPES[dtype]}"
        elif entry.get("#") == "1.a_dtype" and "float" in entry["D"]:
            entry["D"] = dtype
        elif entry.get("#") in dict(_COMPLEX.values()) and dtype in _COMPLEX:
            entry["#"] = _COMPLEX[dtype][0]
        elif entry.get("#") == "1.a_dtype" and "complex" in entry["D"] and dtype in _COMPLEX:
            entry["D"] = _COMPLEX[dtype][1]
        elif entry.get("#") == "0.t_dtensor" and any_extents:
            entry["D"][1] = [-1] * len(entry["D"][1])
        return entry

    return json.dumps(json.loads(program, object_hook=edit)).encode()


def program_of(ops: Sequence[Op], header: Mapping[str, Any]) -> bytes:
    """Return a program of these ops. `header` is the `base_code` of the program that they come from."""
    regions = [{"#": "region_0", "blocks": [{"#": "block_0", "args": [], "ops": ops}]}]
    return json.dumps({"base_code": header, "program": {"regions": regions}}).encode()


def parameter(name: str, result: dict[str, Any]) -> Op:
    return {"#": "p", "A": [0, 1, 1, name], "O": result, "OA": [1, 1, 0], "DA": [], "QA": []}


def feed(name: str, result: dict[str, Any]) -> Op:
    """Return an op that declares `result` as the input `name`."""
    dtype, shape = tensor_type(result["TT"]) or ("", ())
    attributes = {
        "name": {"#": "0.a_str", "D": name},
        "shape": {"#": "1.a_intarray", "D": list(shape)},
        "dtype": {"#": "1.a_dtype", "D": dtype},
        "place": {"#": "1.a_place", "D": [0, 0, ""]},
    }
    return make_op("1.data", attributes, [], result)


def fetch(column: int, result: dict[str, Any], number: int, name: str = "") -> Op:
    """Return an op that makes `result` the output at `column`. `number` must not be in use by any value."""
    attributes = {"name": {"#": "0.a_str", "D": name or f"fetch_name_{column}"}, "col": {"#": "0.a_i32", "D": column}}
    return make_op("1.fetch", attributes, [result["%"]], {**result, "%": number})


def reading(op: Op, numbers: Mapping[int, int]) -> Op:
    """Return a copy of the op that reads other values. `numbers` has the new number for each old one."""

    def edit(entry: dict[str, Any]) -> dict[str, Any]:
        return {"%": numbers.get(entry["%"], entry["%"])} if entry.keys() == {"%"} else entry

    return json.loads(json.dumps(op), object_hook=edit)


def with_shapes(
    program: bytes, shapes: Mapping[int, Sequence[Shape]], static: Literal["unchanged", "declared", "all"] = "unchanged"
) -> bytes:
    """Return the program with types that fit the shapes in which each value, by its number, was seen.

    An extent that was always the same is static if `static` is `all`, or if it is `declared` and the extent was static
    before. With `unchanged`, it must also have had that very size.
    """

    def extent(before: int, *seen: int) -> int:
        is_static = {"unchanged": before == seen[0], "declared": before >= 0, "all": True}[static]
        return seen[0] if is_static and len(set(seen)) == 1 else -1

    document = json.loads(program)
    types = {}
    for op in ops_of(document):
        for result in results_of(op):
            types[result["%"]] = described = result["TT"]
            if op["#"] == "1.fetch":
                result["TT"] = types[operands_of(op)[0]]
            if tensor_type(described) and (seen := shapes.get(result["%"])):
                declared = described["D"][1] if len(described["D"][1]) == len(seen[0]) else [-1] * len(seen[0])
                described["D"][1] = list(map(extent, declared, *seen))
        if op["#"] == "0.combine":
            op["O"][0]["TT"]["D"] = [types[number] for number in operands_of(op)]
        elif op["#"] == "0.split":
            types[operands_of(op)[0]]["D"] = [result["TT"] for result in op["O"]]
        elif op["#"] == "0.slice":
            types[operands_of(op)[0]]["D"][attributes_of(op)["index"]] = op["O"][0]["TT"]
        elif op["#"] == "1.data":
            next(each for each in op["A"] if each["N"] == "shape")["AT"]["D"] = op["O"][0]["TT"]["D"][1]
    return json.dumps(document).encode()


def edited(program: bytes, attributes: Mapping[str, Any], shapes: Mapping[str, Shape]) -> tuple[bytes, set[str]]:
    """Return the program with new values of op attributes and new input shapes, and the names that it lacks.

    Nothing is validated: the purpose is to make programs that Paddle's own API would refuse to write.
    """
    document = json.loads(program)
    unused = {*attributes, *shapes}
    new_shapes: dict[int, list[int]] = {}  # by the number of the value

    def set_result_shape(op: Op, shape: list[int]) -> None:
        result = op["O"][0]
        result["TT"]["D"][1] = shape
        new_shapes[result["%"]] = shape

    for op in ops_of(document):
        encoded = {attribute["N"]: attribute["AT"] for attribute in op["A"] if isinstance(attribute, dict)}
        # Records wrap their inputs in `scale` ops, so a new input shape must be passed on through those.
        if op["#"] == "1.scale" and op["I"][0]["%"] in new_shapes:
            set_result_shape(op, new_shapes[op["I"][0]["%"]])
        if op["#"] == "1.data":
            name = encoded["name"]["D"]
            if name in shapes:
                encoded["shape"]["D"] = list(shapes[name])
                set_result_shape(op, list(shapes[name]))
                unused.discard(name)
        else:
            for name in encoded.keys() & attributes.keys():
                _set_attribute(encoded[name], attributes[name])
                unused.discard(name)
    return json.dumps(document).encode(), unused


def make_op(kind: str, attributes: Mapping[str, Any], operands: Sequence[int], *results: dict[str, Any]) -> Op:
    return {
        "#": kind,
        "A": [{"AT": value, "N": name} for name, value in attributes.items()],
        "I": [{"%": operand} for operand in operands],
        "O": list(results),
        "OA": [],
        "DA": [],
        "QA": [],
    }


def _set_attribute(attribute: dict[str, Any], value: Any) -> None:
    if attribute["#"] == "0.a_array":
        attribute["D"] = [{**attribute["D"][0], "D": item} for item in value]
    else:
        attribute["D"] = value


def _decode_attribute(attribute: dict[str, Any]) -> Any:
    if "VD" in attribute:  # JSON has no infinity or NaN, so they are stored as text
        return float(attribute["VD"])
    if attribute["#"] == "0.a_array":
        return [_decode_attribute(item) for item in attribute["D"]]
    if attribute["#"] == "1.a_scalar":  # the data is the name of the scalar's type, and then its value
        return attribute["D"][1]
    return attribute.get("D")
