"""A target for tests, whose engine is its graph in ONNX Runtime. It fuses each ReLU into the node before it."""

import dataclasses
import json
import os

import onnx

from conformance.runtime.inspector import timed_layers
from conformance.targets import builtin, onnx_steps


class Engine:
    device_bytes, kernel_dtypes = 0, frozenset()

    def __init__(self, target, saved):
        model = onnx.load_from_string(saved)
        written = {info.name for info in model.graph.output}
        relus = [node for node in model.graph.node if node.op_type == "Relu"]
        if "LOSES_RELU" in os.environ and written.isdisjoint([*relus[1].input, *relus[1].output]):
            relus[1].op_type = "Identity"
        self.run, self._steps = target.opened(model.SerializeToString()), onnx_steps.steps_of(saved)

    def timer(self, feeds):
        return lambda: sum(layer.microseconds for layer in self.layers(feeds))

    def layers(self, feeds):
        fused = []
        for step in self._steps:
            fused += [] if step.kind == "Relu" else [[]]
            fused[-1].append(step.name)
        described = [
            {
                "Name": f"fused_{at}",
                "Metadata": "\x1f".join(f"[ONNX Layer: {name}]" for name in names),
                "Outputs": [{"Format/Datatype": "Float"}],
            }
            for at, names in enumerate(fused)
        ]
        times = {each["Name"]: 10.0 for each in described}
        times["fused_1"] += float(os.environ.get("SLOWER", "0"))
        return timed_layers(json.dumps({"Layers": described}), times)


class Scripted(builtin.Builtin):
    name = "scripted"

    def obstacles(self, machine):
        return None, None

    def build(self, converted, source):
        built = super().build(converted, dataclasses.replace(source, inspect=False))
        return dataclasses.replace(built, saved=self.for_deployment(converted, source.precision).SerializeToString())

    def load_with(self, saved, kernels):
        return Engine(self, saved)

    def compiled(self, loaded):
        return {}
