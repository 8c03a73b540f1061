"""Calls a plugin as TensorRT does. It runs plugins on editions that take none, and drives the contract kit.

The order of the calls follows TensorRT's headers, and a test compares it with the order in a real build.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from conformance.errors import FatalError, Finding, NotRun, Unsupported
from conformance.onnx_tools.subgraphs import is_plugin as is_plugin
from conformance.precision import Shape
from conformance.runtime import plugin_errors, shape_expressions
from conformance.runtime import plugin_interface as interface
from conformance.runtime.bindings import EDITION, LOG, TRT_TYPES, dtype_name, trt
from conformance.runtime.plan import Payload, PluginStep
from conformance.runtime.plugin_errors import NoCreator
from conformance.runtime.plugin_interface import Compiled, InterfaceError, overrides
from conformance.system.folders import Folder

CREATORS: dict[tuple[str, str, str], Any] = {}
"""The registered creators, by name, version and namespace."""

Field = tuple[str, str, bytes]
"""The name, the name of the `PluginFieldType`, and the data."""

_KEPT: list[Any] = []
_FIELD_DTYPES = {
    "INT8": "int8",
    "INT16": "int16",
    "INT32": "int32",
    "INT64": "int64",
    "FLOAT16": "float16",
    "FLOAT32": "float32",
    "FLOAT64": "float64",
    "CHAR": "uint8",
    "UNKNOWN": "uint8",
}


@dataclass(frozen=True)
class Span:
    """A tensor's dtype, and its smallest, optimal and largest shapes."""

    dtype: str
    shapes: tuple[Shape, ...]
    values: tuple[Shape, ...] = ()
    """For an input that may give a shape, its smallest, optimal and largest elements."""

    @property
    def extents(self) -> Shape:
        """Return the shape, with -1 for each extent that varies."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else -1 for sizes in zip(*self.shapes, strict=True))


# Creating, copying and saving plugins.


@cache
def register(folder: Folder) -> None:
    """Register the creator instances that the folder's `plugin.py` lists in `CREATORS`."""
    for creator in getattr(folder.load("plugin"), "CREATORS", ()):
        key = creator.name, creator.plugin_version, creator.plugin_namespace
        if isinstance(CREATORS.get(key), Compiled):  # a library's creator replaces one in Python
            continue
        if EDITION.takes_plugins:
            registry = trt.get_plugin_registry()
            if key in CREATORS:  # a user's creator replaces ours
                registry.deregister_creator(CREATORS[key])
            LOG.require(registry.register_creator(creator, key[2]), f"register the creator of {creator.name}")
        _KEPT.append(creator)
        CREATORS[key] = creator


@cache
def register_library(path: Path) -> list[Any]:
    """Register the creators of a compiled library, and return them. Call it before `register`."""
    from conformance.runtime.compiled import library

    creators = library.open_library(path)
    library.give_to_tensorrt(path, creators)
    CREATORS.update({(each.name, each.plugin_version, each.plugin_namespace): each for each in creators})
    return creators


def is_compiled(node: onnx.NodeProto) -> bool:
    return isinstance(_creator_of(node), Compiled)


def can_call(node: onnx.NodeProto) -> bool:
    """Return False for one of TensorRT's own plugins, and for a compiled one where the C++ host cannot be built."""
    creator = _creator_of(node)
    is_tensorrts = creator not in CREATORS.values() and type(creator).__module__.startswith("tensorrt")
    return not (is_tensorrts or hasattr(creator, "why_opaque"))


def runs_in_engine(node: onnx.NodeProto) -> bool:
    return EDITION.takes_plugins and getattr(_creator_of(node), "in_engine", True)


def listed_creators() -> str:
    """Name the plugins of the compiled libraries, for a message."""
    names = [describe_key(key) for key, creator in CREATORS.items() if isinstance(creator, Compiled)]
    return ", ".join(names)


def describe_key(key: Sequence[str]) -> str:
    name, version, namespace = key
    return f"{name} version {version}" + (f" in the namespace {namespace}" if namespace else "")


def from_node(node: onnx.NodeProto) -> Any:
    """Create a plugin in its build phase from a node's attributes, as the ONNX parser does."""
    attributes = {attribute.name: attribute for attribute in node.attribute}
    creator = _creator_of(node)
    declared = _declared_fields(creator, attributes)
    fields = [_field(attributes[name]) for name in declared if name in attributes]
    return _create(creator, node.name or creator.name, fields, trt.TensorRTPhase.BUILD)


