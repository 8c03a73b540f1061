"""Small models that half precision harms, each in a known place. As a script, it saves them to a folder."""

import sys

import paddle
import paddle.nn.functional as F
from paddle import nn


class Norm(nn.Layer):
    def __init__(self, epsilon=1e-6):
        super().__init__()
        self.epsilon = epsilon

    def forward(self, x):
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + self.epsilon)


class Net(nn.Layer):
    def __init__(self, body, *layers):
        super().__init__()
        self.body, self.parts = body, nn.LayerList(layers)

    def forward(self, x):
        return self.body(x, *self.parts)


def linear(size=16):
    return nn.Linear(size, size)


def two_norms(x, a, b, first, second):
    return second(b(first(a(x) * 300)) * 300)


def unstable_softmax(x, a):
    weights = paddle.exp(a(x) * 2 + 10)
    return weights / weights.sum(-1, keepdim=True)


def harmless_and_harmful(x, a, norm):
    return norm(a(x) * 300) + 1 / (1 + paddle.exp(x * 12))


def variance(x, a):
    h = a(x) + 30
    return (h * h).mean(-1) - h.mean(-1).square()


def channels_last(x, a, b):
    h = a(x) * 300
    return b(h * h / 90000)


def in_a_loop(x, a, norm):
    start = [paddle.zeros([1], "int64"), x]
    return paddle.static.nn.while_loop(lambda i, h: i < 2, lambda i, h: [i + 1, norm(a(h) * 300)], start)[1]


def nhwc_conv():
    return nn.Conv2D(16, 16, 3, padding=1, data_format="NHWC")


MODELS = {
    "two_norms": lambda: Net(two_norms, linear(), linear(), Norm(), Norm()),
    "unstable_softmax": lambda: Net(unstable_softmax, linear()),
    "harmless_and_harmful": lambda: Net(harmless_and_harmful, linear(), Norm()),
    "channels_last": lambda: Net(channels_last, nhwc_conv(), nhwc_conv()),
    "small_norm": lambda: Net(lambda x, a, norm: norm(a(x) * 2e-4), linear(), Norm(1e-12)),
    "log_of_softmax": lambda: Net(lambda x, a: F.softmax(a(x) * 8).log(), linear()),
    "offset": lambda: Net(lambda x, a: F.tanh(F.relu(a(x) + 1000) - 1000), linear()),
    "variance": lambda: Net(variance, linear()),
    "in_a_loop": lambda: Net(in_a_loop, linear(), Norm()),
    "near_the_end": lambda: Net(lambda x, a, norm: norm(a(x) * 55), linear(), Norm()),
    "products": lambda: Net(lambda x, a: paddle.matmul(a(x), x, transpose_y=True), linear()),
    "sound": lambda: Net(lambda x, a, norm: norm(a(x)), linear(), Norm()),
}


if __name__ == "__main__":
    for name, make in MODELS.items():
        paddle.seed(0)
        net = make()
        net.eval()
        shape = [1, 6, 6, 16] if name == "channels_last" else [16, 16]
        paddle.jit.save(net, f"{sys.argv[1]}/{name}/model", [paddle.static.InputSpec(shape, "float32", "x")])
