"""The rules that need no GPU."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import onnx

from conformance.errors import Crash, Finding, InvalidProgram
from conformance.plugin.contract import Broken, NothingToTry, try_rules
from conformance.plugin.contract.shapes import start
from conformance.precision import Shape
from conformance.runtime import host, plugin_errors, plugin_interface
from conformance.runtime.build import Piece, Walk
from conformance.runtime.compiled.plugin import UNTRIED, has_gpu
from conformance.runtime.host import Span
from conformance.runtime.plan import Payload

_REFUSALS = (plugin_errors.PluginRefusal, InvalidProgram)
_FLOATS = ("float32", "float16", "bfloat16")


def broken_rules(converted: bytes, inputs: Mapping[str, Span], bad_shapes: Mapping[str, Shape]) -> list[str]:
    """Try the rules on each plugin of the graph. With `bad_shapes` of the graph's inputs, try only `refuses-shapes`."""
    model = onnx.load_from_string(converted)
    require_plugin(model)
    walk = Walk(model, inputs)
    untried: list[NothingToTry] = []
    nodes = 0
    UNTRIED.clear()
    for node in (part for part in walk.parts(hosted=True) if not isinstance(part, Piece)):
        nodes += 1
        rules = _Rules(model, node, walk, bad_shapes)
        try:
            # The other rules could not even be tried on a plugin that TensorRT cannot call.
            broken = try_rules([rules.required_methods]) or try_rules([rules.return_types])
            broken = broken or try_rules([rules.new_process])
            if broken := broken or try_rules([rules.refuses_shapes] if bad_shapes else rules.for_valid_case()):
                return broken
        except NothingToTry as reason:
            untried.append(reason)
    # Invalid shapes need to reach only one of the graph's plugins.
    if untried and (not bad_shapes or len(untried) == nodes):
        raise untried[0]
    if UNTRIED and not bad_shapes:
        raise NothingToTry(f"the plugin's {' and '.join(sorted(UNTRIED))} failed, which may be for want of a GPU")
    return []


def start_compiled_plugins(converted: bytes, inputs: Mapping[str, Span]) -> None:
    """Raise `PluginRefusal` if one of the graph's compiled plugins refuses its fields or its optimal shapes."""
    walk = Walk(onnx.load_from_string(converted), inputs)
    for node in (part for part in walk.parts(hosted=True) if not isinstance(part, Piece) and host.is_compiled(part)):
        spans = [walk.spans[name] for name in node.input]
        if status := start(host.from_node(node), [span.dtype for span in spans], [span.shapes[1] for span in spans]):
            if not has_gpu():
                raise _cannot_tell(status)
            raise plugin_errors.PluginRefusal(f"{node.op_type}'s enqueue returned {status}")


def _cannot_tell(status: int) -> NothingToTry:
    return NothingToTry(f"only a GPU can show whether enqueue refuses: without one, it returns {status} anyway")


def require_plugin(model: onnx.ModelProto) -> None:
    if not any(map(host.is_plugin, model.graph.node)):
        raise Finding("error", "the case is on the plugin route, but its graph has no plugin")