def from_payload(payload: Payload) -> Any:
    """Create a plugin in its runtime phase, as loading a plan does."""
    creator = _creator(payload.name, payload.version, payload.namespace)
    return _create(creator, creator.name, payload.fields, trt.TensorRTPhase.RUNTIME)


def to_payload(plugin: Any) -> Payload:
    """Return what TensorRT would store of the plugin."""
    core = interface.capability(plugin, "CORE")
    identity = core.plugin_name, core.plugin_version, core.plugin_namespace
    if None in identity:
        raise InterfaceError(f"{type(plugin).__name__} must set plugin_name, plugin_version and plugin_namespace")
    if isinstance(plugin, Compiled):
        return Payload(*identity, interface.call(plugin, "saved_fields"))
    returned = interface.call(runtime_of(plugin), "get_fields_to_serialize")
    collection = interface.instance(
        returned, (trt.PluginFieldCollection, trt.PluginFieldCollection_), "get_fields_to_serialize"
    )
    return Payload(*identity, [(field.name, field.type.name, np.asarray(field.data).tobytes()) for field in collection])


def check_round_trips(payload: Payload) -> None:
    """Load and save the payload twice, since some faults show only in what a loaded plugin saves."""
    for load in ("first", "second"):
        try:
            saved_again = to_payload(from_payload(payload))
        except (FatalError, NotRun):
            raise
        except Exception as error:
            raise Finding("reload", f"the {load} load of {payload.name}'s payload failed: {error}") from error
        if saved_again != payload:
            raise Finding("reload", f"{payload.name} saves other fields after its {load} load than it was loaded from")
        payload = saved_again


def clone(plugin: Any) -> Any:
    return _kept(interface.call(plugin, "clone"), "clone")


def attach(plugin: Any) -> Any:
    """Return the clone that runs in an execution context. Python cannot create the context, so it is None."""
    return _kept(interface.call(runtime_of(plugin), "attach_to_context", None), "attach_to_context")


def release(plugin: Any) -> None:
    """Destroy the plugin as TensorRT does, and drop all that it holds. It must not be used afterwards.

    Its finalizer is called here. The emptied object stays in `_KEPT`, so that Python does not call it again.
    """
    for method in ("destroy", "__del__"):
        if overrides(plugin, method):
            getattr(plugin, method)()
    vars(plugin).clear()
    _KEPT.append(plugin)


def runtime_of(plugin: Any) -> Any:
    return interface.capability(plugin, "RUNTIME")


def build_of(plugin: Any) -> Any:
    return interface.capability(plugin, "BUILD")


# The build phase.


def output_dtypes(plugin: Any, dtypes: Sequence[str]) -> list[str]:
    build = build_of(plugin)
    returned = interface.call(build, "get_output_data_types", [TRT_TYPES[dtype] for dtype in dtypes])
    return list(map(dtype_name, interface.sequence(returned, trt.DataType, build.num_outputs, "get_output_data_types")))


def output_shapes(plugin: Any, shapes: Sequence[Shape]) -> list[Shape]:
    """Call the plugin's `output_shapes`. Python cannot make the expression builder that `get_output_shapes` takes."""
    if not hasattr(plugin, "output_shapes"):
        raise Unsupported(f"{type(plugin).__name__} has no output_shapes(shapes) method, so it cannot be hosted")
    with plugin_errors.refusals_reported(plugin, "output_shapes"):
        returned = plugin_errors.output_shapes(plugin, list(shapes))
    return [tuple(map(int, shape)) for shape in returned]


def output_spans(plugin: Any, inputs: Sequence[Span]) -> list[Span]:
    dtypes = output_dtypes(plugin, [span.dtype for span in inputs])
    points = list(zip(*(span.shapes for span in inputs), strict=True))
    if (expressions := _shape_expressions(plugin, inputs)) is None:
        by_point = [output_shapes(plugin, shapes) for shapes in points]
    else:
        by_point = [shape_expressions.evaluate(expressions, shapes) for shapes in points]
    if any(len(shapes) != len(dtypes) for shapes in by_point):
        raise InterfaceError(f"output_shapes returned {len(by_point[0])} items, and num_outputs is {len(dtypes)}")
    return [Span(dtype, shapes) for dtype, shapes in zip(dtypes, zip(*by_point, strict=True), strict=True)]


