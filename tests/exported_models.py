"""Saves small models with the features of real exports: `python exported_models.py FOLDER`.

With FLAGS_enable_pir_api=0, it saves those that stand for the models of Paddle 2.x.
"""

import sys

import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import InputSpec

from conformance.ops.families import raw

folder = sys.argv[1]
paddle.seed(0)
IMAGE = InputSpec([-1, 3, -1, -1], name="image")


class Function(nn.Layer):
    def __init__(self, body, layers):
        super().__init__()
        self.body, self.layers = body, nn.LayerList(layers)

    def forward(self, x, y=None, z=None):
        return self.body(*self.layers, *[each for each in (x, y, z) if each is not None])


def save(name, body, inputs, *layers):
    model = Function(body, layers)
    model.eval()
    paddle.jit.save(paddle.jit.to_static(model, input_spec=inputs, full_graph=True), f"{folder}/{name}/model")


def detect(conv, image, im_shape, scale_factor):
    cells = F.sigmoid(conv(image)).flatten(2)
    corners = cells[:, :2].transpose([0, 2, 1])
    boxes = paddle.concat([corners, corners + cells[:, 2:4].transpose([0, 2, 1]) * 2], 2)
    boxes = boxes * (im_shape / scale_factor).flip(1).tile([1, 2]).unsqueeze(1)
    rows, _, counts = paddle._C_ops.multiclass_nms3(boxes, cells[:, 4:], None, 0.6, 20, 12, 0.4, True, 1.0, -1)
    return rows, counts


def loop(first, linear, x):
    start = [paddle.zeros([1], "int64"), F.relu(first(x))]
    return paddle.static.nn.while_loop(lambda i, h: i < 3, lambda i, h: [i + 1, F.silu(linear(h))], start)[1] * 2


def gap(first, second, x):
    """The branch beside `lgamma` belongs to the first part, though it comes later in the program."""
    y = first(x)
    return second(paddle.lgamma(y.abs() + 1)) + F.gelu(y)


def odd_loop(x):
    start = [paddle.zeros([1], "int64"), paddle.digamma(x)]
    return paddle.static.nn.while_loop(lambda i, h: i < 3, lambda i, h: [i + 1, paddle.lgamma(h)], start)[1]


def old_branch():
    paddle.enable_static()
    paddle.logical_not = lambda x: raw("logical_not", {"X": x}, {})  # Paddle 3.3's own writes only PIR
    x = paddle.static.data("x", [-1, 4])
    result = paddle.static.nn.cond(x[0, 0] > x[0, 1], lambda: F.relu(x), lambda: x * -3)
    paddle.static.save_inference_model(f"{folder}/old_branch/model", [x], [result], paddle.static.Executor())


SEQUENCE, ROWS = [InputSpec([-1, -1, 4], name="x")], [InputSpec([-1, 4], name="x")]
if paddle.framework.use_pir_api():
    described = [InputSpec([-1, 2], name=name) for name in ("im_shape", "scale_factor")]
    save("detector", detect, [IMAGE, *described], nn.Conv2D(3, 7, 8, 8))
    lstm = nn.LSTM(6, 5, 2, "bidirect")
    save("lstm", lambda a, lstm, b, x: b(lstm(a(x))[0]), SEQUENCE, nn.Linear(4, 6), lstm, nn.Linear(10, 3))
    save("gru", lambda gru, x: gru(x), SEQUENCE, nn.GRU(4, 5))
    save("loop", loop, ROWS, nn.Linear(4, 4), nn.Linear(4, 4))
    save("odd_loop", odd_loop, ROWS)
    save("gap", gap, [IMAGE], nn.Conv2D(3, 4, 1), nn.Conv2D(4, 4, 1))
    save("masked_median", lambda linear, x: (y := linear(x))[y[:, 0] > 0].median(0), ROWS, nn.Linear(4, 4))
    save("classifier", lambda conv, x: F.relu(conv(x)), [InputSpec([-1, 3, 8, 8], name="x")], nn.Conv2D(3, 4, 3))
    save("other", lambda conv, x: F.relu(conv(x)), [InputSpec([-1, 3, 8, 8], name="x")], nn.Conv2D(3, 4, 3))
    save("strided", lambda conv, x: conv(x), [IMAGE], nn.Conv2D(3, 2, 5, 2))
    save("halves", lambda x: x[:, :, ::2] + x[:, :, 1::2], [IMAGE])
    save("ramp", lambda x: F.relu(x * paddle.linspace(1, 2, 4)) + 1, ROWS)
    save("large_output", lambda x: paddle.tile(x, [6000, 3000]), [InputSpec([2, 4], name="x")])
    boxed = [IMAGE, InputSpec([-1, 2], name="im_shape")]
    save("float_size", lambda x, size: F.interpolate(F.sigmoid(x), (size[0] * 2).astype("int32")), boxed)
    sized = [InputSpec([1, 2, 8, 8], name="x"), InputSpec([2], "int32", "size")]
    save("size_input", lambda x, size: F.interpolate(F.sigmoid(x), size), sized)
else:
    layers = nn.Conv2D(3, 4, 3, padding=1), nn.AdaptiveAvgPool2D((1, 5))
    save("traced", lambda conv, pool, x: pool(conv(x)), [InputSpec([-1, 3, 8, 20], name="x")], *layers)
    old_branch()
