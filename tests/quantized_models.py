"""Saves a small network, quantized by `paddle.quantization` with a scale for each tensor, to the given folder."""

import sys

import paddle
from paddle import nn
from paddle.quantization import PTQ, QuantConfig, observers

paddle.seed(0)
network = nn.Sequential(nn.Conv2D(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 4 * 4, 10))
network.eval()
method = PTQ(QuantConfig(activation=observers.AbsmaxObserver(), weight=observers.AbsmaxObserver()))
observed = method.quantize(network)
observed(paddle.randn([8, 3, 6, 6]))
name = "new" if paddle.framework.use_pir_api() else "old"
paddle.jit.save(method.convert(observed), f"{sys.argv[1]}/{name}/model", [paddle.static.InputSpec([2, 3, 6, 6])])