def supports_format(plugin: Any, position: int, spans: Sequence[Span], layouts: Sequence[str], inputs: int) -> bool:
    """Ask whether the plugin takes the tensor at `position`, given the choices for the tensors before it.

    As in TensorRT, the type and format of every later tensor are invalid. The first `inputs` of `spans` are inputs.
    """
    described = [describe_span(span, layout) for span, layout in zip(spans[: position + 1], layouts, strict=False)]
    for span in spans[position + 1 :]:
        described.append(describe_span(span))
        described[-1].desc.type = trt.DataType(-1)
        described[-1].desc.format = trt.TensorFormat(-1)
    returned = interface.call(build_of(plugin), "supports_format_combination", position, described, inputs)
    return interface.truth(returned, "supports_format_combination")


def prepare(plugin: Any, spans: Sequence[Span], layouts: Sequence[str], inputs: int) -> tuple[int, list[int]]:
    """Configure the plugin for these formats. Return its workspace size, and its tactics or else the default one."""
    build = build_of(plugin)
    described = list(map(describe_span, spans, layouts))
    sides = described[:inputs], described[inputs:]
    with plugin_errors.refusals_reported(plugin, "configure_plugin"):
        interface.call(build, "configure_plugin", *sides)
    workspace, tactics = 0, []
    if overrides(build, "get_workspace_size"):
        workspace = interface.size(build.get_workspace_size(*sides), "get_workspace_size")
    if overrides(build, "get_valid_tactics"):
        tactics = interface.tactics(build.get_valid_tactics())
    return workspace, tactics or [0]


def configure(node: onnx.NodeProto, spans: Mapping[str, Span]) -> tuple[Any, PluginStep]:
    """Take a plugin through the builder's calls with linear tensors. Return it, and what a plan saves of it."""
    created = from_node(node)
    plugin = clone(created)
    if plugin is not created:
        release(created)  # the parser destroys its plugin once the network has a clone
    inputs = [spans[name] for name in node.input]
    outputs = output_spans(plugin, inputs)
    if len(outputs) != len(node.output):
        raise InterfaceError(
            f"the {node.op_type} node has {len(node.output)} outputs, and num_outputs is {len(outputs)}"
        )
    tensors = [*inputs, *outputs]
    linear = ["LINEAR"] * len(tensors)
    for position, span in enumerate(tensors):
        if not supports_format(plugin, position, tensors, linear, len(inputs)):
            raise Finding("dtype", f"{node.op_type} does not offer linear {span.dtype} at position {position}")
    workspace, tactics = prepare(plugin, tensors, linear, len(inputs))
    dtypes = [span.dtype for span in outputs]
    names = list(node.input), list(node.output)
    shapes = _shape_expressions(plugin, inputs)
    return plugin, PluginStep(to_payload(plugin), *names, dtypes, workspace, tactics[0], shapes)


def _shape_expressions(plugin: Any, inputs: Sequence[Span]) -> list[list[Any]] | None:
    """Return the expressions of a compiled plugin's output extents. A Python plugin has `output_shapes` instead."""
    if not isinstance(plugin, Compiled):
        return None
    return interface.call(plugin, "get_output_shapes", [span.extents for span in inputs])


# The runtime phase.


