"""Everything after `convert`, for targets that go through ONNX."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from conformance import __version__
from conformance.errors import Finding, NotRun
from conformance.onnx_tools import padded
from conformance.precision import Array, Precision, Shape, is_float
from conformance.program import keeping
from conformance.runtime.cache import EngineCache, platform
from conformance.runtime.inspector import from_inspector, in_eight_bits
from conformance.runtime.plan import EngineStep, Plan
from conformance.runtime.tactics import TimingCache, digest
from conformance.system import paths
from conformance.targets import plugin_loading
from conformance.targets.base import Built, Feeds, Kernels, Loaded, Source, Target


class OnnxTarget(Target):
    """A target whose `convert` returns a serialized ONNX model, with Paddle's names for the inputs.

    It implements `build`, `load` and most of the optional protocols.
    """

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        from conformance.targets.onnx_cpu import evaluate

        return evaluate(converted, runs)

    def opened(self, converted: bytes) -> Callable[[Feeds], list[Array]]:
        from conformance.targets.onnx_cpu import opened

        return opened(converted)[0]

    def as_onnx(self, converted: bytes, on_cpu: bool) -> Any:
        import onnx

        from conformance.onnx_tools.subgraphs import is_plugin
        from conformance.targets import onnx_cpu

        model = onnx.load_from_string(converted)
        if on_cpu:
            with contextlib.suppress(Finding):  # an invalid graph is its own reproduction
                return onnx_cpu.runnable(converted)[0]
        elif any(map(is_plugin, model.graph.node)):
            from conformance.runtime import host

            self._register()
            if not all(map(host.is_compiled, filter(host.is_plugin, model.graph.node))):
                raise NotRun("its plugin is written in Python")
        return with_ends_in(model, "bfloat16", "float32")  # Polygraphy's files hold no bf16

    def transposes(self, converted: bytes) -> int | None:
        import onnx

        return sum(node.op_type == "Transpose" for node in onnx.load_from_string(converted).graph.node)

    def computes_in(self, converted: bytes, dtype: str) -> bool:
        import onnx

        from conformance.targets import onnx_precision

        return onnx_precision.computes_in(onnx.load_from_string(converted), dtype)

    def build(self, converted: bytes, source: Source) -> Built:
        import onnx

        from conformance.onnx_tools import barriers
        from conformance.runtime import host
        from conformance.runtime.bindings import EDITION
        from conformance.runtime.build import Tuning, build
        from conformance.runtime.runner import inspected

        self._register()
        model = barriers.added(onnx.load_from_string(converted), self.barriers)
        plugins = list(filter(host.is_plugin, model.graph.node))
        _check_dtypes(model, plugins, source)
        hosted = self.hosted or not all(map(host.runs_in_engine, plugins)) or "engine_op" in source.marks
        cache = EngineCache(self.engine_cache) if self.engine_cache else None
        tuning = Tuning(self.max_workspace << 20, self._timings(source)) if EDITION.times_tactics else None
        is_tf32 = source.precision.name == "tf32"
        spans, half = _spans(source), self._half_behind_fp32(source.precision)
        if half:
            model = with_ends_in(model, half, "float32")
            spans = {
                name: replace(span, dtype="float32") if span.dtype == half else span for name, span in spans.items()
            }
        detail: Any = "tensors" if source.debug_tensors else "layers" if source.inspect else None
        plan, results = build(model, spans, is_tf32, hosted, cache, tuning, detail)
        dtypes = [span.dtype for span in results]
        is_padded = any(name.endswith(padded.COUNT) for name in plan.outputs)
        if half:
            plan, dtypes = replace(plan, half=half), [half if dtype == "float32" else dtype for dtype in dtypes]
        hits = cache.hits if cache else 0
        if tuning and not hits:
            tuning.cache.save(self._timed_graph(converted, source))
        descriptions = inspected(plan) if tuning or source.inspect else []
        return Built(
            plan.pack(),
            plan.size,
            dtypes,
            output_shapes=() if is_padded else [span.shapes[1] for span in results],
            execution=("hosted" if hosted else "in-engine") if plugins else None,
            payloads=_payloads(model, plugins, spans),
            engines=[hashlib.sha256(step.engine).hexdigest() for step in plan.steps if isinstance(step, EngineStep)],
            cache_hits=hits,
            tactics=[tactic for each in descriptions for tactic in from_inspector(each)],
            in_eight_bits=[answer for each in descriptions for answer in in_eight_bits(each)],
        )

    def for_deployment(self, converted: bytes, precision: Precision) -> Any:
        """Return the ONNX model as it is handed over.

        TensorRT's parser tells function bodies apart by name alone. Without a plugin's library, it would give each node
        of that plugin the first one's body. So bodies that differ are left out, and the parser asks for the library.
        """
        import onnx

        from conformance.onnx_tools import barriers

        model = barriers.added(onnx.load_from_string(converted), self.barriers)
        if half := self._half_behind_fp32(precision):
            model = with_ends_in(model, half, "float32")
        model.producer_name, model.producer_version = "paddle-trt-conformance", __version__
        bodies: dict[str, set[bytes]] = {}
        for function in model.functions:
            bodies.setdefault(function.name, set()).add(b"".join(node.SerializeToString() for node in function.node))
        kept = [function for function in model.functions if len(bodies[function.name]) == 1]
        functions = onnx.ModelProto(functions=kept).functions
        del model.functions[:]
        model.functions.extend(functions)
        return model

    def has_fp32_ends(self) -> bool:
        return self.io_dtype == "fp32"

    def _half_behind_fp32(self, precision: Precision) -> str | None:
        return precision.storage if precision.storage != "float32" and self.has_fp32_ends() else None

    def has_timings(self, converted: bytes, source: Source) -> bool:
        if source.route == "plugin" and not self.hosted:  # TensorRT may time a plugin's tactics in every build
            return False
        return self._timed_graph(converted, source) in self._timings(source).graphs

    def compile_kernels(self, converted: bytes, source: Source) -> list[str]:
        from conformance.plugin import compile_only

        self._register()
        return compile_only.compile_kernels(converted, _spans(source))

    def check_payloads(self, payloads: Sequence[Any]) -> None:
        from conformance.runtime import host

        self._register()
        for payload in payloads:
            host.check_round_trips(payload)

    def broken_rules(self, converted: bytes, source: Source, bad_shapes: Mapping[str, Shape]) -> list[str]:
        from conformance.plugin.contract import on_cpu

        self._register()
        return on_cpu.broken_rules(converted, _spans(source), bad_shapes)

    def broken_rules_on_gpu(self, converted: bytes, source: Source, runs: Sequence[Feeds]) -> list[str]:
        from conformance.plugin.contract import on_gpu

        self._register()
        return on_gpu.broken_rules(converted, _spans(source), runs)

    def start_plugins(self, converted: bytes, source: Source) -> None:
        from conformance.plugin.contract import on_cpu

        self._register()
        on_cpu.start_compiled_plugins(converted, _spans(source))

    def load(self, saved: bytes) -> Loaded:
        return self.load_with(saved, None)

    def load_with(self, saved: bytes, kernels: Kernels | None) -> Loaded:
        from conformance.runtime.runner import Runner

        self._register()
        return Runner(Plan.unpack(saved), kernels)

    def compiled(self, loaded: Any) -> Kernels:
        return loaded.compiled()

    def _timings(self, source: Source) -> TimingCache:
        """Key the cache on Paddle's program, so that the layers which a converter's edit leaves alone keep theirs."""
        folder = self.timing_cache or paths.cache("timings")
        key = self.name, source.program, source.precision.name, source.route, self.max_workspace, platform()
        return TimingCache.open(folder, *key)

    def _timed_graph(self, converted: bytes, source: Source) -> str:
        return digest(converted, dict(source.shapes), self.hosted, *self.barriers)

    def _register(self) -> None:
        plugin_loading.register(self)


def with_ends_in(model: Any, old: str, new: str) -> Any:
    """Add casts to the ONNX model, so that its inputs and outputs of the dtype `old` have the dtype `new`."""
    from onnx.helper import make_node

    from conformance.onnx_tools import subgraphs
    from conformance.onnx_tools.tensors import onnx_type

    graph = model.graph
    taken = {name for each in subgraphs.every_graph(graph) for node in each.node for name in node.output}
    for is_input, info in [*((True, each) for each in graph.input), *((False, each) for each in graph.output)]:
        if info.type.tensor_type.elem_type == onnx_type(old):
            info.type.tensor_type.elem_type, inner = onnx_type(new), f"{info.name}/{old}"
            while inner in taken:  # the graph may come from a file that was given such casts before
                inner += "'"
            outer = info.name
            subgraphs.rename(graph, {outer: inner})
            info.name = outer
            if is_input:
                graph.node.insert(0, make_node("Cast", [info.name], [inner], to=onnx_type(old)))
            else:
                graph.node.append(make_node("Cast", [inner], [info.name], to=onnx_type(new)))
    return model


def _check_dtypes(model: Any, plugins: Sequence[Any], source: Source) -> None:
    """Raise unless the graph's inputs, and the float inputs of its plugin nodes, have the case's dtypes."""
    from conformance.onnx_tools.tensors import dtype_of
    from conformance.runtime.build import declared_types

    for graph_input in model.graph.input:
        name, declared = graph_input.name, dtype_of(graph_input.type.tensor_type.elem_type)
        if declared != source.dtypes.get(name, declared):
            raise Finding("dtype", f"the graph takes {name} as {declared}, not {source.dtypes[name]}")
    if source.route == "plugin" and not plugins and "model" not in source.marks:
        raise Finding("error", "the case is on the plugin route, but its graph has no plugin")
    if keeping.kept_names(source.program):
        return
    types = declared_types(model)
    for node in plugins:  # an fp32 plugin between two casts would pass every other check
        if (given := types[node.input[0]]) != source.precision.storage and is_float(given):
            raise Finding("dtype", f"{node.op_type} is given {given}, not {source.precision.storage}")


def _payloads(model: Any, nodes: Sequence[Any], spans: Mapping[str, Any]) -> list[Any]:
    """Return what each plugin saves. A C++ plugin may have members that hold garbage until it is configured."""
    from conformance.runtime import host
    from conformance.runtime.build import Piece, Walk

    if not all(map(host.can_call, nodes)):
        return []
    if not any(map(host.is_compiled, nodes)):
        return [host.to_payload(host.from_node(node)) for node in nodes]
    walk = Walk(model, spans)
    parts = walk.parts(hosted=True)
    return [host.configure(part, walk.spans)[1].payload for part in parts if not isinstance(part, Piece)]


def _spans(source: Source) -> dict[str, Any]:
    from conformance.runtime.host import Span

    return {
        name: Span(dtype, source.shapes[name], source.values.get(name, ())) for name, dtype in source.dtypes.items()
    }
