"""Stands for a compiled plugin or its creator in Python, with the methods that `runtime/host.py` calls."""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence
from ctypes import POINTER, byref, c_int, c_int32, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, Self

from conformance.errors import FatalError, NotRun, Unsupported
from conformance.precision import Shape
from conformance.runtime import cuda, driver, plugin_errors, shape_expressions
from conformance.runtime.bindings import trt
from conformance.runtime.compiled import native
from conformance.runtime.plugin_errors import PluginRefusal
from conformance.runtime.plugin_interface import FIELD_BYTES, Compiled, InterfaceError
from conformance.runtime.shape_expressions import Expression
from conformance.system import serving

Field = tuple[str, str, bytes]

UNTRIED: set[str] = set()
"""The methods that failed only because there is no GPU, and were skipped. The contract kit reports and clears them."""

_V2_DYNAMIC_EXT = 3
_CONSTANT, _INPUT_EXTENT, _SIZE_TENSOR = -1, -2, -3
_LARGEST_WORKSPACE = 2**48


@cache
def has_gpu() -> bool:
    with contextlib.suppress(NotRun):
        return bool(driver.gpus())
    return False


class _Call:
    """Notes what a library prints and logs from now on, to say why one of its methods failed."""

    def __init__(self, owner: str, method: str) -> None:
        self._name = f"{owner}'s {method}"
        self._printed = serving.printed_so_far()
        self._errors = native.host().logged_errors()

    @property
    def logged_an_error(self) -> bool:
        return native.host().logged_errors() > self._errors

    def failure(self, how: str) -> Exception:
        said = " ".join(serving.printed_in_this_call(self._printed).split())[-400:]
        if not has_gpu() and plugin_errors.NEEDS_GPU.search(said):
            return NotRun(f"{self._name} needs a GPU: {said}")
        return PluginRefusal(f"{self._name} {how}" + (f": {said}" if said else ""))

    def check(self, status: int) -> None:
        if status == native.MISSING_CAPABILITY:
            raise InterfaceError(f"{self._name} cannot be called: getCapabilityInterface returned null")
        if status == native.WROTE_PAST_ITS_SIZE:
            raise InterfaceError(f"{self._name} wrote more bytes than getSerializationSize returned")
        if status:
            raise self.failure(f"returned {status}")


