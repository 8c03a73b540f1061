"""What TensorRT's Python bindings demand of a plugin: the methods that it must have, and what each must return.

Inside an engine, a missing method or a result of the wrong type becomes an error code, which ends the build or the
run. The host applies the same demands, so that such a plugin fails there too.
"""

import operator
from collections.abc import Sequence
from typing import Any

from conformance.errors import Finding
from conformance.runtime.bindings import trt

_REQUIRED_METHODS = {
    "BUILD": ("get_output_data_types", "get_output_shapes", "supports_format_combination", "configure_plugin"),
    "RUNTIME": ("set_tactic", "on_shape_change", "enqueue", "attach_to_context", "get_fields_to_serialize"),
}
_INTERFACES = {
    "CORE": ("IPluginV3OneCore",),
    "BUILD": ("IPluginV3OneBuild", "IPluginV3OneBuildV2"),
    "RUNTIME": ("IPluginV3OneRuntime",),
}

FIELD_BYTES = {
    **dict.fromkeys(("INT8", "CHAR", "UNKNOWN", "FP8"), 1),
    **dict.fromkeys(("INT16", "FLOAT16", "BF16"), 2),
    **dict.fromkeys(("INT32", "FLOAT32"), 4),
    **dict.fromkeys(("INT64", "FLOAT64"), 8),
    "DIMS": 72,
}
"""The size of one element of each `PluginFieldType`."""


class Compiled:
    """The base of the classes in `runtime/compiled` that stand for a C++ plugin or its creator."""


class InterfaceError(Finding):
    """A plugin lacks a method, or returned something that TensorRT cannot use."""

    def __init__(self, message: str) -> None:
        super().__init__("error", message)
        self.args = (message,)


def overrides(plugin: Any, method: str) -> bool:
    """Return whether the plugin defines `method` in Python. The bindings' own methods only hold documentation."""
    return hasattr(getattr(plugin, method, None), "__code__")


def call(owner: Any, method: str, *arguments: Any) -> Any:
    """Call a method that TensorRT requires."""
    if not overrides(owner, method):
        raise InterfaceError(f"{type(owner).__name__} has no {method} method, which TensorRT requires")
    return getattr(owner, method)(*arguments)


def capability(plugin: Any, kind: str) -> Any:
    """Return the plugin's `CORE`, `BUILD` or `RUNTIME` interface."""
    interface = call(plugin, "get_capability_interface", getattr(trt.PluginCapabilityType, kind))
    allowed = tuple(getattr(trt, name) for name in _INTERFACES[kind] if hasattr(trt, name))
    return instance(interface, allowed, f"get_capability_interface({kind})")


def missing_methods(plugin: Any) -> list[str]:
    """Return the required methods that a plugin in its build phase lacks."""
    if not overrides(plugin, "get_capability_interface"):
        return ["get_capability_interface"]
    missing = [] if overrides(plugin, "clone") else ["clone"]
    for kind, methods in _REQUIRED_METHODS.items():
        missing += [method for method in methods if not overrides(capability(plugin, kind), method)]
    return missing


def instance(returned: Any, types: tuple[type, ...], method: str) -> Any:
    if not isinstance(returned, (*types, Compiled)):
        raise _wrong_result(method, returned, f"an instance of {types[0].__name__}")
    return returned


def sequence(returned: Any, element: type, length: int, method: str) -> list[Any]:
    """Return a result that must have one `element` for each of the plugin's `length` outputs."""
    if not (isinstance(returned, Sequence) and all(isinstance(item, element) for item in returned)):
        raise _wrong_result(method, returned, f"a list of {element.__name__}")
    if len(returned) != length:
        raise InterfaceError(f"{method} returned {len(returned)} items, and num_outputs is {length}")
    return list(returned)


def truth(returned: Any, method: str) -> bool:
    if not hasattr(type(returned), "__bool__"):  # a list or a string cannot be converted
        raise _wrong_result(method, returned, "a bool")
    return bool(returned)


def size(returned: Any, method: str) -> int:
    """Return a number of bytes. In place of anything else, TensorRT would silently use zero."""
    if not hasattr(returned, "__index__") or not 0 <= operator.index(returned) < 2**64:
        raise _wrong_result(method, returned, "an integer of 0 or more")
    return operator.index(returned)


def tactics(returned: Any) -> list[int]:
    is_list = hasattr(returned, "__getitem__") and hasattr(returned, "__len__")
    if not (is_list and all(hasattr(tactic, "__index__") and -(2**31) <= tactic < 2**31 for tactic in returned)):
        raise _wrong_result("get_valid_tactics", returned, "a list of 32-bit integers")
    values = [operator.index(tactic) for tactic in returned]
    if 0 in values or len(set(values)) < len(values):
        raise _wrong_result("get_valid_tactics", returned, "distinct tactics, and none that is 0")
    return values


def _wrong_result(method: str, returned: Any, wanted: str) -> InterfaceError:
    return InterfaceError(f"{method} returned {returned!r:.80}, and TensorRT needs {wanted}")
