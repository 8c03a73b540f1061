"""An IPluginV3 base class that keeps the contract, so that a subclass supplies only shapes and a launch."""

import dataclasses
import inspect
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from conformance.errors import BadInput
from conformance.plugin import payload
from conformance.precision import Shape
from conformance.runtime import plugin_errors
from conformance.runtime.bindings import dtype_name, trt

_PAYLOAD = "payload"


@dataclass(frozen=True)
class DeviceTensor:
    pointer: int
    shape: Shape
    dtype: str

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Let CuPy, PyTorch or Numba view the tensor. The protocol has no bf16, and shows it as two plain bytes."""
        return {"version": 3, "data": (self.pointer, False), "shape": self.shape, "typestr": np.dtype(self.dtype).str}


class Plugin(trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime):
    """All its tensors are linear and have the first input's dtype. Its only state is its frozen `settings`."""

    name: ClassVar[str]
    Settings: ClassVar[Any]
    """A frozen dataclass of the node's attributes: `int`, `bool`, `float`, `str`, or tuples of numbers."""
    settings_version: ClassVar[int] = 1
    dtypes: ClassVar[Sequence[str]] = ("float32", "float16", "bfloat16")
    outputs: ClassVar[int] = 1
    refusals: ClassVar[tuple[type[Exception], ...]] = plugin_errors.REFUSALS
    """The exceptions with which the plugin refuses bad shapes or fields. Any other counts as a crash."""

    def __init__(self, settings: Any) -> None:
        for interface in Plugin.__bases__:
            interface.__init__(self)
        self.plugin_name = self.name
        self.plugin_version = "1"
        self.plugin_namespace = ""
        self.num_outputs = self.outputs
        self.settings = settings
        self.tactic = 0

    # For subclasses.

    def output_shapes(self, shapes: Sequence[Sequence[Any]]) -> Sequence[Sequence[Any]]:
        """Return the outputs' shapes. An extent may be a TensorRT expression, so use only `+`, `-`, `*` and `//`."""
        raise NotImplementedError

    def launch(self, inputs: list[DeviceTensor], outputs: list[DeviceTensor], workspace: int, stream: int) -> None:
        """Launch the kernels on `stream`. A tensor has a `pointer`, a `shape` and a `dtype`."""
        raise NotImplementedError

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        """Raise one of `refusals` if these input shapes, with -1 for unknown, do not fit together."""

    def workspace_bytes(self, smallest: Sequence[Shape], largest: Sequence[Shape], dtype: str) -> int:
        """Return a size that is enough for all input shapes between these."""
        return 0

    @classmethod
    def migrate(cls, version: int, settings: dict[str, Any]) -> dict[str, Any]:
        """Turn the settings that an older `settings_version` saved into today's."""
        return settings

    # For TensorRT.

    def get_capability_interface(self, kind: Any) -> Self:
        return self

    def clone(self) -> Self:
        return type(self)(self.settings)

    def attach_to_context(self, context: Any) -> Self:
        return self.clone()

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        return [input_types[0]] * self.num_outputs

    def supports_format_combination(self, pos: int, in_out: Sequence[Any], num_inputs: int) -> bool:
        asked = in_out[pos].desc
        offered = asked.format == trt.TensorFormat.LINEAR and dtype_name(asked.type) in self.dtypes
        return offered and asked.type == in_out[0].desc.type

    def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
        results = []
        shapes = [[_Extent(builder, each[i]) for i in range(len(each))] for each in inputs]
        for shape in plugin_errors.output_shapes(self, shapes):
            results.append(trt.DimsExprs(len(shape)))
            for axis, extent in enumerate(shape):
                results[-1][axis] = _Extent(builder, extent).expression
        return results

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.check_shapes([tuple(each.desc.dims) for each in inputs])

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        smallest, largest = [tuple(each.min) for each in inputs], [tuple(each.max) for each in inputs]
        return self.workspace_bytes(smallest, largest, dtype_name(inputs[0].desc.type))

    def set_tactic(self, tactic: int) -> None:
        """TensorRT requires this even of a plugin that has no tactics. A subclass with some reads `self.tactic`."""
        self.tactic = tactic

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        self.check_shapes([tuple(each.dims) for each in inputs])

    def enqueue(
        self, input_desc: Any, output_desc: Any, inputs: Any, outputs: Any, workspace: int, stream: int
    ) -> None:
        def tensors(described: Any, pointers: Any) -> list[DeviceTensor]:
            pairs = zip(described, pointers, strict=True)
            return [DeviceTensor(pointer, tuple(each.dims), dtype_name(each.type)) for each, pointer in pairs]

        self.launch(tensors(input_desc, inputs), tensors(output_desc, outputs), workspace, stream)

    def get_fields_to_serialize(self) -> Any:
        data = np.frombuffer(payload.seal(self.settings_version, dataclasses.asdict(self.settings)), np.int8)
        self._saved = [trt.PluginField(_PAYLOAD, data, trt.PluginFieldType.INT8)]  # the collection only points here
        return trt.PluginFieldCollection(self._saved)