def change_shapes(plugin: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
    """Tell an attached plugin the `PluginTensorDesc` of its tensors."""
    with plugin_errors.refusals_reported(plugin, "on_shape_change"):
        interface.call(runtime_of(plugin), "on_shape_change", list(inputs), list(outputs))


def enqueue(plugin: Any, tactic: int, *arguments: Any) -> None:
    """Set the tactic, and call `enqueue` with `arguments`."""
    runtime = runtime_of(plugin)
    interface.call(runtime, "set_tactic", tactic)
    interface.call(runtime, "enqueue", *arguments)


def describe(dtype: str, shape: Shape, layout: str = "LINEAR") -> Any:
    """Return a `PluginTensorDesc`."""
    described = trt.PluginTensorDesc()
    described.dims = trt.Dims(shape)
    described.type = TRT_TYPES[dtype]
    described.format = getattr(trt.TensorFormat, layout)
    described.scale = 1.0
    return described


def describe_span(span: Span, layout: str = "LINEAR") -> Any:
    """Return a `DynamicPluginTensorDesc`."""
    described = trt.DynamicPluginTensorDesc()
    described.desc = describe(span.dtype, span.extents, layout)
    described.min, described.opt, described.max = (trt.Dims(shape) for shape in span.shapes)
    return described


def _field(attribute: onnx.AttributeProto) -> Field:
    """Encode an attribute as the ONNX parser does: by its own type, whatever type the creator declares."""
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == attribute.STRING:
        return attribute.name, "CHAR", value + b"\0"
    if attribute.type in (attribute.FLOAT, attribute.FLOATS):
        return attribute.name, "FLOAT32", np.array(value, np.float32).tobytes()
    if attribute.type in (attribute.INT, attribute.INTS):
        narrowed = np.array(value, np.int64).astype(np.int32)
        if (narrowed != value).any():
            raise InterfaceError(f"the ONNX parser would cut the field {attribute.name}={value} to 32 bits")
        return attribute.name, "INT32", narrowed.tobytes()
    if attribute.type == attribute.TENSOR:
        array = onnx.numpy_helper.to_array(value)
        if array.dtype.name in _FIELD_DTYPES.values() and array.dtype != np.uint8:
            return attribute.name, array.dtype.name.upper(), array.tobytes()
    raise Unsupported(f"the field {attribute.name} has a type that the host cannot pass to a plugin")


def _declared_fields(creator: Any, attributes: Iterable[str]) -> list[str]:
    """Return the names of a creator's fields. The parser would silently drop any other attribute."""
    is_compiled = isinstance(creator, Compiled)
    declared = creator.declared_fields if is_compiled else [field.name for field in creator.field_names]
    if unknown := sorted(set(attributes) - {*declared, "plugin_version", "plugin_namespace"}):
        raise Finding("error", f"{creator.name} has no field {unknown[0]}. It has: {', '.join(declared) or 'none'}")
    return declared


def _creator_of(node: onnx.NodeProto) -> Any:
    texts = {attribute.name: attribute.s for attribute in node.attribute}
    return _creator(node.op_type, texts.get("plugin_version", b"1").decode(), texts["plugin_namespace"].decode())


def _creator(name: str, version: str, namespace: str) -> Any:
    """Find a creator in a folder's `CREATORS`, or else in TensorRT's registry, where a plugin may have put it."""
    key = name, version, namespace
    creator = CREATORS.get(key) or trt.get_plugin_registry().get_creator(*key)
    if creator is None:
        found = f". The libraries have: {listed_creators()}" if listed_creators() else ""
        found += f". The `CREATORS` of the folders' plugin.py have: {', '.join(sorted(key[0] for key in CREATORS))}"
        where = f", in the namespace {namespace}" if namespace else ""
        raise NoCreator("error", f"no creator is registered for the plugin {name}, version {version}{where}{found}")
    return creator


def _create(creator: Any, name: str, fields: Iterable[Field], phase: Any) -> Any:
    if isinstance(creator, Compiled):
        return interface.call(creator, "create", name, list(fields), phase)
    plugin_fields = [
        trt.PluginField(field, np.frombuffer(data, _FIELD_DTYPES[kind]).copy(), getattr(trt.PluginFieldType, kind))
        for field, kind, data in fields
    ]
    with plugin_errors.refusals_reported(creator, "create_plugin"):
        plugin = creator.create_plugin(name, trt.PluginFieldCollection(plugin_fields), phase)
    if plugin is None:
        raise plugin_errors.PluginRefusal(f"the creator of {creator.name} refused its fields")
    _kept(plugin, "create_plugin")._created_from = plugin_fields  # a field's data is a view, which it may have kept
    return plugin


def _kept(plugin: Any, returned_by: str) -> Any:
    """Once TensorRT has owned Python plugins in a process, freeing one of ours can corrupt the heap (RTX 1.7)."""
    interface.instance(plugin, (trt.IPluginV3,), returned_by)
    if EDITION.takes_plugins and not isinstance(plugin, Compiled):
        _KEPT.append(plugin)
    return plugin
