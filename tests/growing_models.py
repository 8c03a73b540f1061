"""Saves small models whose sizes depend on the data: `python growing_models.py FOLDER`.

Paddle turns `while` into an op only in a function at the top of its module.
"""

import sys

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import InputSpec

paddle.seed(0)


class Function(nn.Layer):
    def __init__(self, body, layers):
        super().__init__()
        self.body, self.layers = body, nn.LayerList(layers)

    def forward(self, x):
        return self.body(*self.layers, x)


def save(name, body, shape, *layers):
    model = Function(body, layers)
    model.eval()
    paddle.jit.save(model, f"{sys.argv[1]}/{name}/model", [InputSpec(shape, "float32", "x")])


def next_token(scorer, cache):
    weights = F.softmax(paddle.matmul(cache[:, -1:], cache, transpose_y=True) / 4)
    return scorer(paddle.sin(2 * paddle.matmul(weights, cache))).argmax(-1)


def decoder(table, scorer, x):
    """The first token is picked before the loop, as after a prompt."""
    cache, i = paddle.sin(x), paddle.zeros([], "int64")
    tokens = next_token(scorer, cache)
    while i < 9:
        cache = paddle.concat([cache, paddle.sin(table(tokens[:, -1:]) + i.astype("float32"))], 1)
        tokens = paddle.concat([tokens, next_token(scorer, cache)], 1)
        i += 1
    return tokens


def tied(x):
    """The fourth token is 0 or 1, by a hair. After 1, it stops at once."""
    tokens, i = paddle.full([1], 3, "int64"), paddle.zeros([], "int64")
    while paddle.logical_and(i < 7, tokens[-1] != 1):
        lead = paddle.sin(x[0]).abs() + 1
        other = lead * (1 - 1e-7) - (i != 3).astype("float32")
        scores = paddle.stack([lead - (i < 3).astype("float32") * 9, other, x[1] * 0 + 0.9 * lead, x[2] * 0])
        tokens = paddle.concat([tokens, scores.argmax().reshape([1])])
        i += 1
    return tokens


def from_zeros(scorer, x):
    """As in a table's decoder, nothing that the loop starts from is rounded."""
    state, token, i = paddle.zeros([1, 8]), paddle.zeros([1], "int64"), paddle.zeros([], "int64")
    while i < 4:
        state = paddle.sin(3 * scorer(state + F.one_hot(token, 8) + x))
        token = state.argmax(1)
        i += 1
    return token


def endless(x):
    rows = x * 1
    while rows.abs().sum() < 30:
        rows = paddle.concat([rows, rows[-1:].abs() + 1])
    return rows


def listed(x):
    steps, i = [], paddle.zeros([], "int64")
    while i < 20:
        doubled = x * 2
        x = paddle.cos(doubled) / 2
        steps.append(x)
        i += 1
        if i > 17:
            break
    return paddle.stack(steps, 1)


def regions(conv, x):
    """An R-CNN in small: proposals for each image are gathered in a list."""
    features = conv(x)
    anchors = paddle.to_tensor(np.float32([[a, b, a + 5, b + 5] for b in range(0, 8, 2) for a in range(0, 8, 2)]))
    found, i = [], paddle.zeros([], "int64")
    while i < paddle.shape(features)[0]:
        own = features[i : i + 1]
        scores, size = F.sigmoid(own[:, :1]), paddle.full([1, 2], 12.0)
        boxes, _ = paddle.vision.ops.generate_proposals(
            scores, own[:, 1:] / 8, size, anchors, anchors * 0 + 1, 16, 6, 0.3, return_rois_num=True
        )[:2]
        found.append(boxes)
        i += 1
    return paddle.concat(found)


save("decoder", decoder, [None, 3, 8], nn.Embedding(20, 8), nn.Linear(8, 20))
save("tied", tied, [3])
save("from_zeros", from_zeros, [1, 8], nn.Linear(8, 8))
save("endless", endless, [1, 4])
save("listed", listed, [None, 4])
save("regions", regions, [None, 3, 8, 8], nn.Conv2D(3, 5, 2, 2))
save("masked", lambda x: F.softmax(paddle.where(x > -0.5, x, paddle.full([2, 8], -1e9))), [2, 8])
save("mask_matters", lambda x: paddle.where(x > 0, x + 1, paddle.full([2, 8], 1e9)).log(), [2, 8])
save("sorted_mask", lambda x: x.take_along_axis((x > 0).astype("int32").argsort(1), 1), [2, 40])
save("spectrum", lambda x: paddle.fft.rfft(x * 2).abs() + 1, [None, 12])
save("noisy", lambda x: x + paddle.rand([2, 8]), [2, 8])
save("joined", lambda x: paddle.concat([x, paddle.ones([1, 2])], 1).sin(), [1, None])
save("tied_best", lambda x: paddle.concat([x.sign().topk(5)[1], (x > 1).astype("float32").topk(7)[1]], 1), [2, 900])
save("in_place", lambda x: paddle.tanh_(x) * 2, [2, 8])
save("peaked", lambda x: F.softmax(x * 1e6), [4, 300])
save("running_product", lambda x: (x / 999 + 1).cumprod(1), [1, None])