class CompiledCreator(Compiled):
    def __init__(self, address: int, library: Path, namespace: bytes | None = None) -> None:
        """`namespace` is the one under which the creator registered itself, if it did."""
        host = native.host()
        self.pointer, self.library = c_void_p(address), library
        self.is_v2 = host.creator_kind(self.pointer) == b"PLUGIN CREATOR_V1"
        name, version, own_namespace = (host.creator_identity(self.pointer, part) or b"" for part in range(3))
        self.name, self.plugin_version = name.decode(errors="replace"), version.decode(errors="replace")
        self._namespace = own_namespace if namespace is None else namespace
        self.plugin_namespace = self._namespace.decode(errors="replace")
        self.in_engine = False
        """Whether TensorRT has the creator too, and can run its plugins."""

    @property
    def declared_fields(self) -> list[str]:
        declared = native.host().creator_fields(self.pointer)
        return (
            [field.name.decode() for field in declared.contents.fields[: declared.contents.count]] if declared else []
        )

    def create(self, name: str, fields: Sequence[Field], phase: Any) -> "CompiledPlugin":
        host = native.host()
        if has_gpu():
            cuda.stream()  # makes the context current
        data = [ctypes.create_string_buffer(content, len(content) + 64) for _, _, content in fields]
        described = [
            native.Field(field.encode(), ctypes.addressof(buffer), int(getattr(trt.PluginFieldType, kind)), length)
            for (field, kind, content), buffer in zip(fields, data, strict=True)
            for length in [len(content) // FIELD_BYTES[kind]]
        ]
        collection = native.FieldCollection(len(fields), native.array(native.Field, described))
        is_loading = self.is_v2 and phase == trt.TensorRTPhase.RUNTIME
        call = _Call(self.name, "deserializePlugin" if is_loading else "createPlugin")
        create = host.create_v2 if self.is_v2 else host.create_v3
        address = create(self.pointer, name.encode(), byref(collection), int(phase))
        if not address:
            raise call.failure("returned null")
        if self.is_v2:
            self._check_interface(host.version_of_v2(c_void_p(address)))
            address = host.adopt_v2(c_void_p(address), self._namespace)
        return CompiledPlugin(self, _Handle(address, data))

    def _check_interface(self, version: int) -> None:
        """The methods of IPluginV2 are in another order in each major version, so a call would go astray."""
        own, hosts = native.dotted(version & 0xFFFFFF), native.dotted(native.host().header_version())
        if own.partition(".")[0] != hosts.partition(".")[0]:
            raise FatalError(
                f"{self.library} was built for TensorRT {own}, and the headers in use are those of {hosts}: "
                "set TENSORRT_INCLUDE to the library's own headers"
            )
        if version >> 24 != _V2_DYNAMIC_EXT:
            raise FatalError(f"{self.name} in {self.library} is neither an IPluginV3 nor an IPluginV2DynamicExt")


class _Handle:
    """Owns one of the host's plugin objects, and whatever must outlive it."""

    def __init__(self, address: int, needs: object) -> None:
        self.pointer, self.needs = c_void_p(address), needs
        self._destroy = native.host().plugin_destroy

    def __del__(self) -> None:
        self._destroy(self.pointer)


class CompiledPlugin(Compiled):
    def __init__(self, creator: CompiledCreator, handle: _Handle) -> None:
        self._creator, self._handle, self._host = creator, handle, native.host()
        self._pointer, self.is_v2 = handle.pointer, creator.is_v2
        self.plugin_name, self.plugin_version, self.plugin_namespace = (
            None if text is None else text.decode(errors="replace")
            for text in (self._host.plugin_identity(self._pointer, part) for part in range(3))
        )

    def get_capability_interface(self, kind: Any) -> Self:
        return self

    def clone(self) -> "CompiledPlugin":
        call = self._call("clone")
        return self._copy(self._host.plugin_clone(self._pointer), call, self._handle.needs)

    def saved_fields(self) -> list[Field]:
        saved = POINTER(native.FieldCollection)()
        self._call("getFieldsToSerialize", "serialize").check(self._host.plugin_save(self._pointer, byref(saved)))
        fields = []
        for field in saved.contents.fields[: saved.contents.count]:
            name, kind = (field.name or b"").decode(), trt.PluginFieldType(field.type).name
            if kind not in FIELD_BYTES:
                raise Unsupported(f"{self._creator.name} saves its field {name} as {kind}, which the host cannot copy")
            if field.length < 0 or (field.length and not field.data):
                raise InterfaceError(f"{self._creator.name} saves its field {name} with no data")
            fields.append((name, kind, ctypes.string_at(field.data, field.length * FIELD_BYTES[kind])))
        return fields

    # The build phase.

    @property
    def num_outputs(self) -> int:
        count = self._host.plugin_outputs(self._pointer)
        self._call("getNbOutputs").check(min(count, 0))
        return count

    def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
        given, returned = native.array(c_int32, list(map(int, input_types))), (c_int32 * self.num_outputs)()
        call = self._call("getOutputDataTypes", "getOutputDataType")
        call.check(self._host.plugin_output_types(self._pointer, given, len(given), returned))
        return list(map(trt.DataType, returned))

    def get_output_shapes(self, extents: Sequence[Shape]) -> list[list[Expression]]:
        """Return the expressions for inputs with these extents, which are -1 where they vary."""
        given = native.array(native.Dims, list(map(native.Dims.of, extents)))
        returned, nodes = (native.Dims * self.num_outputs)(), POINTER(native.Node)()
        call = self._call("getOutputShapes", "getOutputDimensions")
        call.check(self._host.plugin_output_shapes(self._pointer, given, len(given), returned, byref(nodes)))

        def expression(number: int) -> Expression:
            if number < 0:
                raise call.failure("left an extent unset")
            node = nodes[number]
            if node.kind == _SIZE_TENSOR:
                raise Unsupported(f"the output shapes of {self._creator.name} depend on the data: it cannot be hosted")
            if node.kind == _CONSTANT:
                return node.first
            if node.kind == _INPUT_EXTENT:
                return ["extent", node.first, node.second]
            return [list(shape_expressions.OPERATIONS)[node.kind], expression(node.first), expression(node.second)]

        if not all(0 <= output.rank <= native.MOST_AXES for output in returned):
            raise call.failure("gave no shape")
        return [list(map(expression, output.extents[: output.rank])) for output in returned]

    def output_shapes(self, shapes: Sequence[Shape]) -> list[Shape]:
        return shape_expressions.evaluate(self.get_output_shapes(shapes), shapes)

    def supports_format_combination(self, position: int, tensors: Sequence[Any], inputs: int) -> bool:
        return bool(self._host.plugin_supports(self._pointer, position, *_ranges(tensors[:inputs], tensors[inputs:])))

    def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        with self._may_refuse("configurePlugin") as call:
            call.check(self._host.plugin_configure(self._pointer, *_ranges(inputs, outputs)))

    def get_workspace_size(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> int:
        size = self._host.plugin_workspace(self._pointer, *_ranges(inputs, outputs))
        if size >= _LARGEST_WORKSPACE:
            raise InterfaceError(f"getWorkspaceSize returned {size:,}; did it multiply by an extent of -1?")
        return size

    def get_valid_tactics(self) -> list[int]:
        tactics, count = POINTER(c_int32)(), c_int()
        self._call("getValidTactics").check(self._host.plugin_tactics(self._pointer, byref(tactics), byref(count)))
        return tactics[: count.value]

    # The runtime phase.

    def attach_to_context(self, context: None) -> "CompiledPlugin":
        """As in TensorRT, this plugin then lives as long as the attached one, which may share its weights."""
        call = self._call("initialize")
        if status := self._host.plugin_initialize(self._pointer):
            if has_gpu():
                call.check(status)
            UNTRIED.add("initialize")
        call = self._call("attachToContext", "clone")
        address = self._host.plugin_attach(self._pointer)
        if not address and not has_gpu():  # it may have needed cuBLAS
            UNTRIED.add("attachToContext")
            address = self._host.plugin_clone(self._pointer)
        return self._copy(address, call, self._handle)

    def set_tactic(self, tactic: int) -> None:
        if status := self._host.plugin_set_tactic(self._pointer, tactic):
            self._call("setTactic").check(status)

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        with self._may_refuse("onShapeChange", "configurePlugin") as call:
            call.check(
                self._host.plugin_change_shapes(self._pointer, _exact(inputs, outputs), len(inputs), len(outputs))
            )

    def enqueue(self, *arguments: Any) -> None:
        call = self._call("enqueue")
        call.check(self.enqueue_status(*arguments))

    def enqueue_status(
        self, input_desc: Any, output_desc: Any, inputs: Any, outputs: Any, workspace: int, stream: int
    ) -> int:
        tensors, pointers = _exact(input_desc, output_desc), native.array(c_void_p, [*inputs, *outputs])
        return self._host.plugin_enqueue(
            self._pointer, tensors, len(inputs), pointers, c_void_p(workspace), c_void_p(stream)
        )

    def _call(self, method: str, in_v2: str | None = None) -> _Call:
        return _Call(self._creator.name, in_v2 if self._creator.is_v2 and in_v2 else method)

    @contextlib.contextmanager
    def _may_refuse(self, method: str, in_v2: str | None = None) -> Iterator[_Call]:
        """IPluginV2's `configurePlugin` returns nothing, so it can refuse only by logging an error."""
        call = self._call(method, in_v2)
        yield call
        if self._creator.is_v2 and call.logged_an_error:
            raise call.failure("logged an error")

    def _copy(self, address: int | None, call: _Call, needs: object) -> "CompiledPlugin":
        if not address:
            raise call.failure("returned null")
        if self._host.plugin_address(c_void_p(address)) == self._host.plugin_address(self._pointer):
            return self  # which breaks the rule `clone`. The host's second object is left, or both would delete it.
        return CompiledPlugin(self._creator, _Handle(address, needs))


def _ranges(inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[Any, int, int]:
    tensors = [native.DynamicTensorDesc.of(each) for each in (*inputs, *outputs)]
    return native.array(native.DynamicTensorDesc, tensors), len(inputs), len(outputs)


def _exact(inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
    return native.array(native.TensorDesc, [native.TensorDesc.of(each) for each in (*inputs, *outputs)])
