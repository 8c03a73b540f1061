"""The rearrangement of a graph that is cut into engines around hosted plugins."""

import numpy as np
import onnx.parser

from conformance.targets.onnx_cpu import evaluate

MODEL = """
<ir_version: 10, opset_import: ["": 22, "trt.plugins": 1]>
g (float16[1, 2, 3, 5] x, float16[2, 2, 1, 1] w) => (float16[1, 2, 3, 5] y) {
    skip = Conv(x, w)
    first = trt.plugins.Negate <plugin_namespace = ""> (skip)
    other = Relu(x)
    second = trt.plugins.Negate <plugin_namespace = ""> (other)
    y = Sum(first, second, skip, skip)
}
<domain: "trt.plugins", opset_import: ["": 22]>
Negate <plugin_namespace> (a) => (b) { b = Neg(a) }
"""


def arranged(serialized):
    from conformance.runtime import cutting

    return cutting.arranged(onnx.load_from_string(serialized)).SerializeToString()


def test_independent_plugins_share_a_cut_and_a_feature_map_crosses_it_channels_last(workers):
    before = onnx.parser.parse_model(MODEL).SerializeToString()
    after = workers.loader("0").call(arranged, before)
    kinds = [node.op_type for node in onnx.load_from_string(after).graph.node]
    assert kinds == ["Conv", "Relu", "Transpose", "Negate", "Negate", "Transpose", "Sum"]
    random = np.random.default_rng(0)
    feeds = {"x": random.normal(size=(1, 2, 3, 5)).astype("float16"), "w": np.ones((2, 2, 1, 1), "float16")}
    assert np.array_equal(evaluate(before, [feeds])[0], evaluate(after, [feeds])[0])