class Creator(trt.IPluginCreatorV3One):
    """Creates one `Plugin` class. List an instance in `CREATORS`, in the folder's `plugin.py`."""

    def __init__(self, plugin: type[Plugin]) -> None:
        trt.IPluginCreatorV3One.__init__(self)
        self._plugin = plugin
        self.refusals = (*plugin.refusals, payload.BadPayload)
        self._types = _setting_types(plugin.Settings)
        field_types = {float: trt.PluginFieldType.FLOAT32, str: trt.PluginFieldType.CHAR}
        self._fields = [
            trt.PluginField(name, np.array([]), field_types.get(kind.element, trt.PluginFieldType.INT32))
            for name, kind in self._types.items()
        ]
        self.name = plugin.name
        self.plugin_version = "1"
        self.plugin_namespace = ""
        self.field_names = trt.PluginFieldCollection(self._fields)

    def create_plugin(self, name: str, fields: Any, phase: Any) -> Plugin:
        given = {field.name: np.asarray(field.data) for field in fields}
        if phase == trt.TensorRTPhase.BUILD:
            values = {key: self._types[key].decode(array) for key, array in given.items() if key in self._types}
            for parameter in inspect.signature(self._plugin.Settings).parameters.values():
                if parameter.default is parameter.empty and parameter.name not in values:
                    raise TypeError(f"{self.name} has the setting {parameter.name}, which its converter does not pass")
        elif _PAYLOAD in given:
            values = self._plugin.migrate(*payload.unseal(given[_PAYLOAD].tobytes(), self._plugin.settings_version))
        else:
            raise payload.BadPayload("the payload is missing")
        frozen = {key: tuple(value) if isinstance(value, list) else value for key, value in values.items()}
        return self._plugin(self._plugin.Settings(**frozen))


@dataclass(frozen=True)
class _SettingType:
    element: type
    is_tuple: bool

    def decode(self, array: Any) -> Any:
        """Return the setting's value, from the data of its `PluginField`."""
        if self.element is str:
            return array.tobytes().rstrip(b"\0").decode()
        if self.element is int and (array % 1).any():
            raise TypeError(f"a setting is declared as int, and its converter passes {array.tolist()}")
        return [self.element(item) for item in array.tolist()] if self.is_tuple else self.element(array.item())


def _setting_types(settings: Any) -> dict[str, _SettingType]:
    """Return the type of each field. Annotations are resolved, since they may have been stored as text."""
    hints = typing.get_type_hints(settings)
    setting_types = {}
    for field in dataclasses.fields(settings):
        hint = hints[field.name]
        if typing.get_origin(hint) in (types.UnionType, typing.Union):
            options = set(typing.get_args(hint)) - {types.NoneType}
            hint = options.pop() if len(options) == 1 else hint
        is_tuple = (typing.get_origin(hint) or hint) in (tuple, list, Sequence)
        elements = (set(typing.get_args(hint)) - {...} or {int}) if is_tuple else {hint}
        element = float if elements == {int, float} else elements.pop()
        if element not in ((int, bool, float) if is_tuple else (int, bool, float, str)):
            allowed = "int, bool, float, str, or a tuple of numbers"
            raise BadInput(f"the setting {field.name} of {settings.__name__} is {hint}, and must be {allowed}")
        setting_types[field.name] = _SettingType(element, is_tuple)
    return setting_types


class _Extent:
    """One of TensorRT's shape expressions, with the arithmetic of an integer."""

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder = builder
        value = value.expression if isinstance(value, _Extent) else value
        self.expression: Any = builder.constant(value) if isinstance(value, int) else value

    def _apply(self, operation: str, left: Any, right: Any) -> "_Extent":
        operands = [_Extent(self._builder, each).expression for each in (left, right)]
        return _Extent(self._builder, self._builder.operation(getattr(trt.DimensionOperation, operation), *operands))

    def __add__(self, other: Any) -> "_Extent":
        return self._apply("SUM", self, other)

    def __mul__(self, other: Any) -> "_Extent":
        return self._apply("PROD", self, other)

    def __sub__(self, other: Any) -> "_Extent":
        return self._apply("SUB", self, other)

    def __rsub__(self, other: Any) -> "_Extent":
        return self._apply("SUB", other, self)

    def __floordiv__(self, other: Any) -> "_Extent":
        return self._apply("FLOOR_DIV", self, other)

    __radd__, __rmul__ = __add__, __mul__
