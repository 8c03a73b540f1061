"""A target for tests, whose engine is its graph in ONNX Runtime. It fuses each ReLU into the node before it."""

import dataclasses
import json
import os

import onnx

from conformance.runtime.inspector import fused_layers
from conformance.targets import builtin, onnx_cpu, onnx_steps


class Engine:
    device_bytes, kernel_dtypes = 0, frozenset()

    def __init__(self, saved):
        model = onnx.load_from_string(saved)
        relu = [node for node in model.graph.node if node.op_type == "Relu"][1]
        if "LOSES_RELU" in os.environ and not any(
            f"{relu.input[0]}/barrier_1" in node.output for node in model.graph.node
        ):
            relu.op_type = "Identity"
        self._graph, self._fused = model.SerializeToString(), []
        run, dtypes = onnx_cpu.opened(self._graph)
        self.run = lambda feeds: [each.astype(dtype) for each, dtype in zip(run(feeds), dtypes, strict=True)]
        for step in onnx_steps.steps_of(saved):
            self._fused += [] if step.kind == "Relu" else [[]]
            self._fused[-1].append(step)

    def timer(self, feeds):
        return lambda: sum(layer.microseconds for layer in self.layers(feeds))

    def layers(self, feeds):
        times = {f"fused_{at}": 10.0 for at in range(len(self._fused))}
        times["fused_1"] += float(os.environ.get("SLOWER", "0"))
        return fused_layers(self._information(), times, {})

    def watched(self, feeds):
        seen = onnx_steps.sketched(self._graph, feeds, True)[1]
        first = self._fused[0][-1].results[0]  # it is held in another order
        seen[first] = seen[first]._replace(sums=seen[first].sums[::-1])
        return fused_layers(self._information(), {}, seen), self.run(feeds)

    def _information(self):
        described = [
            {
                "Name": f"fused_{at}",
                "Metadata": "\x1f".join(f"[ONNX Layer: {step.name}]" for step in steps),
                "Inputs": [{"Name": name} for name in steps[0].reads],
                "Outputs": [{"Name": steps[-1].results[0], "Datatype": "Float"}],
            }
            for at, steps in enumerate(self._fused)
        ]
        return json.dumps({"Layers": described})


class Scripted(builtin.Builtin):
    name = "scripted"

    def obstacles(self, machine):
        return None, None

    def build(self, converted, source):
        built = super().build(converted, dataclasses.replace(source, inspect=False, debug_tensors=False))
        return dataclasses.replace(built, saved=self.for_deployment(converted, source.precision).SerializeToString())

    def load_with(self, saved, kernels):
        return Engine(saved)

    def compiled(self, loaded):
        return {}
