"""Tiny models, ONNX files and plugin folders, each written by one call."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

WEIGHT = np.random.default_rng(0).standard_normal((8, 8)).astype("float32")


def save(prefix, body, shape=(None, 8), layers=(), dtype="float32", name="x"):
    """Save `body(*layers, x)` under the prefix, and return its folder."""
    import paddle

    class Net(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.parts = paddle.nn.LayerList(layers)

        def forward(self, x):
            return body(*self.parts, x)

    net = Net()
    net.eval()
    paddle.jit.save(net, str(prefix), [paddle.static.InputSpec(list(shape), dtype, name)])
    return Path(prefix).parent


def linear(prefix="linear/model"):
    """Save `x @ WEIGHT`."""
    import paddle

    with paddle.utils.unique_name.guard():  # the same names give the same cached reference
        layer = paddle.nn.Linear(8, 8, bias_attr=False)
        layer.weight.set_value(WEIGHT)
        return save(prefix, lambda layer, x: layer(x), layers=[layer])


def save_onnx(path, nodes, weights, x=("float32", ["n", 8]), y=("float32", ["n", 8])):
    """Write a graph from `x` to `y`. A node is its op, its inputs, its output and perhaps its attributes."""

    def port(name, dtype, shape):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    made = [helper.make_node(op, reads.split(), [to], **dict(*more)) for op, reads, to, *more in nodes]
    constants = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items()]
    graph = helper.make_graph(made, "mine", [port("x", *x)], [port("y", *y)], constants)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return Path(path)


def product(path, factor=1.0):
    """Write the ONNX file of `linear`, with its weight scaled."""
    return save_onnx(path, [("MatMul", "x w", "y")], {"w": WEIGHT * np.float32(factor)})


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)
    return Path(path)
