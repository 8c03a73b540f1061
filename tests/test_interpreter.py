"""Paddle's saved program, run one op at a time."""

import numpy as np
import pytest

from conformance.program.flow import Flow
from conformance.reference import saved_model
from conformance.reference.in_paddle import export, observing, tracing
from conformance.reference.in_paddle.interpreter import Interpreter
from conformance.reference.in_paddle.rounding import Noise

paddle = pytest.importorskip("paddle", reason="not-run: Paddle is not installed")
X = np.random.default_rng(0).normal(size=(2, 3, 6, 8)).astype(np.float32)


def branch(x):
    return paddle.static.nn.cond(x.sum() > 0, lambda: x * 2, lambda: paddle.tanh(x))


def loop(x):
    return paddle.static.nn.while_loop(lambda y: y.abs().sum() < 9000, lambda y: [y * 1.5 + x], [x * 2])[0]


def growing_list(x):
    def add_one(at, items):
        return [at + 1, paddle.tensor.array_write(x * at.astype("float32"), at, items)]

    start = [paddle.full([1], 0, "int64"), paddle.tensor.create_array("float32")]
    items = paddle.static.nn.while_loop(lambda at, _: at < 3, add_one, start)[1]
    return paddle.tensor.array_read(items, paddle.full([1], 2, "int64"))


def in_place(x):
    y = x * 2
    y[:, 1] = 7.0
    return paddle.concat([*paddle.split(y, 3, 1)[::-1], x], 1)


@pytest.mark.parametrize("function", [branch, loop, growing_list, in_place])
@pytest.mark.parametrize("sign", [1, -1])
def test_it_gives_paddles_eager_answer(workers, tmp_path, function, sign):
    feeds = {"x": sign * X}
    model = saved_model.load(export.save(function, feeds, tmp_path), workers.store)
    outputs = workers.store.call(observing.outputs, model.program, model.weights, [feeds, feeds])
    for [output] in outputs:
        assert np.allclose(output, function(paddle.to_tensor(sign * X)).numpy(), atol=1e-4)


def _quick_and_exact(*models):
    interpreters = [Interpreter(Flow(each.program), each.weights, quick) for each in models for quick in (True, False)]
    return [each.run({"x": X})[0] for each in interpreters]


def test_a_channels_last_model_does_not_disturb_the_next(workers, tmp_path):
    models = []
    for layer in (paddle.nn.Conv2D(8, 4, 3, data_format="NHWC"), paddle.nn.Conv2D(3, 4, 3)):
        (folder := tmp_path / str(len(models))).mkdir()
        models.append(saved_model.load(export.save(layer, {"x": X}, folder), workers.store))
    outputs = workers.store.call(_quick_and_exact, *models)
    for quick, exact in (outputs[:2], outputs[2:]):
        assert quick.shape == exact.shape and np.allclose(quick, exact, atol=1e-5)


def test_noise_is_uniform_and_unrelated_from_block_to_block():
    noise = Noise(2, seed=5).like(np.empty((40, 16381), np.float32))
    assert abs(noise.mean()) < 0.01 and abs(noise.std() - 2 / 3**0.5) < 0.01 and np.abs(noise).max() <= 2
    assert np.abs(np.corrcoef(noise) - np.eye(40)).max() < 0.05
    assert np.array_equal(Noise(-2, seed=5).like(noise), -noise)


def test_each_record_that_sums_or_interpolates_names_such_a_kind_of_error(records):
    for record in records.ops.values():
        if not (record.deep or record.only_fixed or record.exact):
            setup, tensors = tracing.declarations(next(iter(records.subjects(record.name).values())), "opt")
            samples = any(each.sampled or each.coordinate for each in tensors.values())
            assert (record.error != "rounded") == bool(setup.terms or samples), record.name


def test_a_view_of_an_input_never_hangs_the_worker(workers, tmp_path):
    model = saved_model.load(export.save(lambda x: x.reshape([6, -1]).flatten(), {"x": X}, tmp_path), workers.store)
    for _ in range(100):
        [[output]] = workers.store.call(observing.outputs, model.program, model.weights, [{"x": X}])
        assert np.array_equal(output, X.ravel())