class _Rules:
    def __init__(
        self, model: onnx.ModelProto, node: onnx.NodeProto, walk: Walk, bad_shapes: Mapping[str, Shape]
    ) -> None:
        self._model = model
        self._node = node
        self._spans = walk.spans
        self._bad_shapes = bad_shapes
        self._inputs = [walk.spans[name] for name in node.input]
        self._wanted = [walk.types[name] for name in node.output]
        self._plugin = host.from_node(node)
        self._is_compiled = host.is_compiled(node)

    def for_valid_case(self) -> list[Callable[[], None]]:
        checks = [self.offers_dtype, self.output_dtype, self.constrains_outputs]
        if host.runs_in_engine(self._node):  # only TensorRT itself can call `get_output_shapes`
            checks.append(self.shape_functions)
        return [*checks, self.round_trip, self.clone, self.damaged_payload]  # the last is the likeliest to abort

    def required_methods(self) -> None:
        if self._is_compiled:  # the compiler has seen to that
            return
        if missing := plugin_interface.missing_methods(self._plugin):
            raise Broken(f"it lacks {', '.join(missing)}")

    def return_types(self) -> None:
        """Make the calls of a build and a load. A refusal of the dtype or of the payload belongs to another rule."""
        try:
            payload = host.configure(self._node, self._spans)[1].payload
        except Finding as finding:
            if finding.symptom == "dtype":
                return
            raise
        with contextlib.suppress(*_REFUSALS, plugin_errors.NoCreator):
            host.attach(host.from_payload(payload))

    def offers_dtype(self) -> None:
        spans = self._all_spans()
        for position, span in enumerate(spans):
            if not self._offers(position, spans):
                raise Broken(f"it refuses {span.dtype} at position {position}")

    def output_dtype(self) -> None:
        given = [span.dtype for span in self._inputs]
        if (found := host.output_dtypes(self._plugin, given)) != self._wanted:
            raise Broken(f"given {given[0]}, it outputs {', '.join(found)}")

    def constrains_outputs(self) -> None:
        spans = self._all_spans()
        for position in range(len(self._inputs), len(spans)):
            for other in (each for each in _FLOATS if each != spans[position].dtype):
                if self._offers(
                    position, [*spans[:position], Span(other, spans[position].shapes), *spans[position + 1 :]]
                ):
                    raise Broken(f"with {spans[0].dtype} inputs, output {position - len(self._inputs)} may be {other}")

    def shape_functions(self) -> None:
        alone = Piece(self._model, [self._node], dict(zip(self._node.output, self._wanted, strict=True)))
        theirs = [span.shapes for span in alone.output_spans(self._spans).values()]
        if (ours := [span.shapes for span in host.output_spans(self._plugin, self._inputs)]) != theirs:
            raise Broken(f"output_shapes gives {ours}, and get_output_shapes gives {theirs}")

    def refuses_shapes(self) -> None:
        """Give the record's invalid shapes to those inputs of the plugin that the valid ones reach unchanged."""
        valid = shapes = [span.shapes[1] for span in self._inputs]
        for name, bad in self._bad_shapes.items():
            fed = self._fed_by(name)
            reached = [
                each in fed and self._spans[each].shapes == self._spans[name].shapes for each in self._node.input
            ]
            shapes = [tuple(bad) if hit else shape for hit, shape in zip(reached, shapes, strict=True)]
        if shapes == valid:
            raise NothingToTry("refuses-shapes was not tried: no invalid shape reaches the plugin unchanged")
        if not (self._compiled_refuses if self._is_compiled else self._python_refuses)(valid, shapes):
            raise Broken(f"it accepts inputs of shapes {shapes}")

    def new_process(self) -> None:
        """A plan names the creator by what the plugin says of itself. The rest of the rule needs another process."""
        with contextlib.suppress(*_REFUSALS):
            host.from_payload(self._payload())

    def round_trip(self) -> None:
        host.check_round_trips(self._payload())

    def damaged_payload(self) -> None:
        payload = self._payload()
        host.from_payload(payload)  # a creator that refuses everything must not pass
        if not any(data for _, _, data in payload.fields):
            raise NothingToTry(f"damaged-payload was not tried: {payload.name} saves no fields")
        for damage, fields in _damaged(payload):
            try:
                host.from_payload(dataclasses.replace(payload, fields=fields))
            except _REFUSALS:
                continue
            except Exception as error:
                raise Broken(f"it crashes with {damage}: {Crash.from_exception(error)}") from error
            # TensorRT asks for no checksum. A C++ plugin may load with other settings, as long as it does not crash.
            if not (self._is_compiled and "altered" in damage):
                raise Broken(f"it loads with {damage}")

    def clone(self) -> None:
        for method, original, make_copy in (
            ("clone", self._to_save(), host.clone),
            ("attach_to_context", host.from_payload(self._payload()), host.attach),
        ):
            copy = make_copy(original)
            if copy is original:
                raise Broken(f"{method} returns the plugin itself")
            saved = host.to_payload(original)
            if host.to_payload(copy) != saved:
                raise Broken(f"what {method} returns saves other fields than the plugin does")
            host.release(original)
            if host.to_payload(copy) != saved:
                raise Broken(f"what {method} returns saves other fields once its original is destroyed")

    def _python_refuses(self, valid: list[Shape], invalid: list[Shape]) -> bool:
        loaded = host.attach(host.from_payload(self._payload()))
        self._change_shapes(loaded, valid)  # a plugin that refuses everything must not pass
        try:
            self._change_shapes(loaded, invalid)
        except _REFUSALS:
            return True
        return False

    def _compiled_refuses(self, valid: list[Shape], invalid: list[Shape]) -> bool:
        dtypes = [span.dtype for span in self._inputs]
        usual = start(self._plugin, dtypes, valid)
        if usual and has_gpu():
            raise Broken(f"enqueue returns {usual} for the valid shapes {valid}")
        try:
            status = start(self._plugin, dtypes, invalid)
        except _REFUSALS:
            return True
        if status and status == usual:
            raise _cannot_tell(status)
        return status != 0

    def _change_shapes(self, plugin: Any, shapes: list[Shape]) -> None:
        inputs = [host.describe(span.dtype, shape) for span, shape in zip(self._inputs, shapes, strict=True)]
        output_shapes = host.output_shapes(plugin, shapes)
        outputs = [host.describe(dtype, shape) for dtype, shape in zip(self._wanted, output_shapes, strict=True)]
        host.change_shapes(plugin, inputs, outputs)

    def _payload(self) -> Payload:
        return host.to_payload(self._to_save() if self._is_compiled else self._plugin)

    def _to_save(self) -> Any:
        """Return a new plugin. A compiled one is configured first, since its members may hold garbage until then."""
        if self._is_compiled:
            with contextlib.suppress(Finding):  # another rule reports that
                return host.configure(self._node, self._spans)[0]
        return host.from_node(self._node)

    def _outputs(self) -> list[Span]:
        found = host.output_spans(self._plugin, self._inputs)
        return [Span(dtype, span.shapes) for dtype, span in zip(self._wanted, found, strict=True)]

    def _all_spans(self) -> list[Span]:
        return self._inputs + self._outputs()

    def _offers(self, position: int, spans: list[Span]) -> bool:
        return host.supports_format(self._plugin, position, spans, ["LINEAR"] * len(spans), len(self._inputs))

    def _fed_by(self, name: str) -> set[str]:
        """Return the tensor `name`, and all tensors that are computed from it."""
        fed = {name}
        for node in self._model.graph.node:
            fed.update(node.output if fed.intersection(node.input) else ())
        return fed


def _damaged(payload: Payload) -> Iterator[tuple[str, list[tuple[str, str, bytes]]]]:
    for index, (name, kind, data) in enumerate(payload.fields):
        size = plugin_interface.FIELD_BYTES[kind]  # a field holds whole elements
        cuts = {"cut to half": len(data) // 2, "cut by 8 bytes": max(len(data) - 8, 0)} if data else {}
        changes = {damage: data[: length - length % size] for damage, length in cuts.items()}
        for at in sorted({*range(0, len(data), 1 + len(data) // 64), len(data) - 1} - {-1}):
            changes[f"altered at byte {at}"] = data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
        for damage, changed in changes.items():
            yield (
                f"its field {name!r} {damage}",
                [*payload.fields[:index], (name, kind, changed), *payload.fields[index + 1 :]],
            )
