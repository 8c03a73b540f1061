"""Everything after `convert`, for targets that go through ONNX."""

from collections.abc import Mapping, Sequence
from typing import Any

from conformance.errors import Finding
from conformance.precision import Array, Shape
from conformance.targets.base import Built, Feeds, Loaded, Source, Target


class OnnxTarget(Target):
    """A subclass's `convert` returns a serialized ONNX model whose inputs have Paddle's names."""

    def evaluate(self, converted: bytes, runs: Sequence[Feeds]) -> tuple[list[list[Array]], list[str]]:
        from conformance.targets.onnx_cpu import evaluate

        return evaluate(converted, runs)

    def build(self, converted: bytes, source: Source) -> Built:
        import onnx

        from conformance.runtime import host
        from conformance.runtime.bindings import EDITION
        from conformance.runtime.build import build

        self._register()
        model = onnx.load_from_string(converted)
        for each in model.graph.input:
            declared = onnx.helper.tensor_dtype_to_np_dtype(each.type.tensor_type.elem_type).name
            if declared != source.dtypes.get(each.name, declared):
                raise Finding("dtype", f"the graph takes {each.name} as {declared}, not {source.dtypes[each.name]}")
        plugins = list(filter(host.is_plugin, model.graph.node))
        if source.route == "plugin" and not plugins:
            raise Finding("error", "the case is on the plugin route, but its graph has no plugin")
        hosted = self.hosted or not EDITION.takes_plugins
        plan, dtypes = build(model, _spans(source), source.precision.name == "tf32", hosted)
        execution = ("hosted" if hosted else "in-engine") if plugins else None
        return Built(plan.pack(), plan.size, dtypes, execution, [host.to_payload(host.from_node(n)) for n in plugins])

    def check_payloads(self, payloads: Sequence[Any]) -> None:
        from conformance.runtime import host

        self._register()
        for payload in payloads:
            host.check_round_trips(payload)

    def broken_rules(self, converted: bytes, source: Source, bad_shapes: Mapping[str, Shape]) -> list[str]:
        from conformance.contract import on_cpu

        self._register()
        return on_cpu.broken_rules(converted, _spans(source), bad_shapes)

    def broken_rules_on_gpu(self, converted: bytes, source: Source, runs: Sequence[Feeds]) -> list[str]:
        from conformance.contract import on_gpu

        self._register()
        return on_gpu.broken_rules(converted, _spans(source), runs)

    def load(self, saved: bytes) -> Loaded:
        from conformance.runtime.plan import Plan
        from conformance.runtime.runner import Runner

        self._register()
        return Runner(Plan.unpack(saved))

    def _register(self) -> None:
        from conformance.runtime import host

        for folder in self.folders:
            host.register(folder)


def _spans(source: Source) -> dict[str, Any]:
    from conformance.runtime.host import Span

    return {name: Span(dtype, source.shapes[name]) for name, dtype in source.dtypes.items()}
